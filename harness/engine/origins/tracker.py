"""Follows what code outside PyTorch's operators writes, through those operators to a call's results.

A dispatch mode sees every operator, also those that an extension calls. Memory that changes between two of them was
written by other code. It is marked with what that code did, and the operators pass their operands' marks on.
"""

import sys
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from harness.engine.model.taint import OperatorMode, dense_tensors, reads_only_shapes, storage_id
from harness.engine.origins import contents
from harness.engine.origins.contents import FILL, Contents
from harness.engine.origins.tally import OTHER_CODE, Tally, label

COMPUTED = "computed"  # a mark. The others are the labels of light steps.
Marks = frozenset[str]

_PYTORCHS = ("aten", "prims", "quantized", "mkldnn", "mkl", "onednn", "torchvision", "profiler", "inductor")
_ALLOCATING = ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")
_NO_WORK = (
    *("fill", "zero", "zeros", "ones", "full", "scalar_tensor", "_local_scalar_dense"),
    *("_unsafe_view", "_reshape_alias", "set", "resize", "record_stream", "is_pinned", "_pin_memory"),
)
_MOVING = ("copy", "_to_copy", "clone", "lift_fresh")
_OVERWRITING = ("copy_", "fill_", "zero_")
_POISON = 0xA5
_REMEMBERED = 64  # earlier values of each size
# What may be read for one call, since it counts against the solution's time limit.
_MOST_READS, _MOST_BYTES = 8192, {"cuda": 1 << 41, "cpu": 1 << 37}


@dataclass(frozen=True)
class _Value:
    contents: Contents
    marks: Marks = frozenset()


