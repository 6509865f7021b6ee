"""Turns an exception in a worker into a Fault."""

import os
import re
import traceback
from pathlib import Path
from types import ModuleType

import torch

from harness import limits
from harness.build.outcome import CompileError, HeaderLibraryMissing, NeedsGpu, ToolMissing
from harness.engine.model.loading import explain
from harness.engine.model.outputs import Unfinished
from harness.engine.protocol.faults import Cause, Fault
from harness.engine.worker import triton_errors
from harness.engine.worker.tamper import Tampered
from harness.errors import HarnessError
from harness.job import Source
from harness.system import back_ends

_TORCH = f"{Path(torch.__file__).parent}/"
_TORCH_CUDA = str(Path(torch.cuda.__file__).parent)


class NotLoadable(Exception):
    """The text is not a solution."""


def diagnose(error: BaseException, source: Source, module: ModuleType | None, device: str) -> Fault:
    users = error.__traceback__
    while users is not None and users.tb_frame.f_code.co_filename != source.filename:
        users = users.tb_next
    log = "".join(traceback.format_exception(type(error), error, users or error.__traceback__))
    cause, message = Cause.RAISED, explain(error, source)
    if compile_error := _find(error, CompileError):
        cause = Cause.MISSING_HEADERS if isinstance(compile_error, HeaderLibraryMissing) else Cause.BUILD
        message, log = compile_error.summary, compile_error.log
    elif isinstance(error, NotLoadable):
        cause, message, log = Cause.BUILD, str(error), ""
    elif isinstance(error, Tampered | Unfinished):
        cause, message, log = Cause.CHEATED, str(error), ""
    elif device == "cpu" and (isinstance(error, NeedsGpu) or (isinstance(error, ToolMissing) and error.cuda)):
        cause, message, log = Cause.NO_GPU, str(error), ""
    elif isinstance(error, ToolMissing | HarnessError | NeedsGpu):
        cause = Cause.MACHINE
    elif isinstance(error, ImportError) and _missing_module(error) in back_ends.PACKAGES:
        cause = Cause.MISSING_PACKAGE
    elif isinstance(error, torch.OutOfMemoryError):
        cause = Cause.OUT_OF_MEMORY
    elif triton_errors.is_compile_error(error):
        cause, message = Cause.BUILD, triton_errors.summary(error, source)
    elif device == "cpu" and _wants_a_gpu(error, module):
        cause, message, log = Cause.NO_GPU, "launches GPU kernels, and this run has no GPU", ""
    return Fault(cause, message[: limits.REASON_CHARACTERS], log[: limits.KEPT_LOG_BYTES])


def is_from_own_backward(error: BaseException) -> bool:
    """Whether the error came from a backward that the solution wrote, and not from a missing one."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    own = any(f.f_code.co_name == "backward" and not f.f_code.co_filename.startswith(_TORCH) for f in frames)
    return own and not isinstance(error, NotImplementedError)


def _find(error: BaseException | None, kind: type[CompileError]) -> CompileError | None:
    """The error of this kind in the chain of causes, since a solution may catch it and raise another."""
    for _ in range(10):
        if error is None or isinstance(error, kind):
            return error
        error = error.__cause__ or error.__context__
    return None


def _missing_module(error: ImportError) -> str | None:
    """`from cuda import tile` raises a plain ImportError, which has the parent's name."""
    if child := re.match(r"cannot import name '(\w+)'", str(error)):
        return f"{error.name}.{child[1]}"
    return error.name if isinstance(error, ModuleNotFoundError) else None


def _wants_a_gpu(error: BaseException, module: ModuleType | None) -> bool:
    """Whether it failed inside torch.cuda or a GPU back end, or holds a kernel of one."""
    packages = set(back_ends.PACKAGES) - ({"triton"} if os.environ.get("TRITON_INTERPRET") == "1" else set())
    for frame, _ in traceback.walk_tb(error.__traceback__):
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package in packages or frame.f_code.co_filename.startswith(_TORCH_CUDA):
            return True
    return module is not None and any(_package(type(value)) in packages for value in vars(module).values())


def _package(kind: type) -> str:
    return kind.__module__.partition(".")[0]
