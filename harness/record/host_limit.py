"""Says where the wall speedup and the GPU speedup part, and why."""

from collections.abc import Sequence
from typing import Protocol

from harness.record.means import mean_speedup
from harness.record.parts import Caution, Timing, Verdict

_APART = 1.3


class Timed(Protocol):
    """What this reads of a `Record`."""

    @property
    def verdict(self) -> Verdict: ...
    @property
    def timings(self) -> Sequence[Timing]: ...
    @property
    def cautions(self) -> Sequence[Caution]: ...
    @property
    def format(self) -> int: ...


def host_limit(record: Timed) -> str:
    """Empty where the two agree, and for format 1, whose wall figures were not a loop's."""
    both = [
        (timing, timing.wall_speedup, timing.gpu_speedup, timing.wall_us / timing.gpu_us)
        for timing in record.timings
        if timing.wall_speedup and timing.gpu_speedup and timing.gpu_us
    ]
    if not (both and record.verdict.accepted and record.format > 1):
        return ""
    wall, gpu = mean_speedup(row[1] for row in both).value, mean_speedup(row[2] for row in both).value
    if gpu > _APART * wall or any(caution.kind == "host_bound" for caution in record.cautions):
        worst = max(both, key=lambda row: row[3])[0]
        where = ", ".join(filter(None, (worst.workload, worst.mode, worst.shape)))
        return (
            f"The host is the limit: a call takes {worst.wall_us:.1f} us in a loop, and its kernels "
            f"{worst.gpu_us:.1f} us ({where}). Cut the Python, the launches and the synchronising in forward."
        )
    if wall > _APART * gpu:
        return "The host is the limit for PyTorch, so a loop gains more from this solution than GPU time alone shows."
    return ""