class Tracker(OperatorMode):
    """It never fails a call. If it cannot follow the values, `is_following` turns false and it only keeps the tally."""

    def __init__(self, *, knows_all_tensors: bool) -> None:
        """With `knows_all_tensors`, one that it has neither been shown nor seen made comes from other code."""
        super().__init__()
        self.tally, self.is_following = Tally(), True
        self.operators: set[str] = set()  # PyTorch's that compute
        self.fills_compute = False  # for calls on placeholders, from which any kernel gives a constant
        self._knows_all_tensors = knows_all_tensors
        self._held: dict[int, _Value] = {}  # by storage, as it was last seen
        self._earlier: dict[int, deque[_Value]] = defaultdict(lambda: deque(maxlen=_REMEMBERED))  # by size
        self._in_numbers: Marks = frozenset()  # of the values that have been taken to Python
        self._pinned: list[StorageWeakRef] = []  # they keep a dead storage's id from being used again
        self._reads, self._share_of_bytes = 0, 0.0

    def show(self, existing: Iterable[Any]) -> None:
        """Of many tensors with one size, only the last are known again in a copy."""
        with self._giving_up_on_errors():
            new = [tensor for tensor in _by_storage(existing) if storage_id(tensor) not in self._held]
            for tensor, found in zip(new, self._read(new), strict=True):
                self._hold(tensor, _Value(found))

    @contextmanager
    def watching(self) -> Iterator[None]:
        is_compiled = "torch._dynamo" in sys.modules  # what torch.compile generates is PyTorch's work too
        with torch.compiler.set_stance("force_eager") if is_compiled else nullcontext(), self:
            yield

    def marks_in(self, results: Iterable[Any]) -> Marks:
        with self._giving_up_on_errors():
            return _union(self._current(_by_storage(results)).values())
        return frozenset()

    def operate(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name, operands = func.overloadpacket.__name__, _plain((args, kwargs))
        if func.namespace not in _PYTORCHS:  # a custom operator: look inside
            key = torch._C.DispatchKey.CUDA if any(t.is_cuda for t in operands) else torch._C.DispatchKey.CPU
            with self:
                return func.redispatch(torch._C.DispatchKeySet(key), *args, **kwargs)
        if name == "set_" or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
            return func(*args, **kwargs)
        if func.is_view and name != "lift_fresh":
            result = func(*args, **kwargs)
            if set(map(storage_id, _plain(result))) <= set(map(storage_id, operands)):
                return result
            return self._run(torch.ops.aten.clone.default, args[:1], {}, result)  # as `reshape` may in inference mode
        if name == "copy_" and len(operands) == 2 and args[0].is_set_to(args[1]):  # by Triton's interpreter
            return func(*args, **kwargs)
        return self._run(func, args, kwargs)

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any = None) -> Any:
        name, operands = func.overloadpacket.__name__, _plain((args, kwargs))
        replaced = [t for t in _plain((kwargs.get("out"), args[: name in _OVERWRITING])) if _is_whole(t)]
        read = [] if reads_only_shapes(func) or name == "lift_fresh" else _without(operands, replaced)
        before: dict[int, _Value] = {}
        with self._giving_up_on_errors():
            before = self._current(_by_storage(read))
        result = func(*args, **kwargs) if result is None else result
        written, base = _plain(result) or _plain(args[: func._schema.is_mutable]), name.removesuffix("_")
        is_work = not (name in _ALLOCATING or base in _NO_WORK or reads_only_shapes(func))
        if is_work:
            self.tally.add(base, args, read, written)
            self.operators |= {base} - {*_MOVING}
        with self._giving_up_on_errors():
            if name in _ALLOCATING:  # or it might already hold what is about to be written
                for tensor in written:
                    contents.memory_of(tensor, torch.uint8).fill_(_POISON)
            if isinstance(result, float):
                self._in_numbers |= _union(before.values())
            takes_numbers = name == "lift_fresh" or any(isinstance(value, float) for value in args)
            marks = _union(before.values()) | (self._in_numbers if takes_numbers else frozenset())
            self._follow(func, before, marks, _by_storage(written), _also_changed(func, operands), is_work=is_work)
        return result

    def _follow(
        self,
        func: Any,
        before: dict[int, _Value],
        marks: Marks,
        written: Sequence[torch.Tensor],
        also_changed: Sequence[torch.Tensor],
        *,
        is_work: bool,
    ) -> None:
        """Holds what an operator has left."""
        changed = _by_storage([*also_changed, *written]) if self.is_following else []
        for tensor, found in zip(changed, self._read(changed), strict=True):
            if not any(tensor is result for result in written):
                was = before.get(storage_id(tensor))
                if not (was and was.contents.is_same(found)):
                    self._hold(tensor, _Value(found, marks))
                continue
            if is_work and (step := self._lightest(before.values(), found)[0]):
                self.tally.add_light_step(
                    step, found.count, is_move=func.overloadpacket.__name__.rstrip("_") in _MOVING
                )
            kept = marks
            if marks and torch.Tag.pointwise in func.tags and _is_whole(tensor) and not found.is_constant:
                # As in `y + 0 * own`, or `own_exp(x).log()`: a value that was there already owes nothing to the rest.
                same = _equals(before.values(), found) or _equals(self._earlier[found.count], found)
                kept = marks.intersection(*(value.marks for value in same))
            self._hold(tensor, _Value(found, kept))

    def _current(self, tensors: Sequence[torch.Tensor]) -> dict[int, _Value]:
        """What these storages hold now, with anything that other code has written since they were last seen."""
        if not self.is_following:
            return {}
        held = [self._held.get(storage_id(tensor)) for tensor in tensors]
        as_before = self._read(tensors, [value and value.contents.dtype for value in held])
        for tensor, was, found in zip(tensors, held, as_before, strict=True):
            if was is None and not self._knows_all_tensors:
                self._hold(tensor, _Value(found))
            elif was is None or not was.contents.is_same(found):
                if was and contents.memory_of(tensor).dtype != found.dtype:
                    (found,) = self._read([tensor])
                self._hold(tensor, self._written_outside(found, was))
        return {storage_id(tensor): self._held[storage_id(tensor)] for tensor in tensors}

    def _written_outside(self, found: Contents, was: _Value | None) -> _Value:
        if not self._knows_all_tensors:  # a reference with kernels of its own
            self.tally.tensors[OTHER_CODE] = self.tally.elements[OTHER_CODE] = 1
        step, sources = self._lightest([*filter(None, [was]), *self._earlier[found.count]], found)
        if step is None or (step == FILL and self.fills_compute):
            return _Value(found, frozenset([COMPUTED]))
        inherited = frozenset.intersection(*(source.marks for source in sources)) if sources else frozenset()
        return _Value(found, inherited | {label(step, found.count)})

    def _lightest(self, candidates: Iterable[_Value], found: Contents) -> tuple[str | None, list[_Value]]:
        """The lightest step that leads to `found` from any of them, and from which."""
        if found.is_constant:
            return FILL, []
        steps = [(contents.light_step(value.contents, found), value) for value in candidates]
        step = contents.lightest(step for step, _ in steps)
        return step, [value for own, value in steps if own == step]

    def _hold(self, tensor: torch.Tensor, value: _Value) -> None:
        if storage_id(tensor) not in self._held:
            self._pinned.append(StorageWeakRef(tensor.untyped_storage()))
        self._held[storage_id(tensor)] = value
        if not value.contents.is_constant:
            self._earlier[value.contents.count].append(value)

    def _read(self, tensors: Sequence[torch.Tensor], dtypes: Sequence[Any] = ()) -> list[Contents]:
        memories = list(map(contents.memory_of, tensors, dtypes or [None] * len(tensors)))
        self._reads += bool(memories)
        self._share_of_bytes += sum(memory.nbytes / _MOST_BYTES[memory.device.type] for memory in memories)
        if self._reads > _MOST_READS or self._share_of_bytes > 1:
            raise TimeoutError
        return contents.read(memories)

    @contextmanager
    def _giving_up_on_errors(self) -> Iterator[None]:
        """Such as running out of memory. A fault on the card shows again in the call's own next step."""
        try:
            with np.errstate(all="ignore"):
                yield
        except Exception:
            self.is_following = False


