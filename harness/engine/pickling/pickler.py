"""Pickles functions and modules as they are in the caller's process, with their tensors kept apart."""

import importlib
import inspect
import io
import linecache
import os
import pickle
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cache
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import psutil
import torch

from harness.engine.pickling import operators, triton_kernels

_registering = threading.RLock()  # cloudpickle has one table of the modules that it pickles by value


@dataclass(frozen=True)
class Pickled:
    data: bytes
    tensors: list[torch.Tensor]
    folders: tuple[str, ...] = ()  # of extensions that it needs, which are not on the import path
    has_code: bool = False  # which only this version of Python can load

    def load(self) -> Any:
        """A new copy of the object, around these very tensors."""
        file = io.BytesIO(self.data)
        for name, lines in pickle.load(file).items():  # for tracebacks, and for Triton, which compiles from the text
            linecache.cache[name] = (sum(map(len, lines)), None, lines, name)
        unpickler = _Unpickler(file, self.tensors)
        value = unpickler.load()
        while unpickler.load():  # the operators that its code names
            pass
        return value


def pickled(value: Any, by_value: Callable[[ModuleType], bool], *, with_text: bool = True) -> Pickled:
    """Code travels by its name if it can be imported, unless `by_value` holds for its module. Raises as pickle does.

    If an object in such a module cannot be pickled, the module is imported after all. `with_text` adds the text of
    the files whose code travels.
    """
    try:
        return _pickled(value, by_value, with_text)
    except (pickle.PicklingError, TypeError, ValueError, RuntimeError):
        return _pickled(value, lambda module: False, with_text)


def _pickled(value: Any, by_value: Callable[[ModuleType], bool], with_text: bool) -> Pickled:
    with _registering, ExitStack() as registered:
        pickler = _Pickler(body := io.BytesIO(), by_value, registered)
        pickler.dump(value)
        done: list[str] = []
        while named := [name for name in operators.named_by(pickler.names) if name not in done]:
            done += named
            pickler.dump(list(map(operators.Named, named)))
        pickler.dump([])
    lines = {name: found for name in sorted(pickler.files) if with_text and (found := linecache.getlines(name))}
    tensors = [tensor for _, tensor in pickler.tensors.values()]
    return Pickled(pickle.dumps(lines) + body.getvalue(), tensors, tuple(pickler.folders), bool(pickler.files))


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, by_value: Callable[[ModuleType], bool], registered: ExitStack) -> None:
        super().__init__(file)
        self._by_value, self._registered = by_value, registered
        self._is_imported = cache(self._decide)
        self.tensors: dict[int, tuple[int, torch.Tensor]] = {}
        self.files: set[str] = set()  # of the code that travels by value
        self.names: set[str] = set()  # that such code uses
        self.folders: list[str] = []

    def persistent_id(self, value: Any) -> int | None:
        if not isinstance(value, torch.Tensor):
            return None
        return self.tensors.setdefault(id(value), (len(self.tensors), value))[0]

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            self.files.add(value.co_filename)
            self.names.update(value.co_names, (text for text in value.co_consts if isinstance(text, str)))
            return _code_in, (value.co_filename, *self.dispatch_table[CodeType](value))
        elif isinstance(value, torch._ops._OpNamespace):
            self.names.update(("ops", value.name))
        elif isinstance(value, FunctionType | type):
            self._is_imported(value.__module__)
        elif isinstance(value, ModuleType) and value is not torch.ops and self._is_extension(value.__name__):
            return importlib.import_module, (value.__name__,)
        elif isinstance(value, BuiltinFunctionType) and self._is_extension(value.__module__):
            return _from_extension, (value.__module__, value.__name__)
        reduced = _compiled(value) or triton_kernels.reduce(value, self._is_imported)
        return reduced or operators.reduce(value, self._is_imported) or super().reducer_override(value)

    def _decide(self, name: str | None) -> bool:
        """Whether the other side imports this module. If not, cloudpickle is told so."""
        if name == "__main__" or (module := sys.modules.get(name or "")) is None:
            return False
        if is_importable(module) and not self._by_value(module):
            return True
        if module.__name__ in sys.modules and module.__name__ not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(module)
            self._registered.callback(cloudpickle.unregister_pickle_by_value, module)
        return False

    def _is_extension(self, name: str | None) -> bool:
        """Whether it is a library from outside the import path, as `load_inline` returns. Its folder is noted."""
        if not name or self._is_imported(name):
            return False
        mapped = (found.path for found in psutil.Process().memory_maps())
        folders = [os.path.dirname(path) for path in mapped if os.path.basename(path) == f"{name}.so"]
        self.folders += folders
        return bool(folders)


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, tensors: Sequence[torch.Tensor]) -> None:
        super().__init__(file)
        self._tensors = tensors

    def persistent_load(self, index: int) -> torch.Tensor:
        return self._tensors[index]


def is_importable(module: ModuleType) -> bool:
    """Whether its name finds its package again in a new process with the same import path."""
    top = module.__name__.partition(".")[0]
    for finder in sys.meta_path:
        with suppress(AttributeError, ImportError, ValueError):
            if spec := finder.find_spec(top, None):
                file = getattr(sys.modules.get(top), "__file__", None)
                return not spec.has_location or os.path.realpath(file or "") == os.path.realpath(spec.origin or "")
    return False


def _compiled(value: Any) -> tuple[Any, ...] | None:
    """What `torch.compile` has made of a function is made again, with the same options."""
    if isinstance(value, FunctionType) and vars(value).get("_torchdynamo_wrapper_id", id(value)) == id(value):
        original = vars(value).get("_torchdynamo_orig_callable")
        if original and (context := inspect.getclosurevars(value).nonlocals.get("self")):
            return _call, (context, original)
    return None


def _code_in(file: str, make: Callable[..., CodeType], arguments: tuple[Any, ...]) -> CodeType:
    """cloudpickle drops the file's name, by which the text is found."""
    return make(*arguments).replace(co_filename=file)


def _from_extension(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)
