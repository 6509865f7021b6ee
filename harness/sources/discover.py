"""Pairs solutions with their problems, in the project's own layout and in each benchmark's."""

import difflib
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain
from operator import itemgetter
from pathlib import Path

from harness.errors import UsageError
from harness.job import SHAPED, Job, Source
from harness.sources.naming import Place, Sample, place_of, sample_of
from harness.sources.paired import is_paired
from harness.sources.problems import DEFINES_INPUTS, Catalog, Problem, benchmark_in, listing
from harness.sources.reading import Reader
from harness.sources.suites.problems import files_under, is_problem_folder, problems_under, trace_root
from harness.sources.suites.solutions import SuiteSolution, solutions_among
from harness.system.paths import SHIPPED

PAIRED = "paired"
_SHIPPED_PROBLEMS = SHIPPED / "problems"
_DEPTH = 4  # runs/<run>/<variant>/<model>/


@dataclass(frozen=True)
class _Missing:
    """A placeholder for a problem that cannot be found."""

    name: str
    fault: str
    place: Place = Place(None, "", None)  # noqa: RUF009 (frozen)


@dataclass(frozen=True)
class _Pair:
    problem: Problem | _Missing
    name: str
    path: Path


def find_problems(problems: Path, *, levels: Sequence[int] = (), ids: Sequence[int] = ()) -> list[Source]:
    catalog, reader = Catalog(_absolute(problems)), Reader()
    _require_problems(catalog)
    _require_selected([problem.place for problem in catalog.problems], levels, ids, f"problem in {catalog.root}")
    return [problem.read(reader) for problem in catalog.problems if _selected(problem.place, levels, ids)]


def find_jobs(
    problems: Path,
    solutions: Path,
    targets: Sequence[Path] = (),
    *,
    levels: Sequence[int] = (),
    ids: Sequence[int] = (),
) -> list[Job]:
    """Every solution of every problem, or those that `targets` name."""
    finder = _Finder(_absolute(problems), _absolute(solutions))
    pairs = [pair for target in targets for pair in finder.target(_absolute(target))] if targets else finder.all()
    _require_selected([pair.problem.place for pair in pairs], levels, ids, "solution")
    return finder.jobs([pair for pair in pairs if _selected(pair.problem.place, levels, ids)])


def default_solutions(problems: Path) -> Path:
    """The folder `solutions` beside the problems, unless they are a suite that has solutions of its own."""
    root = _absolute(problems)
    is_a_suite = os.access(root, os.R_OK) and not benchmark_in(root) and problems_under(root)
    return (_own_solutions(Catalog(root)) if is_a_suite else None) or root.resolve().parent / "solutions"


