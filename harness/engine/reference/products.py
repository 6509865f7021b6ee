"""Rounds the operands of a reference's float32 products as tensor cores may, to show the error that is allowed."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from harness.engine.model.taint import OperatorMode, Taint, dense_tensors

CONVOLUTION, MATMUL, VECTOR, OUTER = "convolution", "matmul", "vector", "outer"
# Which arguments of each operator are multiplied.
_OPERANDS: dict[str, dict[str, tuple[int, ...]]] = {
    CONVOLUTION: {"convolution": (0, 1), "convolution_backward": (0, 1, 2)},
    MATMUL: {"mm": (0, 1), "bmm": (0, 1), "addmm": (1, 2), "baddbmm": (1, 2), "addbmm": (1, 2)}
    | {f"_scaled_dot_product_{kind}": (0, 1, 2) for kind in ("efficient_attention", "flash_attention_for_cpu")},
    VECTOR: {"mv": (0, 1), "addmv": (1, 2)},
}
_FAMILIES = {name: (family, operands) for family, table in _OPERANDS.items() for name, operands in table.items()}
_TF32_DROPPED_BITS = 13
_DROPPED_BITS = {torch.float16: 13, torch.bfloat16: 16}
_ODD_SCALE = math.pi / 3


@dataclass(frozen=True)
class Rounding:
    tf32: frozenset[str] = frozenset()  # the families that may use it
    dropped_bits: int = 0  # by the problem's narrowest 16-bit type, in products of what comes from such tensors
    is_rescaled: bool = False  # a kernel may fold a later factor into such an operand, so even an exact one is rounded

    def __bool__(self) -> bool:
        return bool(self.tf32 or self.dropped_bits)


def dropped_bits(tensors: Iterable[torch.Tensor]) -> int:
    """Of float32's mantissa, by the narrowest 16-bit type among them."""
    return max((_DROPPED_BITS.get(tensor.dtype, 0) for tensor in tensors), default=0)


class _ProductMode(OperatorMode):
    def __init__(self, sources: Iterable[torch.Tensor]) -> None:
        """`sources` are the inputs and the weights. A table made of positions alone is never rounded to 16 bits."""
        super().__init__()
        self._narrow = Taint()
        self._narrow.follow(None, (), [tensor for tensor in sources if tensor.dtype in _DROPPED_BITS], is_source=True)

    def operate(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        family, operands = _product(func, args)
        is_narrow = any(args[position] in self._narrow for position in operands)
        result = func(*self.arguments(args, family, operands, is_narrow=is_narrow), **kwargs)
        self._narrow.follow(func, (args, kwargs), result)
        self.after(func, args, result, is_narrow_product=is_narrow)
        return result

    def arguments(self, args: Any, family: str, operands: Collection[int], *, is_narrow: bool) -> Any:
        return args

    def after(self, func: Any, args: Any, result: Any, *, is_narrow_product: bool) -> None:
        pass


class ProductSurvey(_ProductMode):
    def __init__(self, sources: Iterable[torch.Tensor]) -> None:
        super().__init__(sources)
        self.families: set[str] = set()
        self.has_narrow = False  # some product has an operand that comes from a 16-bit tensor
        self._made, self.rescaled = Taint(), Taint()  # of such products; and of those times a tensor

    def arguments(self, args: Any, family: str, operands: Collection[int], *, is_narrow: bool) -> Any:
        self.families |= {family} if family else set()
        self.has_narrow |= is_narrow
        return args

    def after(self, func: Any, args: Any, result: Any, *, is_narrow_product: bool) -> None:
        factors = [t for t in dense_tensors(args) if t.dim()] if func.overloadpacket.__name__ in ("mul", "mul_") else []
        scales = len(factors) == 2 and any(factor in self._made for factor in factors)
        self.rescaled.follow(func, args, result, is_source=scales)
        self._made.follow(func, args, result, is_source=is_narrow_product)


class RoundedOperands(_ProductMode):
    """cuDNN skips TF32 on some shapes, and a solution need not. So this is emulated on a GPU too."""

    def __init__(self, sources: Iterable[torch.Tensor], rounding: Rounding, *, truncate: bool = False) -> None:
        super().__init__(sources if rounding.dropped_bits else ())
        self._rounding, self._truncate = rounding, truncate

    def arguments(self, args: Any, family: str, operands: Collection[int], *, is_narrow: bool) -> Any:
        if is_narrow or family in self._rounding.tf32:
            change = self._to_16_bits if is_narrow else self._to_tf32
            return [change(value) if position in operands else value for position, value in enumerate(args)]
        return args

    def _to_tf32(self, tensor: torch.Tensor) -> torch.Tensor:
        return _rounded(tensor, _TF32_DROPPED_BITS, truncate=self._truncate)

    def _to_16_bits(self, tensor: torch.Tensor) -> torch.Tensor:
        """Its range is kept, since a kernel can scale an operand into float16's."""
        if self._rounding.is_rescaled:
            return _rounded(tensor * _ODD_SCALE, self._rounding.dropped_bits).div_(_ODD_SCALE)
        return _rounded(tensor, self._rounding.dropped_bits)


def _product(operator: Any, args: Any) -> tuple[str, tuple[int, ...]]:
    """The family of a float32 product, and the positions of its operands. Nothing for any other call."""
    name = operator.overloadpacket.__name__
    family, operands = (OUTER, (0, 1)) if name == "mul" else _FAMILIES.get(name, ("", ()))
    tensors = list(dense_tensors([args[position] for position in operands]))
    if len(tensors) < len(operands) or any(tensor.dtype != torch.float32 for tensor in tensors):
        return "", ()
    if family == OUTER and torch.broadcast_shapes(args[0].shape, args[1].shape).numel() <= max(
        t.numel() for t in tensors
    ):
        return "", ()
    return family, operands


def _rounded(tensor: torch.Tensor, bits: int, *, truncate: bool = False) -> torch.Tensor:
    integers = tensor.view(torch.int32).clamp_max(0x7FC00000)  # or rounding carries a NaN into the sign
    return integers.add_(0 if truncate else 1 << bits - 1).bitwise_and_(-1 << bits).view(torch.float32)
