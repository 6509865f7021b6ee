"""Counts the time in kernel languages' compilers and `torch.compile` as build time, when the card is not held."""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from types import ModuleType

import wrapt

_RECOMPILES = 1024  # each mode and shape may be a graph of its own
# By module. None of them launches a kernel, or runs on a usual call of a kernel that is compiled already.
# A name that the installed version lacks is skipped.
ENTRY_POINTS = {
    "triton.compiler": ("compile",),
    "triton.runtime.build": ("_build",),  # the launchers
    "tilelang.jit": ("par_compile",),
    "tilelang.jit.kernel": ("JITKernel._compile_and_create_adapter",),
    "tilelang.jit.adapter.tvm_ffi": ("TVMFFIKernelAdapter._make_executable",),  # the host code, on first use
    "tilelang.cache.kernel_cache": ("KernelCache._save_kernel_to_disk",),  # links a library
    "tilelang.autotuner.grouped_compile": ("compile_grouped_unit_tvm_ffi",),
    "cutlass.base_dsl.compiler": ("CompileCallable._compile", "compile"),  # `cute.compile`, now and in 4.2
    "cutlass.base_dsl.dsl": ("BaseDSL.compile_and_cache",),  # the first call of a `cute.jit` function
    "cuda.tile._compile": ("compile_tile",),
}


class Compilers:
    """Calls `on_start` when this process starts compiling, and `on_end` when none of its threads is compiling any more.

    It imports no library, since that takes seconds. Each is patched when the solution imports it.
    """

    def __init__(self, on_start: Callable[[], None], on_end: Callable[[], None]) -> None:
        self._on_start, self._on_end = on_start, on_end
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._running = 0
        self._follows_dynamo = False
        for name, functions in ENTRY_POINTS.items():
            wrapt.register_post_import_hook(functools.partial(self._patch, functions), name)

    def prepare(self) -> None:
        """Call it before each call of the solution."""
        if (dynamo := sys.modules.get("torch._dynamo")) is None:
            return
        for limit in ("recompile_limit", "accumulated_recompile_limit"):
            if getattr(dynamo.config, limit) < _RECOMPILES:
                setattr(dynamo.config, limit, _RECOMPILES)
        if not self._follows_dynamo:
            self._follows_dynamo = True
            dynamo.callback.on_compile_start(lambda *_: self._enter())
            dynamo.callback.on_compile_end(lambda *_: self._leave())

    @contextlib.contextmanager
    def compiling(self) -> Iterator[None]:
        if os.getpid() != self._pid:  # a forked helper must not write to the judge's channel
            yield
            return
        self._enter()
        try:
            yield
        finally:
            self._leave()

    def _patch(self, functions: tuple[str, ...], module: ModuleType) -> None:
        for name in functions:
            with contextlib.suppress(AttributeError):
                owner, attribute, function = wrapt.resolve_path(module, name)
                setattr(owner, attribute, self.compiling()(function))

    def _enter(self) -> None:
        with self._lock:
            self._running += 1
            if self._running == 1:
                self._on_start()

    def _leave(self) -> None:
        with self._lock:
            self._running -= 1
            if self._running == 0:
                self._on_end()
