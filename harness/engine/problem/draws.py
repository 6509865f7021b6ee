"""Watches how a problem makes its inputs, and changes some of that: `torch.rand` says nothing about a domain."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from harness.engine.compare.distance import is_inexact
from harness.engine.model.outputs import bits
from harness.engine.model.taint import dense_tensors, storage_id

_SIGNED: dict[Any, Any] = {torch.rand: torch.randn, torch.rand_like: torch.randn_like}
_RANDOM = ("rand", "rand_like", "randn", "randn_like", "randint", "randint_like", "normal", "uniform", "exponential")
_CASTS = ("to", "type", "type_as", "float", "double", "half", "bfloat16", "cuda", "cpu", "contiguous", "clone")
_ELEMENTWISE = ("add", "sub", "rsub", "mul", "div", "neg", "abs", "clamp", "relu", "exp", "sigmoid", "tanh")
_ALLOCATING = ("empty", "empty_like", "empty_strided", "new_empty")


@dataclass(frozen=True)
class Origins:
    """Of a call's input tensors."""

    uniform: tuple[int, ...]  # the calls of `torch.rand`, by their order, that gave one as it came, or cast
    unstructured: tuple[int, ...]  # the positions of those whose elements were each drawn by itself
    has_unwritten: bool  # one comes from `torch.empty`


@dataclass(frozen=True)
class _Drawn:
    tensor: torch.Tensor  # which keeps its storage from being used again
    version: int
    uniform_call: int | None


class Draws(TorchFunctionMode):
    """`signed` are the calls of `torch.rand` that draw from `torch.randn` instead.

    With `fills`, the memory of `torch.empty` gets values that follow from the seed.
    """

    def __init__(self, signed: Collection[int] = (), *, fills: bool = False) -> None:
        self._signed, self._fills, self._calls = signed, fills, 0
        self._drawn: dict[int, _Drawn] = {}  # by storage
        self._allocated: dict[int, torch.Tensor] = {}

    def origins(self, tensors: Sequence[torch.Tensor]) -> Origins:
        drawn = {at: found for at, tensor in enumerate(tensors) if (found := self._behind(tensor))}
        uniform = {found.uniform_call for found in drawn.values() if found.uniform_call is not None}
        has_unwritten = any(storage_id(t) in self._allocated for at, t in enumerate(tensors) if at not in drawn)
        return Origins(tuple(sorted(uniform)), tuple(drawn), has_unwritten)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call, name = self._calls if func in _SIGNED else None, getattr(func, "__name__", "").strip("_")
        self._calls += call is not None
        operands = list(dense_tensors(args[:1] if name in _CASTS else (args, kwargs)))
        source = self._behind(operands[0]) if len(operands) == 1 else None
        result = (_SIGNED[func] if call in self._signed else func)(*args, **(kwargs or {}))
        if not isinstance(result, torch.Tensor) or result.layout != torch.strided:
            return result
        if source and name in _CASTS and result.is_floating_point():
            call = source.uniform_call
        is_whole = result.nbytes == result.untyped_storage().nbytes()
        is_derived = source and name in (*_CASTS, *_ELEMENTWISE) and 0 not in operands[0].stride()
        if is_whole and (name in _RANDOM or is_derived):
            self._drawn[storage_id(result)] = _Drawn(result, result._version, call)
        if name in _ALLOCATING:
            self._allocated[storage_id(result)] = result
            if self._fills and is_inexact(result) and result.element_size() > 1:
                result.detach().normal_()
            elif self._fills:
                bits(result.detach()).zero_()
        return result

    def _behind(self, tensor: torch.Tensor) -> _Drawn | None:
        """The draw that it views, unless that has been written to since."""
        drawn = self._drawn.get(storage_id(tensor))
        return drawn if drawn and drawn.tensor._version == drawn.version else None
