"""Looks for the fewest calls and the smallest sizes at which a failure remains. What fails is the caller's to say."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from harness.record.parts import Failure
from harness.settings import Settings
from harness.sizes import Size
from harness.trial import BACKWARD, History

Sizes = tuple[int, ...]

_RAISED_AT = re.compile(r"[^:]+:[0-9]+: \w+")
_NUMBERS = re.compile(r"[0-9][0-9.,x ]*")


@dataclass(frozen=True)
class Shrunk:
    failure: Failure  # with the smallest sizes and the fewest calls
    settings: Settings  # under which a whole run was seen to fail in the same way
    tries: int
    is_complete: bool  # false if the search ran out of time


def symptom(failure: Failure) -> tuple[object, ...]:
    """What two failures share if they are the same one at other sizes. Tiny sizes often have bugs of their own."""
    if failure.tensor:
        return failure.tensor, failure.footprint is not None  # wrong values, or else a wrong shape or dtype
    raised = _RAISED_AT.match(failure.message)
    return failure.signal, raised[0] if raised else _NUMBERS.sub("", failure.message)


def simplest_calls(calls: History, fails: Callable[[History], bool]) -> History:
    """Leaves out the stress, train mode, the change of shape and the earlier calls, each where the failure allows."""
    last = calls[-1]
    needed = 1 + last.rereads  # an output that is read again needs the calls in between
    plain = replace(
        last,
        name="a plain call",
        stress=False,
        input_scale=1,
        input_shift=0,
        parameter_scale=1,
        rereads=0,
        zeroed=False,
    )
    plain = plain if last.stress else last
    modes = (BACKWARD,) if last.mode == BACKWARD else ("eval", last.mode)
    tails = (tuple(replace(call, mode=mode) for call in tail) for tail in ((plain,), calls[-needed:]) for mode in modes)
    for alone in dict.fromkeys(tails):
        if alone == calls or fails(alone):
            return alone
    span = len(calls) - needed
    while span > 1:
        span, start = (span + 1) // 2, 0
        while start < len(calls) - needed:
            if fails(fewer := calls[:start] + calls[min(start + span, len(calls) - needed) :]):
                calls = fewer
            else:
                start += span
    changes: list[dict[str, Any]] = [{"shape": last.shape}, *({"mode": mode} for mode in modes)]
    for change in changes:
        alike = tuple(replace(call, **change) for call in calls)
        if alike != calls and fails(alike):
            calls = alike
        if alike == calls and "mode" in change:
            break
    return calls


def smallest_sizes(start: Sizes, asked: Sequence[Size], fails: Callable[[Sizes], bool]) -> Sizes:
    """Sizes up to `start` that fail, and that the problem allows. Lowering any one of them by a step passes.

    Equal sizes are lowered together first, since they may be one dimension that the problem asks for twice.
    """
    fails = cache(fails)
    free = [at for at, size in enumerate(asked[: len(start)]) if not size.is_held]
    least = tuple(min(value, asked[at].at_most(0)) if at in free else value for at, value in enumerate(start))
    if least == start or fails(least):
        return least
    twins = (tuple(other for other in free if (asked[other], start[other]) == (asked[at], start[at])) for at in free)
    groups = dict.fromkeys([*twins, *((at,) for at in free)])
    sizes, before = start, None
    while sizes != before:
        before = sizes
        for group in sorted(groups, key=lambda group: (-len(group), start[group[0]])):
            if len({sizes[at] for at in group}) == 1:
                sizes = _lowered(sizes, group, asked[group[0]], fails)
    return sizes


def _lowered(sizes: Sizes, group: Sequence[int], size: Size, fails: Callable[[Sizes], bool]) -> Sizes:
    """Counts in steps of the size's alignment. Odd counts come first, because a whole tile hides most bugs."""

    def at(steps: int) -> Sizes:
        return tuple(steps * size.align if position in group else value for position, value in enumerate(sizes))

    least, now = size.at_most(0) // size.align, -(-sizes[group[0]] // size.align)
    passing, failing = least - 1, now
    for steps in _rungs(least, now):
        if fails(at(steps)):
            failing = steps
            break
        passing = steps
    while failing - passing > 1:
        middle = (passing + failing) // 2
        middle = middle | 1 if middle | 1 < failing else middle
        passing, failing = (passing, middle) if fails(at(middle)) else (middle, failing)
    while failing > least:  # for a bug that needs a multiple of a tile, or one remainder
        shorter = (failing // 2, failing - (1 << failing.bit_length() - 1), failing - (1 << failing.bit_length()) // 4)
        if not (found := next((n for n in sorted(shorter) if least <= n < failing and fails(at(n))), None)):
            break
        failing = found
    return at(failing) if failing < now else sizes


def _rungs(least: int, below: int) -> Iterator[int]:
    """The least, and then one more than each power of two."""
    rungs = (least, *(n for power in range(below.bit_length()) if (n := 2**power + 1) > least))
    return (rung for rung in rungs if rung < below)
