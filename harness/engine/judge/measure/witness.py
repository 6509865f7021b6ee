"""Fixes a block's outputs at the moment its clock stops, by reading a few secret places of them."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from operator import mul

import torch

from harness.engine.model.outputs import OUTPUT
from harness.engine.protocol.timing import Result

_RUN_ELEMENTS = 64


@dataclass(frozen=True)
class _Seen:
    """Consecutive elements of one result, along the dimension in which they are neighbours in memory."""

    name: str
    index: tuple[int, ...]
    dimension: int | None  # None for a single element
    data: bytes | None  # None if they could not be read

    def agrees_with(self, tensor: torch.Tensor) -> bool:
        if len(self.index) != tensor.dim() or any(
            at >= size for at, size in zip(self.index, tensor.shape, strict=True)
        ):
            return True  # this call's result is smaller than the first one was
        run = tuple(
            slice(at, at + (_RUN_ELEMENTS if axis == self.dimension else 1)) for axis, at in enumerate(self.index)
        )
        now = tensor[run].reshape(-1).cpu().clone(memory_format=torch.contiguous_format).view(torch.uint8)
        return self.data is not None and self.data.startswith(now.numpy().tobytes())


class Witness:
    """It chooses its places before the block runs, so that reading them takes only microseconds."""

    def __init__(self, results: Sequence[Result], count: int, calls: Sequence[int], secret: random.Random) -> None:
        self._results, self._count = results, count
        self._starts = list(accumulate((count * (1 + len(result.shape)) for result in results), initial=0))
        self._table: Sequence[int] = [0] * self._starts[-1]
        self._wanted = [
            (call, position, tuple(map(secret.randrange, result.shape)), getattr(torch, result.dtype).itemsize)
            for call in reversed(calls)  # the last call is the likeliest to be unfinished
            for position, result in enumerate(results)
        ]
        self._seen: dict[int, list[_Seen]] = {}

    def read(self, table: bytes, read_memory: Callable[[int, int], bytes | None]) -> None:
        if len(table) == 8 * len(self._table):
            self._table = memoryview(table).cast("q")
        for call, position, index, element_bytes in self._wanted:
            result, first = self._results[position], self._starts[position] + self._count + call * len(index)
            address, strides = self._table[self._starts[position] + call], self._table[first : first + len(index)]
            dimension = next((axis for axis, step in enumerate(strides) if step == 1 and result.shape[axis] > 1), None)
            start = address + element_bytes * sum(map(mul, index, strides))
            data = read_memory(start, element_bytes * (1 if dimension is None else _RUN_ELEMENTS)) if address else None
            self._seen.setdefault(call, []).append(_Seen(result.name, index, dimension, data))

    @property
    def needs_copies(self) -> bool:
        """Whether an output has no place of its own: it cannot be read as it lies, or a later call reuses it."""
        starts = (at for at, result in zip(self._starts, self._results, strict=False) if result.name.startswith(OUTPUT))
        return any(len(set(self._table[at : at + self._count]) - {0}) < self._count for at in starts)

    def agrees_with(self, call: int, name: str, tensor: torch.Tensor) -> bool:
        return all(seen.agrees_with(tensor) for seen in self._seen.get(call, ()) if seen.name == name)
