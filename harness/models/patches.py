"""One solution in the place of one layer's `forward`. The layer keeps its class, its weights and its hooks."""

import copy
import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from harness.engine.model.snapshot import Snapshot
from harness.engine.model.weights import named_tensors
from harness.errors import UsageError
from harness.models.calls import copied, device_of
from harness.models.loading import Factory


class Patch:
    def __init__(self, layer: nn.Module, factory: Factory, model_device: torch.device) -> None:
        self.layer, self.calls = layer, 0
        self._own_forward = vars(layer).get("forward")  # as another library's patch has left it
        self.solution, self._given = _built(layer, factory, self._own_forward)
        if not isinstance(self.solution, nn.Module):
            raise UsageError(f"{type(self.solution).__name__} must derive from torch.nn.Module.")
        self._move_its_own_tensors(device_of(layer, model_device))
        self._follow_the_mode()

        @functools.wraps(layer.forward)
        def forward(*arguments: Any, **keywords: Any) -> Any:
            self.calls += 1
            if self._training != layer.training:
                self._follow_the_mode()
            return self.solution(*arguments, **keywords)

        self._forward = forward

    def put_in(self) -> None:
        vars(self.layer)["forward"] = self._forward

    def take_out(self) -> None:
        vars(self.layer).pop("forward", None)
        if self._own_forward:
            vars(self.layer)["forward"] = self._own_forward

    def _follow_the_mode(self) -> None:
        """`train` would also switch the layer's parts, some of which the user may keep in another mode."""
        modes = {name: module.training for name, module in self.layer.named_modules()}
        self._training = self.layer.training
        self.solution.train(self._training)
        for name, module in (*self.layer.named_modules(), *self._given.named_modules()):
            module.training = modes.get(name, module.training)

    def _move_its_own_tensors(self, device: torch.device) -> None:
        layers = {id(tensor) for _, _, tensor in named_tensors(self._given)}
        for _, kind, tensor in named_tensors(self.solution):
            if kind != "attribute" and id(tensor) not in layers:
                tensor.data = tensor.data.to(device)


def _built(layer: nn.Module, factory: Factory, own_forward: Callable[..., Any] | None) -> tuple[Any, nn.Module]:
    """The solution, and the layer that it was given: a copy, if its constructor changes the layer."""
    before, memories = Snapshot(layer), [(tensor, tensor.data) for _, _, tensor in named_tensors(layer)]
    try:
        solution = factory(given := _unpatched(layer, own_forward))
    finally:
        moved = [(t, data) for t, data in memories if (t.data_ptr(), t.stride()) != (data.data_ptr(), data.stride())]
        if has_changed := bool(moved) or before.changed():
            for tensor, data in memories:
                tensor.data = data
            before.restore()
    if has_changed:
        solution = factory(given := copy.deepcopy(copied(layer)))
    return solution, given


def _unpatched(layer: nn.Module, own_forward: Callable[..., Any] | None) -> nn.Module:
    """A second handle on the layer's attributes, whose call runs the original `forward` and none of the hooks."""
    kind = type(layer)
    forward = property(lambda self: own_forward or types.MethodType(kind.forward, self))
    members = {"forward": forward, "__call__": forward, "__module__": kind.__module__}
    handle: nn.Module = object.__new__(types.new_class(kind.__name__, (kind,), {}, lambda body: body.update(members)))
    object.__setattr__(handle, "__dict__", vars(layer))
    return handle
