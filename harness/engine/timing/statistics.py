"""Speedups with their intervals, and the rule for when to stop sampling."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median

from harness.record import Speedup

# What more samples cannot average away, between two processes that run the same code: an offset that depends on the
# clock, and a share: where each one's memory lies and, for events, the gaps between its launches.
# benchmarks/timing.py checks the coverage.
OFFSET_US = {"events": 0.75, "cupti": 0.1, "host": 0.5}
PLACEMENT_SHARE = {"events": 0.015, "cupti": 0.002, "host": 0.01}
_GAP_US, _SYNC_US = 2.0, 10.0  # by how much a launch's gap, and a wait for the device, differ between processes
WALL_OFFSET_US, HOST_SHARE = 5.0, 0.2  # the host's part of a call differs far more between two processes


def speedup(
    baseline_us: Sequence[float], solution_us: Sequence[float], clock: str, launches: float = math.inf
) -> Speedup:
    """With few `launches` in a long call, their gaps are a small part of what events measure."""
    baseline, solution = median(baseline_us), median(solution_us)
    share = PLACEMENT_SHARE[clock]
    if clock == "events":
        share = min(share, PLACEMENT_SHARE["cupti"] + (_SYNC_US + _GAP_US * launches) / min(baseline, solution))
    systematic = OFFSET_US[clock] / min(baseline, solution) + share
    return _around(baseline / solution, math.hypot(sampling_error(baseline_us, solution_us), systematic))


def wall_speedup(
    baseline_us: Sequence[float],
    solution_us: Sequence[float],
    baseline_gpu_us: Sequence[float],
    solution_gpu_us: Sequence[float],
) -> Speedup:
    """The interval widens with the share of the wall time in which the GPU waits for the host."""
    baseline, solution = median(baseline_us), median(solution_us)
    waiting_share = max(0.0, 1 - median(baseline_gpu_us) / baseline, 1 - median(solution_gpu_us) / solution)
    systematic = WALL_OFFSET_US / min(baseline, solution) + PLACEMENT_SHARE["host"] + HOST_SHARE * waiting_share
    return _around(baseline / solution, math.hypot(sampling_error(baseline_us, solution_us), systematic))


def best_of_two(times_us: Sequence[float]) -> list[float]:
    """The faster of each two calls. A third of GPU calls take 0.1 to 1 us longer, more in some processes."""
    return list(map(min, times_us[::2], times_us[1::2]))


def sampling_error(*sides: Sequence[float]) -> float:
    """Half the width of the 95% interval of the log of a ratio of medians, from order statistics alone."""
    widths = []
    for samples in map(sorted, sides):
        rank = max(0, math.floor(len(samples) / 2 - 0.98 * math.sqrt(len(samples)) - 0.5))
        widths.append(math.log(samples[-1 - rank] / samples[rank]) / 2)
    return math.hypot(*widths)


def geometric_mean(speedups: Sequence[Speedup]) -> Speedup:
    """The mean over shapes. They share their processes, so their errors are averaged and do not cancel."""
    return _around(math.exp(fmean(math.log(s.value) for s in speedups)), fmean(map(half_width, speedups)))


def half_width(interval: Speedup) -> float:
    return math.log(interval.high / interval.low) / 2


def _around(value: float, half_log_width: float) -> Speedup:
    factor = math.exp(min(half_log_width, 50.0))
    return Speedup(value, value / factor, value * factor)


@dataclass(frozen=True)
class StoppingRule:
    budget_s: float
    tight: float = 0.003
    fewest_to_be_tight: int = 16
    most: int = 4096

    def is_done(self, baseline_us: Sequence[float], solution_us: Sequence[float], clock: str, elapsed_s: float) -> bool:
        if elapsed_s >= self.budget_s or len(solution_us) >= self.most:
            return True
        # Well under the clock's own offset, more samples narrow nothing.
        tight = max(self.tight, 0.5 * OFFSET_US[clock] / min(median(baseline_us), median(solution_us)))
        return len(solution_us) >= self.fewest_to_be_tight and sampling_error(baseline_us, solution_us) <= tight
