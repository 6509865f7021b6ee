"""Chooses how each source is compiled: by the fastest route that supports it, or else as stock torch does.

A fast route's compile error is reported only if the route cannot have caused it. Otherwise the stock command is run.
"""

import logging
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

from harness.build.commands import CompilerFailed
from harness.build.fast import Job, Planner
from harness.build.macros import with_declarations_expanded
from harness.build.objects import Compiler, Object
from harness.build.recipe import Recipe, Unit
from harness.build.syntax import Source
from harness.build.tokens import Unsupported

T = TypeVar("T")

METHODS = ("plain", "pch", "split", "trimmed", "stock")  # fastest first

_TORCH_INCLUDE = re.compile(r'#\s*include\s*[<"](?:torch|ATen|c10)/')
_PYBIND = re.compile(r"PYBIND11|pybind11|\bpy::")
_log = logging.getLogger(__name__)


def stock(recipe: Recipe, compiler: Compiler) -> list[Object]:
    """Every source unchanged, with torch's own command."""
    return compiler.runner.in_parallel(*(partial(compiler.compile, unit, "stock") for unit in recipe.units))


def fastest(recipe: Recipe, compiler: Compiler) -> list[Object]:
    """The objects to link, in order. Raises `CompilerFailed`."""
    sources = [_Routes(unit, compiler) for unit in recipe.units]
    if [unit.cuda for unit in recipe.units] == [False, True]:
        main, cuda = (source.planner for source in sources)
        if main and cuda and (job := _try_plan(recipe.name, partial(cuda.split, light=True, main=main))):
            try:
                return job()
            except (CompilerFailed, Unsupported) as reason:
                if cuda.is_user_error(reason):
                    raise
                _log.debug("%s: %s", recipe.name, reason)
    for source in sources:
        source.plan()
    compiler.runner.in_parallel(*(source.attempt for source in sources))
    # The slow routes go one source at a time: after the first real error the others need not be compiled.
    for source in sources:
        while not source.objects:
            source.plan()
            source.attempt()
    return [item for source in sources for item in source.objects]


class _Routes:
    """One source's routes, from the fastest down to the stock command."""

    def __init__(self, unit: Unit, compiler: Compiler) -> None:
        self.objects: list[Object] = []
        self._unit, self._compiler = unit, compiler
        self._uses_torch = bool(_TORCH_INCLUDE.search(unit.text) or unit.local_headers)
        self.planner = None
        if self._uses_torch:
            self.planner = _try_plan(
                unit.name, lambda: Planner(unit, with_declarations_expanded(Source(unit.text)), compiler)
            )
        self._rejected = False
        self._jobs = self._fast_jobs()
        self._job: Job | None = None

    def plan(self) -> None:
        self._job = next(self._jobs, None)

    def attempt(self) -> None:
        if self._job is None:
            method = "stock" if self._uses_torch else "plain"
            self.objects = [self._compiler.compile(self._unit, method, first_error=self._uses_torch)]
            return
        try:
            self.objects = self._job()
        except (CompilerFailed, Unsupported) as reason:
            if self.planner and self.planner.is_user_error(reason):
                raise
            self._rejected = isinstance(reason, CompilerFailed)
            _log.debug("%s: %s", self._unit.name, reason)

    def _fast_jobs(self) -> Iterator[Job]:
        if self.planner is None:
            return
        route = self.planner.split if self._unit.cuda else self.planner.precompiled
        if light := _try_plan(self._unit.name, partial(route, light=True)):
            yield light
        more_may_help = not light or _PYBIND.search(self._unit.text)
        if more_may_help and (job := _try_plan(self._unit.name, partial(route, light=False))):
            yield job
        # What a split rejects is nearly always a real error, which only the stock command can confirm.
        if self._unit.cuda and not self._rejected and (job := _try_plan(self._unit.name, self.planner.trimmed)):
            yield job


def _try_plan(name: str, plan: Callable[[], T]) -> T | None:
    try:
        return plan()
    except (Unsupported, IndexError, RecursionError) as reason:  # the last two: text that is not C++ at all
        _log.debug("%s: %r", name, reason)
        return None
