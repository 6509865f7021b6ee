"""Times and speedups with their 95% intervals, from samples that several processes gave.

Processes that run the same code differ by more than one process's samples do. So an interval comes from the spread
between the processes' medians, and never from a constant. All spreads are of logarithms.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from statistics import NormalDist, fmean, geometric_mean, median, quantiles, variance

from harness.record import Speedup, Time

Processes = Sequence[Sequence[float]]  # each one's samples

_T_975 = {1: 12.706, 2: 4.303, 3: 3.182, 4: 2.776}  # Student's t, by its degrees of freedom
_NORMAL_IQR = 2 * NormalDist().inv_cdf(0.75)
_FEWEST_FOR_QUARTILES = 6
_FEWEST_TO_AVERAGE, _FEWEST_KEPT, _UNDISTURBED = 8, 3, 1.1


@dataclass(frozen=True)
class Spread:
    variance: float = 0.0
    freedom: float = math.inf  # the degrees of freedom with which it is known

    def __add__(self, other: "Spread") -> "Spread":
        """By the Welch-Satterthwaite equation."""
        total, weights = self.variance + other.variance, sum(s.variance**2 / s.freedom for s in (self, other))
        return Spread(total, total**2 / weights if weights else math.inf)

    @property
    def half_width(self) -> float:
        freedom = max(self.freedom, 1)
        if freedom >= max(_T_975):
            return (1.96 + 2.4 / freedom + 3.5 / freedom**2) * math.sqrt(self.variance)
        below = math.floor(freedom)
        factor = _T_975[below] * (_T_975[below + 1] / _T_975[below]) ** (freedom - below)
        return float(factor * math.sqrt(self.variance))


@dataclass(frozen=True)
class Estimate:
    """One side's time."""

    value_us: float
    error: Spread

    @property
    def time(self) -> Time:
        return Time(*_around(self.value_us, self.error.half_width))


def undisturbed(times_us: Sequence[float], calls_in_each: int) -> list[float]:
    """One process's blocks, without those that were over a tenth slower than its fastest. At least three stay.

    A block of many calls has averaged out what differs between calls. What is left is the machine, which only ever
    slows a block: a busy neighbour on the same core does so by half, for milliseconds at a time.
    """
    if calls_in_each < _FEWEST_TO_AVERAGE:
        return list(times_us)
    fastest = sorted(times_us)[:_FEWEST_KEPT]
    return [time_us for time_us in times_us if time_us <= max(_UNDISTURBED * fastest[0], fastest[-1])]


def within(samples: Sequence[float]) -> Spread:
    """Of one process's median. With enough samples, a few outliers do not widen it."""
    if len(samples) < 2:
        return Spread()
    logs = list(map(math.log, samples))
    low, _, high = quantiles(logs, method="inclusive")
    scatter = ((high - low) / _NORMAL_IQR) ** 2 if len(logs) >= _FEWEST_FOR_QUARTILES else variance(logs)
    return Spread(math.pi / 2 * scatter / len(logs), len(logs) - 1)


def between(shapes: Sequence[Processes]) -> Spread:
    """Of one process's mean over these shapes about the others'. It is never less than their own samples suggest."""
    processes = list(zip(*shapes, strict=False))
    if len(processes) < 2:
        return Spread()
    seen = variance(fmean(math.log(median(samples)) for samples in process) for process in processes)
    return Spread(max(seen, median(_within_mean(process).variance for process in processes)), len(processes) - 1)


def pooled(spreads: Sequence[Spread]) -> Spread:
    """One spread from several estimates of it, as in both modes."""
    total = sum(spreads, Spread())
    return Spread(total.variance / max(len(spreads), 1), total.freedom)


def estimate(shapes: Sequence[Processes], like: Spread = Spread()) -> Estimate:
    """The geometric mean over the shapes, of which each has samples from the same processes.

    `like` is the spread between another model's processes. It stands in where this one has fewer than three.
    """
    medians_us = [median(chain.from_iterable(processes)) for processes in shapes]
    value_us = geometric_mean(medians_us) if len(shapes) > 1 else medians_us[0]
    count = min(map(len, shapes))
    own = between(shapes) if count > 1 else _within_mean([processes[0] for processes in shapes])
    if count < 3 and like.variance > own.variance:
        own = like
    # That spread is the error of the processes' mean. The median resists an odd process, and errs by this much more.
    mean_us = geometric_mean(geometric_mean(map(median, processes)) for processes in shapes)
    return Estimate(value_us, Spread(own.variance / count + math.log(value_us / mean_us) ** 2, own.freedom))


def speedup(baseline: Estimate, solution: Estimate) -> Speedup:
    return Speedup(*_around(baseline.value_us / solution.value_us, (baseline.error + solution.error).half_width))


def half_width(interval: Speedup) -> float:
    return math.log(interval.high / interval.low) / 2


def _within_mean(process: Sequence[Sequence[float]]) -> Spread:
    total = sum(map(within, process), Spread())
    return Spread(total.variance / len(process) ** 2, total.freedom)


def _around(value: float, half_log_width: float) -> tuple[float, float, float]:
    factor = math.exp(min(half_log_width, 50.0))
    return value, value / factor, value * factor
