"""Passes tensors of any size between a judge and its worker, through one shared buffer, a window at a time."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from harness.engine.protocol.shared_buffer import SharedBuffer, aligned

_SIZE_BYTES = (192 << 20, 512 << 20)  # each window costs a GPU two changes of context, so a large card gets more
_SHARE_OF_CARD = 256


@dataclass(frozen=True)
class Piece:
    tensor: int
    start: int  # in the tensor's bytes
    offset: int  # in the buffer
    size: int


Window = tuple[Piece, ...]


def windows(sizes_bytes: Sequence[int], capacity: int) -> list[Window]:
    """There is always at least one."""
    plan: list[list[Piece]] = [[]]
    offset = 0
    for tensor, total in enumerate(sizes_bytes):
        start = 0
        while start < total:
            if offset >= capacity:
                plan.append([])
                offset = 0
            size = min(total - start, capacity - offset)
            plan[-1].append(Piece(tensor, start, offset, size))
            start += size
            offset += aligned(size)
    return list(map(tuple, plan))


def staging_bytes(card_bytes: int = 0) -> int:
    return aligned(min(max(card_bytes // _SHARE_OF_CARD, _SIZE_BYTES[0]), _SIZE_BYTES[1]))


class Staging:
    """Its methods take contiguous tensors, and do not wait for the device."""

    def __init__(self, buffer: SharedBuffer) -> None:
        self.buffer, self._bytes, self.size_bytes = buffer, buffer.bytes, buffer.bytes.nbytes

    def plan(self, tensors: Sequence[torch.Tensor]) -> list[Window]:
        return windows([tensor.nbytes for tensor in tensors], self.size_bytes)

    def write(self, tensors: Sequence[torch.Tensor], window: Window) -> None:
        for piece in window:
            staged, own = self._ends(tensors, piece)
            staged.copy_(own)

    def read(self, tensors: Sequence[torch.Tensor], window: Window) -> None:
        for piece in window:
            staged, own = self._ends(tensors, piece)
            own.copy_(staged)

    def _ends(self, tensors: Sequence[torch.Tensor], piece: Piece) -> tuple[torch.Tensor, torch.Tensor]:
        tensor = tensors[piece.tensor]
        raw = tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
        return self._bytes[piece.offset : piece.offset + piece.size], raw[piece.start : piece.start + piece.size]
