"""The stopwatch on a GPU: a spin, the inputs, a cold L2, and events around the call."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from time import perf_counter_ns

import torch

from harness.engine.device import driver, redzones
from harness.engine.device.base import Device, Reading, TracedCall
from harness.engine.device.beacon import Beacon, CardBeacon
from harness.engine.device.trace import Tracer

_SPIN_CYCLES_PER_US = 1900  # near enough on any card: the spin only has to outlast the host
_SETTLE_CYCLES = 30_000  # and up to as many again, so that no call keeps a fixed phase to the flush
_MOST_FOR_SIGNALS_US = 6.0
_JOIN_US = 3.0  # an all-streams event fires about 1.7 us behind the stream's own, even with nothing left to wait for


class LaunchError(RuntimeError):
    pass


class CudaDevice(Device):
    name = "cuda"

    def __init__(self) -> None:
        super().__init__()
        l2_bytes = torch.cuda.get_device_properties(0).L2_cache_size
        self._filler = torch.zeros(max(2 * l2_bytes, 32 << 20) // 4, dtype=torch.float32, device="cuda")
        self._start, self._end, self._all_ended = driver.Event(), driver.Event(), driver.Event()
        self._stream = torch.cuda.default_stream()
        self._tracer = Tracer()
        self._pinned_l2_bytes = driver.pinned_l2_bytes()
        self._spin_us = self._join_us = 0.0
        self._allocated_bytes: int | None = None
        self._is_guarded = False
        self.card_beacon = Beacon()

    def synchronize(self) -> None:
        driver.synchronize()

    def release_memory(self) -> None:
        torch.cuda.empty_cache()

    def take_peak_bytes(self) -> int:
        peak_bytes = torch.cuda.max_memory_reserved()
        self.release_memory()
        torch.cuda.reset_peak_memory_stats()
        return peak_bytes

    def limit_memory(self, share: float) -> None:
        torch.cuda.set_per_process_memory_fraction(share)

    def start(self, spin_us: float, fill: Callable[[], object]) -> None:
        torch.cuda.set_stream(self._stream)
        driver.unpin_l2()
        self._spin_us = spin_us
        self._signals_us  # noqa: B018 (measured before the first call, and outside any trace's marks)
        torch.cuda._sleep(int(spin_us * _SPIN_CYCLES_PER_US))
        fill()
        self._filler.zero_()
        self._filler.sum()  # reading it back leaves clean lines, so the call does not pay for their write-back
        torch.cuda._sleep(_SETTLE_CYCLES + perf_counter_ns() % _SETTLE_CYCLES)
        self._allocated_bytes = None
        if self._is_guarded:
            torch.cuda.reset_peak_memory_stats()
            self._allocated_bytes = torch.cuda.memory_allocated()
        if not spin_us:
            driver.synchronize()
            return self._start_on_the_host()
        self._tracer.mark()
        self._start.record()
        self.card_beacon.started()  # inside the events, so that an honest time is never shorter than the judge's
        self._started_ns = perf_counter_ns()

    def stop(self) -> None:
        if self._spin_us:
            self._stop_events()
        else:
            driver.synchronize()
            super().stop()
        torch.cuda.set_stream(self._stream)
        if self._spin_us:
            self._tracer.mark()
        _check_launches()

    def read(self) -> Reading:
        driver.synchronize()
        time_us = host_us = (self._stopped_ns - self._started_ns) / 1e3
        if self._spin_us:
            time_us = max(self._end.since_us(self._start), self._all_ended.since_us(self._start) - self._join_us)
            time_us = max(time_us - self._signals_us, 1.0)
        if self._allocated_bytes is None:
            return Reading(time_us, host_us)
        peak_bytes = torch.cuda.max_memory_allocated() - self._allocated_bytes
        return Reading(time_us, host_us, peak_bytes, pinned_l2=driver.pinned_l2_bytes() != self._pinned_l2_bytes)

    def signal_through(self, host: int, card: int) -> None:
        super().signal_through(host, card)
        with suppress(driver.DriverError):  # without these signals, the judge still times the whole request
            self.card_beacon = CardBeacon(card)

    @cached_property
    def _signals_us(self) -> float:
        """What the two signals add to the time between the events."""
        beacons = [Beacon(), self.card_beacon] * 5
        events = [driver.Event() for _ in range(len(beacons) + 1)]
        torch.cuda._sleep(500 * _SPIN_CYCLES_PER_US)
        events[0].record()
        for beacon, event in zip(beacons, events[1:], strict=True):
            beacon.rehearse()
            event.record()
        driver.synchronize()
        gaps_us = list(map(driver.Event.since_us, events[1:], events))
        return min(max(min(gaps_us[1::2]) - min(gaps_us[::2]), 0.0), _MOST_FOR_SIGNALS_US)

    def _stop_events(self) -> None:
        self._stopped_ns = perf_counter_ns()
        self.card_beacon.ended()
        self._end.record()
        if self._tracer.is_active:  # a trace sees every stream by itself
            self._all_ended.record()
        else:
            self._all_ended.record_all_streams()
        # Where the GPU has caught up with the host, the gap between the two events is the host's.
        self._join_us = _JOIN_US + ((perf_counter_ns() - self._stopped_ns) / 1e3 if self._end.has_fired() else 0.0)

    @contextmanager
    def guard(self, output_bytes: Sequence[int] | None) -> Iterator[list[str]]:
        self._is_guarded = output_bytes is not None
        if output_bytes is None:
            yield []
        else:
            with redzones.watch(output_bytes) as overruns:
                yield overruns

    def start_trace(self, attribute: bool) -> None:
        self._tracer.start(attribute)

    def stop_trace(self) -> tuple[TracedCall, ...]:
        return self._tracer.stop()


class WatchedDevice(Device):
    """A GPU under a sanitizer or a profiler: no spin and no flush, and the profiler on for the call alone."""

    name = "cuda"

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def start(self, spin_us: float, fill: Callable[[], object]) -> None:
        super().start(spin_us, fill)
        torch.cuda.synchronize()
        torch.cuda.profiler.start()

    def stop(self) -> None:
        torch.cuda.synchronize()
        torch.cuda.profiler.stop()
        super().stop()


def _check_launches() -> None:
    try:
        torch.cuda._sleep(0)  # torch looks for errors after a launch of its own
    except RuntimeError as error:
        driver.synchronize()  # raises if it was a running kernel that failed
        raise LaunchError(
            f"a kernel did not start, and nothing checked for that ({str(error).splitlines()[0]}). "
            "Check its grid, its block and its shared memory, which needs an opt-in above 48 KiB"
        ) from None
