"""The numbers that every report takes from a record."""

from dataclasses import dataclass
from math import prod
from statistics import geometric_mean

from harness.record import FORMAT, Record, Speedup, Timing
from harness.record.means import RANKED_MODES, Means, overall

MODES = (*RANKED_MODES, "backward")


@dataclass(frozen=True)
class AtShape:
    """One mode at one shape, without the samples. `speedup` to `compile_us` are by the clock that ranks."""

    workload: str
    mode: str
    shape: str
    clock: str
    speedup: Speedup
    speedup_vs_compile: Speedup | None
    time_us: float | None
    eager_us: float | None
    compile_us: float | None
    floor_us: float | None
    wall_speedup: Speedup | None
    wall_us: float
    eager_wall_us: float
    gpu_speedup: Speedup | None
    gpu_us: float | None
    eager_gpu_us: float | None

    @property
    def times_floor(self) -> float | None:
        """By GPU time, whichever clock ranks: the floor is a limit of the card's."""
        return self.gpu_us / self.floor_us if self.gpu_us and self.floor_us else None


def at_shape(timing: Timing) -> AtShape:
    time_us, versus_compile = timing.time.value_us if timing.time else None, timing.speedup_vs_compile
    return AtShape(
        timing.workload, timing.mode, timing.shape, timing.clock, timing.speedup, versus_compile,
        time_us, time_us and time_us * timing.speedup.value,
        time_us * versus_compile.value if time_us and versus_compile else None, timing.floor_us,
        timing.wall_speedup, timing.wall_us, timing.eager_wall_us,
        timing.gpu_speedup, timing.gpu_us, timing.eager_gpu_us,
    )  # fmt: skip


def timings(record: Record) -> tuple[Timing, ...]:
    """Empty for a rejected solution."""
    return record.timings if record.verdict.accepted else ()


def speedups(record: Record) -> dict[str, Speedup]:
    return record.speedups if record.verdict.accepted else {}


def wall_speedups(record: Record) -> dict[str, Speedup]:
    return record.wall_speedups if record.verdict.accepted else {}


def gpu_speedups(record: Record) -> dict[str, Speedup]:
    return record.gpu_speedups if record.verdict.accepted else {}


def other_score(record: Record, part: Means | None = None) -> Speedup | None:
    """By the clock that does not rank, of the record or a part of it. Format 1's wall figures were not a loop's."""
    if not record.verdict.accepted or record.format != FORMAT or record.device != "cuda":
        return None
    return overall((part or record).wall_speedups if record.settings.rank == "gpu" else (part or record).gpu_speedups)


def lacks_gpu_time(record: Record) -> bool:
    """Whether it stands by the wall clock in a table by GPU time."""
    return bool(timings(record)) and record.device == "cuda" and record.clock != record.settings.rank


def lacks_a_kernel(record: Record) -> bool:
    return record.verdict.accepted and record.own_kernel == "unused"


def speedups_vs_compile(record: Record) -> dict[str, Speedup]:
    return record.speedups_vs_compile if record.verdict.accepted else {}


def score_vs_compile(record: Record) -> Speedup | None:
    return overall(speedups_vs_compile(record))


def compile_speedup(record: Record) -> float | None:
    """torch.compile's over eager. The two speedups that give it are both by the clock that ranks."""
    over_eager, over_compile = overall(speedups(record)), score_vs_compile(record)
    return over_eager.value / over_compile.value if over_eager and over_compile and over_compile.value else None


def nominal(record: Record) -> list[AtShape]:
    """The first timed shape of each workload in each mode."""
    return list(map(at_shape, record.nominal_timings)) if record.verdict.accepted else []


def nominal_mean_us(record: Record, mode: str, field: str) -> float | None:
    """One of the times of `AtShape`, by geometric mean over the workloads."""
    times_us = [getattr(shape, field) for shape in nominal(record) if shape.mode == mode]
    return prod(times_us) ** (1 / len(times_us)) if times_us and all(times_us) else None


def times_floor(record: Record) -> float | None:
    """Its GPU time at the nominal shape as a multiple of the floor, by geometric mean. 1 is the best possible."""
    ratios = [ratio for shape in nominal(record) if shape.mode in RANKED_MODES and (ratio := shape.times_floor)]
    return geometric_mean(ratios) if ratios else None


def is_under_the_floor(record: Record) -> bool:
    return (times_floor(record) or 1) < 1


def peak_bytes(record: Record) -> tuple[int, int] | None:
    """The solution's and eager's, each in the mode where it is highest."""
    if not record.profiles:
        return None
    return max(p.peak_bytes for p in record.profiles), max(p.eager_peak_bytes for p in record.profiles)


def build_method(record: Record) -> str:
    return "+".join(dict.fromkeys(build.method for build in record.builds))
