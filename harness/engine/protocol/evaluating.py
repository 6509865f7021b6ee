"""The messages between the scheduler and a judge."""

from dataclasses import dataclass

from harness.engine.protocol.starting import Tool
from harness.job import Job
from harness.record import Caution, Dependency, Launch, Record
from harness.settings import Settings
from harness.trial import History, Trial


@dataclass(frozen=True)
class Order:
    """What to do with a job. By default: check it, time it and stress it."""

    audit: bool = False  # instead, only audit its problem
    survey: bool = False  # instead, only find which sizes its problem jitters
    replay: History = ()  # instead, only make and check these calls
    tool: Tool | None = None  # instead, only call it under this tool, whose output becomes the record's log


@dataclass(frozen=True)
class Evaluate:
    """The one request. Messages about its progress follow, and then one of the last three below."""

    job: Job
    settings: Settings
    seed: int
    order: Order
    skipped: tuple[Trial, ...]  # stress trials that have killed a judge of this problem


@dataclass(frozen=True)
class Stage:
    text: str


@dataclass(frozen=True)
class Step:
    """A piece of the reference's work."""

    doing: str
    limit_s: float
    trial: Trial | None = None


@dataclass(frozen=True)
class ReferenceAt:
    """If the judge dies before the next such message, this step of the reference is the cause."""

    step: Step | None


@dataclass(frozen=True)
class Slow:
    """The solution has run for long, and is not about to end."""

    blocks_card: bool  # it is in one long call, so no other evaluation can be timed


@dataclass(frozen=True)
class BaselineCell:
    """A baseline's times in one mode at one shape. Each inner tuple is from one process."""

    wall_us: tuple[tuple[float, ...], ...]
    gpu_us: tuple[tuple[float, ...], ...]
    reading_us: float  # what it took the judge to sample the outputs
    launches: tuple[Launch, ...]
    peak_bytes: int


@dataclass(frozen=True)
class Baseline:
    cells: tuple[BaselineCell, ...]
    overhead_us: float  # of a block with no calls
    cautions: tuple[Caution, ...] = ()
    fault: str = ""  # why it has no cells


@dataclass(frozen=True)
class BaselineWanted:
    """The scheduler answers with a `BaselineFound`. If that is empty, the judge must send one of its own."""

    key: str


@dataclass(frozen=True)
class BaselineFound:
    baseline: Baseline | None


@dataclass(frozen=True)
class Judged:
    record: Record
    problem_files: tuple[Dependency, ...]  # that this judge has read; it is stale once one changes


@dataclass(frozen=True)
class ContextLost:
    """The reference broke the CUDA context, and the judge ends."""

    step: Step
    message: str


@dataclass(frozen=True)
class JudgeFailed:
    """The harness or the machine failed, and the judge ends."""

    message: str
    log: str
