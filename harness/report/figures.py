"""The numbers that every report takes from a record."""

from collections.abc import Iterable
from dataclasses import dataclass
from statistics import geometric_mean, median

from harness.record import Record, Speedup, Timing
from harness.results.ranking import RANKED_MODES, overall

MODES = (*RANKED_MODES, "backward")


@dataclass(frozen=True)
class Medians:
    """One mode at one shape, without the samples."""

    mode: str
    shape: str
    clock: str
    speedup: Speedup
    speedup_vs_compile: Speedup | None
    time_us: float | None
    eager_us: float | None
    compile_us: float | None
    floor_us: float | None
    wall_us: float
    eager_wall_us: float

    @property
    def times_floor(self) -> float | None:
        return self.time_us / self.floor_us if self.time_us and self.floor_us else None


def medians(timing: Timing) -> Medians:
    samples = (timing.solution_us, timing.eager_us, timing.compiled_us)
    time_us, eager_us, compile_us = (median(series) if series else None for series in samples)
    return Medians(
        timing.mode, timing.shape, timing.clock, timing.speedup, timing.speedup_vs_compile,
        time_us, eager_us, compile_us, timing.floor_us, timing.wall_us, timing.eager_wall_us,
    )  # fmt: skip


def timings(record: Record) -> tuple[Timing, ...]:
    """Empty for a rejected solution."""
    return record.timings if record.verdict.accepted else ()


def speedups(record: Record) -> dict[str, Speedup]:
    return record.speedups if record.verdict.accepted else {}


def wall_speedups(record: Record) -> dict[str, Speedup]:
    return record.wall_speedups if record.verdict.accepted else {}


def lacks_a_kernel(record: Record) -> bool:
    return record.verdict.accepted and record.own_kernel == "unused"


def speedups_vs_compile(record: Record) -> dict[str, Speedup]:
    return record.speedups_vs_compile if record.verdict.accepted else {}


def score_vs_compile(record: Record) -> Speedup | None:
    return overall(speedups_vs_compile(record))


def nominal(record: Record) -> dict[str, Medians]:
    """The first timed shape of each mode."""
    found: dict[str, Medians] = {}
    for timing in timings(record):
        if timing.mode not in found:
            found[timing.mode] = medians(timing)
    return found


def times_floor(shapes: Iterable[Medians]) -> float | None:
    """The time as a multiple of the card's physical limit, by geometric mean. 1 is the best possible."""
    ratios = [ratio for shape in shapes if shape.mode in RANKED_MODES and (ratio := shape.times_floor)]
    return geometric_mean(ratios) if ratios else None


def is_under_the_floor(record: Record) -> bool:
    return (times_floor(nominal(record).values()) or 1) < 1


def peak_bytes(record: Record) -> tuple[int, int] | None:
    """The solution's and eager's, each in the mode where it is highest."""
    if not record.profiles:
        return None
    return max(p.peak_bytes for p in record.profiles), max(p.eager_peak_bytes for p in record.profiles)


def build_method(record: Record) -> str:
    return "+".join(dict.fromkeys(build.method for build in record.builds))
