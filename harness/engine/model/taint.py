"""Follows which tensors depend on some source, through PyTorch's operators."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class OperatorMode(TorchDispatchMode):
    """The base of the modes that see every operator."""

    supports_higher_order_operators = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not isinstance(func, torch._ops.HigherOrderOperator):
            return self.operate(func, args, kwargs or {})
        with self:  # `torch.cond`, `flex_attention` and their like: it sees the operators inside
            if func.name() == "cond":  # whose own kernel refuses to run under a mode
                return args[1 if args[0] else 2](*args[3])
            return func.py_kernels[torch._C.DispatchKey.CompositeExplicitAutograd](*args, **(kwargs or {}))

    def operate(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operator imports dynamo, which takes seconds


def dense_tensors(values: Any) -> Iterator[torch.Tensor]:
    """Among an operator's arguments or results. `tree_leaves` would take longer than all else that a mode does."""
    if isinstance(values, (tuple, list, dict)):
        for value in values.values() if isinstance(values, dict) else values:
            yield from dense_tensors(value)
    elif isinstance(values, torch.Tensor) and values.layout == torch.strided:
        yield values


def storage_id(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def reads_only_shapes(operator: Any) -> bool:
    name = operator.overloadpacket.__name__
    return bool(name.endswith("_like") or name.startswith("new_"))


class Taint:
    """A set of storages."""

    def __init__(self) -> None:
        self._storages: set[int] = set()

    def __contains__(self, tensor: torch.Tensor) -> bool:
        return storage_id(tensor) in self._storages

    def follow(self, operator: Any, arguments: Any, result: Any, *, is_source: bool = False) -> None:
        """Marks what an operator returned, if it is a source or read something marked, and otherwise clears it."""
        if is_source or self._storages:
            results = set(map(storage_id, dense_tensors(result)))
            if is_source or (not reads_only_shapes(operator) and any(t in self for t in dense_tensors(arguments))):
                self._storages |= results
            else:
                self._storages -= results  # new storage at a marked one's address
