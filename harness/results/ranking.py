"""Which results may be compared, and in what order they stand."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise
from math import isclose
from statistics import median_low
from typing import Any, Generic

from harness.record import Speedup, Time, Verdict
from harness.record.means import overall, overall_time
from harness.results.excerpt import R, Result, timed_at
from harness.results.keys import Conditions, current_versions, key_of, measured_alike
from harness.settings import Settings

_DIGITS = re.compile(r"([0-9]+)")
_VERDICT_ORDER = {verdict: place for place, verdict in enumerate(Verdict)}


@dataclass(frozen=True)
class Entry(Generic[R]):
    record: R
    score: Speedup | None  # None, like the rank, unless it was accepted and timed
    rank: int | None
    tied: bool
    eager_scale: float = 1.0  # `score` over the record's own: the table's eager time over the one that it met


@dataclass(frozen=True)
class Board(Generic[R]):
    """The solutions of one version of one problem, measured alike on one card, best first."""

    problem: str
    problem_hash: str
    device: str
    card: str
    settings: Settings
    format: int
    outdated: bool  # the problem's newest result is of another version
    entries: tuple[Entry[R], ...]

    @property
    def conditions(self) -> Conditions:
        return Conditions(self.device, self.card, self.settings, self.format)

    @property
    def is_on_one_eager_time(self) -> bool:
        """Whether some row's `score` is not the speedup that it was measured at."""
        return any(entry.eager_scale != 1 for entry in self.entries)

    @property
    def audit(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(finding for entry in self.entries for finding in entry.record.audit))


def score(record: Result) -> Speedup | None:
    """Its speedup by the clock that ranks, over train and eval. None for a rejected solution."""
    return overall(record.speedups) if record.verdict.accepted else None


def time_of(record: Result) -> Time | None:
    """The time that goes with `score`."""
    return overall_time(record.times) if record.verdict.accepted else None


def ranked_by(record: R, rank: str) -> R:  # type: ignore[misc]
    """As if it had been run with that `--rank`, for scoring. Its times are by the other clock, and are left out."""
    if rank == record.settings.rank:
        return record
    changes: dict[str, Any] = {"settings": replace(record.settings, rank=rank)}
    if record.device == "cuda":
        changes |= {"speedups": record.wall_speedups | (record.gpu_speedups if rank == "gpu" else {}), "times": {}}
    return replace(record, **changes)


def ahead(first: Speedup, second: Speedup) -> bool:
    """Whether the intervals show that `first` is the faster."""
    return first.low > second.high


@lru_cache(maxsize=1 << 16)
def natural(name: str) -> tuple[str, str]:
    """A key that sorts `2_relu` before `10_relu`."""
    return _DIGITS.sub(lambda digits: digits[0].zfill(24), name), name


def boards(records: Iterable[R]) -> list[Board[R]]:
    """GPUs before CPUs, then by card, format and problem, with a problem's older versions after its current one."""
    records = list(records)
    current = current_versions(records)
    groups: dict[tuple[str, str, Conditions], list[R]] = defaultdict(list)
    for conditions, alike in measured_alike(records).items():
        for record in alike:
            groups[record.problem, record.problem_hash, conditions].append(record)
    found = [
        Board(problem, version, *conditions, version != current[problem], in_order(group))
        for (problem, version, conditions), group in groups.items()
    ]
    return sorted(found, key=lambda b: (b.device != "cuda", b.card, -b.format, natural(b.problem), b.outdated))


def unplaced(record: R) -> Entry[R]:  # type: ignore[misc]
    """Outside any table."""
    return Entry(record, score(record), None, False)


def entries_of(ranked: Sequence[Board[Result]], records: Iterable[R]) -> list[Entry[R]]:
    """Each of `records` with its place in `ranked`, which may hold excerpts of them."""
    places = {(key_of(e.record), e.record.created): e for board in reversed(ranked) for e in board.entries}
    found = ((record, places.get((key_of(record), record.created))) for record in records)
    return [Entry(one, e.score, e.rank, e.tied, e.eager_scale) if e else unplaced(one) for one, e in found]


@dataclass(frozen=True)
class _Timed(Generic[R]):
    """A row, against the eager time that it shares with the rows that were timed at the same shapes."""

    record: R
    shapes: str
    own: Speedup  # as it was measured
    scale: float  # the shared eager time over the one that it met
    speed: Speedup  # the shared eager time over its own time, with the interval of that time alone

    @property
    def scaled(self) -> Speedup:
        return Speedup(self.own.value * self.scale, self.own.low * self.scale, self.own.high * self.scale)

    def is_ahead_of(self, other: "_Timed[R]") -> bool:
        """Between times, eager's error cancels. Rows of different shapes can only be compared through eager."""
        return ahead(self.speed, other.speed) if self.shapes == other.shapes else ahead(self.scaled, other.scaled)


def in_order(records: Iterable[R]) -> tuple[Entry[R], ...]:
    """By time, since each run times eager anew.

    Where the rows' own speedups would contradict that order, all are put on one eager time.
    """
    ordered = sorted(records, key=lambda record: (_VERDICT_ORDER[record.verdict], natural(record.solution)))
    timed = sorted(_on_one_eager_time(ordered), key=lambda row: -row.speed.value)
    is_contradicted = any(first.own.value < second.own.value for first, second in pairwise(timed))
    entries: list[Entry[R]] = []
    for group in _ties(sorted(timed, key=lambda row: _VERDICT_ORDER[row.record.verdict])):
        rank, tied = len(entries) + 1, len(group) > 1
        entries += [
            Entry(row.record, row.scaled, rank, tied, row.scale)
            if is_contradicted
            else Entry(row.record, row.own, rank, tied)
            for row in group
        ]
    ranked = {id(row.record) for row in timed}
    return (*entries, *(Entry(record, None, None, False) for record in ordered if id(record) not in ranked))


def _ties(rows: Sequence[_Timed[R]]) -> list[list[_Timed[R]]]:
    """Overlap is not transitive, so a row joins the group above it only if none of that group is ahead of it."""
    groups: list[list[_Timed[R]]] = []
    surest: dict[str, _Timed[R]] = {}  # of the last group, by their shapes: those with the highest lower bound
    for row in rows:
        if not groups or any(
            one.record.verdict != row.record.verdict or one.is_ahead_of(row) for one in surest.values()
        ):
            groups.append([])
            surest = {}
        groups[-1].append(row)
        surest[row.shapes] = max(surest.get(row.shapes, row), row, key=lambda one: one.speed.low)
    return groups


def _on_one_eager_time(records: Sequence[R]) -> list[_Timed[R]]:
    """That time is the median of the rows' own, so the rows of the largest run usually keep their figures."""
    rows = [(record, timed_at(record), own, time_of(record)) for record in records if (own := score(record))]
    eager_us: dict[str, list[float]] = defaultdict(list)
    for _, shapes, own, time in rows:
        eager_us[shapes] += [own.value * time.value_us] if time else []
    shared_us = {shapes: median_low(times_us) for shapes, times_us in eager_us.items() if times_us}
    found = []
    for record, shapes, own, time in rows:
        if time is None or min(own.value, time.low_us) <= 0:
            found.append(_Timed(record, "", own, 1.0, own))
            continue
        speed = Speedup(*(shared_us[shapes] / time_us for time_us in (time.value_us, time.high_us, time.low_us)))
        scale = speed.value / own.value
        found.append(_Timed(record, shapes, own, 1.0 if isclose(scale, 1) else scale, speed))
    return found
