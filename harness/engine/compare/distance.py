"""How far one tensor is from another, a chunk at a time, since real outputs reach many GiB."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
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


@dataclass(frozen=True)
class Subset:
    """The elements with one label. Its mask is made a chunk at a time, since a whole one may take a GiB."""

    labels: torch.Tensor
    label: int

    @cached_property
    def count(self) -> int:
        return int(sum((piece == self.label).count_nonzero() for (piece,) in chunks(self.labels)))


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


def thinned(tensor: torch.Tensor, about: int = 1 << 16) -> torch.Tensor:
    """An even sample of the elements. The step is odd, so that it does not stay in one column."""
    step = tensor.numel() // about | 1
    if tensor.is_contiguous() or step == 1:
        return tensor.reshape(-1)[::step].clone()
    return tensor[torch.unravel_index(torch.arange(0, tensor.numel(), step, device=tensor.device), tensor.shape)]


def measure(
    tensor: torch.Tensor, origin: torch.Tensor | None = None, subset: Subset | None = None
) -> tuple[Magnitude, bool]:
    """The size of `tensor`, or of `tensor - origin`, over the finite elements; and whether all are finite.

    With a `subset`, only its elements count.
    """
    tensors = (tensor,) if origin is None else (tensor, origin)
    parts: Iterable[tuple[float, float, int]]
    if subset is None:
        parts, total = _in_float32(*tensors) or starmap(_in_float64, chunks(*tensors)), tensor.numel()
    else:
        labelled = chunks(*tensors, subset.labels)
        kept = ([widened(piece)[labels == subset.label] for piece in pieces] for *pieces, labels in labelled)
        parts, total = (_in_float64(*pieces) for pieces in kept if len(pieces[0])), subset.count
    squares = largest = 0.0
    counted = 0
    for norm, peak, count in parts:
        squares, largest, counted = squares + norm * norm, max(largest, peak), counted + count
    return Magnitude(min(math.sqrt(squares / max(counted, 1)), largest), largest), counted == total


def _in_float32(*tensors: torch.Tensor) -> list[tuple[float, float, int]]:
    """The norms in float32, at a quarter of the memory traffic. Empty where float32 is not precise enough."""
    if not all(tensor.is_floating_point() and tensor.element_size() <= 4 and tensor.numel() for tensor in tensors):
        return []
    pieces = chunks(*tensors, longer=4)
    norm, peak = _norms(first.float() - origin[0].float() if origin else first.float() for first, *origin in pieces)
    return [(norm, peak, tensors[0].numel())] if peak == 0 or _FLOAT32_RANGE[0] < peak < _FLOAT32_RANGE[1] else []


def _in_float64(*pieces: torch.Tensor) -> tuple[float, float, int]:
    values = widened(pieces[0]) if len(pieces) == 1 else widened(pieces[0]) - widened(pieces[1])
    norm, peak = _norms([values])
    if not math.isfinite(peak):
        values = values[values.isfinite()]
        norm, peak = _norms([values]) if len(values) else (0.0, 0.0)
    return norm, peak, len(values)


def _norms(pieces: Iterable[torch.Tensor]) -> tuple[float, float]:
    """The 2-norm and the largest magnitude, which is not finite unless every value is.

    They are read back once for all the pieces: on a shared card, each wait gives the card to another process.
    """
    rows = []
    for values in pieces:
        real = values.abs() if values.is_complex() else values
        # On the CPU, torch's norm adds the squares in a plain sequence, which loses the small ones.
        length = torch.linalg.vector_norm(real) if real.is_cuda else real.square().sum().sqrt()
        rows.append(torch.stack([length, *torch.aminmax(real)]))
    table = torch.stack(rows).cpu()
    return math.hypot(*table[:, 0].tolist()), float(table[:, 1:].abs().max())
