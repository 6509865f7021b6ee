"""Reads a stored record of any format.

Format 1 was timed by another method. Its `speedups` and samples are by GPU time on a GPU, whatever its `rank` setting,
and its wall figures are of single calls. It gains the later fields that follow from its own, and keeps `format` 1,
which holds it apart from later results.
"""

from dataclasses import replace
from statistics import median
from typing import Any

from harness.plain import from_plain
from harness.record import FORMAT, Record, Time, Timing, means
from harness.settings import Settings

_WAS_RANKED_BY_WALL = "It was run with --rank wall. That clock has been replaced, so it now ranks by its GPU time."


def record_from(data: Any) -> Record:
    """Raises ValueError for what is no record, or is of a later format."""
    settings, record = settings_in(data), from_plain(Record, data)
    if record.format == FORMAT:
        return record
    on_gpu = record.device == "cuda"
    timings = tuple(_completed(timing, on_gpu=on_gpu) for timing in record.timings)
    was_ranked_by_wall = on_gpu and data.get("settings", {}).get("rank") == "wall"
    return replace(
        record,
        settings=settings,
        timings=timings,
        times=means.over_shapes(timings).times,
        gpu_speedups=record.speedups if on_gpu else {},
        notes=record.notes + (_WAS_RANKED_BY_WALL,) * was_ranked_by_wall,
    )


def settings_in(data: Any) -> Settings:
    """`record_from(data).settings`, without reading the rest."""
    if not isinstance(data, dict):
        raise ValueError(f"expected dict, got {type(data).__name__}")
    if (found := data.get("format")) not in (1, FORMAT):
        raise ValueError(f"its format is {found!r} and this version reads 1 and {FORMAT}; upgrade the harness")
    settings = from_plain(Settings, stored := data.get("settings", {}))
    ranks_by_gpu = found == 1 and (data.get("device") == "cuda" or "rank" not in stored)
    return replace(settings, rank="gpu") if ranks_by_gpu else settings


def _completed(timing: Timing, *, on_gpu: bool) -> Timing:
    """Its speedup was a ratio of medians. The time had no interval of its own, and takes the speedup's."""
    speedup = timing.speedup
    if not (timing.solution_us and timing.eager_us and speedup.low > 0 and speedup.high > 0):
        return timing
    time_us = median(timing.solution_us)
    timing = replace(
        timing, time=Time(time_us, time_us * speedup.value / speedup.high, time_us * speedup.value / speedup.low)
    )
    return (
        replace(timing, gpu_us=time_us, eager_gpu_us=median(timing.eager_us), gpu_speedup=speedup) if on_gpu else timing
    )
