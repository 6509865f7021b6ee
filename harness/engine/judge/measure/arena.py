"""Keeps a block's inputs out of a worker's reach until the clock runs.

They are drawn in the judge's own memory, and copied into the shared arena in one go once the worker is ready.
Whatever the worker takes of the device during that copy is charged to it.
"""

import time
from collections.abc import Callable, Iterable

import torch

from harness.engine.device.driver import DriverError
from harness.engine.device.roofline import rates_of
from harness.engine.judge.context.card_access import CardAccess
from harness.engine.memory_plan import OutOfMemory
from harness.engine.model.arguments import Arguments, Layout
from harness.engine.protocol.shared_buffer import SharedBuffer
from harness.engine.protocol.timing import slot, slot_bytes
from harness.system.processes import activity_of

# What a copy on a GPU may take beyond its bytes at the card's rate. To get a turn on the card, another context has to
# be switched in and out again, which takes longer.
_COPY_MARGIN_SHARE, _COPY_MARGIN_US = 0.03, 250.0
_FALLING_ASLEEP_S = (1e-4,) * 5 + (1e-3,) * 20


class Arena:
    def __init__(self, size_bytes: int, access: CardAccess, worker_pids: Callable[[], list[int]]) -> None:
        self._device, self._worker_pids, self._pids = access.device, worker_pids, list[int]()
        self._bytes_per_us = rates_of(access.card).bytes_per_us if access.is_gpu else 0.0
        self.is_direct = access.has_ipc or not access.is_gpu  # the worker's calls read it as it is
        try:
            self.buffer = SharedBuffer.on_card(size_bytes) if access.has_ipc else SharedBuffer.on_host(size_bytes)
        except DriverError as error:
            raise OutOfMemory from error
        self._layout: Layout | None = None
        self._drawn = torch.empty(0, dtype=torch.uint8, device=self._device.name)
        self._slots: list[list[torch.Tensor]] = []
        self.skeletons: list[str] = []  # the rest of each call's arguments

    def draw(self, layout: Layout, count: int, draws: Iterable[Arguments]) -> None:
        """Takes `count` calls' inputs, which the worker cannot see yet."""
        if (layout, count) != (self._layout, len(self._slots)):
            self.drop_inputs()
            self._drawn = self._drawn.new_empty(count * slot_bytes(layout))
            self._slots = [slot(self._drawn, layout, number) for number in range(count)]
        self._layout, self.skeletons = layout, []
        for memories, inputs in zip(self._slots, draws, strict=True):
            for target, source in zip(memories, inputs.memories, strict=True):
                target.copy_(source)
            self.skeletons.append(inputs.form.skeleton)
        self._device.synchronize()

    def drop_inputs(self) -> None:
        self._layout, self._drawn, self._slots, self.skeletons = None, self._drawn.new_empty(0), [], []

    def close(self) -> None:
        self.drop_inputs()
        del self.buffer

    def fill(self) -> None:
        self.buffer.bytes[: len(self._drawn)].copy_(self._drawn)

    def reveal(self) -> tuple[int, float]:
        """Fills the arena, and leaves the caches cold. Returns the moment from which the block counts, in nanoseconds,
        and the microseconds that it is charged from before then.
        """
        if not self.is_direct:  # the worker has had its inputs already
            self._device.spin(0)
            self._device.synchronize()
            return time.perf_counter_ns(), 0.0
        return self._reveal_on_card() if self._device.name == "cuda" else self._reveal_on_host()

    def _reveal_on_card(self) -> tuple[int, float]:
        """Contexts take turns on the card, so a worker that computes meanwhile shows as a slow copy."""
        self._device.spin(0)  # brings this context onto the card
        self._device.synchronize()
        started_ns = time.perf_counter_ns()
        self.fill()
        moved_bytes = 2 * len(self._drawn) + self._device.flush_cache()
        self._device.synchronize()
        ended_ns = time.perf_counter_ns()
        allowed_us = (1 + _COPY_MARGIN_SHARE) * moved_bytes / self._bytes_per_us + _COPY_MARGIN_US
        return ended_ns, max(0.0, (ended_ns - started_ns) / 1e3 - allowed_us)

    def _reveal_on_host(self) -> tuple[int, float]:
        """The copy is free only if all of the worker's processes sleep throughout."""
        known = self._pids or self._worker_pids()
        for pause_s in _FALLING_ASLEEP_S:
            if not (before := activity_of(known)).is_running:
                break
            time.sleep(pause_s)
        self._pids = self._worker_pids()
        started_ns = time.perf_counter_ns()
        self.fill()
        has_slept = self._pids == known and not before.is_running and activity_of(known) == before
        ended_ns = time.perf_counter_ns()
        return ended_ns, 0.0 if has_slept else (ended_ns - started_ns) / 1e3
