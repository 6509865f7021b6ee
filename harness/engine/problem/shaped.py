"""A problem as KernelBench-Hard has it: a `Model` file whose globals each entry of `shapes.py` overwrites."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from harness.engine.compare.suite_rules import KernelBenchHardRule, Rule
from harness.engine.model.arguments import bound
from harness.engine.model.loading import execute
from harness.engine.model.seeds import reseeding_ignored
from harness.engine.problem.interface import Problem, ProblemError, Values
from harness.job import Source
from harness.settings import Settings
from harness.sources import paired
from harness.sources.suites.axes import workload_names


class ShapedProblem(Problem):
    """A model is built with two arguments: the shape, and the constructor's own."""

    loads_state_dict = True

    def __init__(self, source: Source, file: str) -> None:
        """`file` is where a Workspace has placed the source."""
        if source.fault:
            raise ProblemError(source.fault)
        self._spec, self._module = json.loads(source.spec), execute(source, source.text, "problem", file)
        if missing := [name for name in paired.PROBLEM_NAMES if not callable(getattr(self._module, name, None))]:
            raise ProblemError(f"the problem defines no {' and no '.join(missing)}")
        shapes = getattr(shapes_module(source, file), "SHAPES", None)
        if not (isinstance(shapes, list | tuple) and shapes and all(isinstance(shape, Mapping) for shape in shapes)):
            raise ProblemError('`SHAPES` of shapes.py must be a list of dicts, as in [{"M": 32, "N": 64}]')
        self.workloads = tuple(workload_names(shapes))
        self._shapes = {name: self._as_globals(shapes[at], at) for at, name in enumerate(self.workloads)}
        self._defaults = {key: getattr(self._module, key) for shape in self._shapes.values() for key in shape}

    def init_arguments(self, workload: str) -> Values:
        return [self._apply(workload), self._module.get_init_inputs()]

    def build(self, /, *arguments: Any, **keywords: Any) -> nn.Module:
        shape, own = arguments
        vars(self._module).update(shape)
        model: nn.Module = bound(self._module.Model, own)()
        return model

    def draw(self, workload: str) -> Values:
        self._apply(workload)
        with reseeding_ignored():
            values: Values = self._module.get_inputs()
        return values

    def rule(self, workload: str, settings: Settings) -> Rule:
        is_top_k = getattr(self._module, "OP_TYPE", "") == "topk"
        return KernelBenchHardRule(self._spec["tolerances"], tuple(self._spec["forbidden"]), is_top_k)

    def _apply(self, workload: str) -> dict[str, Any]:
        vars(self._module).update(shape := self._defaults | self._shapes[workload])
        return shape

    def _as_globals(self, shape: Mapping[str, Any], position: int) -> dict[str, Any]:
        known = vars(self._module)
        named = {key if key in known else str(key).upper(): (key, value) for key, value in shape.items()}
        if unknown := [key for name, (key, _) in named.items() if name not in known]:
            raise ProblemError(
                f"`SHAPES[{position}]` of shapes.py has {unknown[0]!r}, which is no global of reference.py"
            )
        return {name: value for name, (_, value) in named.items()}


def shapes_module(problem: Source, file: str) -> ModuleType:
    text, path = json.loads(problem.spec)["shapes"], str(Path(problem.filename).with_name("shapes.py"))
    try:
        return execute(replace(problem, text=text, path=path), text, "shapes", str(Path(file).with_name("shapes.py")))
    except Exception as error:
        raise ProblemError(f"shapes.py failed: {type(error).__name__}: {error}") from error
