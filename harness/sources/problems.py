"""The problems in a flat folder, a benchmark's checkout or a data set. Each is read on demand."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from harness.errors import UsageError
from harness.job import PYTHON, Source
from harness.sources import dataset
from harness.sources.data_files import with_data_version
from harness.sources.naming import Place, level_of, place_of
from harness.sources.reading import Reader, source_from_text
from harness.sources.suites.problems import SuiteProblem, is_problem_folder, problems_under

DEFINES_INPUTS = re.compile(r"^(def\s+get_inputs\b|get_inputs\s*=)", re.MULTILINE)
_DEFAULT_VARIANTS = ("", "original")


@dataclass(frozen=True)
class Problem:
    name: str  # its file's stem, with its variant or level in front where another problem has that stem
    path: Path
    place: Place
    code: str | None = field(default=None, compare=False)  # of a data set's row
    of_a_suite: SuiteProblem | None = field(default=None, compare=False)

    @property
    def stem(self) -> str:
        """What its solutions call it."""
        return self.of_a_suite.name if self.of_a_suite else self.path.stem

    @property
    def form(self) -> str:
        return self.of_a_suite.form if self.of_a_suite else PYTHON

    def read(self, reader: Reader) -> Source:
        if self.of_a_suite:
            return replace(self.of_a_suite.read(), name=self.name)
        if self.code is None:
            return with_data_version(reader.read(self.path, self.name))
        return replace(source_from_text(self.name, self.code), path=str(self.path))


class Catalog:
    def __init__(self, root: Path) -> None:
        """A root that does not exist has no problems."""
        self.root = root
        is_kernelbench = level_of(root.name) is not None or benchmark_in(root)
        of_suites = [] if is_kernelbench else problems_under(root)
        self._of_suites = _without_copies(of_suites, root)
        codes = _beside_suites(root) if of_suites else _contents(root)
        self.problems = sorted([*_named(codes), *dict.fromkeys(self._of_suites.values())], key=_order)
        self._by_stem: dict[str, list[Problem]] = defaultdict(list)
        self._by_number: dict[tuple[int | None, int | None], list[Problem]] = defaultdict(list)
        for problem in self.problems:
            self._by_stem[problem.stem].append(problem)
            self._by_number[problem.place.level, problem.place.id].append(problem)

    @property
    def has_suites(self) -> bool:
        return bool(self._of_suites)

    def at(self, file: Path) -> Problem | None:
        if file in self._of_suites:
            return self._of_suites[file]
        return next((p for p in self._by_stem.get(file.stem, ()) if p.path.resolve() == file.resolve()), None)

    def named_by(self, folder: Path) -> list[Problem]:
        """The problems that a folder of solutions may be for."""
        return _narrowed(self._by_stem.get(folder.name, []), folder.parent.parts)

    def nearest(self, stem: str, form: str, solution: Path) -> list[Problem]:
        """Of a suite's problems with this name, those that lie closest to the solution, or are for its card."""

        def closeness(file: Path) -> tuple[int, bool]:
            card = file.parent.parent.name.removeprefix("problems-")  # as in KernelBench-Hard's runs/h100/
            return len(os.path.commonpath([file, solution])), card in solution.parts

        if len(named := [problem for problem in self._by_stem.get(stem, ()) if problem.form == form]) < 2:
            return named
        scores = {file: closeness(file) for file, problem in self._of_suites.items() if problem in named}
        return list(dict.fromkeys(self._of_suites[file] for file in scores if scores[file] == max(scores.values())))

    def numbered(self, level: int, number: int, hints: Sequence[str]) -> list[Problem]:
        """`hints` are words, such as a path's parts, of which the last that names a variant counts."""
        return _narrowed(self._by_number.get((level, number)) or self._by_number.get((None, number), []), hints)


def read_problem(file: Path) -> Source:
    """A problem's own file, in any form. A fault goes into the Source."""
    found = problems_under(Path(os.path.abspath(file))) if os.path.isfile(file) else []
    return found[0].read() if found else with_data_version(Reader().read(file))


