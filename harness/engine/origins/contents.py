"""Summarises what a storage holds, and tells whether one such summary follows from another by a light step."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
import torch

from harness.engine.compare.distance import chunks
from harness.engine.model.outputs import bits

# The light steps, from the least to the most that they change. Anything else is computing.
COPY, CAST, RESCALING, REORDERING, FILL = LIGHT = "copy", "cast", "rescaling", "reordering", "fill"

_SAMPLED, _FEWEST_FOR_A_LINE = 1024, 16
_SPREAD_SHARE = 1e-3  # of the values' spread, by which a step may miss and still be light. It is TF32's precision.
_NO_RESCALING = 1e-2  # a factor this close to 1 is a copy
_LEAST_ROUNDING = 1e-5  # relative. The trials allow float32 about this much.
_CORRELATED = 0.9
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_ORDERED = (*_FLOATS, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


@dataclass(frozen=True, eq=False)
class Contents:
    """Values that are not finite count as 0, except in the checksum."""

    dtype: torch.dtype
    count: int
    checksum: int  # of all the bits, in any order
    sample: np.ndarray  # from positions that follow from `count`
    extremes: tuple[float, float]

    def is_same(self, other: "Contents") -> bool:
        return (self.count, self.checksum) == (other.count, other.checksum) and np.array_equal(
            self.sample, other.sample
        )

    @cached_property
    def rounding(self) -> float:
        return max(torch.finfo(self.dtype).eps / 2, _LEAST_ROUNDING) if self.dtype in _FLOATS else 0.0

    @cached_property
    def mean(self) -> float:
        return float(self.sample.sum()) / len(self.sample)

    @cached_property
    def spread(self) -> float:
        return _rms(self.sample - self.mean)

    @cached_property
    def standardised(self) -> np.ndarray:
        return (self.sample - self.mean) / (self.spread or 1.0)

    @property
    def is_constant(self) -> bool:
        """A single number is one if it has far fewer digits than its dtype holds, as 1 and 0.5 have."""
        least, most = self.extremes
        if self.count == 1:
            return self.dtype in _FLOATS[2:] and math.frexp(most)[0] * 256 % 1 == 0
        return most - least <= self.rounding * max(-least, most)


def memory_of(tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    """All of its storage, flat. A dtype that has no order, such as an 8-bit float, is read as bytes."""
    dtype = dtype or (tensor.dtype.to_real() if tensor.is_complex() else tensor.dtype)
    empty = torch.empty(0, dtype=dtype if dtype in _ORDERED else torch.uint8, device=tensor.device)
    storage = tensor.untyped_storage()
    return empty.set_(storage, 0, (storage.nbytes() // empty.element_size(),), (1,))


def read(memories: Sequence[torch.Tensor]) -> list[Contents]:
    """It copies none of them, and waits once for the device: on a shared card, each wait gives the card away."""
    if torch.cuda.is_initialized() and not all(memory.is_cuda for memory in memories):
        torch.cuda.synchronize()  # a copy to the host may be under way
    packed = list(map(_packed, memories))
    if on_card := [one for one in packed if one.is_cuda]:
        fetched = iter(torch.cat(on_card).cpu().split([len(one) for one in on_card]))
        packed = [next(fetched) if one.is_cuda else one for one in packed]
    return [_unpacked(one, memory) for one, memory in zip(packed, memories, strict=True)]


def light_step(before: Contents, after: Contents) -> str | None:
    """The step by which `after` follows from `before`. None if it takes more than any of the light ones."""
    if before.count != after.count:
        return None
    has_line = after.count >= _FEWEST_FOR_A_LINE and before.spread > 0 and after.spread > 0
    correlation = float(before.standardised @ after.standardised) / len(after.sample) if has_line else 1.0
    copy = COPY if before.dtype == after.dtype else CAST
    if correlation > _CORRELATED and _is_image(before, after, _SPREAD_SHARE):
        return copy
    if has_line and abs(correlation) > _CORRELATED:
        slope = correlation * after.spread / before.spread
        if _is_image(before, after, _SPREAD_SHARE, slope, after.mean - slope * before.mean):
            return copy if _rms(after.sample - before.sample) <= _NO_RESCALING * _rms(after.sample) else RESCALING
    has_the_values = (before.dtype, before.checksum, *before.extremes) == (after.dtype, after.checksum, *after.extremes)
    return REORDERING if has_the_values else None


def lightest(steps: Iterable[str | None]) -> str | None:
    return min(filter(None, steps), key=LIGHT.index, default=None)


def is_equal_up_to_rounding(first: Contents, second: Contents) -> bool:
    return first.count == second.count and _is_image(first, second, 0.0)


def _is_image(before: Contents, after: Contents, share: float, slope: float = 1.0, shift: float = 0.0) -> bool:
    """Whether `after` is `slope * before + shift`, but for rounding and this share of its spread."""
    rounding, slack = max(before.rounding, after.rounding), share * after.spread
    least, most = sorted(slope * extreme + shift for extreme in before.extremes)
    peak = max(-after.extremes[0], after.extremes[1])
    if max(abs(least - after.extremes[0]), abs(most - after.extremes[1])) > 4 * (slack + rounding * peak):
        return False
    return _rms(slope * before.sample + shift - after.sample) <= slack + rounding * _rms(after.sample)


def _rms(values: np.ndarray) -> float:
    return math.sqrt(values @ values / len(values))


def _packed(memory: torch.Tensor) -> torch.Tensor:
    """The bytes of its checksum, its sample and the extremes of each piece."""
    integers = bits(memory)
    if memory.element_size() >= 4:
        checksum = integers.sum(dtype=integers.dtype).long()
    else:  # too few bits for a sum that wraps, and a wider sum makes a wider copy
        checksum = torch.stack([piece.sum() for (piece,) in chunks(integers)]).sum()
    sample = memory[_positions(len(memory), memory.device)] if len(memory) > _SAMPLED else memory
    extremes = (extreme for (piece,) in chunks(memory, longer=8) for extreme in piece.aminmax())
    return torch.cat([part.reshape(-1).view(torch.uint8) for part in (checksum, sample, *extremes)])


def _unpacked(packed: torch.Tensor, memory: torch.Tensor) -> Contents:
    values = packed[8:].clone().view(memory.dtype).double().nan_to_num(0.0, 0.0, 0.0).numpy()
    checksum = int.from_bytes(packed[:8].numpy().tobytes(), "little")
    extremes = float(values.min()), float(values.max())
    return Contents(memory.dtype, len(memory), checksum, values[: min(len(memory), _SAMPLED)], extremes)


@lru_cache(maxsize=64)
def _positions(count: int, device: torch.device) -> torch.Tensor:
    """Steps of the golden ratio, which keep to no row and no column."""
    return torch.from_numpy((np.arange(_SAMPLED) * 0.6180339887498949 % 1 * count).astype(np.int64)).to(device)
