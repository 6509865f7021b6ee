"""The ways a build can fail."""


class CompileError(RuntimeError):
    """The solution does not build. `summary` is the first error, at its line in the user's file."""

    def __init__(self, summary: str, log: str = "") -> None:
        super().__init__(summary)
        self.summary = summary
        self.log = log


class BuildTimeout(CompileError):
    """The compilers ran past the build's limit. Never cached."""


class HeaderLibraryMissing(CompileError):
    """The source includes a header of a known library, such as CUTLASS, that is in none of the folders searched."""


class ToolMissing(Exception):
    """There is no nvcc (`cuda` is true) or no C++ compiler. The message says what to install."""

    def __init__(self, message: str, cuda: bool = False) -> None:
        super().__init__(message)
        self.cuda = cuda


class NeedsGpu(Exception):
    """The sources compile, but this machine cannot link or load the result."""
