"""Where the tolerance is decided. docs/verdicts.md gives the reasons."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from harness.engine.compare.bands import find_bands, members, negligible
from harness.engine.compare.distance import Magnitude, chunks, is_inexact, measure, widened
from harness.engine.compare.values import Expected
from harness.engine.model.outputs import Leaf

RMS_FACTOR, WORST_FACTOR = 4.0, 8.0  # times the reference's own error
DECLARED_SHARE, STRESS_SHARE = 1e-4, 1e-3  # of the true result's size
# Truncating to TF32 is honest, and biased, so its error does not average away. It gets 1.5 times its own RMS
# error rather than 4, which would let bfloat16 in.
_TRUNCATION_WEIGHT = 1.5 / RMS_FACTOR
# An allowance is at least the fixed share, and at least four times eager's own error. So whatever lies within this
# part of the fixed share of eager's result lies within the allowance of the truth.
_AROUND_EAGER = 0.74
POOLED_BELOW_ELEMENTS, POOLED_DRAWS = 16, 8
MEANINGLESS_SHARE = 0.25  # a reference this far from its float64 self has no answer to give
# The values behind a choice may be off by this many times the reference's own worst error in them, and at least by
# these shares of their size. Scores are often long sums, which lose more than a division does.
CHOICE_FACTOR = 2.0
ROUNDING_SHARE, RANKING_SHARE = 16 * 2.0**-23, 128 * 2.0**-23
FLIPS_IN_A_ROW_FACTOR = 5.0  # another mix of flips moves an element by up to this many times the RMS move in its row
TYPICAL_FLIPS_FACTOR = 1.6  # a solution may flip every exact tie, where a random nudge flips half
_ROUGH_SHARE = 0.05


@dataclass(frozen=True)
class ErrorScale:
    """The two sizes from which an allowance is made."""

    scale: Magnitude  # of the true result
    own_error: Magnitude  # of the reference, in the precision that it is allowed
    underflow: float = 0.0  # an error this small never counts

    def allowance(self, share: float) -> Magnitude:
        least = self.scale.times(share, share).at_least(Magnitude(self.underflow, self.underflow))
        return self.own_error.times(RMS_FACTOR, WORST_FACTOR).at_least(least)

    @property
    def is_meaningless(self) -> bool:
        return self.own_error.rms > max(MEANINGLESS_SHARE * self.scale.rms, self.underflow)

    @property
    def is_only_rounding(self) -> bool:
        """Whether the true result is zero, so that the reference's is all rounding error."""
        return self.own_error.rms > 1e3 * self.scale.rms


Scales = dict[int, ErrorScale]  # by band


def sized_up(
    truth: torch.Tensor, own: torch.Tensor, truncated: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor | None, Scales, bool]:
    """The truth as it is kept, its bands, their scales and errors, and whether truth and reference are finite."""
    truth = truth.float() if truth.element_size() == 1 else truth
    whole = measure(truth)[0]
    if whole.largest > torch.finfo(own.dtype).max:
        truth = in_range(truth, Leaf("", own).outline.dtype)
        whole = measure(truth)[0]
    bands = find_bands(truth, whole.largest, has_overflowed=has_overflowed(truth, own))
    scales, is_finite = {}, True
    for number, subset in members(bands):
        error, finite = measure(own, truth, subset)
        if truncated is not None:
            weight = _TRUNCATION_WEIGHT
            error = error.at_least(measure(truncated, truth, subset)[0].times(weight, weight))
        scale = whole if subset is None else measure(truth, None, subset)[0]
        scales[number], is_finite = ErrorScale(scale, error, underflow(own.dtype)), is_finite and finite
    return truth, bands, scales, is_finite


def has_overflowed(truth: torch.Tensor, own: torch.Tensor) -> bool:
    """Whether the reference's result has left its dtype's range, as opposed to holding a mask of infinities."""
    if measure(own)[1]:
        return False
    is_lost = any(bool((true.isfinite() & ~widened(ours).isfinite()).any()) for true, ours in chunks(truth, own))
    return is_lost or measure(truth)[0].largest > torch.finfo(own.dtype).max / 1024


