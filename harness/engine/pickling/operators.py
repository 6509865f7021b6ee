"""Pickles custom operators, which live in torch's dispatcher and so have to be registered again on the other side."""

import importlib.util
import inspect
import linecache
import pickle
import re
import sys
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import reduce as fold
from importlib import import_module
from typing import Any

import torch
from torch._library.custom_ops import OPDEFS, CustomOpDef
from torch._ops import OpOverload, OpOverloadPacket, _OpNamespace

from harness.system.paths import is_installed

_TORCHS = ("aten", "prims", "prim", "quantized", "c10d", "_c10d_functional", "mkldnn", "mkl", "onednn", "profiler")


@dataclass(frozen=True)
class Named:
    """An operator that some code reaches through `torch.ops`."""

    name: str  # as in `mylib::scale`


def named_by(names: Collection[str]) -> list[str]:
    """The custom operators that code with these names may call."""
    known = {name.partition(".")[0] for name in torch._C._dispatch_get_all_op_names()} if "ops" in names else set()
    parts = (name.split("::") for name in sorted(known))
    return [f"{space}::{name}" for space, name in parts if space not in _TORCHS and space in names and name in names]


def reduce(value: Any, is_imported: Callable[[str], bool]) -> tuple[Any, ...] | None:
    """None for any other object."""
    if value is torch.ops:
        return getattr, (torch, "ops")
    if isinstance(value, _OpNamespace):
        return getattr, (torch.ops, value.name)
    if isinstance(value, OpOverload):
        return getattr, (value.overloadpacket, value._overloadname)
    if isinstance(value, CustomOpDef):
        return _reduce_definition(value, is_imported)
    if not isinstance(value, Named | OpOverloadPacket):
        return None
    name = value.name if isinstance(value, Named) else value._qualified_op_name
    if name in OPDEFS or name.partition("::")[0] in _TORCHS:
        return _operator, (name, (), (), OPDEFS.get(name))
    modules, libraries = _modules_that_register(name), sorted(torch.ops.loaded_libraries)
    if not libraries and [module for module, _ in modules] == ["__main__"]:
        raise pickle.PicklingError(
            f"{name} is registered by the script itself. Use torch.library.custom_op, or move that code to a module"
        )
    return _operator, (name, [found for found in modules if found[0] != "__main__"], libraries, None)


def _reduce_definition(operator: CustomOpDef, is_imported: Callable[[str], bool]) -> tuple[Any, ...]:
    function = _enclosed(operator._init_fn) if operator._init_fn.__module__.startswith("torch.") else operator._init_fn
    if is_imported(function.__module__) and "<locals>" not in function.__qualname__:
        return _imported_definition, (function.__module__, operator._qualname)
    kernels = {device: _enclosed(inspect.unwrap(kernel)) for device, kernel in operator._backend_fns.items()}
    parts = kernels, operator._abstract_fn, operator._backward_fn, operator._setup_context_fn
    arguments = operator._namespace, operator._name, operator._schema, operator._init_fn
    return _defined, arguments, parts, None, None, _register


def _enclosed(wrapper: Callable[..., Any]) -> Callable[..., Any]:
    """The user's function in one of torch's wrappers."""
    found: Callable[..., Any] = inspect.getclosurevars(wrapper).nonlocals.get("fn", wrapper)
    return found


def _modules_that_register(name: str) -> list[tuple[str, str]]:
    """Each one's name and file: a package named like the operator, and what the dispatcher or their own text names."""
    space = name.partition("::")[0]
    places = set(re.findall(r"registered at (.+?):\d+", torch._C._dispatch_dump(name)))
    mention = re.compile(rf"""["']{re.escape(name)}["'(.]|Library\(\s*["']{re.escape(space)}["']""")
    found = []
    for module_name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and module_name.partition(".")[0] != "torch":
            is_own = file.endswith(".py") and not is_installed(file)
            if module_name == space or file in places or (is_own and mention.search("".join(linecache.getlines(file)))):
                found.append((module_name, file))
    return found or [("__main__", "")] * any(not place.endswith((".cpp", ".cu", ".cc", ".h")) for place in places)


def _operator(name: str, modules: Sequence[tuple[str, str]], libraries: Sequence[str], _definition: object) -> Any:
    for module, file in modules:
        _import(module, file)
    for library in () if hasattr(getattr(torch.ops, name.split("::")[0]), name.split("::")[1]) else libraries:
        torch.ops.load_library(library)
    return fold(getattr, name.split("::"), torch.ops)


def _import(name: str, file: str) -> None:
    """pytest may have imported a test file under a name that does not find it."""
    try:
        import_module(name)
    except ModuleNotFoundError as error:
        spec = importlib.util.spec_from_file_location(name, file)
        if not (spec and spec.loader and f"{name}.".startswith(f"{error.name}.")):
            raise
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])


def _imported_definition(module: str, name: str) -> CustomOpDef:
    import_module(module)
    definition: CustomOpDef = OPDEFS[name]
    return definition


_kept: dict[str, CustomOpDef] = {}  # torch forgets a definition that nothing refers to


def _defined(space: str, name: str, schema: str, function: Callable[..., Any]) -> CustomOpDef:
    if (key := f"{space}::{name}") not in _kept:
        _kept[key] = CustomOpDef(space, name, schema, function)
    return _kept[key]


def _register(operator: CustomOpDef, parts: tuple[Any, ...]) -> None:
    kernels, fake, backward, setup_context = parts
    for device, kernel in kernels.items():
        operator.register_kernel(device, kernel)
    if fake:
        operator.register_fake(fake)
    if backward:
        operator.register_autograd(backward, setup_context=setup_context)
