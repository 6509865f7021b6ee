"""Where a tensor's wrong elements lie, in words."""

from dataclasses import dataclass
from itertools import pairwise
from math import ceil, prod

from harness.record.parts import Axis, Footprint

_LISTED_RUNS = 4


@dataclass(frozen=True)
class Reading:
    total: str
    places: tuple[str, ...]  # one for each dimension
    suspects: tuple[str, ...]  # what usually leaves such a pattern


def read(footprint: Footprint) -> Reading:
    axes = footprint.axes
    elements = prod(axis.size for axis in axes)
    shape = " x ".join(str(axis.size) for axis in axes) or "scalar"
    share = footprint.wrong / max(elements, 1)
    patterns = [_pattern(axis) for axis in axes]
    suspects = [suspect for _, suspect in patterns if suspect]
    if footprint.wrong == 1 < elements and len(axes) > 1:
        suspects = ["A single element is wrong. Look for an index that is off by one, a race, or a special value."]
    elif not suspects and share > 0.5:
        suspects = ["Most elements are wrong, so check a scale, a parameter, the mode, the state or the end of a sum."]
    elif not suspects:
        suspects = [
            "They follow no edge or tile. Look for lost precision, a race, or a case that depends on the values."
        ]
    return Reading(
        f"{footprint.wrong:,} of {elements:,} elements are wrong ({100 * share:.3g}%), in a tensor of shape {shape}.",
        tuple(
            f"dimension {index}{_nickname(index, len(axes))}, size {axis.size}: {place}"
            for index, (axis, (place, _)) in enumerate(zip(axes, patterns, strict=True))
        ),
        tuple(dict.fromkeys(suspects)),
    )


def _nickname(index: int, rank: int) -> str:
    return {rank - 1: " (columns)", rank - 2: " (rows)"}.get(index, "") if rank > 1 else ""


def _pattern(axis: Axis) -> tuple[str, str]:
    """Which positions are wrong, and what that suggests."""
    runs = [(run[0], run[1]) for run in axis.runs]
    complete = sum(stop - start for start, stop in runs) == axis.wrong
    if axis.wrong == axis.size:
        return "everywhere", ""
    if complete and len(runs) == 1:
        return _one_run(*runs[0], axis.size)
    if complete and len(runs) == 2 and runs[0][0] == 0 and runs[1][1] == axis.size:
        place = f"the first {runs[0][1]} and the last {axis.size - runs[1][0]}"
        return place, "Both ends are wrong: check the padding, and what is read beyond the border."
    if period := _period(runs, axis):
        start, stop = runs[0]
        edge = start % period == 0 or stop % period == 0
        place = f"{stop - start} in every {period} ({_listed(runs, complete)})"
        where = "at the edge of" if edge else "at one place in"
        return place, f"The fault repeats {where} each tile of {period}: check a tile's bounds, halo and barriers."
    return f"{axis.wrong} positions ({_listed(runs, complete)})", ""


def _one_run(start: int, stop: int, size: int) -> tuple[str, str]:
    length, span = stop - start, _listed([(start, stop)], True)
    if stop == size and length > start:
        return f"all but the first {start} ({span})", "Only the start is right: check the grid's size and each stride."
    if stop == size:
        tile = start & -start  # the largest power of two that divides it
        cause = "the bound of the loop or the mask"
        if tile > length:
            cause = f"the remainder after the last whole tile or vector, since {start} is a multiple of {tile}"
        return f"only the last {length} ({span})", f"The end is wrong: check {cause}."
    if start == 0:
        return f"only the first {length} ({span})", "The start is wrong: check the first index, and any padding there."
    return (
        f"only {span}",
        "One slice is wrong: check what is indexed by that dimension, such as a channel's parameters.",
    )


def _period(runs: list[tuple[int, int]], axis: Axis) -> int | None:
    """The spacing of equal runs, if they account for the wrong positions along the whole axis."""
    if len(runs) < 3:
        return None
    period, length = runs[1][0] - runs[0][0], runs[0][1] - runs[0][0]
    spaced = all(second[0] - first[0] == period for first, second in pairwise(runs))
    equal = all(stop - start == length or stop == axis.size for start, stop in runs)
    expected = length * ceil((axis.size - runs[0][0]) / period)
    return period if spaced and equal and abs(expected - axis.wrong) <= length else None


def _listed(runs: list[tuple[int, int]], complete: bool) -> str:
    spans = [str(start) if stop == start + 1 else f"{start} to {stop - 1}" for start, stop in runs[:_LISTED_RUNS]]
    return ", ".join(spans) + ("" if complete and len(runs) <= _LISTED_RUNS else ", ...")
