"""The messages that start a process and load a solution. The scheduler sends some, so none needs torch."""

from dataclasses import dataclass
from typing import Generic, TypeVar, get_args

from harness.job import Job
from harness.record import Build, Dependency
from harness.settings import Settings
from harness.system.cards import Card

R = TypeVar("R")
EAGER, COMPILED = "eager", "torch.compile"


@dataclass(frozen=True)
class StartJudge:
    """To the fork server."""

    card: Card
    problem: str  # names its own caches
    granted: tuple[str, ...] = ()  # under `strict`, all that it and its workers may read beyond the system


@dataclass(frozen=True)
class Tool:
    """A program that watches a worker, such as compute-sanitizer."""

    command: tuple[str, ...]  # the worker's own command follows it
    variables: dict[str, str]
    reads_counters: bool = False  # for which the driver may want privileges


@dataclass(frozen=True)
class StartWorker:
    """To the fork server. Every solution is started by this request."""

    gpu: str
    tool: Tool | None = None
    sandbox: str = "off"
    problem: str = ""  # with `solution`, it names its own caches
    solution: str = ""
    fresh: bool = False  # start from empty ones
    granted: tuple[str, ...] = ()  # paths that it may read, with all that is in them
    folders: tuple[str, ...] = ()  # of the problem and the solution, and the caller's import path for a function
    memory_bytes: int = 0  # its limit, if it has one


@dataclass(frozen=True)
class Established:
    """From a worker's keeper, which runs none of the solution's code."""

    machine_fault: str = ""
    had_caches: bool = False
    over_limit: str = ""  # why it has ended the worker


class Request(Generic[R]):
    """A message to a worker, which answers with an `R` or a `Fault`."""

    @classmethod
    def reply(cls) -> type[R]:
        return get_args(cls.__orig_bases__[0])[0]  # type: ignore[attr-defined]


@dataclass(frozen=True)
class Done:
    """The reply that carries nothing."""


@dataclass(frozen=True)
class Greet(Request[Done]):
    """Comes first. A worker that fails before its reply has run none of the solution.

    The reply brings the worker's /proc/self/mem, where that can be opened.
    """


@dataclass(frozen=True)
class Load(Request[Done]):
    """Import the solution."""

    job: Job
    settings: Settings
    card: Card
    build_only: bool = False  # to fill the build cache, without a GPU
    lineinfo: bool = False  # so that a tool can name source lines
    baseline: str = ""  # EAGER or COMPILED, to load the problem's own model in the solution's place


@dataclass(frozen=True)
class BuildStarted:
    """From a worker, during any request."""

    by_jit: bool = False  # by a kernel language or `torch.compile`, which keep to no time limit of their own


@dataclass(frozen=True)
class BuildEnded:
    build: Build | None  # None if it failed
    by_jit: bool = False  # then there is no Build
    waits: bool = False  # for `Proceed`


@dataclass(frozen=True)
class OnHostAlone:
    """From a worker, before and after a large model's constructor. After it, the worker waits for `Proceed`."""

    now: bool


@dataclass(frozen=True)
class Proceed:
    """To a worker that waits: the judge holds the card again."""


@dataclass(frozen=True)
class FilesUsed:
    """From a worker, before a reply."""

    dependencies: tuple[Dependency, ...]
