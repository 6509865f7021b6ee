"""Saves and restores what a model carries from call to call, in buffers and in plain attributes alike."""

from collections import deque
from collections.abc import Sequence
from itertools import chain
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from harness.engine.model.outputs import all_identical

_PLAIN = (type(None), int, float, torch.Tensor, dict, list, set, deque, tuple)
_ATOMS = frozenset({type(None), bool, int, float, str})


class Snapshot:
    """Restores in place, so that every tensor keeps its address and every object its identity."""

    def __init__(self, model: nn.Module, namespaces: Sequence[object] = (), left_out: Sequence[object] = ()) -> None:
        """`namespaces` are modules and classes whose plain values count as state too."""
        self._user_module = type(model).__module__
        self._left_out = set(map(id, left_out))
        self._containers: dict[int, tuple[Any, list[Any]]] = {}
        self._tensors: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._generators: dict[torch.Generator, torch.Tensor] = {}
        self._bound = [
            (owner, name, value)
            for owner in namespaces
            for name, value in vars(owner).items()
            if not name.startswith("__") and isinstance(value, _PLAIN)
        ]
        self._visit((model, *(value for _, _, value in self._bound)))

    def changed(self) -> bool:
        for container, saved in self._containers.values():
            now = _contents(container)
            if len(now) != len(saved) or not all(map(_same_value, now, saved)):
                return True
        if not all(torch.equal(generator.get_state(), state) for generator, state in self._generators.items()):
            return True
        return bool(self._changed_tensors())

    def restore(self) -> None:
        for owner, name, value in self._bound:
            setattr(owner, name, value)
        for generator, state in self._generators.items():
            generator.set_state(state)
        for container, saved in self._containers.values():
            container.clear()
            if isinstance(container, dict):
                container.update(zip(saved[::2], saved[1::2], strict=True))
            elif isinstance(container, set):
                container.update(saved)
            else:
                container.extend(saved)
        for tensor, values in self._changed_tensors():
            with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                if (tensor.shape, tensor.dtype, tensor.device) != (values.shape, values.dtype, values.device):
                    tensor.data = values.clone()
                else:
                    tensor.copy_(values)

    def _changed_tensors(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        pairs = list(self._tensors.values())
        return [
            pair
            for pair, same in zip(pairs, all_identical([(t.detach(), v) for t, v in pairs]), strict=True)
            if not same
        ]

    def _visit(self, value: Any) -> None:
        if id(value) in self._containers or id(value) in self._tensors or id(value) in self._left_out:
            return
        if isinstance(value, torch.Tensor):
            if value.layout == torch.strided and not value.is_meta:
                self._tensors[id(value)] = (value, value.detach().clone())
        elif isinstance(value, torch.Generator):
            self._generators[value] = value.get_state()
        elif isinstance(value, dict | list | set | deque | tuple):
            contents = _contents(value)
            if not isinstance(value, tuple):
                self._containers[id(value)] = (value, contents)
            for item in contents:
                if type(item) not in _ATOMS:
                    self._visit(item)
        elif isinstance(value, nn.Module | SimpleNamespace) or type(value).__module__ == self._user_module:
            self._visit(getattr(value, "__dict__", None))


def _contents(container: Any) -> list[Any]:
    return list(chain.from_iterable(container.items()) if isinstance(container, dict) else container)


def _same_value(first: Any, second: Any) -> bool:
    return first is second or (type(first) is type(second) and type(first) in (int, float, str) and first == second)
