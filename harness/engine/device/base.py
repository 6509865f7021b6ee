"""The device interface, with its CPU implementation."""

import ctypes
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from harness.record import Launch

_M_PERTURB = -6
_LAUNCH_GAP_US = 1.0


@dataclass
class Findings:
    """What was seen around one guarded call."""

    peak_bytes: int = 0
    overrun: str = ""  # a write outside every allocation
    pinned_l2: bool = False


@dataclass(frozen=True)
class TracedCall:
    launches: tuple[Launch, ...]
    unfinished: bool  # some of them outlasted the caller's stream

    @property
    def time_us(self) -> float:
        """How long some kernel was running, with each gap between kernels as short as in a CUDA graph."""
        total_us = busy_until_us = 0.0
        for launch in sorted(self.launches, key=lambda launch: launch.start_us):
            end_us = max(busy_until_us, launch.start_us + launch.duration_us)
            total_us += end_us - busy_until_us - max(0.0, launch.start_us - busy_until_us - _LAUNCH_GAP_US)
            busy_until_us = end_us
        return total_us


@dataclass(frozen=True)
class Trace:
    calls: tuple[TracedCall, ...] = ()
    span_us: float = 0.0  # from the start of its first kernel to the end of its last


@dataclass(frozen=True)
class Segment:
    """One allocation of a worker's on the card, which the judge can open."""

    number: int  # no other allocation of that process has had it
    address: int
    size_bytes: int
    handle: str


class Device:
    name = "cpu"

    def synchronize(self) -> None:
        pass

    def release_memory(self) -> None:
        """Hands cached memory back, for the other process to use."""

    def take_peak_bytes(self) -> int:
        """The most that was allocated on a card since this was last called. Cached memory is handed back."""
        return 0

    def limit_memory(self, share: float) -> None:
        """Makes allocations fail beyond this share of the device's memory."""

    def spin(self, time_us: float) -> None:
        """Keeps a GPU busy, so that the host gets ahead of it."""

    def flush_cache(self) -> int:
        """Evicts everything from a GPU's L2. Returns how many bytes it read for that."""
        return 0

    def before_call(self, fill: Callable[[], object]) -> None:
        """`fill` copies in the inputs of a single call."""
        fill()

    def after_calls(self) -> None:
        """Raises if a kernel has failed to start."""

    @contextmanager
    def guard(self, output_bytes: Sequence[int]) -> Iterator[Findings]:
        """Fills new memory with garbage, so that an unwritten output shows. The findings are complete at the end."""
        mallopt = getattr(ctypes.CDLL(None), "mallopt", lambda *_: None)
        mallopt(_M_PERTURB, 0x80)
        try:
            yield Findings()
        finally:
            mallopt(_M_PERTURB, 0)

    def segments(self, addresses: Iterable[int]) -> tuple[Segment, ...]:
        """The allocations on a card that hold these addresses, as far as they can be shared."""
        return ()

    def start_trace(self) -> None:
        pass

    def mark(self) -> None:
        """Shows in the trace where a call begins or ends."""

    def stop_trace(self) -> Trace:
        return Trace()
