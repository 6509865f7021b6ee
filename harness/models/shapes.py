"""Decides which calls of a layer are the same workload: equal ones, and near ones where there are many."""

import enum
import math
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any

import torch
from torch import nn

from harness.engine.model.nesting import walk

_MOST_APART, _MOST_IN_A_CROWD = 6, 3  # shapes of one family that stay as they are, and what more of them become
_NEAR = math.log(4)  # in every size
_PLACE = re.compile(r"(^|_)(idx|index|id|name|prefix)$|^layer_num(ber)?$")  # an attribute that only says where it is
_PLAIN = (type(None), bool, str, enum.Enum, torch.dtype)


@dataclass(frozen=True)
class Signature:
    family: Hashable  # the nesting, the dtypes, the order of strides, the flags, and which sizes are 0 or 1
    sizes: tuple[float, ...]  # of the tensors, and the numbers among the arguments


@dataclass(eq=False)
class Group:
    """Calls that one of them stands for."""

    sizes: tuple[float, ...]  # of that one
    centre: list[float]  # of them all, as logarithms
    calls: Counter[str] = field(default_factory=Counter)  # by the layer's path
    sample: Any = None
    merged_into: "Group | None" = None

    @property
    def current(self) -> "Group":
        group = self
        while group.merged_into:
            group = group.merged_into
        return group


class Family:
    """The groups of calls that differ in their sizes alone."""

    def __init__(self) -> None:
        self.groups: list[Group] = []
        self._seen: dict[tuple[float, ...], Group] = {}

    def add(self, sizes: tuple[float, ...], path: str) -> Group:
        """Counts a call. If the group then has no sample, this call is the one to keep."""
        if sizes not in self._seen:
            self.groups.append(self._seen.setdefault(sizes, Group(sizes, _logarithms(sizes))))
        self._seen[sizes].current.calls[path] += 1
        while len(self._seen) > _MOST_APART and len(self.groups) > _MOST_IN_A_CROWD:
            near = [pair for pair in combinations(self.groups, 2) if _distance(pair[0].centre, pair[1].centre) < _NEAR]
            if not near:
                break
            self._merge(*min(near, key=_cost))
        return self._seen[sizes].current

    def _merge(self, first: Group, second: Group) -> None:
        share = second.calls.total() / (first.calls.total() + second.calls.total())
        centre = [a + share * (b - a) for a, b in zip(first.centre, second.centre, strict=True)]
        kept, gone = sorted((first, second), key=lambda group: _distance(_logarithms(group.sizes), centre))
        kept.centre, kept.calls, gone.merged_into, gone.sample = centre, first.calls + second.calls, kept, None
        self.groups.remove(gone)


def configuration(layer: nn.Module) -> tuple[Any, ...]:
    """Equal for layers that differ only in their weights' values and their place in the model."""
    return tuple(
        (name, type(module), key, _setting(value))
        for name, module in layer.named_modules()
        for key, value in (vars(module) | module._parameters | module._buffers).items()
        if not _PLACE.search(key)
    )


def outer_signature(arguments: Any) -> Signature:
    """Of what the arguments hold in plain containers. An object, such as a cache of all layers, counts by its type."""
    return _signature(_outer(arguments, ""))


def whole_signature(arguments: Any) -> Signature:
    return _signature(walk(arguments, ""))


def _outer(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    if not isinstance(value, tuple | list | dict):
        yield path, value
        return
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield from _outer(item, f"{path}[{key}]")


def _signature(leaves: Iterable[tuple[str, Any]]) -> Signature:
    family, sizes = list[Any](), list[float]()
    for path, value in leaves:
        if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested:
            order = sorted((axis for axis, size in enumerate(value.shape) if size > 1), key=value.stride)
            family.append((path, value.dtype, value.is_contiguous(), *order, *(-min(size, 2) for size in value.shape)))
            sizes += value.shape
        elif type(value) in (int, float) and math.isfinite(value):
            family.append((path, type(value), value < 0))
            sizes.append(abs(value))
        else:
            family.append((path, value if isinstance(value, _PLAIN) else type(value)))
    return Signature(tuple(family), tuple(sizes))


def _setting(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return None if nn.parameter.is_lazy(value) else (value.shape, value.dtype)
    if isinstance(value, tuple | list):
        return tuple(map(_setting, value))
    return value if isinstance(value, (*_PLAIN, int, float)) else getattr(value, "__qualname__", type(value))


def _logarithms(sizes: Iterable[float]) -> list[float]:
    return list(map(math.log1p, sizes))


def _distance(first: list[float], second: list[float]) -> float:
    return max((abs(a - b) for a, b in zip(first, second, strict=True)), default=0.0)


def _cost(pair: tuple[Group, Group]) -> float:
    """Ward's criterion: how much a merge adds to the calls' squared distances from their centres."""
    first, second = (group.calls.total() for group in pair)
    return first * second / (first + second) * _distance(pair[0].centre, pair[1].centre) ** 2
