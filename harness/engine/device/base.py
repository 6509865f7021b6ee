"""The device interface, with its CPU implementation."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from time import perf_counter_ns, sleep

from harness.engine.device.beacon import Beacon, HostBeacon
from harness.record import Launch

_M_PERTURB = -6
_LAUNCH_GAP_US, _STALL_US = 1.0, 6.0
_FREE_SIGNALLING_NS = 18_000  # within the margin of the judge's clock


@dataclass(frozen=True)
class Reading:
    time_us: float  # on the device
    host_us: float  # until the call returned; without a spin, until the device was idle
    peak_bytes: int = 0  # measured in guarded calls
    overrun: str = ""  # a write outside every allocation, found in guarded calls
    pinned_l2: bool = False
    knows_its_mode: bool = True  # the model has looked at `training`, in this call or an earlier one


@dataclass(frozen=True)
class TracedCall:
    launches: tuple[Launch, ...]
    unfinished: bool  # some of them outlasted the caller's stream

    @property
    def span_us(self) -> float:
        return max((launch.start_us + launch.duration_us for launch in self.launches), default=0.0)

    @property
    def time_us(self) -> float:
        """The span, with each gap between back-to-back kernels counted alike.

        That gap is 1 us in one process and 3 us in another that runs the same code. A longer one is a real stall.
        """
        excess_us = busy_until_us = 0.0
        for launch in sorted(self.launches, key=lambda launch: launch.start_us):
            gap_us = launch.start_us - busy_until_us
            excess_us += gap_us - _LAUNCH_GAP_US if _LAUNCH_GAP_US < gap_us < _STALL_US else 0.0
            busy_until_us = max(busy_until_us, launch.start_us + launch.duration_us)
        return self.span_us - excess_us


class Device:
    name = "cpu"

    def __init__(self) -> None:
        self._started_ns = self._stopped_ns = self._signalling_ns = 0
        self.host_beacon = Beacon()

    def signal_through(self, host: int, card: int) -> None:
        """From now on, signals each call's start and end to a HostClock or a CardClock with these descriptors."""
        self.host_beacon = HostBeacon(host)

    def synchronize(self) -> None:
        pass

    def release_memory(self) -> None:
        """Hand cached memory back, for the other process to use."""

    def take_peak_bytes(self) -> int:
        """The most that was allocated on a card since this was last called. Cached memory is handed back."""
        return 0

    def limit_memory(self, share: float) -> None:
        """Make allocations fail beyond this share of the device's memory."""

    def start(self, spin_us: float, fill: Callable[[], object]) -> None:
        fill()
        sleep(1e-4)  # both sides start on a fresh time slice, though the judge has been busy and the worker has not
        self._start_on_the_host()

    def _start_on_the_host(self) -> None:
        before_ns = perf_counter_ns()
        self.host_beacon.started()
        self._started_ns = perf_counter_ns()
        self._signalling_ns = self._started_ns - before_ns

    def stop(self) -> None:
        """Slow signals count as part of the call, so that an honest time is never far below the judge's."""
        stopped_ns = perf_counter_ns()
        self.host_beacon.ended()
        self._signalling_ns += perf_counter_ns() - stopped_ns
        self._stopped_ns = stopped_ns + max(0, self._signalling_ns - _FREE_SIGNALLING_NS)

    def read(self) -> Reading:
        elapsed_us = (self._stopped_ns - self._started_ns) / 1e3
        return Reading(elapsed_us, elapsed_us)

    @contextmanager
    def guard(self, output_bytes: Sequence[int] | None) -> Iterator[list[str]]:
        """Fills new memory with garbage, so that an unwritten output shows. Yields a list of any stray writes."""
        mallopt = getattr(ctypes.CDLL(None), "mallopt", None) if output_bytes is not None else None
        if mallopt:
            mallopt(_M_PERTURB, 0x80)
        try:
            yield []
        finally:
            if mallopt:
                mallopt(_M_PERTURB, 0)

    def start_trace(self, attribute: bool) -> None:
        """With `attribute`, learn who launched each kernel, which slows the host."""

    def stop_trace(self) -> tuple[TracedCall, ...]:
        """The calls since `start_trace`; none where the device cannot be traced."""
        return ()
