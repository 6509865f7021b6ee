"""Groups records as KernelBench scores them: one level of one run of generated samples."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path, PurePath
from typing import Generic

from harness.errors import UsageError
from harness.results.constant_answers import ProblemId
from harness.results.excerpt import R, Result
from harness.results.keys import Conditions, current_versions, key_of, measured_alike
from harness.results.ranking import natural
from harness.results.store import is_partial
from harness.sources.naming import Place, Sample, place_of, sample_of
from harness.sources.problems import Catalog


@dataclass(frozen=True)
class Run(Generic[R]):
    """Its samples were all measured alike: the same conditions, and one version of each problem."""

    name: str  # of the folder that holds the samples
    level: int
    variant: str
    conditions: Conditions
    samples: Mapping[Sample, R]
    problems: dict[int, str]  # file names by id: the level's, except those whose samples were measured otherwise
    level_found: bool  # False where the benchmark is gone, so `problems` has only those with a sample
    firsts_measured_otherwise: frozenset[int] = (
        frozenset()
    )  # of `problems`, those whose sample 0 alone was measured otherwise

    @property
    def label(self) -> str:
        return "_".join(filter(None, (self.name.replace("/", "_"), self.variant, f"level{self.level}")))

    def id_of(self, number: int) -> ProblemId:
        """Of one of its `problems`."""
        return ProblemId(self.level, self.variant, self.problems[number].removesuffix(".py"))

    @property
    def is_partial(self) -> bool:
        return is_partial(next(iter(self.samples.values())))

    @cached_property
    def created(self) -> str:
        return max(record.created for record in self.samples.values())


def runs_in(records: Iterable[R], benchmark: Path | None = None) -> list[Run[R]]:
    """`benchmark` lists each level's problems; by default that is where the records say they came from."""
    groups: dict[tuple[str, int, str], dict[Conditions, dict[Sample, R]]] = defaultdict(lambda: defaultdict(dict))
    for conditions, alike in measured_alike(record for record in records if sample_of(record.solution)).items():
        for record in alike:
            if (sample := sample_of(record.solution)) and _place(record.problem).id == sample.problem_id:
                variant = _place(record.problem_path).variant
                groups[key_of(record).run, sample.level, variant][conditions][sample] = record
    levels = lru_cache(_problems_of_level)  # the runs of several models share a benchmark, which may be large
    runs = []
    for name, level, variant in sorted(groups, key=lambda key: (natural(key[0]), key[1:])):
        own = groups[name, level, variant]
        folders = (benchmark,) if benchmark else _problem_folders(r for alike in own.values() for r in alike.values())
        runs += _runs(name, level, variant, own, levels(folders, level, variant))
    return runs


@lru_cache(maxsize=4096)
def _place(path: str) -> Place:
    return place_of(PurePath(path))


def _runs(
    name: str, level: int, variant: str, groups: Mapping[Conditions, Mapping[Sample, R]], listed: dict[int, str]
) -> list[Run[R]]:
    samples = {sample for group in groups.values() for sample in group}
    with_a_sample = {sample.problem_id for sample in samples}
    without = {number: file for number, file in listed.items() if number not in with_a_sample}
    versions = current_versions(record for group in groups.values() for record in group.values())
    runs = []
    for conditions, group in groups.items():
        ordered = sorted(group.items(), key=lambda pair: (pair[0].problem_id, pair[0].sample_id))
        if kept := {sample: record for sample, record in ordered if record.problem_hash == versions[record.problem]}:
            files = {sample.problem_id: f"{os.path.basename(record.problem)}.py" for sample, record in kept.items()}
            elsewhere = frozenset(s.problem_id for s in samples if not s.sample_id and s not in kept) & files.keys()
            problems = dict(sorted((without | files).items()))
            runs.append(Run(name, level, variant, conditions, kept, problems, bool(listed), frozenset(elsewhere)))
    return sorted(runs, key=lambda run: run.created)


def _problem_folders(records: Iterable[Result]) -> tuple[Path, ...]:
    """The folders or data sets that hold the problems, newest first."""
    by_age = sorted(records, key=lambda record: record.created, reverse=True)
    paths = dict.fromkeys(record.problem_path for record in by_age if record.problem_path)
    folders = map(Path, dict.fromkeys(map(os.path.dirname, paths)))
    return tuple(folder.parent if os.path.isfile(folder.parent) else folder for folder in folders)


def _problems_of_level(roots: Sequence[Path], level: int, variant: str) -> dict[int, str]:
    for root in roots:
        try:
            problems = Catalog(root.absolute()).problems
        except UsageError:
            continue
        wanted = [p for p in problems if p.place.level in (level, None) and p.place.variant == variant]
        if files := {p.place.id: p.path.name for p in wanted if p.place.id is not None}:
            return files
    return {}
