"""A problem or a solution that the caller gave as a function or a module, and not as a file."""

import base64
import copy
import io
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from harness.engine.dialect import stand_ins
from harness.engine.pickling.pickler import Pickled
from harness.engine.problem.interface import Problem, ProblemError, Values
from harness.job import Source

Factory = Callable[..., nn.Module]


def payload(callee: Pickled, inputs: Pickled | None = None, *, shares_weights: bool) -> str:
    """For `Source.payload`. `inputs` holds the function that draws them, and each workload's keywords for it.

    With `shares_weights` the callee is a module, and judged as a `Model` is. Otherwise its tensors stay as they are.
    """
    parts = {"callee": callee, "inputs": inputs}
    contents = {name: (part.data, part.tensors) for name, part in parts.items() if part}
    torch.save((contents, shares_weights), file := io.BytesIO())
    return base64.b64encode(file.getvalue()).decode()


class Callables(Problem):
    takes_any_strides = shares_a_worker = True

    def __init__(self, source: Source, device: str) -> None:
        self._factory, self._device = factory(source, device), device
        inputs = _opened(source)[0]["inputs"]
        (self._draw, self._keywords), self._unmoved = inputs.load(), inputs.tensors
        self.workloads = tuple(self._keywords)

    def init_arguments(self, workload: str) -> Values:
        return []

    def build(self, /, *arguments: Any, **keywords: Any) -> nn.Module:
        return self._factory()

    def draw(self, workload: str) -> Values:
        while self._unmoved:  # not before, since loading a problem does not hold the card
            tensor = self._unmoved.pop()
            tensor.data = tensor.data.to(self._device)
        values = self._draw(**self._keywords[workload])
        if isinstance(values, torch.Tensor):
            return [values]
        if not isinstance(values, list | tuple | Mapping):
            raise ProblemError(
                f"`inputs` must return a list of arguments or a dict of keywords, not {type(values).__name__}"
            )
        return values


def factory(source: Source, device: str) -> Factory:
    """What stands for `Model` or `ModelNew`, whose arguments it ignores. Whatever the callee needs is imported now."""
    stand_ins.install()
    parts, shares_weights = _opened(source)
    callee = parts["callee"]
    loaded = _Loaded(callee)

    def module(*_: Any, **__: Any) -> nn.Module:
        tensors = copy.deepcopy(callee.tensors)
        for tensor in tensors:
            tensor.data = tensor.data.to(device)
        built: nn.Module = replace(callee, tensors=tensors).load()
        return built

    return module if shares_weights else lambda *_, **__: _Function(loaded)


def _opened(source: Source) -> tuple[dict[str, Pickled], bool]:
    file = io.BytesIO(base64.b64decode(source.payload))
    contents, shares_weights = torch.load(file, map_location="cpu", weights_only=False)
    return {name: Pickled(*part) for name, part in contents.items()}, shares_weights


class _Loaded:
    """A function and the tensors that it refers to. It has slots, so that a Snapshot does not take it for state."""

    __slots__ = ("function", "initial", "lent", "tensors")

    def __init__(self, callee: Pickled) -> None:
        self.function, self.tensors = callee.load(), callee.tensors
        self.initial = [tensor.data for tensor in callee.tensors]
        self.lent: list[torch.Tensor] | None = None  # the values that `tensors` have now


class _Function(nn.Module):
    """A function as a model. Its tensors follow the model's device and dtype, but nothing takes them for weights.

    A function is loaded once in a process, so each of its models lends it its own values before a call.
    """

    def __init__(self, loaded: _Loaded) -> None:
        super().__init__()
        self._loaded, self._values = loaded, copy.deepcopy(loaded.initial)

    def forward(self, /, *arguments: Any, **keywords: Any) -> Any:
        loaded = self._loaded
        if loaded.lent is not self._values:
            for tensor, values in zip(loaded.tensors, self._values, strict=True):
                tensor.data = values
            loaded.lent = self._values
        return loaded.function(*arguments, **keywords)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> "_Function":
        self._values = list(map(fn, self._values))
        return self
