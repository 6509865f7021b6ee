"""Where a solution's time goes, from its profile and its builds."""

from collections.abc import Iterator
from typing import Any

from harness.record import Record
from harness.record.host_limit import host_limit
from harness.record.launches import busy_us, kernels, short_name
from harness.report import figures, wording

_NEAR_THE_FLOOR = 1.25
_MIN_SHARE_TO_REPORT = 0.2  # of a call's time


def findings(record: Record) -> list[str]:
    """Hints on how to make the solution faster."""
    return [
        *filter(None, [host_limit(record)]),
        *_own_kernel(record),
        *_gap_to_the_floor(record),
        *_profile(record),
        *_spills(record),
    ]


def _own_kernel(record: Record) -> Iterator[str]:
    if figures.lacks_a_kernel(record):
        yield "No kernel of its own computes the output."
    if record.verdict.accepted and record.torch_operators:
        yield f"PyTorch operators that it still calls: {wording.one_line(', '.join(record.torch_operators), 400)}."


def _gap_to_the_floor(record: Record) -> Iterator[str]:
    for shape in figures.nominal(record):
        where = f"In {wording.cell_name(shape.workload, shape.mode)}"
        if shape.times_floor and shape.gpu_us and shape.floor_us:
            times = f"{wording.ratio(shape.times_floor)} the floor of {wording.duration(shape.floor_us)}"
            gap_us = shape.gpu_us - shape.floor_us
            left = "little" if shape.times_floor < _NEAR_THE_FLOOR else f"at most {wording.duration(gap_us)}"
            yield f"{where} its GPU time is {times}, so {left} is left to gain there."
        others = (timing for timing in record.timings if (timing.workload, timing.mode) == (shape.workload, shape.mode))
        worst = min(others, key=lambda other: other.speedup.value)
        if worst.speedup.high < (1 - _MIN_SHARE_TO_REPORT) * shape.speedup.low:
            yield (
                f"{where} the speedup falls from {wording.ratio(shape.speedup)} to "
                f"{wording.ratio(worst.speedup)} at {worst.shape}: look at unaligned sizes and partial tiles."
            )


def _profile(record: Record) -> Iterator[str]:
    for profile in record.profiles:
        library = [kernel for kernel in kernels(profile.launches) if not kernel.own]
        total_us, library_us = busy_us(profile.launches), sum(kernel.total_us for kernel in library)
        if library_us > _MIN_SHARE_TO_REPORT * total_us:
            yield (
                f"In {wording.cell_name(profile.workload, profile.mode)}, {library_us / total_us:.0%} of its GPU time "
                f"is in library kernels, the most in {wording.one_line(short_name(library[0].name), 60)}."
            )


def _spills(record: Record) -> Iterator[str]:
    for kernel in (kernel for build in record.builds for kernel in build.kernels if kernel.spill_bytes):
        yield (
            f"{wording.one_line(short_name(kernel.name), 60)} spills {kernel.spill_bytes} bytes at {kernel.registers} "
            "registers: keep fewer values live, or loosen __launch_bounds__."
        )


def trace(record: Record) -> dict[str, Any]:
    """The launches in Chrome's trace format, which Perfetto opens. Every call starts at zero, so they line up."""
    calls = [
        (f"{who}, {wording.cell_name(profile.workload, profile.mode)}", launches)
        for profile in record.profiles
        for who, launches in ((record.solution, profile.launches), ("eager", profile.eager_launches))
    ]
    events: list[dict[str, Any]] = []
    for process, (title, launches) in enumerate(calls, 1):
        events.append({"ph": "M", "name": "process_name", "pid": process, "args": {"name": title}})
        origin_us = min((launch.start_us for launch in launches), default=0.0)
        tracks: list[tuple[int, float]] = []  # the stream, and when it is next free
        for launch in sorted(launches, key=lambda launch: launch.start_us):
            # Launches on one stream can overlap a little, and Perfetto drops slices that overlap without nesting.
            free = (i for i, (stream, end) in enumerate(tracks) if stream == launch.stream and end <= launch.start_us)
            track = next(free, len(tracks))
            place = {"pid": process, "tid": 1000 * process + track}
            if track == len(tracks):
                events.append({"ph": "M", "name": "thread_name", **place, "args": {"name": f"stream {launch.stream}"}})
            tracks[track : track + 1] = [(launch.stream, launch.start_us + launch.duration_us)]
            span = {"ts": launch.start_us - origin_us, "dur": launch.duration_us}
            arguments = {"kernel": launch.name, "own": launch.own}
            events.append({"ph": "X", "name": short_name(launch.name), **place, **span, "args": arguments})
    return {"traceEvents": events, "displayTimeUnit": "ns"}