class _Finder:
    def __init__(self, problems: Path, solutions: Path) -> None:
        self._solutions = solutions
        self._reader = Reader()
        self._catalog_at = cache(Catalog)
        self._catalog = self._catalog_at(problems)
        self._source = cache(self._read)
        self._benchmark_above = cache(self._find_benchmark_above)

    def all(self) -> list[_Pair]:
        _require_problems(self._catalog)
        if os.path.isfile(self._solutions):
            raise UsageError(f"--solutions {self._solutions} is a file. Give a folder, or pass the file by itself.")
        # Folders of solutions for problems outside --problems are left out, and not reported as missing.
        found = [
            pair
            for pair in self._under(self._solutions, self._solutions)
            if sample_of(pair.name) or isinstance(pair.problem, _Missing) or self._catalog.at(pair.problem.path)
        ]
        is_a_run = found and all(sample_of(pair.name) for pair in found)
        paired = [] if is_a_run else [pair for problem in self._catalog.problems for pair in self._paired(problem)]
        if not paired and not found:
            raise UsageError(
                f"Found no solution for the problems in {self._catalog.root}. Add {self._solutions}/<problem>/<name>.py"
                ", or point --solutions at a folder of them, of a suite's JSON solutions, or at a benchmark's run."
            )
        rank = {problem.name: position for position, problem in enumerate(self._catalog.problems)}
        return sorted(paired + found, key=lambda pair: rank.get(pair.problem.name, len(rank)))

    def target(self, path: Path) -> list[_Pair]:
        if not os.path.exists(path):
            raise UsageError(f"{path} does not exist. Give a solution, a problem or a folder of either.")
        pairs = self._folder(path) if os.path.isdir(path) else self._file(path)
        if not pairs:
            raise UsageError(
                f"Found no solution for {path}. A solution is a file that defines ModelNew: "
                f"{self._solutions}/<problem>/<name>.py, or the problem's own file."
            )
        if path != self._solutions and all(isinstance(pair.problem, _Missing) for pair in pairs):
            raise UsageError(self._source(pairs[0].problem).fault)
        return pairs

    def jobs(self, pairs: list[_Pair]) -> list[Job]:
        rows: dict[tuple[str, str], _Pair] = {}
        owners: dict[str, Path] = {}
        for pair in pairs:
            name = pair.problem.name
            if isinstance(pair.problem, Problem):
                owner = owners.setdefault(name, pair.problem.path)
                if not _same(owner, pair.problem.path):
                    raise UsageError(f"{owner} and {pair.problem.path} are both the problem {name}. Rename one.")
            first = rows.setdefault((name, pair.name), pair)
            if not _same(first.path, pair.path):
                raise UsageError(f"{first.path} and {pair.path} are both {name}'s solution {pair.name}. Rename one.")
        return [Job(self._source(pair.problem), self._reader.read(pair.path, pair.name)) for pair in rows.values()]

    def _read(self, problem: Problem | _Missing) -> Source:
        if isinstance(problem, _Missing):
            return Source(problem.name, "", fault=problem.fault)
        return problem.read(self._reader)

    def _paired(self, problem: Problem) -> list[_Pair]:
        """An unreadable file may be paired, so it gets a row that says what is wrong with it."""
        source = self._source(problem)
        has_one = problem.code is None and not problem.of_a_suite and (source.fault or is_paired(source.text))
        return [_Pair(problem, PAIRED, problem.path)] if has_one else []

    def _folder(self, folder: Path) -> list[_Pair]:
        inside = folder.is_relative_to(self._solutions)
        if any(problem.path.is_relative_to(folder) for problem in self._catalog.problems) and not inside:
            return self._solutions_of([p for p in self._catalog.problems if p.path.is_relative_to(folder)])
        if inside:
            return self._under(folder, self._solutions)
        if self._problems_named_by(folder):
            return self._under(folder, folder)
        if (folder / "problems").is_dir():
            return _Finder(folder / "problems", folder / "solutions").all()
        if not self._catalog.has_suites and problems_under(folder):
            return _Finder(folder, default_solutions(folder)).all()
        files = [file for file in listing(folder)[0] if not sample_of(file.stem)]
        own = [file for file in files if DEFINES_INPUTS.search(self._reader.read(file).text)]
        others = [pair for pair in self._under(folder, folder) if pair.path not in own]
        return [pair for file in own for pair in self._own_problem(file)] + others

    def _file(self, file: Path) -> list[_Pair]:
        if problem := self._catalog.at(file):
            return self._solutions_of([problem])
        if found_here := self._of_suites([file]):
            return [self._of_a_suite(found_here[0], self._solutions)]
        if problems_under(file):
            return _Finder(file, default_solutions(file)).all()
        if file.suffix != ".py":
            raise UsageError(f"{file} is not a Python file or a JSON solution. A data set goes after --problems.")
        inside = file.is_relative_to(self._solutions)
        if sample := sample_of(file.stem):
            return [self._sample(file, sample, self._solutions if inside else file.parent)]
        found = self._problem_of(file.parent)
        if isinstance(found, Problem) or (inside and file.parent != self._solutions):
            if file.name.startswith(("_", ".")):
                raise UsageError(f"{file} starts with {file.name[0]!r}, which marks a helper file. Rename it.")
            return [_Pair(found, file.stem, file)]
        source = self._reader.read(file)
        if source.fault:
            raise UsageError(source.fault)
        return self._own_problem(file) if DEFINES_INPUTS.search(source.text) else [_Pair(found, file.stem, file)]

    def _solutions_of(self, problems: list[Problem]) -> list[_Pair]:
        wanted = set(problems)
        found = [pair for pair in self._under(self._solutions, self._solutions) if pair.problem in wanted]
        return [pair for problem in problems for pair in self._paired(problem)] + found

    def _own_problem(self, file: Path) -> list[_Pair]:
        """A problem from outside --problems."""
        problem = Problem(file.stem, file, place_of(file))
        pairs = self._paired(problem)
        folder = file.parent.parent / "solutions" / file.stem
        if file.parent.name != "problems" or not folder.is_dir():
            folder = self._solutions / file.stem
            if pairs and self._catalog.named_by(folder):  # that folder belongs to another problem of the same name
                return pairs
        pairs += [_Pair(problem, path.stem, path) for path in listing(folder)[0]]
        for path in listing(self._solutions)[0]:
            if (sample := sample_of(path.stem)) and (sample.level, sample.problem_id) == _number(problem.place):
                pairs.append(_Pair(problem, path.stem, path))
        return pairs

    def _under(self, folder: Path, root: Path) -> list[_Pair]:
        """The Python files that belong to a suite's problem or solution are not solutions themselves."""
        has_suites = self._catalog.has_suites
        files = files_under(folder) if has_suites or root != self._solutions else ()
        of_suites = [found for found in self._of_suites(files) if has_suites or found.problem]
        taken = {path for found in of_suites for path in (found.path, *found.parts)}
        others = [
            pair
            for pair in self._walk(folder, root)
            if not (pair.path in taken or (has_suites and is_problem_folder(pair.path.parent)))
            if not (of_suites and root == self._catalog.root and isinstance(pair.problem, _Missing))  # its scripts
        ]
        return [*(self._of_a_suite(found, root) for found in of_suites), *others]

    def _of_suites(self, files: Iterable[Path]) -> list[SuiteSolution]:
        return list(solutions_among(files, [p.stem for p in self._catalog.problems if p.form == SHAPED]))

    def _of_a_suite(self, solution: SuiteSolution, root: Path) -> _Pair:
        """Its problem is sought in --problems, and then in the suite in which it lies."""
        folder = solution.path.parent
        is_alone = folder.parent == root or not folder.is_relative_to(root) or is_problem_folder(folder)
        name = solution.name or ("solution" if is_alone else folder.parent.name)
        homes = (folder / "definition.json", *(above / "definitions" for above in solution.path.parents))
        catalogs = chain([self._catalog], map(self._catalog_at, filter(os.path.exists, homes)))
        if solution.problem:
            found = next(
                filter(None, (c.nearest(solution.problem, solution.form, solution.path) for c in catalogs)), []
            )
        else:  # its row will say what is wrong with it
            found = list(filter(None, [self._catalog.at(folder / "definition.json")])) or self._catalog.named_by(folder)
        if len(found) == 1:
            return _Pair(found[0], name, solution.path)
        if found:
            fault = f"{solution.path} may be for {_names(found)}. Point --problems at a folder that has one of them."
        else:
            fault = self._reader.read(solution.path).fault or (
                f"`definition` of {solution.path} is {solution.problem!r}, which {self._catalog.root} does not have. "
                "Give the right --problems."
            )
        return _Pair(_Missing(solution.problem or folder.name, fault), name, solution.path)

    def _walk(self, folder: Path, root: Path, depth: int = 0) -> Iterator[_Pair]:
        files, subfolders = listing(folder)
        samples = {file: sample for file in files if (sample := sample_of(file.stem))}
        for file, sample in sorted(samples.items(), key=itemgetter(1)):
            yield self._sample(file, sample, root)
        if others := [file for file in files if file not in samples]:
            problem = self._problem_of(folder)
            if isinstance(problem, _Missing) and (samples or folder.parent != self._solutions):  # may be scripts
                others = [file for file in others if not samples and "ModelNew" in self._reader.read(file).text]
            if isinstance(problem, _Missing) and folder != root:
                problem = replace(problem, name=folder.relative_to(root).as_posix())
            yield from (_Pair(problem, file.stem, file) for file in others)
        if subfolders and depth < _DEPTH and (folder == self._solutions or not self._problems_named_by(folder)):
            for subfolder in subfolders:
                yield from self._walk(subfolder, root, depth + 1)

    def _problems_named_by(self, folder: Path) -> list[Problem]:
        """Problems beside the solutions take precedence over the shipped ones, but not over --problems."""
        catalogs = [self._catalog]
        if os.path.isfile(folder.parent.parent / "problems" / f"{folder.name}.py"):
            beside = self._catalog_at(folder.parent.parent / "problems")
            is_default = self._catalog.root == _SHIPPED_PROBLEMS and not folder.is_relative_to(self._solutions)
            catalogs.insert(0 if is_default else 1, beside)
        return next(filter(None, (catalog.named_by(folder) for catalog in catalogs)), [])

    def _problem_of(self, folder: Path) -> Problem | _Missing:
        found = self._problems_named_by(folder)
        if len(found) == 1:
            return found[0]
        if found:
            home = self._solutions / found[0].name
            return _Missing(folder.name, f"{folder} may be for {_names(found)}. Say which by its path, as in {home}.")
        stems = [problem.stem for problem in self._catalog.problems]
        close = difflib.get_close_matches(folder.name, stems, n=1)
        fix = f"Rename the folder to {close[0]}" if close else f"Put each solution in {self._solutions}/<problem>/"
        return _Missing(
            folder.name,
            f"A solution's folder names its problem, and {self._catalog.root} has no {folder.name}.py for {folder}. "
            f"{fix}, or give the right --problems.",
        )

    def _sample(self, file: Path, sample: Sample, root: Path) -> _Pair:
        catalog = self._catalog
        if catalog.root == _SHIPPED_PROBLEMS:
            catalog = self._benchmark_above(file.parent) or catalog
        found = catalog.numbered(sample.level, sample.problem_id, file.parts[:-1])
        name = "/".join(file.parts[len(root.parts) :]).removesuffix(".py")
        if len(found) == 1:
            return _Pair(found[0], name, file)
        what = f"problem {sample.problem_id} of level {sample.level}"
        fault = (
            f"In {catalog.root}, {what} may be {_names(found)}. Point --problems at a folder that has one of them."
            if found
            else f"{catalog.root} has no {what}. Point --problems at the benchmark that this run was made for."
        )
        missing = _Missing(f"level_{sample.level}_problem_{sample.problem_id}", fault)
        return _Pair(replace(missing, place=Place(sample.level, "", sample.problem_id)), name, file)

    def _find_benchmark_above(self, folder: Path) -> Catalog | None:
        """The problems of the KernelBench checkout that `folder` lies in, if any."""
        roots = (benchmark_in(parent / "KernelBench") for parent in folder.parents if (parent / "runs").is_dir())
        return next((self._catalog_at(root) for root in roots if root), None)


