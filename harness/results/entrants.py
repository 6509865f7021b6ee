"""Groups a folder's records into what gets a row of the score table: a run, a model, or all the solutions."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from harness.results.excerpt import Result
from harness.results.kernelbench.runs import Run
from harness.results.keys import Conditions, current_versions, measured_alike
from harness.results.ranking import natural
from harness.results.store import is_partial
from harness.sources.naming import sample_of


@dataclass(frozen=True)
class Entrant:
    """Records that were measured alike, and are scored together."""

    name: str | None  # None for all the solutions that are not KernelBench samples
    conditions: Conditions
    records: Sequence[Result]
    problems: int  # those without a record included
    run: Run[Result] | None = None

    @property
    def level(self) -> int | None:
        return self.run.level if self.run else None

    @property
    def headline(self) -> Sequence[Result]:
        """A run is scored by its samples 0, as KernelBench does it; anything else by each problem's best solution."""
        return self.run.first_samples if self.run else self.records

    @property
    def headline_problems(self) -> int:
        """A sample 0 that was only checked, or judged on another card, is no miss."""
        return self.problems - len(self.run.firsts_measured_otherwise if self.run else ())

    @property
    def is_partial(self) -> bool:
        return is_partial(self.records[0])


def of_run(run: Run[Result]) -> Entrant:
    return Entrant(run.name, run.conditions, list(run.samples.values()), len(run.problems), run)


def of_solutions(records: Sequence[Result], *, by_name: bool) -> Iterator[Entrant]:
    """Of the records that are not KernelBench samples. With `by_name`, each model among them follows the whole."""
    others = [record for record in records if not sample_of(record.solution)]
    tried = defaultdict(set)
    for record in others:
        tried[record.solution].add(record.problem)
    versions = current_versions(others)
    for conditions, alike in measured_alike(others).items():
        if not (group := [record for record in alike if record.problem_hash == versions[record.problem]]):
            continue
        problems = {record.problem for record in group}
        yield Entrant(None, conditions, group, len(problems))
        for name, own in _models(group).items() if by_name else ():
            measured_otherwise = (problems & tried[name]) - {record.problem for record in own}
            yield Entrant(name, conditions, own, len(problems) - len(measured_otherwise))


def _models(records: Sequence[Result]) -> dict[str, list[Result]]:
    """In `solutions/<problem>/<model>.py`, a model is a name that several problems share. It takes two to compare."""
    by_name = defaultdict(list)
    for record in records:
        by_name[record.solution].append(record)
    shared = sorted((name for name, own in by_name.items() if len(own) > 1), key=natural)
    return {name: by_name[name] for name in shared} if len(shared) > 1 else {}
