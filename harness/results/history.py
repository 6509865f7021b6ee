"""One solution's attempts: which is the best, and how one stands against those before it."""

from collections.abc import Sequence
from dataclasses import dataclass

from harness.record import Record
from harness.results.change import Change, change
from harness.results.keys import conditions_of
from harness.results.ranking import in_order, score


@dataclass(frozen=True)
class Attempt:
    number: int  # from 1, oldest first
    record: Record


@dataclass(frozen=True)
class Against:
    attempt: Attempt
    change: Change


@dataclass(frozen=True)
class Standing:
    number: int
    last: Against | None = None  # for a timed attempt the last timed one, across any failures in between
    best: Against | None = None  # of those before it


def numbered(records: Sequence[Record]) -> list[Attempt]:
    return [Attempt(number, record) for number, record in enumerate(records, 1)]


def are_alike(first: Record, second: Record) -> bool:
    """Whether they would share a table."""
    return (first.problem_hash, conditions_of(first)) == (second.problem_hash, conditions_of(second))


def best(attempts: Sequence[Attempt]) -> Attempt | None:
    """The first in rank of those that would share a table with the newest timed one. None if none was accepted."""
    accepted = [attempt for attempt in reversed(attempts) if attempt.record.verdict.accepted]
    if not accepted:
        return None
    newest = next((attempt for attempt in accepted if score(attempt.record)), accepted[0])
    first = in_order([one.record for one in accepted if are_alike(one.record, newest.record)])[0].record
    return next(attempt for attempt in accepted if attempt.record is first)


def standing(record: Record, attempts: Sequence[Attempt]) -> Standing:
    """`record` is one of `attempts`."""
    number = next((one.number for one in attempts if one.record.created == record.created), len(attempts) + 1)
    earlier = attempts[: number - 1]
    alike = [attempt for attempt in earlier if are_alike(attempt.record, record)]
    timed = [attempt for attempt in alike if score(attempt.record)] if score(record) else []
    last = next(reversed(timed or alike or earlier), None)
    return Standing(number, _against(last, record), _against(best(alike), record))


def _against(attempt: Attempt | None, record: Record) -> Against | None:
    return Against(attempt, change(attempt.record, record)) if attempt else None
