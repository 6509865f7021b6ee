"""Which results may be compared, and in what order they stand."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from typing import Generic

from harness.record import Speedup, Verdict
from harness.results.excerpt import R, Result
from harness.results.keys import Conditions, current_versions, measured_alike
from harness.settings import Settings

RANKED_MODES = ("train", "eval")
_DIGITS = re.compile(r"([0-9]+)")
_VERDICT_ORDER = {verdict: place for place, verdict in enumerate(Verdict)}


@dataclass(frozen=True)
class Entry(Generic[R]):
    record: R
    score: Speedup | None  # None, like the rank, unless it was accepted and timed
    rank: int | None
    tied: bool


@dataclass(frozen=True)
class Board(Generic[R]):
    """The solutions of one version of one problem, measured alike on one card, best first."""

    problem: str
    problem_hash: str
    device: str
    card: str
    settings: Settings
    outdated: bool  # the problem's newest result is of another version
    entries: tuple[Entry[R], ...]

    @property
    def audit(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(finding for entry in self.entries for finding in entry.record.audit))


def overall(speedups: Mapping[str, Speedup]) -> Speedup | None:
    """The geometric mean over train and eval. Averaging the bounds too errs on the side of a tie."""
    parts = [speedups[mode] for mode in RANKED_MODES if mode in speedups]
    if not parts:
        return None
    columns = ([s.value for s in parts], [s.low for s in parts], [s.high for s in parts])
    return Speedup(*(prod(column) ** (1 / len(parts)) for column in columns))


def ranked_speedups(record: Result) -> dict[str, Speedup]:
    """By mode, the speedups that its settings rank by; none for a rejected solution."""
    if not record.verdict.accepted:
        return {}
    return record.wall_speedups if record.settings.rank == "wall" else record.speedups


def score(record: Result) -> Speedup | None:
    return overall(ranked_speedups(record))


def ahead(first: Speedup, second: Speedup) -> bool:
    """Whether the intervals show that `first` is the faster."""
    return first.low > second.high


@lru_cache(maxsize=1 << 16)
def natural(name: str) -> tuple[str, str]:
    """A key that sorts `2_relu` before `10_relu`."""
    return _DIGITS.sub(lambda digits: digits[0].zfill(24), name), name


def boards(records: Iterable[R]) -> list[Board[R]]:
    """GPUs before CPUs, then by card and problem, with a problem's older versions after its current one."""
    records = list(records)
    current = current_versions(records)
    groups: dict[tuple[str, str, Conditions], list[R]] = defaultdict(list)
    for conditions, alike in measured_alike(records).items():
        for record in alike:
            groups[record.problem, record.problem_hash, conditions].append(record)
    found = [
        Board(problem, version, *conditions, version != current[problem], _ranked(group))
        for (problem, version, conditions), group in groups.items()
    ]
    return sorted(found, key=lambda board: (board.device != "cuda", board.card, natural(board.problem), board.outdated))


def _ranked(records: Iterable[R]) -> tuple[Entry[R], ...]:
    """Overlap is not transitive, so a solution ties with the best of a group, or starts the next group."""
    timed, untimed = [], []
    for record in sorted(records, key=lambda record: (_VERDICT_ORDER[record.verdict], natural(record.solution))):
        if found := score(record):
            timed.append((record, found))
        else:
            untimed.append(Entry(record, None, None, False))
    groups: list[list[tuple[R, Speedup]]] = []
    for record, found in sorted(timed, key=lambda pair: (_VERDICT_ORDER[pair[0].verdict], -pair[1].value)):
        if groups and groups[-1][0][0].verdict == record.verdict and not ahead(groups[-1][0][1], found):
            groups[-1].append((record, found))
        else:
            groups.append([(record, found)])
    entries: list[Entry[R]] = []
    for group in groups:
        rank = len(entries) + 1
        entries += [Entry(record, found, rank, len(group) > 1) for record, found in group]
    return (*entries, *untimed)