def _plain(values: Any) -> list[torch.Tensor]:
    return [
        tensor
        for tensor in dense_tensors(values)
        if type(tensor) in (torch.Tensor, torch.nn.Parameter)
        if not (tensor.is_meta or tensor.is_nested or tensor.is_quantized or torch._is_functional_tensor(tensor))
        if torch._C._has_storage(tensor) and tensor.numel() and tensor.untyped_storage().nbytes()
    ]


def _by_storage(values: Iterable[Any]) -> list[torch.Tensor]:
    """One tensor for each storage, in the order of their last appearance."""
    return list({storage_id(tensor): tensor for tensor in reversed(_plain(list(values)))}.values())[::-1]


def _without(tensors: Sequence[torch.Tensor], removed: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Each is removed once, since `add(x, y, out=x)` reads it too."""
    left = list(tensors)
    for gone in removed:
        del left[next(at for at, tensor in enumerate(left) if tensor is gone)]
    return left


def _also_changed(func: Any, operands: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """What it may write beside its results. A batch norm's schema does not mention its running statistics."""
    if "batch_norm" in func.overloadpacket.__name__:
        return [tensor for tensor in operands if tensor.dim() == 1]
    writes = [argument for argument in func._schema.arguments if argument.alias_info and argument.alias_info.is_write]
    return list(operands) if len(writes) > len(func._schema.returns) else []


def _is_whole(tensor: torch.Tensor) -> bool:
    return tensor.nbytes == tensor.untyped_storage().nbytes()


def _union(values: Iterable[_Value]) -> Marks:
    return frozenset[str]().union(*(value.marks for value in values))


def _equals(values: Iterable[_Value], found: Contents) -> list[_Value]:
    return [value for value in values if contents.is_equal_up_to_rounding(value.contents, found)]
