"""What a build gives, and the ways it can fail."""

from dataclasses import dataclass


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


class CompileError(RuntimeError):
    """The solution does not build. `summary` is the first error, at its line in the user's file."""

    def __init__(self, summary: str, log: str = "") -> None:
        super().__init__(summary)
        self.summary = summary
        self.log = log


class BuildTimeout(CompileError):
    """The compilers ran past the build's limit. Never cached."""


class ToolMissing(Exception):
    """There is no nvcc (`cuda` is true) or no C++ compiler. The message says what to install."""

    def __init__(self, message: str, cuda: bool = False) -> None:
        super().__init__(message)
        self.cuda = cuda


class NeedsGpu(Exception):
    """The sources compile, but this machine cannot link or load the result."""
