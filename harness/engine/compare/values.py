"""Compares one leaf with what it should be. A mismatch is a value."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial, reduce

import numpy as np
import torch

from harness.engine.compare.bands import members
from harness.engine.compare.distance import Magnitude, chunks, is_inexact, measure, thinned, widened
from harness.engine.compare.footprint import Tally
from harness.engine.compare.leeway import Leeway
from harness.engine.compare.selection import Selection
from harness.engine.model.outputs import Outline, identical
from harness.record import Difference, Footprint


@dataclass(frozen=True)
class Expected:
    outline: Outline  # the reference's, in its own precision
    truth: torch.Tensor | None = None
    allowance: Magnitude | None = None  # None asks for equality
    scale: Magnitude = Magnitude()  # noqa: RUF009 (frozen)
    bands: torch.Tensor | None = None  # each element's, where some are outsize; `allowance` and `scale` are band 0's
    outsize: dict[int, Magnitude] = field(default_factory=dict)  # the other bands' allowances
    leeway: Leeway | None = None
    selection: Selection | None = None  # for indices among which there are ties
    # The reference under other roundings. An integer or a non-finite value that one of them gives is excused.
    alternatives: tuple[torch.Tensor, ...] = ()
    unwritten: torch.Tensor | None = None  # the elements that the reference never writes, which are not compared
    is_random: bool = False
    spread: float = 0.0  # the RMS distance to the reference under another seed
    is_estimate: bool = False  # `truth` is only eager's result. A miss proves nothing, so it is not described.

    @property
    def size_bytes(self) -> int:
        held = [self.truth, self.bands, self.unwritten, *self.alternatives]
        if self.leeway:
            held += [self.leeway.reach, self.leeway.groups.numbers if self.leeway.groups else None]
        held += [self.selection.ranking.scores] * 3 if self.selection else []
        return sum(tensor.nbytes for tensor in held if tensor is not None)

    def thinned(self) -> "Expected":
        """The same expectation of an even sample of the elements."""
        assert self.truth is not None
        return replace(
            self,
            truth=thinned(self.truth),
            bands=None if self.bands is None else thinned(self.bands),
            leeway=self.leeway and Leeway(thinned(self.leeway.reach), self.leeway.rms, None),
            selection=None,
            unwritten=None if self.unwritten is None else thinned(self.unwritten),
            alternatives=tuple(map(thinned, self.alternatives)),
        )

    def in_any_order(self) -> "Expected":
        """For a tensor in an unknown layout: its values, sorted, under the widest allowance that any of them has."""
        assert self.truth is not None
        allowance = self.allowance and reduce(Magnitude.at_least, self.outsize.values(), self.allowance)
        if allowance and self.leeway:
            moves = measure(self.leeway.reach)[0]
            allowance = Magnitude(allowance.rms + moves.rms, allowance.largest + moves.largest)
        flat = replace(self.outline, shape=(self.truth.numel(),))
        return Expected(flat, self.truth.flatten().sort().values, allowance, self.scale)


@dataclass(frozen=True)
class Mismatch:
    message: str
    footprint: Footprint | None = None
    rms: float = math.inf
    is_structural: bool = False  # of the nesting, a shape or a dtype
    difference: Difference | None = None


_MISSED_ESTIMATE = Mismatch("is not close to eager's")


def compare_outlines(actual: dict[str, Outline], expected: dict[str, Expected]) -> tuple[str, Mismatch] | None:
    """The first leaf that is missing, extra, or of another shape or dtype."""
    extra = [name for name in actual if name not in expected]
    for name, wanted in expected.items():
        if name not in actual:
            instead = f"; the solution gives {', '.join(extra[:4])}" if extra else ""
            return name, Mismatch(f"is missing{instead}", is_structural=True)
        if actual[name] != wanted.outline:
            return name, Mismatch(f"is {actual[name]}, expected {wanted.outline}", is_structural=True)
    return (extra[0], Mismatch("is not in the reference's result", is_structural=True)) if extra else None


def compare_values(actual: torch.Tensor, expected: Expected) -> Mismatch | None:
    """Says which rule `actual` breaks, by how much and where; None if it passes."""
    truth, leeway = expected.truth, expected.leeway
    assert truth is not None
    if expected.unwritten is not None:
        actual = torch.where(expected.unwritten, truth, actual.to(truth.dtype))
    if identical(actual, truth):
        return None
    if leeway is None:
        return _compare(actual, expected)
    if mismatch := _compare(leeway.excusing(actual, truth), expected, shown=actual):
        return replace(mismatch, message=f"{mismatch.message}; no near-tie explains that")
    if leeway.rms is not None:
        error = measure(actual, truth)[0].rms
        own = max(a.rms for a in (expected.allowance or Magnitude(), *expected.outsize.values()))
        if error > (allowed := math.hypot(own, leeway.rms)):
            headline = f"is off by more than its near-ties explain: RMS error {error:.2e} (allowed {allowed:.2e})"
            return _locate(actual, Expected(expected.outline, truth), partial(_exceeds, allowed), headline)
    if groups := leeway.groups:
        allowance = expected.in_any_order().allowance if expected.outsize else expected.allowance
        ours = groups.sorted(actual.to(truth.dtype))
        if mismatch := _compare(ours, Expected(expected.outline, groups.sorted(truth), allowance)):
            return replace(mismatch, message=f"is no reordering of its tied elements: sorted, it {mismatch.message}")
    return None


def difference(actual: torch.Tensor, truth: torch.Tensor) -> Difference:
    gaps = ((widened(got) - widened(want)).abs() for got, want in chunks(actual, truth))
    table = torch.stack([torch.stack([gap.max(), gap.sum()]) for gap in gaps]).cpu()
    figures = float(table[:, 0].max()), float(table[:, 1].sum()) / actual.numel()
    return Difference(*(figure if math.isfinite(figure) else None for figure in figures))


def compare_selection(actual: torch.Tensor, expected: Expected) -> Mismatch | None:
    """For indices with ties, of which any valid order passes."""
    assert expected.selection is not None and expected.truth is not None
    if (fault := expected.selection.ranking.faults(expected.selection.rows(actual))) is None:
        return None
    wrong, tally = expected.selection.laid_out(fault[1], actual), Tally(tuple(actual.shape))
    tally.add(wrong.flatten().nonzero().flatten())
    index = tuple(wrong.nonzero()[0].tolist())
    example = f"at {list(index)} got {_show(actual[index])}, where the reference has {_show(expected.truth[index])}"
    return Mismatch(f"{fault[0]}, in {tally.wrong} of {actual.numel()} elements; {example}", tally.footprint())


def _compare(actual: torch.Tensor, expected: Expected, shown: torch.Tensor | None = None) -> Mismatch | None:
    truth = expected.truth
    assert truth is not None
    if expected.allowance is None or not is_inexact(truth):
        return _locate(actual, expected, _differs, "differs in {} of {} elements", shown=shown)
    for band, subset in members(expected.bands):
        allowance = expected.outsize.get(band, expected.allowance)
        error, all_finite = measure(actual, truth, subset)
        headline = "has NaN or infinity in other places than the reference ({} of {} elements)"
        if not all_finite and (mismatch := _locate(actual, expected, _non_finite_differs, headline)):
            return mismatch
        if error.within(allowance):
            continue
        if expected.is_estimate:
            return _MISSED_ESTIMATE
        threshold = allowance.largest if error.largest > allowance.largest else allowance.rms
        among = "" if subset is None else " among its outsize elements" if band else " apart from its outsize elements"
        headline = (
            f"is off{among}: RMS error {error.rms:.2e} (allowed {allowance.rms:.2e}), "
            f"worst error {error.largest:.2e} (allowed {allowance.largest:.2e})"
        )
        plain, mask = Expected(expected.outline, truth), None if subset is None else subset.labels == band
        found = _locate(actual, plain, partial(_exceeds, threshold), headline, mask=mask, shown=shown)
        return Mismatch(found.message if found else headline, found.footprint if found else None, error.rms)
    return None


def _locate(
    actual: torch.Tensor,
    expected: Expected,
    differs: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
    headline: str,
    *,
    mask: torch.Tensor | None = None,
    shown: torch.Tensor | None = None,
) -> Mismatch | None:
    """Describes the elements that differ from the truth and from every alternative, if there are any.

    Only those in `mask` count. The example is taken from `shown`, where `actual` has been adjusted.
    """
    assert expected.truth is not None
    tally, worst, example = Tally(tuple(actual.shape)), -1.0, ""
    inside = torch.ones((), dtype=torch.bool, device=actual.device).expand(actual.shape) if mask is None else mask
    pieces = chunks(actual, actual if shown is None else shown, inside, expected.truth, *expected.alternatives)
    for offset, (got, given, counts, want, *others) in _numbered(pieces):
        wrong = differs(got, want) & counts
        for other in others:
            wrong &= differs(got, other)
        positions = wrong.nonzero().flatten()
        if len(positions) == 0:
            continue
        if expected.is_estimate:
            return _MISSED_ESTIMATE
        tally.add(positions + offset)
        size, at = (widened(got) - widened(want))[positions].abs().nan_to_num(math.inf, math.inf).max(dim=0)
        if float(size) > worst:
            worst, position = float(size), int(positions[at])
            index = [int(i) for i in np.unravel_index(offset + position, tuple(actual.shape))]
            example = f"at {index} got {_show(given[position])}, expected {_show(want[position])}"
    return (
        Mismatch(f"{headline.format(tally.wrong, actual.numel())}; {example}", tally.footprint()) if example else None
    )


def _numbered(pieces: Iterator[tuple[torch.Tensor, ...]]) -> Iterator[tuple[int, tuple[torch.Tensor, ...]]]:
    offset = 0
    for piece in pieces:
        yield offset, piece
        offset += len(piece[0])


def _differs(got: torch.Tensor, want: torch.Tensor) -> torch.Tensor:
    if not is_inexact(got):
        return got != want
    got, want = widened(got), widened(want)
    return (got != want) & ~(got.isnan() & want.isnan())


def _non_finite_differs(got: torch.Tensor, want: torch.Tensor) -> torch.Tensor:
    return _differs(got, want) & ~(widened(got).isfinite() & widened(want).isfinite())


def _exceeds(threshold: float, got: torch.Tensor, want: torch.Tensor) -> torch.Tensor:
    return (widened(got) - widened(want)).abs().nan_to_num(0.0, 0.0) > threshold


def _show(element: torch.Tensor) -> str:
    value = element.item()
    return f"{value:.7g}" if isinstance(value, float | complex) else str(value)
