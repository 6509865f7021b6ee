"""Holds a solution's samples against those of its baselines, by both clocks."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

from harness.engine.timing.statistics import Estimate, Processes, Spread, between, estimate, pooled, speedup
from harness.record import Speedup, Time, Timing
from harness.trial import Trial

_HOST_BOUND_FACTOR, _HOST_BOUND_US = 1.15, 3.0


@dataclass(frozen=True)
class Side:
    """One model's samples at one shape."""

    wall_us: Processes
    gpu_us: Processes  # empty on the CPU, and where no trace could be taken


def is_host_bound(wall_us: float, gpu_us: float | None) -> bool:
    """Whether the GPU waits for the host in a loop of calls."""
    return gpu_us is None or wall_us > _HOST_BOUND_FACTOR * gpu_us + _HOST_BOUND_US


class Comparison:
    """Of one mode at one shape, or of the mean over several shapes. Each side has one entry for each shape."""

    def __init__(
        self,
        solution: Sequence[Side],
        eager: Sequence[Side],
        compiled: Sequence[Side],
        like: Sequence[Sequence[Side]],
        rank: str,
    ) -> None:
        """`like` are eager's sides in groups of as many shapes. They show how much processes differ."""
        self._like_on_host = pooled([between([side.wall_us for side in group]) for group in like])
        self._like_on_gpu = pooled([between([side.gpu_us for side in group]) for group in like])
        self._sides = solution, eager, compiled
        self._gpu, self._eager_gpu = self._by_gpu(solution), self._by_gpu(eager)
        self._eager_wall = estimate([side.wall_us for side in eager], self._like_on_host)
        self._wall = self._by_wall(solution)
        self._ranks_by_gpu = rank == "gpu" and bool(self._gpu and self._eager_gpu)
        own = (self._gpu if self._ranks_by_gpu else None) or self._wall
        other = (self._by_gpu if self._ranks_by_gpu else self._by_wall)(compiled) if compiled else None

        self.time: Time = own.time
        self.wall_speedup: Speedup = speedup(self._eager_wall, self._wall)
        self.gpu_speedup = speedup(self._eager_gpu, self._gpu) if self._gpu and self._eager_gpu else None
        self.speedup = (self.gpu_speedup if self._ranks_by_gpu else None) or self.wall_speedup
        self.speedup_vs_compile = speedup(other, own) if other else None

    @property
    def is_host_bound(self) -> bool:
        return is_host_bound(self._wall.value_us, _value_us(self._gpu))

    @property
    def is_eager_host_bound(self) -> bool:
        return is_host_bound(self._eager_wall.value_us, _value_us(self._eager_gpu))

    def timing(self, trial: Trial, shape: str) -> Timing:
        own, eager, compiled = ((s[0].gpu_us if self._ranks_by_gpu else s[0].wall_us) if s else () for s in self._sides)
        return Timing(
            trial.mode,
            shape,
            "cupti" if self._ranks_by_gpu else "loop",
            _flat(own),
            _flat(eager),
            self.speedup,
            round(self._wall.value_us, 3),
            round(self._eager_wall.value_us, 3),
            compiled_us=_flat(compiled),
            speedup_vs_compile=self.speedup_vs_compile,
            wall_speedup=self.wall_speedup,
            gpu_us=_value_us(self._gpu),
            eager_gpu_us=_value_us(self._eager_gpu),
            gpu_speedup=self.gpu_speedup,
            time=self.time,
            processes=tuple(map(len, own)),
            eager_processes=tuple(map(len, eager)),
            workload=trial.workload,
        )

    def _by_gpu(self, sides: Sequence[Side]) -> Estimate | None:
        return estimate([side.gpu_us for side in sides], self._like_on_gpu) if all(s.gpu_us for s in sides) else None

    def _by_wall(self, sides: Sequence[Side]) -> Estimate:
        """Where the host limits eager alone, eager's wall times vary far more than this side's."""
        shapes = [side.wall_us for side in sides]
        is_unlike = self.is_eager_host_bound and not is_host_bound(
            estimate(shapes).value_us, _value_us(self._by_gpu(sides))
        )
        like: Spread = self._like_on_gpu if is_unlike else self._like_on_host
        return estimate(shapes, like)


def _value_us(found: Estimate | None) -> float | None:
    return round(found.value_us, 3) if found else None


def _flat(processes: Processes) -> tuple[float, ...]:
    return tuple(round(time_us, 3) for time_us in chain.from_iterable(processes))
