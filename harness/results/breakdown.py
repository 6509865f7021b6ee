"""What `score` says of one run beside its row: the verdicts, other ways to count, and where KernelBench differs."""

from collections.abc import Sequence
from dataclasses import dataclass

from harness.results.entrants import Entrant
from harness.results.kernelbench.differences import Comparison, against_recorded, against_the_rule
from harness.results.kernelbench.recorded import Recorded
from harness.results.kernelbench.summary import Summary, summarise


@dataclass(frozen=True)
class Breakdown:
    results: str  # the folder's name
    run: str | None  # None for solutions that are not KernelBench samples
    level: int | None
    variant: str
    venue: str
    level_found: bool
    problems_with_a_record: int
    summary: Summary
    against: Comparison | None
    kernelbench_rule: Comparison | None


def breakdown(
    results: str, entrant: Entrant, venue: str, ps: Sequence[float], recorded: Sequence[Recorded] | None
) -> Breakdown:
    run = entrant.run
    return Breakdown(
        results=results,
        run=entrant.name,
        level=entrant.level,
        variant=run.variant if run else "",
        venue=venue,
        level_found=bool(run and run.level_found),
        problems_with_a_record=len({record.problem for record in entrant.records}),
        summary=summarise(entrant, ps),
        against=against_recorded(run, recorded) if run and recorded is not None else None,
        kernelbench_rule=against_the_rule([*entrant.records, *entrant.left_out_records]),
    )
