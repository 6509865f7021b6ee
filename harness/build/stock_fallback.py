"""Lets torch do the whole build, on a torch version whose private functions the fast routes do not support."""

import resource
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness.build import cache
from harness.build.commands import CompilerFailed, machine_fault
from harness.errors import HarnessError
from harness.record import Build


def build(function: Callable[..., Any], call: dict[str, Any], *, cuda: bool) -> tuple[Any, Build]:
    """What torch's function returns, and a Build without a key. Raises `CompilerFailed`."""
    started_s, cpu_before_s = time.monotonic(), _children_cpu_s()
    with cache.exclusive_folder(cache.key_of("stock fallback", repr(sorted(call.items())))) as folder:
        (folder / "lock").unlink(missing_ok=True)  # a killed build leaves it, and torch would wait for ever
        try:
            loaded = function(**{**call, "build_directory": call.get("build_directory") or str(folder)})
        except RuntimeError as error:
            if "Error building extension" not in str(error):
                raise
            if fault := machine_fault(1, str(error), Path(folder)):
                raise HarnessError(f"The build failed through no fault of the solution ({fault}).") from error
            raise CompilerFailed(str(error)) from error
    times = _children_cpu_s() - cpu_before_s, time.monotonic() - started_s
    return loaded, Build(str(call["name"]), "", "stock", cuda, False, *times, ())


def _children_cpu_s() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
