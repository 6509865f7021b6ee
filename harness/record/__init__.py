"""The stored result of one evaluation. Fields may be added, with defaults; none is renamed or removed."""

import textwrap
from dataclasses import dataclass, field
from typing import Any

from harness.plain import to_plain
from harness.record import feedback as wording
from harness.record.means import Means, over_shapes, overall, overall_time
from harness.record.parts import (
    CONSTRUCT,
    KERNELBENCH,
    LOAD,
    UNKNOWN_WORKLOAD,
    Axis,
    Build,
    Caution,
    Dependency,
    Difference,
    Errors,
    Failure,
    Footprint,
    KernelBenchVerdict,
    KernelResources,
    Launch,
    Profile,
    Speedup,
    Time,
    Timing,
    Trace,
    Verdict,
)
from harness.settings import Settings
from harness.sizes import Size

__all__ = [
    "CONSTRUCT",
    "FORMAT",
    "KERNELBENCH",
    "LOAD",
    "UNKNOWN_WORKLOAD",
    "Axis",
    "Build",
    "Caution",
    "Dependency",
    "Difference",
    "Errors",
    "Failure",
    "Footprint",
    "KernelBenchVerdict",
    "KernelResources",
    "Launch",
    "Profile",
    "Record",
    "Speedup",
    "Time",
    "Timing",
    "Trace",
    "Verdict",
]

FORMAT = 2
_MOST_LINES, _LINE_CHARACTERS = 8, 240  # of a record's repr


@dataclass(frozen=True, kw_only=True, repr=False)
class Record:
    """The result of judging one solution of one problem."""

    problem: str
    solution: str
    verdict: Verdict
    reason: str = ""
    # By mode, as geometric means over the shapes and the workloads. The first three are by the clock that ranks.
    speedups: dict[str, Speedup] = field(default_factory=dict)  # over eager
    speedups_vs_compile: dict[str, Speedup] = field(default_factory=dict)
    times: dict[str, Time] = field(default_factory=dict)
    wall_speedups: dict[str, Speedup] = field(default_factory=dict)  # for each call of a loop
    gpu_speedups: dict[str, Speedup] = field(default_factory=dict)  # by GPU time, as under a CUDA graph
    own_kernel: str = ""  # "used" or "unused", for an accepted solution
    torch_operators: tuple[str, ...] = ()  # the computing ones that it still calls
    failures: tuple[Failure, ...] = ()
    timings: tuple[Timing, ...] = ()  # in each mode the nominal shape comes first
    profiles: tuple[Profile, ...] = ()
    cautions: tuple[Caution, ...] = ()
    notes: tuple[str, ...] = ()  # where the check was weaker than usual, or other than usual
    audit: tuple[str, ...] = ()  # what is wrong with the problem itself
    jittered_sizes: tuple[Size, ...] | None = None  # in the order that `get_inputs` asks; None if unknown
    gradients: str = ""  # "correct", "incorrect" or "forward_only"; empty unless asked for
    kernelbench: KernelBenchVerdict | None = None  # by the rule of the problem's suite, if that was asked for
    traces: tuple[Trace, ...] = ()  # for a definition, one for each workload that was judged
    builds: tuple[Build, ...] = ()
    log: str = ""  # the compiler's output, the traceback and what the solution printed

    device: str = "cpu"  # "cpu" or "cuda"
    card: str = ""  # the GPU's or the processor's name
    versions: dict[str, str] = field(default_factory=dict)
    settings: Settings = field(default_factory=Settings)
    seed: int = 0
    timing_seed: int = 0  # of the timed inputs: a secret of this one evaluation, until it has ended
    problem_hash: str = ""  # of the reference half alone
    solution_hash: str = ""
    dependencies: tuple[Dependency, ...] | None = None  # None where they were not followed
    problem_path: str = ""  # relative to the working directory, where the file is inside it
    solution_path: str = ""
    source: str = ""
    created: str = ""  # ISO 8601, UTC
    duration_s: float = 0.0
    format: int = FORMAT  # that it was written in. Format 1 was timed by another method; see `formats`.

    def __repr__(self) -> str:
        """A few lines. `to_dict` has everything."""
        lines = [f"{self.problem}/{self.solution}: {self.verdict}{f' on {self.card}' * bool(self.card)}", self.reason]
        if self.verdict.accepted:
            lines += [self._figures(mode, speedup, self.times.get(mode)) for mode, speedup in self.speedups.items()]
            lines += [
                self._figures(name, overall(one.speedups), overall_time(one.times))
                for name, one in self.workloads.items()
            ]
        if len(lines) > _MOST_LINES:
            lines[_MOST_LINES - 1 :] = [f"and {len(lines) - _MOST_LINES + 1} more workloads"]
        lines.append(f"cautions: {', '.join(caution.kind for caution in self.cautions)}" * bool(self.cautions))
        escaped = (repr(line)[1:-1] if not line.isprintable() else line for line in lines if line)
        return "<Record " + "\n  ".join(textwrap.shorten(line, _LINE_CHARACTERS) for line in escaped) + ">"

    def _figures(self, name: str, speedup: Speedup | None, time: Time | None) -> str:
        took = f", {time.value_us:,.1f} us {'of GPU time' if self.clock == 'gpu' else 'a call'}" if time else ""
        return f"{name}: {speedup.value:.2f}x eager ({speedup.low:.2f} to {speedup.high:.2f}){took}" if speedup else ""

    @property
    def row(self) -> tuple[str, str]:
        """Which solution of which problem."""
        return self.problem, self.solution

    @property
    def clock(self) -> str:
        """Which one `speedups` and `times` are by: "wall", or "gpu" where that was asked for and could be taken."""
        by_gpu = self.device == "cuda" and self.settings.rank == "gpu"
        return "gpu" if by_gpu and all(timing.clock != "loop" for timing in self.timings) else "wall"

    @property
    def nominal_timings(self) -> list[Timing]:
        """The first timed shape of each workload in each mode."""
        first: dict[tuple[str, str], Timing] = {}
        for timing in self.timings:
            first.setdefault((timing.workload, timing.mode), timing)
        return list(first.values())

    @property
    def workloads(self) -> dict[str, Means]:
        """The speedups and times of each workload that was timed. Empty unless the problem names WORKLOADS."""
        names = dict.fromkeys(timing.workload for timing in self.timings if timing.workload)
        return {name: over_shapes([timing for timing in self.timings if timing.workload == name]) for name in names}

    def to_dict(self) -> dict[str, Any]:
        """What is stored, as JSON data."""
        return dict(to_plain(self))

    def feedback(self, limit: int = 2000) -> str:
        """Text for a model's next turn, of at most `limit` characters. It holds no path of the machine and no seed."""
        return wording.feedback(self, limit)

    @property
    def own_kernel_share(self) -> float | None:
        """The part of the solution's GPU time that is spent in kernels of its own."""
        launches = [launch for profile in self.profiles for launch in profile.launches]
        total_us = sum(launch.duration_us for launch in launches)
        return sum(launch.duration_us for launch in launches if launch.own) / total_us if total_us else None
