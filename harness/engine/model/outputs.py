"""Flattens a call's nested result into named leaves, and compares tensors bit for bit."""

import enum
import hashlib
import math
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from typing import Any

import numpy as np
import torch

from harness import limits
from harness.engine.model.arguments import dtype_name
from harness.engine.model.nesting import walk

INCOMING = "incoming gradient of "
OUTPUT, INPUT, BUFFER, GRADIENT = "output", "input", "buffer ", "gradient of "  # how a leaf's name begins
_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}
_WRITTEN_OUT = (str, bytes, bytearray, type(None), range, slice, Decimal, Fraction, torch.dtype, torch.device)
_OPAQUE = "opaque"
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Unfinished(Exception):
    """A solution's result was not complete when it returned."""


@dataclass(frozen=True)
class Outline:
    """A leaf's type, dtype and shape."""

    kind: str  # "tensor", a Python number's type, or the text of any other value
    dtype: str = ""
    shape: tuple[int, ...] = ()

    @property
    def size_bytes(self) -> int:
        return torch.Size(self.shape).numel() * getattr(torch, self.dtype).itemsize

    @property
    def has_numbers(self) -> bool:
        return self.dtype not in ("", _OPAQUE)

    @property
    def is_opaque(self) -> bool:
        """Whether it is an object whose contents cannot be read."""
        return self.dtype == _OPAQUE

    def __str__(self) -> str:
        return f"a {self.dtype} tensor of shape {list(self.shape)}" if self.kind == "tensor" else self.kind


@dataclass(frozen=True)
class Leaf:
    kind: str
    tensor: torch.Tensor | None = None
    is_opaque: bool = False

    @property
    def outline(self) -> Outline:
        if self.tensor is None:
            return Outline(self.kind, _OPAQUE if self.is_opaque else "")
        return Outline(self.kind, dtype_name(self.tensor.dtype), tuple(self.tensor.shape))


def flatten(value: Any, name: str, device: str) -> dict[str, Leaf]:
    """Each leaf by its path. Containers are read through their base class, so that none of their code runs."""
    leaves = {}
    for path, item in walk(value, name):
        leaves[path] = as_leaf(item, path, device)
        if len(leaves) > limits.OUTPUT_LEAVES:
            raise ValueError(f"the output holds more than the limit of {limits.OUTPUT_LEAVES} values")
    return leaves


def as_leaf(value: Any, path: str, device: str) -> Leaf:
    kind = type(value)
    if issubclass(kind, torch.Tensor):
        overridden = {
            name for cls in kind.__mro__[:-1] if cls.__module__.split(".")[0] != "torch" for name in vars(cls)
        }
        if any(not name.startswith("__") or name.startswith(("__torch", "__getattr")) for name in overridden):
            raise Unfinished(f"{path} is a {kind.__name__}, a tensor subclass that can put off its work")
        tensor = torch.Tensor.detach(value).to_dense()  # through the class, since an instance can shadow a method
        if (codes := as_codes(tensor)) is not tensor:
            return Leaf(f"{dtype_name(tensor.dtype)} tensor", codes)
        elsewhere = "" if tensor.device.type == device else f" on {tensor.device.type}"
        return Leaf("tensor" + elsewhere, None if tensor.is_meta else tensor.resolve_conj().resolve_neg())
    if kind is np.ndarray or issubclass(kind, np.generic):
        return Leaf("numpy array", torch.as_tensor(np.array(value), device="cpu"))
    if kind in _NUMBERS:
        return Leaf(kind.__name__, torch.tensor(value, dtype=_NUMBERS[kind], device="cpu"))
    if (text := _as_text(value)) is None:
        return Leaf(f"a {kind.__name__} object", is_opaque=True)
    return Leaf(
        text if len(text) <= 200 else f"{text[:150]}... (SHA-256 {hashlib.sha256(text.encode()).hexdigest()[:32]})"
    )


def as_codes(tensor: torch.Tensor) -> torch.Tensor:
    """The bytes of a 4-bit type, which hold two codes each and on which torch has no arithmetic. Others stay."""
    return tensor.view(torch.uint8) if "float4" in dtype_name(tensor.dtype) else tensor


def _as_text(value: Any) -> str | None:
    """For a value that its text describes in full."""
    kind = type(value)
    if issubclass(kind, enum.Enum):
        return f"{kind.__name__}.{value._name_}"
    if kind in (set, frozenset):
        members = list(map(_as_text, value))
        return None if None in members else "{" + ", ".join(sorted(filter(None, members))) + "}"
    return ascii(value) if kind in _WRITTEN_OUT or kind in _NUMBERS else None


def bits(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory as integers, under which NaN equals itself."""
    real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return real.view(_INTEGERS[real.element_size()])


def checksum(tensor: torch.Tensor) -> torch.Tensor:
    """The wrapping sum of a tensor's bits, which does not depend on the elements' order."""
    integers = bits(tensor)
    return integers.sum(dtype=integers.dtype)


def fingerprint(tensor: torch.Tensor) -> list[int]:
    """Checksums of the elements' rows and columns in a square, which nearly any new value or order changes."""
    flat = bits(tensor.reshape(-1)).flatten()
    side = math.isqrt(len(flat))
    square = flat[: side * side].view(side, side)
    return torch.cat([*(square.sum(axis, dtype=flat.dtype) for axis in (0, 1)), flat[side * side :]]).tolist()


def identical(first: torch.Tensor, second: torch.Tensor) -> bool:
    alike = (first.shape, first.dtype, first.device) == (second.shape, second.dtype, second.device)
    return alike and torch.equal(bits(first), bits(second))


def all_identical(pairs: list[tuple[torch.Tensor, torch.Tensor]]) -> list[bool]:
    """`identical` for each pair, with one wait for the device."""
    is_batched = [a.is_cuda and (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device) for a, b in pairs]
    flags = [(bits(a) == bits(b)).all() for (a, b), batched in zip(pairs, is_batched, strict=True) if batched]
    read = iter(torch.stack(flags).tolist() if flags else ())
    return [next(read) if batched else identical(*pair) for pair, batched in zip(pairs, is_batched, strict=True)]
