"""The device interface on a GPU."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property

import torch

from harness.engine.device import driver, redzones
from harness.engine.device.base import Device, Findings, Segment, Trace
from harness.engine.device.trace import Tracer

_SPIN_CYCLES_PER_US = 1900  # near enough on any card: a spin only has to outlast the host
_SPIN_BEFORE_INPUTS_US = 250.0


class LaunchError(RuntimeError):
    pass


class CudaDevice(Device):
    name = "cuda"

    def __init__(self) -> None:
        self._tracer = Tracer()  # which starts CUDA
        self._stream = torch.cuda.default_stream()
        self._pinned_l2_bytes = driver.pinned_l2_bytes()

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
        torch.cuda.set_per_process_memory_fraction(min(share, 1.0))

    def spin(self, time_us: float) -> None:
        torch.cuda._sleep(int(time_us * _SPIN_CYCLES_PER_US))

    def flush_cache(self) -> int:
        """It only reads, which leaves clean lines: the next call does not pay for their write-back."""
        driver.unpin_l2()
        self._filler.sum()
        return self._filler.nbytes

    def before_call(self, fill: Callable[[], object]) -> None:
        """The inputs come behind a spin, so a stream that does not wait for the caller's reads old values."""
        self.spin(_SPIN_BEFORE_INPUTS_US)
        fill()

    def after_calls(self) -> None:
        torch.cuda.set_stream(self._stream)
        _check_launches()

    @contextmanager
    def guard(self, output_bytes: Sequence[int]) -> Iterator[Findings]:
        findings = Findings()
        with redzones.watch(output_bytes) as overruns:
            torch.cuda.reset_peak_memory_stats()
            allocated_bytes = torch.cuda.memory_allocated()
            yield findings
            findings.peak_bytes = torch.cuda.max_memory_allocated() - allocated_bytes
        findings.overrun = overruns[0] if overruns else ""
        findings.pinned_l2 = driver.pinned_l2_bytes() != self._pinned_l2_bytes

    def segments(self, addresses: Iterable[int]) -> tuple[Segment, ...]:
        found, end = [], 0
        for address in sorted(addresses):
            with suppress(driver.DriverError):
                if address >= end:
                    found.append(segment := Segment(*driver.export(address)))
                    end = segment.address + segment.size_bytes
        return tuple(found)

    def start_trace(self) -> None:
        self._tracer.start()

    def mark(self) -> None:
        self._tracer.mark()

    def stop_trace(self) -> Trace:
        return self._tracer.stop()

    @cached_property
    def _filler(self) -> torch.Tensor:
        l2_bytes = torch.cuda.get_device_properties(0).L2_cache_size
        return torch.zeros(max(2 * l2_bytes, 32 << 20) // 4, dtype=torch.float32, device="cuda")


class WatchedDevice(Device):
    """A GPU under a sanitizer or a profiler: no spin, and the profiler on for the call alone."""

    name = "cuda"

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def before_call(self, fill: Callable[[], object]) -> None:
        fill()
        torch.cuda.synchronize()
        torch.cuda.profiler.start()

    def after_calls(self) -> None:
        torch.cuda.synchronize()
        torch.cuda.profiler.stop()


def _check_launches() -> None:
    try:
        torch.cuda._sleep(0)  # torch looks for errors after a launch of its own
    except RuntimeError as error:
        driver.synchronize()  # raises if it was a running kernel that failed
        raise LaunchError(
            f"a kernel did not start, and nothing checked for that ({str(error).splitlines()[0]}). "
            "Check its grid, its block and its shared memory, which needs an opt-in above 48 KiB"
        ) from None
