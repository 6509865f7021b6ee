"""The operators that make a discrete choice from floating-point values: a rounding, a comparison or a ranking."""

from dataclasses import dataclass
from typing import Any

import torch

from harness.engine.compare.selection import Ranking

_ROUNDINGS = {"round", "floor", "ceil", "trunc", "sign", "bucketize"}
_COMPARISONS = {"gt", "ge", "lt", "le"}
_RANKINGS = {"topk", "sort", "argsort", "argmax", "argmin", "max", "min", "kthvalue", "median"}


@dataclass(frozen=True)
class Threshold:
    """A call that maps each element of one argument through a step function."""

    operator: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    position: int  # of that argument
    is_comparison: bool = False
    divides: bool = False  # it rounds a quotient of its own, so even exact operands can give a near-tie

    @property
    def operands(self) -> list[torch.Tensor]:
        """That argument, and what it is compared with."""
        others = self.args[1:2] if self.is_comparison else ()
        return [value for value in (self.args[self.position], *others) if _is_float(value)]

    def moved_by(self, change: torch.Tensor | float) -> Any:
        """The result if that argument were larger by `change`. No argument is written to."""
        args = list(self.args)
        if self._is_in_place:
            args[0] = args[0].clone()
        args[self.position] = args[self.position] + change
        return self.operator(*args, **self.kwargs)

    def deliver(self, result: Any, wide: torch.dtype) -> Any:
        """What the call returns, if its outcome is to be `result`."""
        if self._is_in_place:
            return self.args[0].copy_(result)
        if isinstance(result, tuple):
            return tuple(self.deliver(part, wide) for part in result)
        return result.to(wide, copy=True) if _is_float(result) else result.clone()

    @property
    def _is_in_place(self) -> bool:
        return bool(self.operator.overloadpacket.__name__.endswith("_"))


@dataclass(frozen=True)
class Order:
    """A call that selects indices by rank along one dimension."""

    name: str
    arguments: dict[str, Any]

    @property
    def operands(self) -> list[torch.Tensor]:
        return [self.arguments["self"]]

    @property
    def is_stable(self) -> bool:
        return self.name in ("argmax", "argmin", "max", "min") or bool(self.arguments.get("stable"))

    @property
    def returns_values(self) -> bool:
        return not self.name.startswith("arg")

    @property
    def dim(self) -> int:
        return int(self.arguments["dim"] or 0)

    def rows(self, tensor: torch.Tensor) -> torch.Tensor:
        """The operand, or a tensor of its shape, with the ranked dimension last."""
        return tensor.reshape(-1) if self.arguments["dim"] is None else tensor.movedim(self.dim, -1)

    def ranking(self, bound: torch.Tensor) -> Ranking:
        scores, k = self.rows(self.operands[0]), self.arguments.get("k", 1)
        first, count = {
            "topk": (0, k),
            "kthvalue": (k - 1, 1),
            "median": ((scores.shape[-1] - 1) // 2, 1),
        }.get(self.name, (0, scores.shape[-1] if "sort" in self.name else 1))
        descending = self.arguments.get("largest", self.arguments.get("descending", "max" in self.name))
        any_order = not self.arguments.get("sorted", True)
        return Ranking(scores, self.rows(bound), descending, first, count, self.is_stable, any_order)

    def indices(self, result: Any) -> torch.Tensor:
        """The result's indices, with the ranked dimension last."""
        indices = result[1] if self.returns_values else result
        if self.arguments["dim"] is None:
            return indices.reshape(1)
        return indices.movedim(self.dim, -1) if self.arguments.get("keepdim", True) else indices.unsqueeze(-1)

    def deliver(self, indices: torch.Tensor) -> Any:
        """What the call returns, if it selects `indices`."""

        def laid_out(rows: torch.Tensor) -> torch.Tensor:
            if self.arguments["dim"] is None:
                return rows.reshape([1] * self.operands[0].dim() * self.arguments["keepdim"]).clone()
            kept = rows.movedim(-1, self.dim) if self.arguments.get("keepdim", True) else rows.squeeze(-1)
            return kept.clone(memory_format=torch.contiguous_format)

        if self.returns_values:
            return laid_out(self.rows(self.operands[0]).gather(-1, indices)), laid_out(indices)
        return laid_out(indices)


def as_choice(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Threshold | Order | None:
    """The call as a choice, or None if it makes none."""
    name = operator.overloadpacket.__name__.removesuffix("_")
    if name in _RANKINGS:
        return _as_order(name, operator, args, kwargs)
    position = int(name in ("copy", "searchsorted"))
    if len(args) <= position or not _is_float(args[position]) or not args[position].numel() or "out" in kwargs:
        return None
    if name in ("_to_copy", "copy"):
        dtype = kwargs.get("dtype") if name == "_to_copy" else args[0].dtype
        is_code = dtype not in (None, torch.bool) and not dtype.is_complex and dtype.itemsize < 2 + 7 * _is_int(dtype)
        return Threshold(operator, args, kwargs, position) if is_code else None
    divides = name == "floor_divide" or "fake_quantize" in name or (name == "div" and bool(kwargs.get("rounding_mode")))
    if divides or name in _ROUNDINGS | _COMPARISONS or name == "searchsorted":
        return Threshold(operator, args, kwargs, position, name in _COMPARISONS, divides)
    return None


def _as_order(name: str, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Order | None:
    schema = operator._schema.arguments
    if any(argument.is_out for argument in schema) or not any(argument.name == "dim" for argument in schema):
        return None
    given = dict(zip((argument.name for argument in schema), args, strict=False)) | kwargs
    order = Order(name, {argument.name: given.get(argument.name, argument.default_value) for argument in schema})
    scores = order.operands[0]
    return order if scores.dim() and scores.numel() and order.arguments.get("k") != 0 else None


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.element_size() > 1


def _is_int(dtype: torch.dtype) -> bool:
    return not dtype.is_floating_point
