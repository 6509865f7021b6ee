"""Makes a `Timing` of the samples of a solution and of its baselines."""

from dataclasses import dataclass
from itertools import chain
from statistics import median

from harness.engine.timing.statistics import Estimate, Processes, Spread, estimate, speedup
from harness.record import Timing
from harness.trial import Trial

_HOST_BOUND_FACTOR, _HOST_BOUND_US = 1.15, 1.0


@dataclass(frozen=True)
class Side:
    wall_us: Processes
    gpu_us: Processes  # empty on the CPU, and where no trace could be taken


def is_host_bound(wall_us: float, gpu_us: float | None) -> bool:
    """Whether the GPU waits for the host in a loop of calls."""
    return gpu_us is None or wall_us > _HOST_BOUND_FACTOR * gpu_us + _HOST_BOUND_US


def timing_of(
    trial: Trial,
    shape: str,
    solution: Side,
    eager: Side,
    compiled: Side | None,
    *,
    like_on_host: Spread,
    like_on_gpu: Spread,
    rank: str,
) -> Timing:
    """The two spreads are those between eager's processes, for a side that has too few of its own."""

    def by_gpu(side: Side) -> Estimate | None:
        return estimate(side.gpu_us, like_on_gpu) if side.gpu_us else None

    def by_wall(side: Side) -> Estimate:
        is_unlike = not _is_host_bound(side) and _is_host_bound(eager)  # eager's wall times then vary far more
        return estimate(side.wall_us, like_on_gpu if is_unlike else like_on_host)

    own_wall, eager_wall, own_gpu, eager_gpu = by_wall(solution), by_wall(eager), by_gpu(solution), by_gpu(eager)
    ranks_by_gpu = rank == "gpu" and own_gpu is not None and eager_gpu is not None

    def ranked(side: Side) -> Estimate | None:
        return by_gpu(side) if ranks_by_gpu else by_wall(side)

    def samples(side: Side | None) -> Processes:
        return () if side is None else side.gpu_us if ranks_by_gpu else side.wall_us

    own, versus_compile = ranked(solution) or own_wall, ranked(compiled) if compiled else None
    return Timing(
        trial.mode,
        shape,
        "cupti" if ranks_by_gpu else "loop",
        _flat(samples(solution)),
        _flat(samples(eager)),
        speedup(ranked(eager) or eager_wall, own),
        round(own_wall.value_us, 3),
        round(eager_wall.value_us, 3),
        compiled_us=_flat(samples(compiled)),
        speedup_vs_compile=speedup(versus_compile, own) if versus_compile else None,
        wall_speedup=speedup(eager_wall, own_wall),
        gpu_us=round(own_gpu.value_us, 3) if own_gpu else None,
        eager_gpu_us=round(eager_gpu.value_us, 3) if eager_gpu else None,
        gpu_speedup=speedup(eager_gpu, own_gpu) if eager_gpu and own_gpu else None,
        time=own.time,
        processes=tuple(map(len, samples(solution))),
        eager_processes=tuple(map(len, samples(eager))),
        workload=trial.workload,
    )


def _is_host_bound(side: Side) -> bool:
    return is_host_bound(median(_flat(side.wall_us)), median(_flat(side.gpu_us)) if side.gpu_us else None)


def _flat(processes: Processes) -> tuple[float, ...]:
    return tuple(round(time_us, 3) for time_us in chain.from_iterable(processes))
