"""A problem as a file: `Model`, `get_inputs` and `get_init_inputs`, and perhaps `WORKLOADS` and `canonical`."""

import inspect
import math
from collections.abc import Callable, Mapping
from functools import cached_property
from types import CodeType
from typing import Any

import torch
from torch import nn

from harness import sizes
from harness.engine.model.arguments import dtype_name
from harness.engine.model.loading import execute
from harness.engine.problem.interface import Problem, ProblemError, Values
from harness.job import Source
from harness.sources import paired, requirements


class ModelFile(Problem):
    def __init__(self, source: Source, file: str) -> None:
        """`file` is where a Workspace has placed the source."""
        if fault := source.fault or requirements.unmet(source.text):
            raise ProblemError(fault)
        names = vars(execute(source, paired.reference_half(source.text), "problem", file))
        self._source, self._names = source, names
        if missing := [name for name in paired.PROBLEM_NAMES if not callable(names.get(name))]:
            raise ProblemError(f"the problem defines no {' and no '.join(missing)}")
        self._model_class, self._get_inputs, self._get_init_inputs = (names[name] for name in paired.PROBLEM_NAMES)
        self._keywords = _checked(names["WORKLOADS"]) if "WORKLOADS" in names else {"": {}}
        self.workloads, self.canonical = tuple(self._keywords), names.get("canonical")
        if not (self.canonical is None or callable(self.canonical)):
            raise ProblemError("`canonical` must be a function of the output and the inputs")
        if (autocast := names.get("AUTOCAST")) in (torch.float16, torch.bfloat16):
            self.autocast = dtype_name(autocast)
        self.calls = _checked_calls(names.get("WORKLOAD_CALLS", {}), self.workloads)
        for workload, keywords in self._keywords.items():
            taken = _taken_by(self._get_inputs, keywords) | _taken_by(self._get_init_inputs, keywords)
            if unused := [name for name in keywords if name not in taken]:
                raise ProblemError(
                    f"WORKLOADS[{workload!r}] gives `{unused[0]}`: add that parameter to get_inputs or get_init_inputs"
                )

    def init_arguments(self, workload: str) -> Values:
        return _arguments_from(self._get_init_inputs, "get_init_inputs", self._keywords[workload])

    def build(self, /, *arguments: Any, **keywords: Any) -> nn.Module:
        model: nn.Module = self._model_class(*arguments, **keywords)
        return model

    def draw(self, workload: str) -> Values:
        return _arguments_from(self._get_inputs, "get_inputs", self._keywords[workload])

    def draw_anew(self, workload: str) -> Values:
        with sizes.steered(sizes.NOMINAL):
            exec(self._code_for_inputs, names := dict(self._names))
        return _arguments_from(names["get_inputs"], "get_inputs", self._keywords[workload])

    @cached_property
    def _code_for_inputs(self) -> CodeType:
        return compile(paired.for_inputs_alone(self._source.text), self._source.filename, "exec", dont_inherit=True)


def _checked(workloads: Any) -> dict[str, Mapping[str, Any]]:
    is_table = isinstance(workloads, Mapping) and all(
        isinstance(name, str) and name and isinstance(keywords, Mapping) for name, keywords in workloads.items()
    )
    if not (is_table and workloads):
        raise ProblemError('WORKLOADS must give keywords by name, as in {"decode": {"tokens": 1}}')
    return dict(workloads)


def _checked_calls(calls: Any, workloads: tuple[str, ...]) -> dict[str, float]:
    is_table = isinstance(calls, Mapping) and all(
        name in workloads and isinstance(count, int | float) and 0 < count < math.inf for name, count in calls.items()
    )
    if not is_table:
        raise ProblemError('WORKLOAD_CALLS must give positive numbers for names in WORKLOADS, as in {"decode": 64}')
    return dict(calls)


def _taken_by(function: Callable[..., Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
    if not keywords:
        return {}
    parameters = inspect.signature(function).parameters
    takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: value for name, value in keywords.items() if takes_any or name in parameters}


def _arguments_from(function: Callable[..., Any], name: str, keywords: Mapping[str, Any]) -> Values:
    values = function(**_taken_by(function, keywords))
    if not isinstance(values, list | tuple | Mapping):
        raise ProblemError(f"{name} must return a list of arguments or a dict of keywords, not {type(values).__name__}")
    return values