def _own_solutions(catalog: Catalog) -> Path | None:
    if not catalog.has_suites or not all(problem.of_a_suite for problem in catalog.problems):
        return None
    root = trace_root(catalog.root) or (catalog.root.parent if os.path.isfile(catalog.root) else catalog.root)
    if os.path.isdir(root / "solutions") or trace_root(catalog.root):
        return root / "solutions"
    shaped = [problem.stem for problem in catalog.problems if problem.form == SHAPED]
    return root if any(solutions_among(files_under(root), shaped)) else None


def _absolute(path: Path) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))


def _same(one: Path, other: Path) -> bool:
    return one is other or one == other or os.path.realpath(one) == os.path.realpath(other)


def _names(problems: Sequence[Problem]) -> str:
    return " or ".join(problem.name for problem in problems)


def _number(place: Place) -> tuple[int | None, int | None]:
    return place.level, place.id


def _selected(place: Place, levels: Sequence[int], ids: Sequence[int]) -> bool:
    return (not levels or place.level in levels) and (not ids or place.id in ids)


def _require_selected(places: list[Place], levels: Sequence[int], ids: Sequence[int], what: str) -> None:
    if any(_selected(place, levels, ids) for place in places):
        return
    asked = " ".join([*(f"--level {level}" for level in levels), *(f"--id {number}" for number in ids)])
    present = ", ".join(map(str, sorted({place.level for place in places if place.level is not None})))
    hint = f"The levels found are {present}." if present else "These select among level<L>/<id>_<Name>.py files."
    raise UsageError(f"No {what} matches {asked}. {hint}")


def _require_problems(catalog: Catalog) -> None:
    if not catalog.problems:
        state = "holds no problems" if os.path.exists(catalog.root) else "does not exist"
        raise UsageError(
            f"{catalog.root} {state}. Point --problems at a folder of <problem>.py files, a benchmark's checkout, "
            "or KernelBench's data set as .parquet or .jsonl."
        )
