"""How one result differs from another."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial

from harness.plain import TextEnum
from harness.record import Record, Speedup, Verdict
from harness.record.means import overall
from harness.results.excerpt import timed_at
from harness.results.keys import by_age, conditions_of, key_of
from harness.results.ranking import score

_EAGER_DRIFT = 1.1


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
    """Speeds are compared as a table orders them: by time, or by speedup if they were timed at different shapes.

    One is faster only if it leads by more than `margin`, a fraction, with the intervals at their least favourable.
    """
    if reason := _why_not_comparable(before, after):
        return Change(before, after, Outcome.NOT_COMPARABLE, reason)
    if step := _verdict_rank(after) - _verdict_rank(before):
        outcome = Outcome.BETTER_VERDICT if step > 0 else Outcome.WORSE_VERDICT
        return Change(before, after, outcome, f"{before.verdict}, now {after.verdict}")
    if not after.verdict.accepted:
        return Change(before, after, Outcome.BOTH_FAIL, f"{before.verdict}, now {after.verdict}")
    ratios, old, new = _ratios(before, after), score(before), score(after)
    if not (old and new and (ratio := overall(ratios))):
        return Change(before, after, Outcome.NOT_COMPARABLE, "they were not both timed")
    faster, slower = ratio.low > 1 + margin, ratio.high < 1 / (1 + margin)
    outcome = Outcome.FASTER if faster else Outcome.SLOWER if slower else Outcome.TOO_CLOSE
    has_drifted = not 1 / _EAGER_DRIFT < ratio.value * old.value / new.value < _EAGER_DRIFT
    reason = "eager's own time moved by over 10% between the two, so the machine may have too"
    return Change(before, after, outcome, reason * (has_drifted and outcome != Outcome.TOO_CLOSE), ratio, ratios)


def _ratios(before: Record, after: Record) -> dict[str, Speedup]:
    if before.times and after.times and timed_at(before) == timed_at(after):
        return {
            mode: Speedup(old.value_us / new.value_us, old.low_us / new.high_us, old.high_us / new.low_us)
            for mode, new in after.times.items()
            if (old := before.times.get(mode)) and new.low_us > 0
        }
    return {
        mode: Speedup(second.value / first.value, second.low / first.high, second.high / first.low)
        for mode, second in after.speedups.items()
        if (first := before.speedups.get(mode)) and first.low > 0
    }


def changes(before: Iterable[Record], after: Iterable[Record], margin: float = 0.0) -> list[Change]:
    """Pairs each solution's newest result in `after` with its result in `before`, measured alike if it has one.

    Samples are paired by name, so that two runs can be compared, unless a folder holds several runs under those names.
    """
    before, after = by_age(before), by_age(after)
    has_runs = any(len({one.row for one in side}) < len(set(map(key_of, side))) for side in (before, after))
    earlier = defaultdict(list)
    for record in before:
        earlier[key_of(record) if has_runs else record.row].append(record)
    later = {key_of(record) if has_runs else record.row: record for record in after}
    found = []
    for key in sorted(earlier.keys() | later.keys()):
        new = later.get(key)
        old = max(reversed(earlier[key]), key=partial(_likeness, new), default=None)
        if old and new:
            found.append(change(old, new, margin))
        else:
            found.append(Change(old, new, Outcome.ADDED if new else Outcome.REMOVED))
    return found


def _likeness(new: Record | None, old: Record) -> tuple[bool, ...]:
    return (old.card == new.card, conditions_of(old) == conditions_of(new)) if new else ()


def _why_not_comparable(before: Record, after: Record) -> str:
    if (before.device, before.card) != (after.device, after.card):
        return f"they ran on different cards ({before.card} and {after.card})"
    if before.problem_hash != after.problem_hash:
        return f"they solve different {'versions of the problem' if before.problem == after.problem else 'problems'}"
    if before.format != after.format:
        return "one is from 0.2.0 or earlier, which timed by another method. Judge it again"
    if before.settings.comparison_key() != after.settings.comparison_key():
        return "they ran with different settings, such as the mode, the precision, the sizes or --rank"
    return next((f"one is {record.verdict}" for record in (before, after) if not record.verdict.scored), "")


def _verdict_rank(record: Record) -> int:
    return {Verdict.CORRECT: 2, Verdict.FRAGILE: 1}.get(record.verdict, 0)