def in_range(truth: torch.Tensor, own_dtype: str) -> torch.Tensor:
    """A mask of `finfo(x.dtype).min` is far lower in the wide run. This brings it back to the reference's."""
    if not truth.is_floating_point():
        return truth
    sentinel, limit = torch.finfo(truth.dtype).max / 2, torch.finfo(getattr(torch, own_dtype)).max
    is_masked = truth.isfinite() & (truth.abs() >= sentinel)
    return torch.where(is_masked, truth.clamp(-limit, limit), truth) if limit < sentinel and is_masked.any() else truth


def underflow(dtype: torch.dtype) -> float:
    """One subnormal step of fp16 and fp8. For wider types it is float32's smallest normal number, which GPUs flush."""
    info = torch.finfo(dtype)
    return max(info.smallest_normal * info.eps, torch.finfo(torch.float32).smallest_normal * (info.bits < 64))


def allowances(
    scales: dict[int, ErrorScale], dtype: torch.dtype, *, stress: bool, has_truth: bool
) -> dict[int, Magnitude]:
    """The allowance of each band of a result."""
    share, eps = STRESS_SHARE if stress else DECLARED_SHARE, torch.finfo(dtype).eps
    is_code = dtype.itemsize == 1  # a code is right or wrong, and only a near-tie excuses another
    if not (has_truth or is_code):  # nothing shows the reference's own error, so allow for its dtype's
        share = max(share, 2 * eps)
    found = {band: scale.allowance(share) for band, scale in scales.items()}
    if len(found) > 1:
        largest = max(scale.scale.largest for scale in scales.values())
        floor = STRESS_SHARE * min(1.0, largest) if stress else 4 * negligible(largest)
        # An outsize band's few elements may be rounded kindly by chance.
        coarse = max(found[0].rms / (scales[0].scale.rms or math.inf), 2 * eps) * (not is_code)
        for band, scale in scales.items():
            least = scale.scale.times(coarse, coarse) if band else Magnitude()
            found[band] = found[band].at_least(least).at_least(Magnitude(floor, floor))
    return found


def around_eager(leaf: Leaf, *, stress: bool) -> Expected:
    """A stricter expectation that needs no float64 run: what meets it also meets the true one."""
    eager = leaf.tensor
    if eager is None or not is_inexact(eager) or eager.element_size() == 1:
        return Expected(leaf.outline, eager, is_estimate=True)
    share, (whole, is_finite) = _AROUND_EAGER * (STRESS_SHARE if stress else DECLARED_SHARE), measure(eager)
    bands = find_bands(eager, whole.largest, has_overflowed=not is_finite)
    scales = {band: whole if subset is None else measure(eager, None, subset)[0] for band, subset in members(bands)}
    by_band = {band: scale.times(share, share) for band, scale in scales.items()}
    return Expected(leaf.outline, eager, by_band.pop(0), scales[0], bands, by_band, is_estimate=True)


def roughly(expected: Expected) -> Expected:
    """An expectation that only a result of the right kind meets, in whatever precision."""
    if expected.allowance is None:
        return expected
    outsize = dict.fromkeys(expected.outsize, Magnitude(math.inf, math.inf))
    return replace(expected, allowance=expected.scale.times(_ROUGH_SHARE, _ROUGH_SHARE), outsize=outsize)


def pooled(draws: Sequence[ErrorScale]) -> ErrorScale:
    """Pools the draws of a small result, since one draw's few elements may be tiny or exact by chance.

    The first draw is the trial's own.
    """

    def pool(magnitudes: list[Magnitude]) -> Magnitude:
        rms = (sum(magnitude.rms * magnitude.rms for magnitude in magnitudes) / len(magnitudes)) ** 0.5
        return Magnitude(rms, max(magnitude.largest for magnitude in magnitudes)).at_least(magnitudes[0])

    return ErrorScale(
        pool([draw.scale for draw in draws]), pool([draw.own_error for draw in draws]), draws[0].underflow
    )
