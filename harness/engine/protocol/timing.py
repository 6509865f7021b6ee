"""The requests by which a judge has a worker run a block of calls, and where the block's tensors lie.

The *arena* is a shared buffer with a slot for each call's inputs. The judge fills it once the worker is ready.
The *line* carries the three signals of a block: ready, go, and done. The last is a table of 64-bit integers: for each
result, its address in every call and then its strides in every call.
"""

from dataclasses import dataclass

import torch

from harness.engine.device.base import Segment, Trace
from harness.engine.model.arguments import Layout
from harness.engine.protocol.shared_buffer import ALIGNMENT, BufferAddress, aligned
from harness.engine.protocol.starting import Done, Request
from harness.plain import TextEnum


def slot_bytes(layout: Layout) -> int:
    return max(ALIGNMENT, sum(aligned(storage.size_bytes) for storage in layout.storages))


def slot(arena: torch.Tensor, layout: Layout, number: int) -> list[torch.Tensor]:
    """The memory of one call's inputs. Each is a storage of its own, as if it had been allocated."""
    start, memories = number * slot_bytes(layout), []
    for storage in layout.storages:
        memories.append(part(arena, start, storage.size_bytes, getattr(torch, storage.dtype)))
        start += aligned(storage.size_bytes)
    return memories


def part(arena: torch.Tensor, start: int, size_bytes: int, dtype: torch.dtype) -> torch.Tensor:
    storage = arena.untyped_storage()[start : start + size_bytes]  # it keeps the whole alive
    return torch.empty(0, dtype=dtype, device=arena.device).set_(storage)


@dataclass(frozen=True)
class OpenArena(Request[Done]):
    """The worker's end of the line comes with the message, after any file of the buffer's."""

    buffer: BufferAddress
    is_direct: bool  # the calls read it as it is. Otherwise it is in host memory, and is first copied to the card.
    memory_share: float


@dataclass(frozen=True)
class ArenaClosed:
    is_released: bool  # false if the solution still holds one of its tensors


@dataclass(frozen=True)
class CloseArena(Request[ArenaClosed]):
    memory_share: float


class Reseeding(TextEnum):
    """Which generators are seeded before each call of a block."""

    NONE = "none"
    TORCH = "torch"
    ALL = "all"


@dataclass(frozen=True)
class Result:
    """An output, or an input that is written to, whose place the worker must give before the clock stops."""

    name: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def size_bytes(self) -> int:
        return torch.Size(self.shape).numel() * getattr(torch, self.dtype).itemsize


@dataclass(frozen=True)
class RunBlock(Request[Done]):
    """Make one call for each seed, from the saved state. With no seeds, the block only shows what a block costs."""

    mode: str
    layout: Layout
    skeletons: tuple[str, ...]
    seeds: tuple[int, ...]
    reseeding: Reseeding
    results: tuple[Result, ...]
    is_stateful: bool = False
    copies_outputs: bool = False  # into the arena, behind the inputs, after each call
    trace_after_us: float | None = None  # trace its kernels, behind a spin of this length
    lead_in: int = 0  # so many of the last block's calls are first made again, for a host as warm as in a long loop


@dataclass(frozen=True)
class BlockEnded:
    arena_address: int
    segments: tuple[Segment, ...]  # the other allocations on the card that hold its results
    held_bytes: int  # by one call's outputs, with all that they are views of
    trace: Trace


@dataclass(frozen=True)
class EndBlock(Request[BlockEnded]):
    pass


@dataclass(frozen=True)
class SelectCall(Request[Done]):
    """Make the leaves of one call of the block those that `Describe` and `Send` read."""

    number: int