def listing(folder: Path) -> tuple[list[Path], list[Path]]:
    """A folder's Python files and subfolders, without those whose names start with `_` or `.`."""
    try:
        with os.scandir(folder) as entries:
            found = sorted((e.name, os.path.isdir(e)) for e in entries if not e.name.startswith(("_", ".")))
    except (FileNotFoundError, NotADirectoryError):
        return [], []
    except OSError as error:
        raise UsageError(f"Cannot list {folder}: {error.strerror}. Make it readable, or move it away.") from None
    files = [folder / name for name, is_folder in found if not is_folder and name.endswith(".py")]
    return files, [folder / name for name, is_folder in found if is_folder]


def benchmark_in(folder: Path) -> Path | None:
    """The folder of levels: `folder` itself, or a checkout's `KernelBench`."""
    for candidate in (folder, folder / "KernelBench"):
        if os.access(candidate, os.R_OK) and any(level_of(sub.name) is not None for sub in listing(candidate)[1]):
            return candidate
    return None


def _contents(root: Path) -> dict[Path, str | None]:
    if os.path.isfile(root):
        if root.suffix.lower() in dataset.SUFFIXES:
            return dict(dataset.read_problems([root]))
        if root.suffix != ".py":
            raise UsageError(f"{root} holds no problems. Give a folder, or a data set as .parquet or .jsonl.")
        return {root: None}
    files, _ = listing(root)
    levels = [root] if level_of(root.name) is not None else []
    if benchmark := benchmark_in(root):
        files = files if benchmark == root else []
        levels = [folder for folder in listing(benchmark)[1] if level_of(folder.name) is not None]
    for level in levels:
        files += [file for folder in (level, *listing(level)[1]) for file in listing(folder)[0]]
    if files:
        return dict.fromkeys(files)
    saved = (file for pattern in ("*.parquet", "*.jsonl") for f in (root, root / "data") for file in f.glob(pattern))
    return dict(dataset.read_problems(sorted(file for file in saved if not file.name.startswith("."))))


def _beside_suites(root: Path) -> dict[Path, str | None]:
    """A suite's checkout has scripts too."""
    files = [] if is_problem_folder(root) else listing(root)[0]
    return dict.fromkeys(file for file in files if DEFINES_INPUTS.search(Reader().read(file).text))


def _without_copies(found: list[SuiteProblem], root: Path) -> dict[Path, Problem]:
    """By file. Equal problems of one name are one problem. Where they differ, each is named by its path."""
    by_name, problems = defaultdict[str, list[SuiteProblem]](list), {}
    for one in found:
        by_name[one.name].append(one)
    for name, same in by_name.items():
        contents = [(s.text, s.spec, s.fault) for s in (one.read() for one in same)] if same[1:] else [("", "", "")]
        for one, content in zip(same, contents, strict=True):
            first = same[contents.index(content)]
            own = first.path.parent if is_problem_folder(first.path.parent) else first.path.with_suffix("")
            label = name if len(set(contents)) == 1 else own.relative_to(root).as_posix()
            problems[one.path] = Problem(label, first.path, place_of(first.path), of_a_suite=first)
    return problems


def _named(codes: dict[Path, str | None]) -> list[Problem]:
    problems = [Problem(path.stem, path, place_of(path), code) for path, code in codes.items()]
    for with_level in (False, True):
        counts = Counter(problem.name for problem in problems)
        problems = [p if counts[p.name] == 1 else replace(p, name=_qualified(p, with_level)) for p in problems]
    return problems


def _qualified(problem: Problem, with_level: bool) -> str:
    level = f"level{problem.place.level}" if with_level and problem.place.level is not None else ""
    return "/".join(filter(None, (level, problem.place.variant, problem.path.stem)))


def _order(problem: Problem) -> tuple[int, str, int, str]:
    return problem.place.level or 0, problem.place.variant, problem.place.id or 0, problem.name


def _narrowed(problems: list[Problem], hints: Sequence[str]) -> list[Problem]:
    if len(problems) < 2:
        return problems
    for hint in reversed(hints):
        level = level_of(hint)
        fitting = [p for p in problems if p.place.variant == hint or (level is not None and p.place.level == level)]
        problems = fitting or problems
    return [p for p in problems if p.place.variant in _DEFAULT_VARIANTS] or problems
