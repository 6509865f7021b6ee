"""One buffer that a judge and its worker both see. Tensors of any size pass through it, a window at a time."""

import fcntl
import mmap
import os
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from harness.device import driver

SIZE_BYTES = 192 << 20
_ALIGNMENT = 256


@dataclass(frozen=True)
class Piece:
    tensor: int
    start: int  # in the tensor's bytes
    offset: int  # in the buffer
    size: int


def windows(sizes_bytes: Sequence[int], capacity: int = SIZE_BYTES) -> list[list[Piece]]:
    """Both sides derive the same plan from the sizes alone. There is always at least one window."""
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
            offset += -(-size // _ALIGNMENT) * _ALIGNMENT
    return plan


class Staging:
    """Its methods take contiguous tensors, and do not wait for the device."""

    def __init__(self, buffer: torch.Tensor, descriptor: int | None = None, handle: str = "") -> None:
        self._buffer = buffer
        self.descriptor, self.handle = descriptor, handle  # what the worker attaches with, on the CPU and on a GPU

    @classmethod
    def create(cls, device: str) -> "Staging":
        if device == "cuda":
            memory, handle = driver.allocate_shared(SIZE_BYTES)
            return cls(torch.as_tensor(memory, device="cuda"), handle=handle)
        descriptor = os.memfd_create("staging", os.MFD_ALLOW_SEALING)
        os.ftruncate(descriptor, SIZE_BYTES)
        fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)  # or a worker could crash the judge with it
        return cls.attach(descriptor, "")

    @classmethod
    def attach(cls, descriptor: int, handle: str) -> "Staging":
        if handle:
            return cls(torch.as_tensor(driver.open_shared(handle, SIZE_BYTES), device="cuda"))
        return cls(torch.frombuffer(mmap.mmap(descriptor, SIZE_BYTES), dtype=torch.uint8), descriptor)

    def write(self, tensors: Sequence[torch.Tensor], window: list[Piece]) -> None:
        for piece in window:
            staged, own = self._ends(tensors, piece)
            staged.copy_(own)

    def read(self, tensors: Sequence[torch.Tensor], window: list[Piece]) -> None:
        for piece in window:
            staged, own = self._ends(tensors, piece)
            own.copy_(staged)

    def _ends(self, tensors: Sequence[torch.Tensor], piece: Piece) -> tuple[torch.Tensor, torch.Tensor]:
        tensor = tensors[piece.tensor]
        raw = tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
        return self._buffer[piece.offset : piece.offset + piece.size], raw[piece.start : piece.start + piece.size]
