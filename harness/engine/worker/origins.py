"""Finds out whether values that came from outside PyTorch's operators reach a call's results.

A dispatch mode sees every operator, also those that an extension calls. Memory that changes between two of them was
written by other code. That counts as computing, unless the new contents are a copy of a tensor that is already there.
"""

import gc
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from harness.engine.compare.distance import chunks
from harness.engine.model.outputs import bits
from harness.engine.model.taint import OperatorMode, dense_tensors, reads_only_shapes, storage_id

_PYTORCHS = ("aten", "prims", "quantized", "mkldnn", "mkl", "onednn", "torchvision", "profiler", "inductor")
_ALLOCATING = ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")
_MOVING = (
    *(
        "copy",
        "_to_copy",
        "clone",
        "_unsafe_view",
        "_reshape_alias",
        "lift_fresh",
        "_local_scalar_dense",
        "set",
        "resize",
    ),
    *("fill", "zero", "zeros", "ones", "full", "scalar_tensor", "record_stream", "is_pinned", "_pin_memory"),
)
_POISON = 0xA5
Sums = tuple[int, int]  # of a storage's bits: one in any order, and one that depends on the order


class Origins(OperatorMode):
    def __init__(self) -> None:
        super().__init__()
        self.operators: set[str] = set()  # PyTorch's that compute
        self.saw_copy = self.saw_graph = False
        self._sums: dict[int, Sums] = {}  # of each storage, as PyTorch last left or read it
        self._own: set[int] = set()  # the storages whose values depend on other code's
        self._computed: set[tuple[int, int]] = set()  # the size and sum of each tensor that PyTorch has given
        self._given: set[tuple[int, Sums]] = set()
        self._pinned: list[StorageWeakRef] = []  # they keep a dead storage's id from being used again

    @contextmanager
    def watching(self, inputs: Any, *, without_graphs: bool) -> Iterator[None]:
        """`without_graphs` runs what a CUDA graph would capture, since no operator shows in a replay."""
        for tensor in dense_tensors([o for o in gc.get_objects() if type(o) in (torch.Tensor, torch.nn.Parameter)]):
            if _is_plain(tensor) and storage_id(tensor) not in self._sums:
                self._remember(tensor)
        self._given |= {(t.nbytes, _sums(t)) for t in dense_tensors(inputs) if _is_plain(t)}
        replay = torch.cuda.CUDAGraph.replay

        def noted_replay(graph: torch.cuda.CUDAGraph) -> None:
            self.saw_graph = True
            return None if without_graphs else replay(graph)

        with ExitStack() as stack:
            stack.enter_context(patch.object(torch.cuda.CUDAGraph, "replay", noted_replay))
            for name in ("capture_begin", "capture_end") if without_graphs else ():
                stack.enter_context(patch.object(torch.cuda.CUDAGraph, name, lambda *_, **__: None))
            if "torch._dynamo" in sys.modules:  # what torch.compile generates is PyTorch's work too
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(self)
            yield

    def reaches(self, results: Any) -> bool:
        """Whether other code's values are in any of these tensors."""
        found = [self._is_own(tensor) for tensor in dense_tensors(results) if _is_plain(tensor)]  # each is remembered
        return any(found)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        operands = [tensor for tensor in dense_tensors((args, kwargs)) if _is_plain(tensor)]
        if func.namespace not in _PYTORCHS:  # a custom operator: look inside
            key = torch._C.DispatchKey.CUDA if any(t.is_cuda for t in operands) else torch._C.DispatchKey.CPU
            with self:
                return func.redispatch(torch._C.DispatchKeySet(key), *args, **kwargs)
        if (func.is_view and name != "lift_fresh") or (
            torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        ):
            return func(*args, **kwargs)
        if name == "set_" and _is_plain(aliased := func(*args, **kwargs)) and storage_id(aliased) in self._sums:
            return aliased  # a view of known memory, as Triton's interpreter makes
        overwritten = [kwargs.get("out"), *args[: name in ("copy_", "fill_", "zero_", "lift_fresh")]]
        read = [
            t
            for t in operands
            if not any(t is other and (_is_whole(t) or name == "lift_fresh") for other in overwritten)
        ]
        is_own = not reads_only_shapes(func) and self.reaches(read)
        result = func(*args, **kwargs)
        if not (name in _ALLOCATING or name.removesuffix("_") in _MOVING or reads_only_shapes(func)):
            self.operators.add(name.removesuffix("_"))
        for tensor in filter(_is_plain, dense_tensors((result, operands if func._schema.is_mutable else ()))):
            if name in _ALLOCATING:  # or it might already hold what is about to be written
                _whole(tensor).fill_(_POISON)
            if any(tensor is made for made in dense_tensors(result)):
                (self._own.add if is_own else self._own.discard)(storage_id(tensor))
                self._computed |= set() if is_own or name in _ALLOCATING else _as_computed(tensor)
            self._remember(tensor)
        return result

    def _is_own(self, tensor: torch.Tensor) -> bool:
        before = self._sums.get(storage_id(tensor))
        if self._remember(tensor) != before:
            is_copy = bool(_as_computed(tensor) & self._computed) or (tensor.nbytes, _sums(tensor)) in self._given
            self.saw_copy |= is_copy
            if not is_copy:
                self._own.add(storage_id(tensor))
        return storage_id(tensor) in self._own

    def _remember(self, tensor: torch.Tensor) -> Sums:
        if storage_id(tensor) not in self._sums:
            self._pinned.append(StorageWeakRef(tensor.untyped_storage()))
        sums = self._sums[storage_id(tensor)] = _sums(_whole(tensor))
        return sums


def _is_plain(tensor: torch.Tensor) -> bool:
    is_ordinary = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not (tensor.is_meta or tensor.is_nested)
    return is_ordinary and not tensor.is_quantized and tensor.numel() > 0 and tensor.untyped_storage().nbytes() > 0


def _is_whole(tensor: torch.Tensor) -> bool:
    return tensor.nbytes == tensor.untyped_storage().nbytes()


def _whole(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def _as_computed(tensor: torch.Tensor) -> set[tuple[int, int]]:
    """What a copy of it would have in common with it, in any layout. Constants are no evidence of a copy."""
    integers = bits(tensor.detach().resolve_conj().resolve_neg())
    parts = [integers.amin().long(), integers.amax().long(), *(piece.sum() for (piece,) in chunks(integers))]
    least, most, *sums = torch.stack(parts).tolist()  # read once: on a shared card, each wait gives the card away
    return {(tensor.nbytes, sum(sums))} if tensor.numel() == 1 or least != most else set()


def _sums(tensor: torch.Tensor) -> Sums:
    if tensor.is_cuda:
        torch.cuda.synchronize()  # a kernel may be at work on another stream
    raw = tensor.detach().resolve_conj().resolve_neg().contiguous().reshape(-1).view(torch.uint8)
    raw = raw.clone() if raw.storage_offset() % 8 else raw
    words, tail = raw[: len(raw) // 8 * 8].view(torch.int64), raw[len(raw) // 8 * 8 :]
    total, ordered = torch.stack([words.sum(), words[::3].sum() + 3 * words[: len(words) // 2].sum()]).tolist()
    return hash((total, *tail.tolist())), ordered
