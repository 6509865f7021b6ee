"""How one result differs from another."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from harness.plain import TextEnum
from harness.record import Record, Speedup, Verdict
from harness.results.ranking import overall, ranked_speedups, score


class Outcome(TextEnum):
    FASTER = "faster"
    SLOWER = "slower"
    TOO_CLOSE = "too_close"
    BETTER_VERDICT = "better_verdict"
    WORSE_VERDICT = "worse_verdict"
    BOTH_FAIL = "both_fail"
    ADDED = "added"
    REMOVED = "removed"
    NOT_COMPARABLE = "not_comparable"

    @property
    def regression(self) -> bool:
        return self in (Outcome.SLOWER, Outcome.WORSE_VERDICT)

    @property
    def conclusive(self) -> bool:
        return self.regression or self in (Outcome.FASTER, Outcome.TOO_CLOSE, Outcome.BETTER_VERDICT)


@dataclass(frozen=True)
class Change:
    before: Record | None
    after: Record | None
    outcome: Outcome
    reason: str = ""
    ratio: Speedup | None = None  # the speed after over the speed before
    ratios: dict[str, Speedup] = field(default_factory=dict)  # by mode


def change(before: Record, after: Record, margin: float = 0.0) -> Change:
    """Speeds are compared as speedups over eager, which cancels a card's drift between the two runs.

    One is faster only if it leads by more than `margin`, a fraction, with the intervals at their least favourable.
    """
    if reason := _why_not_comparable(before, after):
        return Change(before, after, Outcome.NOT_COMPARABLE, reason)
    if step := _verdict_rank(after) - _verdict_rank(before):
        outcome = Outcome.BETTER_VERDICT if step > 0 else Outcome.WORSE_VERDICT
        return Change(before, after, outcome, f"{before.verdict}, now {after.verdict}")
    if not after.verdict.accepted:
        return Change(before, after, Outcome.BOTH_FAIL, f"{before.verdict}, now {after.verdict}")
    ratios = {
        mode: Speedup(new.value / old.value, new.low / old.high, new.high / old.low)
        for mode, new in ranked_speedups(after).items()
        if (old := ranked_speedups(before).get(mode)) and old.low > 0
    }
    if not (score(before) and score(after) and (ratio := overall(ratios))):
        return Change(before, after, Outcome.NOT_COMPARABLE, "they were not both timed")
    faster, slower = ratio.low > 1 + margin, ratio.high < 1 / (1 + margin)
    outcome = Outcome.FASTER if faster else Outcome.SLOWER if slower else Outcome.TOO_CLOSE
    return Change(before, after, outcome, "", ratio, ratios)


def changes(before: Iterable[Record], after: Iterable[Record], margin: float = 0.0) -> list[Change]:
    """Pairs each solution's newest result in `after` with its result in `before`, on the same card if it has one."""
    earlier = defaultdict(list)
    for record in before:
        earlier[record.row].append(record)
    later = {record.row: record for record in sorted(after, key=lambda record: record.created)}
    found = []
    for key in sorted(earlier.keys() | later.keys()):
        new = later.get(key)
        old = max(earlier[key], key=lambda old: (bool(new and old.card == new.card), old.created), default=None)
        if old and new:
            found.append(change(old, new, margin))
        else:
            found.append(Change(old, new, Outcome.ADDED if new else Outcome.REMOVED))
    return found


def _why_not_comparable(before: Record, after: Record) -> str:
    if (before.device, before.card) != (after.device, after.card):
        return f"they ran on different cards ({before.card} and {after.card})"
    if before.problem_hash != after.problem_hash:
        return f"they solve different {'versions of the problem' if before.problem == after.problem else 'problems'}"
    if before.settings.comparison_key() != after.settings.comparison_key():
        return "they ran with different modes, precisions, TF32 settings or sizes"
    return next((f"one is {record.verdict}" for record in (before, after) if not record.verdict.scored), "")


def _verdict_rank(record: Record) -> int:
    return {Verdict.CORRECT: 2, Verdict.FRAGILE: 1}.get(record.verdict, 0)
