"""Reads a worker's memory without its help: through /proc on the CPU, and through CUDA IPC on a GPU."""

import math
import os
from bisect import bisect
from contextlib import suppress
from functools import cache

import torch

from harness.engine.device import driver
from harness.engine.device.base import Segment
from harness.engine.protocol.timing import BlockEnded

_MOST_SEGMENTS = 1024


@cache
def is_readable_here(device: str) -> bool:
    """Whether this machine allows it, as the judge's own memory shows. Torch's other CUDA allocators do not."""
    tensor = torch.ones(1, device=device)
    try:
        if device == "cuda":
            return bool(driver.export(tensor.data_ptr()))
        with open("/proc/self/mem", "rb", buffering=0) as file:
            return bool(os.pread(file.fileno(), 1, tensor.data_ptr()))
    except (OSError, driver.DriverError):
        return False


class HostMemory:
    def __init__(self, descriptor: int | None) -> None:
        self._descriptor = descriptor

    def read(self, address: int, size_bytes: int) -> bytes | None:
        with suppress(OSError, OverflowError):
            return None if self._descriptor is None else os.pread(self._descriptor, size_bytes, address)
        return None

    def follow(self, ended: BlockEnded) -> bool:
        return True


class CardMemory:
    """Opening an allocation takes too long for the clock, so it holds open those that the last block used."""

    def __init__(self, arena: torch.Tensor) -> None:
        self._arena, self._arena_address = arena, 0
        self._open: dict[Segment, driver.Memory] = {}
        self._ranges: list[tuple[int, int, int]] = []  # each one's address there, its size, and its address here

    def read(self, address: int, size_bytes: int) -> bytes | None:
        """It reads less where an allocation ends."""
        position = bisect(self._ranges, (address, math.inf))
        start, length, here = self._ranges[position - 1] if position else (0, 0, 0)
        if start <= address < start + length:
            with suppress(driver.DriverError):
                return bytes(driver.read(here + address - start, min(size_bytes, start + length - address)))
        return None

    def follow(self, ended: BlockEnded) -> bool:
        """Opens what this block used. False if some of that was not open while it ran."""
        used = set(ended.segments)
        was_open = ended.arena_address == self._arena_address and self._open.keys() >= used
        self._arena_address = ended.arena_address
        self._open = {segment: memory for segment, memory in self._open.items() if segment in used}
        for segment in ended.segments[:_MOST_SEGMENTS]:
            with suppress(driver.DriverError, ValueError):
                self._open[segment] = self._open.get(segment) or driver.open_shared(segment.handle, segment.size_bytes)
        ranges = [(segment.address, segment.size_bytes, memory.address) for segment, memory in self._open.items()]
        self._ranges = sorted([*ranges, (ended.arena_address, self._arena.nbytes, self._arena.data_ptr())])
        return was_open
