"""Groups a folder's records into what gets a row of the score table: a run, a model, or all the solutions."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import dataclass, replace
from functools import cached_property

from harness.results.constant_answers import ProblemId, constant_problems, id_of
from harness.results.excerpt import Result
from harness.results.kernelbench.runs import Run
from harness.results.keys import Conditions, current_versions, measured_alike
from harness.results.ranking import natural
from harness.sources.naming import sample_of


@dataclass(frozen=True)
class Entrant:
    """Records that were measured alike, and are scored together."""

    name: str | None  # None for all the solutions that are not KernelBench samples
    conditions: Conditions
    records: Sequence[Result]
    problem_ids: Sequence[ProblemId]  # those without a record included
    run: Run[Result] | None = None
    left_out: Sequence[ProblemId] = ()  # for their constant answers; they are in neither of the two above
    left_out_records: Sequence[Result] = ()

    @property
    def level(self) -> int | None:
        return self.run.level if self.run else None

    @property
    def problems(self) -> int:
        return len(self.problem_ids)

    @cached_property
    def headline(self) -> Sequence[Result]:
        """A run is scored by its samples 0, as KernelBench does it; anything else by each problem's best solution."""
        return [one for one in self.records if not ((sample := sample_of(one.solution)) and sample.sample_id)]

    @property
    def headline_problems(self) -> int:
        """A sample 0 that was only checked, or judged on another card, is no miss."""
        elsewhere = set(map(self.run.id_of, self.run.firsts_measured_otherwise)) if self.run else ()
        return sum(problem not in elsewhere for problem in self.problem_ids)

    @property
    def is_partial(self) -> bool:
        return self.conditions.settings.check_only or self.conditions.settings.only_sizes

    def without(self, constant: Set[ProblemId]) -> "Entrant":
        return replace(
            self,
            records=[record for record in self.records if id_of(record) not in constant],
            problem_ids=[problem for problem in self.problem_ids if problem not in constant],
            left_out=[problem for problem in self.problem_ids if problem in constant],
            left_out_records=[record for record in self.records if id_of(record) in constant],
        )


def constant_among(entrants: Iterable[Entrant]) -> frozenset[ProblemId]:
    """The problems to leave out of every row, also of one that has no sample for them."""
    return constant_problems(record for entrant in entrants for record in entrant.records)


def of_run(run: Run[Result]) -> Entrant:
    return Entrant(run.name, run.conditions, list(run.samples.values()), list(map(run.id_of, run.problems)), run)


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
        problems = {record.problem: id_of(record) for record in group}
        yield Entrant(None, conditions, group, list(problems.values()))
        for name, own in _models(group).items() if by_name else ():
            measured_otherwise = (problems.keys() & tried[name]) - {record.problem for record in own}
            yield Entrant(name, conditions, own, [problems[one] for one in problems.keys() - measured_otherwise])


def _models(records: Sequence[Result]) -> dict[str, list[Result]]:
    """In `solutions/<problem>/<model>.py`, a model is a name that several problems share. It takes two to compare."""
    by_name = defaultdict(list)
    for record in records:
        by_name[record.solution].append(record)
    shared = sorted((name for name, own in by_name.items() if len(own) > 1), key=natural)
    return {name: by_name[name] for name in shared} if len(shared) > 1 else {}
