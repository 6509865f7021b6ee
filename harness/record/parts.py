"""The values that a record is made of. `harness.record` exports them all."""

from dataclasses import dataclass

from harness.plain import TextEnum
from harness.trial import History

KERNELBENCH = "KernelBench"
LOAD, CONSTRUCT = "load", "construct"  # what `Failure.trial` holds before there is any trial
UNKNOWN_WORKLOAD = "unknown workload"  # and where `Settings.workloads` names one that the problem lacks


class Verdict(TextEnum):
    CORRECT = "correct"
    FRAGILE = "fragile"
    INCORRECT = "incorrect"
    INVALID = "invalid"
    COMPILE_ERROR = "compile_error"
    RUNTIME_ERROR = "runtime_error"
    TIMEOUT = "timeout"
    CRASHED = "crashed"
    NEEDS_GPU = "needs_gpu"
    PROBLEM_ERROR = "problem_error"
    HARNESS_ERROR = "harness_error"

    @property
    def accepted(self) -> bool:
        return self in (Verdict.CORRECT, Verdict.FRAGILE)

    @property
    def scored(self) -> bool:
        """False where the verdict says nothing about the solution, which could not be judged."""
        return self not in (Verdict.NEEDS_GPU, Verdict.PROBLEM_ERROR, Verdict.HARNESS_ERROR)


@dataclass(frozen=True)
class Axis:
    """Which positions along one dimension hold a wrong element."""

    size: int
    wrong: int
    runs: tuple[tuple[int, ...], ...]  # the first few (start, stop) ranges of such positions


@dataclass(frozen=True)
class Footprint:
    """Where a tensor's wrong elements lie."""

    wrong: int
    axes: tuple[Axis, ...]
    grid: tuple[tuple[float, ...], ...]  # share wrong, over the last two dimensions in at most 24 x 64 cells


@dataclass(frozen=True)
class Difference:
    """The absolute differences between a wrong tensor and the truth. None where that is not finite."""

    largest: float | None
    mean: float | None


@dataclass(frozen=True)
class Failure:
    """What went wrong, and where. With the record's seed and settings, `calls` is enough to make it happen again."""

    trial: str  # its name, or LOAD or CONSTRUCT
    message: str
    mode: str = ""
    stress: bool = False
    shape: str = ""  # of the inputs
    tensor: str = ""
    footprint: Footprint | None = None
    calls: History = ()  # since the model was built; the last is the one that failed
    signal: int = 0  # that killed the solution's process
    sizes: tuple[int, ...] = ()  # the jittered sizes of the call that failed
    difference: Difference | None = None
    workload: str = ""


@dataclass(frozen=True)
class Speedup:
    """A ratio of medians, with its 95% interval."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Time:
    """The time of one call, with its 95% interval."""

    value_us: float
    low_us: float
    high_us: float


@dataclass(frozen=True)
class Timing:
    """One mode at one shape. The samples, `speedup`, `speedup_vs_compile` and `time` are by the clock that ranks."""

    mode: str  # "train", "eval" or "backward" (forward plus backward)
    shape: str
    clock: str  # "loop" for the wall clock, or "cupti". Format 1 also has "events" and "host".
    solution_us: tuple[float, ...]  # in the order taken
    eager_us: tuple[float, ...]
    speedup: Speedup
    wall_us: float  # for each call of a loop
    eager_wall_us: float
    compiled_us: tuple[float, ...] = ()
    speedup_vs_compile: Speedup | None = None
    floor_us: float | None = None
    wall_speedup: Speedup | None = None
    gpu_us: float | None = None  # as under a CUDA graph. None on the CPU, and where no trace could be taken.
    eager_gpu_us: float | None = None
    gpu_speedup: Speedup | None = None
    time: Time | None = None
    processes: tuple[int, ...] = ()  # how many of `solution_us` each process gave
    eager_processes: tuple[int, ...] = ()
    workload: str = ""
    moved_bytes: int = 0  # the least that the reference must read and write
    flops: float = 0.0  # of the reference's matrix products, convolutions and attention


@dataclass(frozen=True)
class Launch:
    """A kernel, copy or fill on the GPU."""

    name: str
    start_us: float
    duration_us: float
    stream: int
    own: bool  # written by the solution, not by PyTorch or a vendor's library


@dataclass(frozen=True)
class Profile:
    """One call on a GPU, at the first timed shape."""

    mode: str
    launches: tuple[Launch, ...]
    eager_launches: tuple[Launch, ...]
    peak_bytes: int  # above what was allocated before the call
    eager_peak_bytes: int
    workload: str = ""


@dataclass(frozen=True)
class Caution:
    """A reason to doubt a timing."""

    # "throttled", "shared_card", "noisy", "below_floor", "host_bound", or "l2_pinning".
    # Format 1 also has "outside_clock".
    kind: str
    advice: str


@dataclass(frozen=True)
class KernelBenchVerdict:
    """What the rule of the problem's own suite says. For a `Model` file that is KernelBench."""

    correct: bool
    reason: str = ""
    suite: str = KERNELBENCH


@dataclass(frozen=True)
class Errors:
    """Of one call's outputs against the reference's, as a suite's trace gives them. The figures are finite."""

    absolute: float = 0.0
    relative: float = 0.0
    has_nan: bool = False
    has_inf: bool = False
    wrong_form: str = ""  # "shape" or "dtype"


@dataclass(frozen=True)
class Trace:
    """What a trace file of SOL-ExecBench or FlashInfer needs for one workload, beyond the rest of the record."""

    suite: str
    definition: str
    op_type: str
    workload: str  # its name here
    as_given: str  # the workload itself, as JSON
    errors: Errors | None = None


@dataclass(frozen=True)
class KernelResources:
    """What ptxas allotted to one `__global__` function. `shared_bytes` is static shared memory only."""

    name: str
    registers: int
    spill_bytes: int
    shared_bytes: int


@dataclass(frozen=True)
class Build:
    """One built extension. On a cache hit the times are those of the build that filled the cache."""

    name: str
    key: str
    method: str  # the slowest route that any source took: "plain", "pch", "split", "trimmed" or "stock"
    cuda: bool
    cached: bool
    cpu_s: float
    wall_s: float
    kernels: tuple[KernelResources, ...]


@dataclass(frozen=True)
class Dependency:
    """Something that the solution or its problem imported, compiled or read."""

    name: str  # a file's path, or an installed package's module, or `$` and a variable's name
    version: str
    is_package: bool = False  # or a variable
