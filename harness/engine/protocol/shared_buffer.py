"""Bytes that a judge and its worker both see: on the card through CUDA IPC, or else in a sealed memory file."""

import mmap
import os
import weakref
from dataclasses import dataclass

import torch

from harness.engine.device import driver
from harness.system.memory import sealed_memory

ALIGNMENT = 512  # that of torch's CUDA allocator


def aligned(size_bytes: int) -> int:
    return -(-size_bytes // ALIGNMENT) * ALIGNMENT


@dataclass(frozen=True)
class BufferAddress:
    """What a worker opens a buffer by. Without a handle, the buffer's file comes with the message."""

    handle: str
    size_bytes: int


class SharedBuffer:
    """It is given back once neither it nor any view of its bytes is left."""

    def __init__(self, data: torch.Tensor, handle: str = "", descriptor: int | None = None) -> None:
        self.bytes, self.address = data, BufferAddress(handle, data.nbytes)
        self.descriptors = () if descriptor is None else (descriptor,)
        if descriptor is not None:
            weakref.finalize(self, os.close, descriptor)

    @classmethod
    def on_card(cls, size_bytes: int) -> "SharedBuffer":
        """Raises DriverError where there is no CUDA IPC, or no room."""
        memory, handle = driver.allocate_shared(size_bytes)
        return cls(torch.as_tensor(memory, device="cuda").zero_(), handle)

    @classmethod
    def on_host(cls, size_bytes: int, *, mapped: bool = False) -> "SharedBuffer":
        return cls.opened(BufferAddress("", size_bytes), [sealed_memory("shared", size_bytes)], mapped=mapped)

    @classmethod
    def opened(cls, address: BufferAddress, descriptors: list[int], *, mapped: bool = False) -> "SharedBuffer":
        """`mapped` gives host memory an address on the card, so that a copy queues behind a spin like any other."""
        if address.handle:
            return cls(torch.as_tensor(driver.open_shared(address.handle, address.size_bytes), device="cuda"))
        pages = mmap.mmap(descriptor := descriptors.pop(), address.size_bytes)
        if mapped:
            return cls(torch.as_tensor(driver.map_host_memory(pages), device="cuda"), descriptor=descriptor)
        return cls(torch.frombuffer(pages, dtype=torch.uint8), descriptor=descriptor)
