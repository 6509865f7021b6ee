"""Finds how far each element of a result moves when the near-ties inside the forward go other ways."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch

from harness.engine.compare.distance import measure, widened
from harness.engine.compare.leeway import Groups, Leeway
from harness.engine.compare.tolerance import FLIPS_IN_A_ROW_FACTOR, TYPICAL_FLIPS_FACTOR

_FEWEST_FOR_AN_AVERAGE = 100


@dataclass(frozen=True)
class Variant:
    """A leaf as the reference gives it when its near-ties go another way."""

    tensor: torch.Tensor
    is_typical: bool  # it flips many choices, and no more than a right solution might


class LeewayFinder:
    """Is fed one leaf's variants."""

    def __init__(self, truth: torch.Tensor, noise: float, *, reorders: bool) -> None:
        """Moves up to `noise` are rounding, as from a sum in another order."""
        self._truth, self._noise = truth, noise
        self._moves: torch.Tensor | None = None
        self._rms: float | None = None
        axes: Iterable[int] = range(truth.dim()) if reorders and not truth.is_complex() else ()
        self._cuts = {axis: torch.ones_like(truth, dtype=torch.bool) for axis in axes}

    def add(self, variant: Variant) -> None:
        other, truth = variant.tensor, self._truth
        same = (other == truth) | (other.isnan() & truth.isnan())
        if same.all():
            return
        moves = (widened(other) - widened(truth)).abs().float().nan_to_num(torch.inf, torch.inf).masked_fill(same, 0)
        self._moves = moves if self._moves is None else torch.maximum(self._moves, moves)
        size = measure(moves)[0]
        if variant.is_typical and size.rms**2 * moves.numel() > _FEWEST_FOR_AN_AVERAGE * size.largest**2:
            self._rms = max(self._rms or 0.0, TYPICAL_FLIPS_FACTOR * size.rms)
        for axis, cuts in self._cuts.items():  # a run ends where the same values have come so far, in any order
            cuts &= (_hashed(other) - _hashed(truth)).cumsum(axis) == 0

    def count_moved(self) -> int:
        return 0 if self._moves is None else int((self._moves > self._noise).sum())

    def leeway(self) -> Leeway | None:
        if self._moves is None or not (moved := self._moves > self._noise).any():
            return None
        finite = self._moves.nan_to_num(0, 0).masked_fill(~moved, 0)
        row_rms = (finite.double().square().sum(-1, keepdim=True) / moved.sum(-1, keepdim=True).clamp(min=1)).sqrt()
        reach = (finite + FLIPS_IN_A_ROW_FACTOR * row_rms.float()).clamp(max=2 * float(finite.max()))
        return Leeway(torch.maximum(reach, self._moves).masked_fill(~moved, 0), self._rms, self._groups(moved))

    def _groups(self, moved: torch.Tensor) -> Groups | None:
        best, most = None, 0
        for axis, cuts in self._cuts.items():
            numbers = cuts.cumsum(axis) - cuts.long()
            numbers.masked_fill_(numbers == cuts.sum(axis, keepdim=True), -1)
            if (count := int((moved & (numbers >= 0)).sum())) > most:
                best, most = Groups(axis, numbers), count
        return best


def _hashed(tensor: torch.Tensor) -> torch.Tensor:
    integers = (tensor.float() + 0.0).view(torch.int32).long() if tensor.is_floating_point() else tensor.long()
    mixed = (integers + 1) * 0x1E3779B97F4A7C15
    return (mixed ^ mixed >> 29) * 0x3F58476D1CE4E5B9
