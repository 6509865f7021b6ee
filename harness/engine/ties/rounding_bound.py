"""How far rounding may move the values that a choice is made from."""

from dataclasses import dataclass

import torch

from harness.engine.compare.bands import below_any_gap
from harness.engine.compare.distance import thinned
from harness.engine.compare.tolerance import CHOICE_FACTOR

_LOWEST, _OCTAVES = -160, 300
_FEWEST_IN_AN_OCTAVE = 16


@dataclass(frozen=True)
class RoundingBound:
    """A bound for each octave of magnitude, so that a mask's rounding does not count against the other values."""

    by_octave: torch.Tensor

    def of(self, values: torch.Tensor) -> torch.Tensor:
        if not values.is_floating_point():
            return torch.zeros_like(values)
        return self.by_octave.to(values)[_octaves(values)].masked_fill(~values.isfinite(), 0)


EXACT = RoundingBound(torch.zeros(_OCTAVES))


def bound_for(own: torch.Tensor, truth: torch.Tensor, least_share: float, *, is_rounded: bool = False) -> RoundingBound:
    """From the reference's own error in an operand, and at least `least_share` of a value.

    An operand that the reference has exactly gets a bound of zero, unless it `is_rounded` again inside the operator.
    """
    if not own.is_floating_point():
        return EXACT
    ours, true = (thinned(tensor).cpu().double() for tensor in (own, truth))
    errors = (ours - true).abs().nan_to_num(0, 0, 0)
    shows_error = truth.element_size() > own.element_size()
    if not (is_rounded or errors.any()) and (shows_error or bool((true == true.round()).all())):
        return EXACT
    if not shows_error:
        least_share = max(least_share, torch.finfo(own.dtype).eps)
    octaves = _octaves(true)
    worst = torch.zeros(_OCTAVES, dtype=torch.float64).scatter_reduce(0, octaves, CHOICE_FACTOR * errors, "amax")
    bounds, counts = worst.cummax(0).values.tolist(), torch.bincount(octaves, minlength=_OCTAVES).tolist()
    bulk = below_any_gap(true)
    low, middle = _octaves(bulk.quantile(bulk.new_tensor([0.25, 0.5]))).tolist() if len(bulk) else (0, 0)
    for octave in range(low, _OCTAVES):
        # A few values may all be rounded kindly, so a sparse octave takes its error from the one below.
        is_sparse = octave > middle and counts[octave] < _FEWEST_IN_AN_OCTAVE
        below = bounds[octave - 1] * (1 + is_sparse) if octave > low else 0.0
        bounds[octave] = max(bounds[octave], below, least_share * 2.0 ** (max(octave, middle) + _LOWEST))
    bounds[:low] = [bounds[low]] * low  # small values may come from cancellation
    return RoundingBound(torch.tensor(bounds, dtype=torch.float64))


def _octaves(values: torch.Tensor) -> torch.Tensor:
    exponents = torch.frexp(values.nan_to_num(0, 0, 0)).exponent.long().masked_fill(values == 0, _LOWEST)
    return (exponents - _LOWEST).clamp(0, _OCTAVES - 1)
