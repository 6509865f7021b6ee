"""How far one tensor is from another, a chunk at a time, since real outputs reach many GiB."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch

CHUNK = {"cuda": 1 << 24, "cpu": 1 << 18}  # elements: few launches on a GPU, and within the cache on a CPU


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


def chunks(*tensors: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    """Matching flat pieces of tensors of one shape, in order, without copying a whole one."""
    first = tensors[0]
    most = CHUNK[first.device.type]
    if first.numel() <= most:
        if first.numel():
            yield tuple(tensor.to(first.device).reshape(-1) for tensor in tensors)
    elif len(first) == 1:
        yield from chunks(*(tensor[0] for tensor in tensors))
    else:
        rows = max(1, most // (first.numel() // len(first)))
        for pieces in zip(*(tensor.split(rows) for tensor in tensors), strict=True):
            yield from chunks(*pieces)


def widened(chunk: torch.Tensor) -> torch.Tensor:
    return chunk.to(torch.complex128 if chunk.is_complex() else torch.float64)


def measure(tensor: torch.Tensor, origin: torch.Tensor | None = None) -> tuple[Magnitude, bool]:
    """The size of `tensor`, or of `tensor - origin`, over the finite elements; and whether all are finite."""
    squares = largest = 0.0
    counted = 0
    for pieces in chunks(tensor) if origin is None else chunks(tensor, origin):
        values = widened(pieces[0]) if origin is None else widened(pieces[0]) - widened(pieces[1])
        norm, peak = _norms(values)
        if not math.isfinite(peak):
            values = values[values.isfinite()]
            norm, peak = _norms(values) if len(values) else (0.0, 0.0)
        squares, largest, counted = squares + norm * norm, max(largest, peak), counted + len(values)
    return Magnitude(min(math.sqrt(squares / max(counted, 1)), largest), largest), counted == tensor.numel()


def _norms(values: torch.Tensor) -> tuple[float, float]:
    """The 2-norm and the largest magnitude, which is not finite unless every value is."""
    real = values.abs() if values.is_complex() else values
    squares, low, high = torch.stack([real.square().sum(), *torch.aminmax(real)]).tolist()
    return math.sqrt(squares), max(high, -low)
