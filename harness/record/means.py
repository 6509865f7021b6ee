"""Geometric means of speedups and of times. An interval's ends are averaged too, which errs on the wide side."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

from harness.record.parts import Speedup, Time, Timing

RANKED_MODES = ("train", "eval")


@dataclass(frozen=True)
class Means:
    """By mode, over some timed shapes. The fields are those of a `Record`."""

    speedups: dict[str, Speedup]
    speedups_vs_compile: dict[str, Speedup]
    times: dict[str, Time]
    wall_speedups: dict[str, Speedup]
    gpu_speedups: dict[str, Speedup]


def over_shapes(timings: Sequence[Timing]) -> Means:
    """A mode has a figure only if every one of its timings has."""

    def by_mode(field: str, mean: Callable[[Iterable[Any]], Any]) -> dict[str, Any]:
        values = defaultdict(list)
        for timing in timings:
            values[timing.mode].append(getattr(timing, field))
        return {mode: mean(own) for mode, own in values.items() if all(own)}

    return Means(
        by_mode("speedup", mean_speedup),
        by_mode("speedup_vs_compile", mean_speedup),
        by_mode("time", mean_time),
        by_mode("wall_speedup", mean_speedup),
        by_mode("gpu_speedup", mean_speedup),
    )


def overall(speedups: Mapping[str, Speedup]) -> Speedup | None:
    """Over train and eval."""
    parts = [speedups[mode] for mode in RANKED_MODES if mode in speedups]
    return mean_speedup(parts) if parts else None


def overall_time(times: Mapping[str, Time]) -> Time | None:
    """Over train and eval."""
    parts = [times[mode] for mode in RANKED_MODES if mode in times]
    return mean_time(parts) if parts else None


def mean_speedup(speedups: Iterable[Speedup], weights: Sequence[float] = ()) -> Speedup:
    return Speedup(*_column_means([(one.value, one.low, one.high) for one in speedups], weights))


def mean_time(times: Iterable[Time], weights: Sequence[float] = ()) -> Time:
    return Time(*_column_means([(one.value_us, one.low_us, one.high_us) for one in times], weights))


def _column_means(rows: Sequence[tuple[float, float, float]], weights: Sequence[float]) -> list[float]:
    shares = [weight / sum(weights) for weight in weights] or [1 / len(rows)] * len(rows)
    return [prod(map(pow, column, shares)) for column in zip(*rows, strict=True)]
