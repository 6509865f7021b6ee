"""Compiles the configurations of a Triton autotuner on all cores. Triton compiles each in turn, just before timing it.

Only compiling is brought forward. The tuning itself, and any error of a configuration, come as they would have.
"""

import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any

import wrapt

from harness.build.commands import NICENESS
from harness.system.processes import usable_cores

Compiling = Callable[[], AbstractContextManager[None]]


def compile_ahead(compiling: Compiling) -> None:
    """Takes effect when Triton is imported. An autotuner prunes its configurations once for each new key."""

    def prune_and_compile(prune: Callable[..., list[Any]], tuner: Any, args: Any, kwargs: Any) -> list[Any]:
        configs = prune(*args, **kwargs)
        with suppress(Exception):  # as under the interpreter, which compiles nothing
            _compile(tuner, configs, compiling, *args, **kwargs)
        return configs

    def patch(module: Any) -> None:
        wrapt.wrap_function_wrapper(module, "Autotuner.prune_configs", prune_and_compile)

    wrapt.register_post_import_hook(patch, "triton.runtime.autotuner")


def _compile(tuner: Any, configs: list[Any], compiling: Compiling, kwargs: dict[str, Any]) -> None:
    triton, kernel = sys.modules["triton"], tuner.fn
    if len(configs) < 2 or not hasattr(triton, "AsyncCompileMode"):  # before that, its compiler was not for threads
        return
    while not isinstance(kernel, triton.JITFunction):  # under `triton.heuristics`
        kernel = kernel.fn
    kernel.device_caches[triton.runtime.driver.active.get_current_device()]  # or each thread would make its own
    with compiling(), ThreadPoolExecutor(usable_cores(), initializer=partial(os.nice, NICENESS)) as pool:
        for config in configs:
            pool.submit(tuner.fn.run, *tuner.nargs.values(), **kwargs | config.all_kwargs() | {"warmup": True})
