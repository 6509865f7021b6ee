"""Splits a call's arguments into memory and a pickled rest. They only travel from judge to worker.

Tensors travel as the storages that they view, so offsets, strides, gaps and overlaps all survive.
"""

import base64
import io
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import cloudpickle
import torch


def bound(function: Callable[..., Any], values: Any) -> Callable[[], Any]:
    """The call of `function` with a list of arguments, or with a dict of keywords."""
    return partial(function, **values) if isinstance(values, dict) else partial(function, *values)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@dataclass(frozen=True)
class Storage:
    dtype: str
    length: int

    @property
    def size_bytes(self) -> int:
        return int(self.length * getattr(torch, self.dtype).itemsize)

    def allocate(self, device: str) -> torch.Tensor:
        return torch.empty(self.length, dtype=getattr(torch, self.dtype), device=device)


@dataclass(frozen=True)
class View:
    storage: int  # its position among the storages
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    parameter: bool = False


@dataclass(frozen=True)
class Layout:
    """Where each tensor lies in which storage."""

    storages: tuple[Storage, ...] = ()
    views: tuple[View, ...] = ()

    def allocate(self, device: str) -> list[torch.Tensor]:
        return [storage.allocate(device) for storage in self.storages]

    def tensors(self, memories: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        tensors = []
        for view in self.views:
            tensor = memories[view.storage].as_strided(view.shape, view.stride, view.offset).detach()
            tensors.append(torch.nn.Parameter(tensor, tensor.is_floating_point()) if view.parameter else tensor)
        return tensors


@dataclass(frozen=True)
class Form:
    """Everything about the arguments except the tensors' values."""

    skeleton: str
    layout: Layout

    def bind(self, tensors: Sequence[torch.Tensor]) -> Any:
        return _Binder(base64.b64decode(self.skeleton), tensors).load()


@dataclass(frozen=True)
class Arguments:
    form: Form
    memories: tuple[torch.Tensor, ...]  # each storage, whole and flat

    @classmethod
    def of(cls, arguments: Any, device: str) -> "Arguments":
        """Views of one storage in two dtypes get a copy each, since only one of them can be widened to float64."""
        form, tensors = taken_apart(arguments)
        views, wholes = [], dict[tuple[int, torch.dtype], torch.Tensor]()
        for tensor in tensors:
            if tensor.layout != torch.strided:
                raise TypeError(
                    f"{tensor.layout} arguments are not supported: pass indices and values as plain tensors"
                )
            plain = tensor.detach().resolve_conj().resolve_neg()
            storage = plain.untyped_storage()
            key = storage._cdata, plain.dtype
            wholes.setdefault(key, plain.as_strided((storage.nbytes() // plain.element_size(),), (1,), 0))
            place = list(wholes).index(key), int(plain.storage_offset()), tuple(plain.shape), plain.stride()
            views.append(View(*place, parameter=isinstance(tensor, torch.nn.Parameter)))
        memories = tuple(whole.to(device) for whole in wholes.values())
        layout = Layout(_storages(memories), tuple(views))
        return cls(Form(form.skeleton, layout), memories)

    @property
    def tensors(self) -> list[torch.Tensor]:
        return self.form.layout.tensors(self.memories)

    @property
    def values(self) -> Any:
        """The arguments themselves, viewing this memory."""
        return self.form.bind(self.tensors)

    @property
    def size_bytes(self) -> int:
        return sum(memory.nbytes for memory in self.memories)

    @property
    def shape(self) -> str:
        return ", ".join("x".join(map(str, view.shape)) or "scalar" for view in self.form.layout.views[:6])

    def map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Arguments":
        """Applies an elementwise change to every storage."""
        memories = tuple(map(change, self.memories))
        return Arguments(replace(self.form, layout=replace(self.form.layout, storages=_storages(memories))), memories)


def taken_apart(values: Any) -> tuple[Form, list[torch.Tensor]]:
    """A form with no layout, and the tensors that it binds."""
    (splitter := _Splitter(skeleton := io.BytesIO())).dump(values)
    return Form(base64.b64encode(skeleton.getvalue()).decode(), Layout()), [t for _, t in splitter.found.values()]


def _storages(memories: Sequence[torch.Tensor]) -> tuple[Storage, ...]:
    return tuple(Storage(dtype_name(memory.dtype), len(memory)) for memory in memories)


class _Splitter(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.found: dict[int, tuple[int, torch.Tensor]] = {}

    def persistent_id(self, value: Any) -> int | None:
        if not isinstance(value, torch.Tensor):
            return None
        return self.found.setdefault(id(value), (len(self.found), value))[0]


class _Binder(pickle.Unpickler):
    def __init__(self, skeleton: bytes, tensors: Sequence[torch.Tensor]) -> None:
        super().__init__(io.BytesIO(skeleton))
        self._tensors = tensors

    def persistent_load(self, index: int) -> torch.Tensor:
        return self._tensors[index]
