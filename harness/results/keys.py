"""What identifies a result. A newer result replaces an older one only where all of this agrees."""

import os
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from harness.job import Job
from harness.results.excerpt import R, Result
from harness.settings import Settings
from harness.sources.naming import sample_of


class SolutionKey(NamedTuple):
    problem: str
    run: str  # empty unless it is a KernelBench sample
    name: str  # without the run


class Conditions(NamedTuple):
    """Results are ranked and scored together only under the same conditions."""

    device: str
    card: str
    settings: Settings
    format: int  # each has its own method of timing


def conditions_of(result: Result) -> Conditions:
    return Conditions(result.device, result.card, _parts_of(result.settings)[0], result.format)


def run_name(solution: str, path: str) -> str:
    """Of a KernelBench sample, the folders in its name, or else its file's folder. Empty for any other solution."""
    return (solution.rpartition("/")[0] or os.path.basename(os.path.dirname(path))) if sample_of(solution) else ""


@lru_cache(maxsize=1 << 16)
def _key(problem: str, solution: str, path: str) -> SolutionKey:
    run = run_name(solution, path)
    return SolutionKey(problem, run, solution.removeprefix(f"{run}/") if run else solution)


def key_of(result: Result) -> SolutionKey:
    return _key(result.problem, result.solution, result.solution_path)


def key_of_job(job: Job) -> SolutionKey:
    return _key(job.problem.name, job.solution.name, job.solution.path)


def by_age(records: Iterable[R]) -> tuple[R, ...]:
    return tuple(sorted(records, key=lambda record: record.created))


def newest(records: Iterable[R]) -> list[R]:
    """One record for each solution, whatever the card and the settings: the rows of the CSV."""
    return list({key_of(record): record for record in by_age(records)}.values())


def current_versions(records: Iterable[Result]) -> dict[str, str]:
    """For each problem, the hash in its newest record."""
    return {record.problem: record.problem_hash for record in by_age(records)}


def measured_alike(records: Iterable[R]) -> dict[Conditions, list[R]]:
    """Under each set of conditions, the newest record of each solution.

    Most settings outside `Settings.comparison_key`, such as a timeout, rarely change a verdict. So they divide a run's
    results only where they did: where one text got two verdicts. A solution that was not judged under both is in both.
    """
    runs: dict[tuple[Conditions, str], dict[SolutionKey, list[R]]] = defaultdict(lambda: defaultdict(list))
    for record in by_age(records):
        conditions, key = conditions_of(record), key_of(record)
        runs[conditions, key.run][key].append(record)
    groups: dict[Conditions, list[R]] = defaultdict(list)
    for (conditions, _), histories in runs.items():
        latest = [(history[-1], _by_settings(history)) for history in histories.values()]
        disputed = (own for _, own in latest if len({record.verdict for record in own.values()}) > 1)
        if variants := dict.fromkeys(settings for own in disputed for settings in own):
            for settings in variants:
                groups[conditions._replace(settings=settings)] += [own.get(settings, last) for last, own in latest]
        else:
            groups[conditions] += [last for last, _ in latest]
    return groups


def _by_settings(history: list[R]) -> dict[Settings, R]:
    """Of one solution's records, oldest first, those of its latest text and its problem's."""
    texts = history[-1].solution_hash, history[-1].problem_hash
    return {_parts_of(one.settings)[1]: one for one in history if (one.solution_hash, one.problem_hash) == texts}


@lru_cache(maxsize=1024)  # thousands of records share their settings
def _parts_of(settings: Settings) -> tuple[Settings, Settings]:
    return settings.comparison_key(), settings.for_verdict()
