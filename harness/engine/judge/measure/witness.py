"""Fixes a block's outputs at the moment its clock stops, by reading a few secret places of them."""

import base64
import binascii
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from harness.engine.model.outputs import OUTPUT
from harness.engine.protocol.timing import Places, Result

_MOST_RESULTS, _RUN_ELEMENTS = 4, 64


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
        self._columns = np.cumsum([0, *(1 + len(result.shape) for result in results)]).tolist()
        self._table = np.zeros((count, self._columns[-1]), np.int64)
        self._wanted = [
            (call, position, tuple(secret.randrange(size) for size in results[position].shape))
            for call in reversed(calls)  # the last call is the likeliest to be unfinished
            for position in secret.sample(range(len(results)), min(len(results), _MOST_RESULTS))
        ]
        self._seen: dict[int, list[_Seen]] = {}

    def take(self, places: Places) -> None:
        try:
            self._table = np.frombuffer(base64.b64decode(places.table), np.int64).reshape(self._table.shape)
        except (ValueError, binascii.Error):
            return

    def read(self, read_memory: Callable[[int, int], bytes | None]) -> None:
        for call, position, index in self._wanted:
            result = self._results[position]
            address, *strides = self._table[call, self._columns[position] : self._columns[position + 1]].tolist()
            along = (axis for axis, stride in enumerate(strides) if stride == 1 and result.shape[axis] > 1)
            dimension, element_bytes = next(along, None), getattr(torch, result.dtype).itemsize
            start = address + element_bytes * sum(at * stride for at, stride in zip(index, strides, strict=True))
            data = read_memory(start, element_bytes * (1 if dimension is None else _RUN_ELEMENTS)) if address else None
            self._seen.setdefault(call, []).append(_Seen(result.name, index, dimension, data))

    @property
    def needs_copies(self) -> bool:
        """Whether an output has no place of its own: it cannot be read as it lies, or a later call reuses it."""
        columns = (
            at for at, result in zip(self._columns, self._results, strict=False) if result.name.startswith(OUTPUT)
        )
        return any(len(set(self._table[:, at].tolist()) - {0}) < self._count for at in columns)

    def agrees_with(self, call: int, name: str, tensor: torch.Tensor) -> bool:
        return all(seen.agrees_with(tensor) for seen in self._seen.get(call, ()) if seen.name == name)
