"""Empties the other layers' entries in a cache, which every trial would otherwise draw, send and compare."""

import copy
import re
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from harness.engine.model.nesting import walk
from harness.models.calls import Call, copied, tensors_in
from harness.models.recording import Sample

_INDEX = re.compile(r"\[\d+\]")
_FIELD = re.compile(r"\.\w+")


def without_other_layers(sample: Sample) -> Call:
    """The sample's call. An object's tensor is emptied if the layer never touches it, and does touch its like."""
    tensors = {path: value for path, value in walk(sample.call, "") if isinstance(value, torch.Tensor)}
    likes = {path: _like(path) for path in tensors if _FIELD.search(path)}
    if len(set(likes.values())) == len(likes):
        return sample.call
    touched = _touched(sample)
    needed = {id(tensors[path]) for path in touched} | {id(tensors[path]) for path in tensors.keys() - likes.keys()}
    used = {likes[path] for path in touched & likes.keys()}
    idle = {id(tensors[path]) for path, like in likes.items() if like in used} - needed
    memo = {id(t): t.new_empty(0) if id(t) in idle and t.dim() else t for t in tensors_in(sample.call)}
    return copy.deepcopy(sample.call, memo)


def _like(path: str) -> str:
    """Without the indices inside the object."""
    outside, dot, inside = path.partition(".")
    return outside + dot + _INDEX.sub("[]", inside)


def _touched(sample: Sample) -> set[str]:
    """The paths of the tensors that a call on copies passes to any function, or whose shape it reads."""
    layer, call = copied(sample.layer, sample.device), copied(sample.call, sample.device)
    given = [(path, value) for path, value in walk(call, "") if isinstance(value, torch.Tensor)]
    devices = [sample.device] if sample.device.type == "cuda" else []
    autocast = torch.autocast(sample.device.type, sample.autocast, enabled=sample.autocast is not None)
    try:
        with torch.random.fork_rng(devices), torch.no_grad(), autocast, _Touches() as touches:
            layer(*call[0], **call[1])
    except Exception:  # then nothing is emptied, and the judge says what is wrong
        return set()
    return {path for path, tensor in given if id(tensor) in touches.ids}


class _Touches(TorchFunctionMode):
    def __init__(self) -> None:
        self.ids: set[int] = set()

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.ids.update(map(id, tree_leaves((args, kwargs))))
        return func(*args, **(kwargs or {}))
