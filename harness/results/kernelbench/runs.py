"""Groups records as KernelBench scores them: one level of one run of generated samples."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path, PurePath
from typing import Generic

from harness.errors import UsageError
from harness.results.excerpt import R, Result
from harness.results.ranking import comparison_key, natural
from harness.results.store import is_partial, newest
from harness.settings import Settings
from harness.sources.naming import Place, Sample, place_of, sample_of
from harness.sources.problems import Catalog


@dataclass(frozen=True)
class Run(Generic[R]):
    """Its samples were all measured alike: one card, one comparison key, one version of each problem."""

    name: str  # of the folder that holds the samples
    level: int
    variant: str
    samples: Mapping[Sample, R]
    problems: dict[int, str]  # file names by id: the level's, except those whose samples were measured otherwise
    level_found: bool  # False where the benchmark is gone, so `problems` has only those with a sample
    firsts_measured_otherwise: frozenset[int] = (
        frozenset()
    )  # of `problems`, those whose sample 0 alone was measured otherwise

    @property
    def label(self) -> str:
        return "_".join(filter(None, (self.name.replace("/", "_"), self.variant, f"level{self.level}")))

    @cached_property
    def first_samples(self) -> Sequence[R]:
        return [record for sample, record in self.samples.items() if sample.sample_id == 0]

    @property
    def is_partial(self) -> bool:
        return is_partial(next(iter(self.samples.values())))

    @cached_property
    def created(self) -> str:
        return max(record.created for record in self.samples.values())


def runs_in(records: Iterable[R], benchmark: Path | None = None) -> list[Run[R]]:
    """`benchmark` lists each level's problems; by default that is where the records say they came from."""
    groups: dict[tuple[str, int, str], dict[Sample, R]] = defaultdict(dict)
    for record in sorted(records, key=lambda record: record.created):
        sample = sample_of(record.solution)
        if sample and _place(record.problem).id == sample.problem_id:
            groups[run_name(record), sample.level, _place(record.problem_path).variant][sample] = record
    levels = lru_cache(
        _problems_of_level
    )  # the runs of several models share a benchmark, which may be a large data set
    runs = []
    for name, level, variant in sorted(groups, key=lambda key: (natural(key[0]), key[1:])):
        samples = groups[name, level, variant]
        listed = levels((benchmark,) if benchmark else _problem_folders(samples.values()), level, variant)
        runs += _runs(name, level, variant, samples, listed)
    return runs


def run_name(sample: Result) -> str:
    """The folder that holds a sample, from the solutions folder down."""
    return sample.solution.rpartition("/")[0] or os.path.basename(os.path.dirname(sample.solution_path))


def measured_alike(records: Iterable[R]) -> list[list[R]]:
    """The newest record of each solution, by card and comparison key, without those of a problem's older versions."""
    latest = sorted(newest(records), key=lambda record: record.created)
    current = {record.problem: record.problem_hash for record in latest}
    groups: dict[tuple[str, str, Settings], list[R]] = defaultdict(list)
    for record in latest:
        if record.problem_hash == current[record.problem]:
            groups[record.device, record.card, comparison_key(record.settings)].append(record)
    return list(groups.values())


@lru_cache(maxsize=4096)
def _place(path: str) -> Place:
    return place_of(PurePath(path))


def _runs(name: str, level: int, variant: str, samples: dict[Sample, R], listed: dict[int, str]) -> list[Run[R]]:
    ordered = sorted(samples.items(), key=lambda pair: (pair[0].problem_id, pair[0].sample_id))
    with_a_sample = {sample.problem_id for sample in samples}
    without = {number: file for number, file in listed.items() if number not in with_a_sample}
    runs = []
    for group in measured_alike(samples.values()):
        solutions = {record.solution for record in group}
        kept = {sample: record for sample, record in ordered if record.solution in solutions}
        files = {sample.problem_id: f"{os.path.basename(record.problem)}.py" for sample, record in kept.items()}
        elsewhere = frozenset(s.problem_id for s in samples if not s.sample_id and s not in kept) & files.keys()
        problems = dict(sorted((without | files).items()))
        runs.append(Run(name, level, variant, kept, problems, bool(listed), frozenset(elsewhere)))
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
