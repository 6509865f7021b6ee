"""How far one tensor is from another, a chunk at a time, since real outputs reach many GiB."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import starmap

import torch

CHUNK = {"cuda": 1 << 24, "cpu": 1 << 18}  # elements: few launches on a GPU, and within the cache on a CPU
_FLOAT32_RANGE = (1e-14, 1e14)


@dataclass(frozen=True)
class Magnitude:
    rms: float = 0.0
    largest: float = 0.0

    def times(self, rms: float, largest: float) -> "Magnitude":
        return Magnitude(self.rms * rms, self.largest * largest)

    def at_least(self, other: "Magnitude") -> "Magnitude":
        return Magnitude(max(self.rms, other.rms), max(self.largest, other.largest))

    def within(self, bound: "Magnitude") -> bool:
        return self.rms <= bound.rms and self.largest <= bound.largest


def is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def chunks(*tensors: torch.Tensor, longer: int = 1) -> Iterator[tuple[torch.Tensor, ...]]:
    """Matching flat pieces of tensors of one shape, in order, without copying a whole one."""
    first = tensors[0]
    most = CHUNK[first.device.type] * longer
    if first.numel() <= most:
        if first.numel():
            yield tuple(tensor.to(first.device).reshape(-1) for tensor in tensors)
    elif len(first) == 1:
        yield from chunks(*(tensor[0] for tensor in tensors), longer=longer)
    else:
        rows = max(1, most // (first.numel() // len(first)))
        for pieces in zip(*(tensor.split(rows) for tensor in tensors), strict=True):
            yield from chunks(*pieces, longer=longer)


def widened(chunk: torch.Tensor) -> torch.Tensor:
    return chunk.to(torch.complex128 if chunk.is_complex() else torch.float64)


def measure(tensor: torch.Tensor, origin: torch.Tensor | None = None) -> tuple[Magnitude, bool]:
    """The size of `tensor`, or of `tensor - origin`, over the finite elements; and whether all are finite."""
    squares = largest = 0.0
    counted = 0
    for pieces in chunks(tensor, longer=4) if origin is None else chunks(tensor, origin, longer=4):
        for norm, peak, count in _in_float32(*pieces) or starmap(_in_float64, chunks(*pieces)):
            squares, largest, counted = squares + norm * norm, max(largest, peak), counted + count
    return Magnitude(min(math.sqrt(squares / max(counted, 1)), largest), largest), counted == tensor.numel()


def _in_float32(*pieces: torch.Tensor) -> list[tuple[float, float, int]]:
    """A quarter of the memory traffic. Empty where that is not precise, or the squares would leave its range."""
    if not all(piece.is_floating_point() and piece.element_size() <= 4 for piece in pieces):
        return []
    values = pieces[0].float() if len(pieces) == 1 else pieces[0].float() - pieces[1].float()
    norm, peak = _norms(values)
    return [(norm, peak, len(values))] if peak == 0 or _FLOAT32_RANGE[0] < peak < _FLOAT32_RANGE[1] else []


def _in_float64(*pieces: torch.Tensor) -> tuple[float, float, int]:
    values = widened(pieces[0]) if len(pieces) == 1 else widened(pieces[0]) - widened(pieces[1])
    norm, peak = _norms(values)
    if not math.isfinite(peak):
        values = values[values.isfinite()]
        norm, peak = _norms(values) if len(values) else (0.0, 0.0)
    return norm, peak, len(values)


def _norms(values: torch.Tensor) -> tuple[float, float]:
    """The 2-norm and the largest magnitude, which is not finite unless every value is."""
    real = values.abs() if values.is_complex() else values
    # On the CPU, torch's norm adds the squares in a plain sequence, which loses the small ones.
    length = torch.linalg.vector_norm(real) if real.is_cuda else real.square().sum().sqrt()
    norm, low, high = torch.stack([length, *torch.aminmax(real)]).tolist()
    return norm, max(high, -low)
