"""Where this harness's verdicts differ from KernelBench's, or from those of a problem's own suite."""

from collections.abc import Sequence
from dataclasses import dataclass

from harness.record import KERNELBENCH, KernelBenchVerdict, Verdict
from harness.results.excerpt import Result
from harness.results.kernelbench.recorded import Recorded
from harness.results.kernelbench.runs import Run


@dataclass(frozen=True)
class Change:
    problem: str
    solution: str
    kind: str  # "now_rejected", "now_accepted" or "now_fragile", which still counts as correct
    verdict: Verdict
    reason: str
    recorded: KernelBenchVerdict | None  # in the user's eval_results.json
    kernelbench: KernelBenchVerdict | None  # by the suite's rule, applied in the same evaluation as `verdict`


@dataclass(frozen=True)
class Comparison:
    unchanged: int
    changes: tuple[Change, ...]
    unscored: int  # samples whose verdict here says nothing about them
    not_run: int  # entries of the file that have no record
    not_recorded: int  # records that have no entry in the file
    suite: str = KERNELBENCH


def against_recorded(run: Run[Result], entries: Sequence[Recorded]) -> Comparison:
    recorded = {(entry.problem_id, entry.sample_id): entry for entry in entries}
    pairs = [
        (record, KernelBenchVerdict(entry.correct, entry.reason))
        for sample, record in run.samples.items()
        if (entry := recorded.get((sample.problem_id, sample.sample_id)))
    ]
    scored = [(record, theirs) for record, theirs in pairs if record.verdict.scored]
    changes = tuple(filter(None, (_change(record, theirs.correct, theirs) for record, theirs in scored)))
    return Comparison(
        unchanged=len(scored) - len(changes),
        changes=changes,
        unscored=len(pairs) - len(scored),
        not_run=len(recorded) - len(pairs),
        not_recorded=len(run.samples) - len(pairs),
    )


def against_the_rule(records: Sequence[Result]) -> Comparison | None:
    """None unless the records were made with their suite's rule beside ours."""
    ruled = [(record, record.kernelbench.correct) for record in records if record.kernelbench and record.verdict.scored]
    changes = tuple(filter(None, (_change(record, passed, None) for record, passed in ruled)))
    suites = {record.kernelbench.suite for record, _ in ruled if record.kernelbench}
    suite = "each suite" if len(suites) > 1 else "".join(suites)
    return Comparison(len(ruled) - len(changes), changes, 0, 0, 0, suite) if ruled else None


def _change(record: Result, passed: bool, recorded: KernelBenchVerdict | None) -> Change | None:
    if passed != record.verdict.accepted:
        kind = "now_rejected" if passed else "now_accepted"
    elif record.verdict is Verdict.FRAGILE:
        kind = "now_fragile"
    else:
        return None
    reason = record.reason or "Passes every trial, on the problem's own inputs and under stress."
    return Change(record.problem, record.solution, kind, record.verdict, reason, recorded, record.kernelbench)
