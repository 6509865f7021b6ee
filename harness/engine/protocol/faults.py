"""How a worker says that it could not do what it was asked."""

from dataclasses import dataclass

from harness.plain import TextEnum


class Cause(TextEnum):
    """What happened, on the worker's word. The judge decides the verdict."""

    BUILD = "build"
    RAISED = "raised"
    NO_BACKWARD = "no_backward"
    OUT_OF_MEMORY = "out_of_memory"
    CHEATED = "cheated"
    NO_GPU = "no_gpu"
    MISSING_PACKAGE = "missing_package"
    MISSING_HEADERS = "missing_headers"
    MACHINE = "machine"


@dataclass(frozen=True)
class Fault:
    """The reply to any request that raised."""

    cause: Cause
    message: str
    log: str = ""
    fatal: bool = False  # the device is unusable in this process
