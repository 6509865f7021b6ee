"""Imports a solution into the caller's own process, with its builds going through the cache."""

import ast
import linecache
import os
import secrets
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from string import Template
from types import ModuleType
from typing import Any
from unittest.mock import patch

from torch import nn
from torch.utils import cpp_extension

from harness import popcorn_pri
from harness.build import intercept, torch_internals
from harness.errors import UsageError
from harness.job import Source
from harness.models.saving import TEMPLATE
from harness.settings import Settings
from harness.sources import paired
from harness.sources.reading import read_source
from harness.system.cards import find_cards

Factory = Callable[[nn.Module], Any]


def factory_of(solution: object, held: ExitStack) -> Factory:
    """A file's `ModelNew`, or the class itself. What it needs of this process lasts until `held` closes."""
    if callable(solution) and not isinstance(solution, nn.Module):
        return solution
    if not isinstance(solution, str | os.PathLike):
        raise UsageError(f"A solution is a {type(solution).__name__}. Give a file's path, or its class ModelNew.")
    if not os.path.isfile(file := os.path.abspath(os.path.expanduser(solution))):
        raise UsageError(f"The solution {file} is no file. A relative path starts at the working directory.")
    if (source := read_source(Path(file))).fault:
        raise UsageError(source.fault)
    _build_through_the_cache(source, held)
    if not callable(factory := getattr(_imported(source, held), "ModelNew", None)):
        raise UsageError(f"{file} defines no ModelNew. Name the solution's class that.")
    return factory


def _build_through_the_cache(source: Source, held: ExitStack) -> None:
    for name in torch_internals.STOCK:
        held.enter_context(patch.object(cpp_extension, name, getattr(cpp_extension, name)))
    if (targets := os.environ.get("TORCH_CUDA_ARCH_LIST")) is not None:
        held.callback(os.environ.__setitem__, "TORCH_CUDA_ARCH_LIST", targets)
    intercept.install(
        source=source.text,
        filename=source.filename,
        arch=find_cards("cpu")[0].arch,
        stock=False,
        lineinfo=False,
        timeout_s=Settings.build_timeout_s,
        on_start=lambda: None,
        on_end=lambda build: None,
    )


def _imported(source: Source, held: ExitStack) -> ModuleType:
    """Modules beside it are its own, since another solution may have some of the same names."""
    module, folder = ModuleType(f"solution_{secrets.token_hex(4)}"), os.path.dirname(source.path)
    vars(module).update(__file__=source.path, popcorn_pri=popcorn_pri)
    exec(compile(_problems_names(), TEMPLATE.name, "exec"), vars(module))
    linecache.cache[source.path] = (len(source.text), None, source.text.splitlines(keepends=True), source.path)
    sys.modules[module.__name__] = module
    held.callback(sys.modules.pop, module.__name__, None)
    known, is_new_folder = set(sys.modules), folder not in map(os.path.abspath, sys.path)
    sys.path.insert(0, folder)
    try:
        exec(compile(source.text, source.path, "exec", dont_inherit=True), vars(module))
    finally:
        sys.path.remove(folder)
        for name in sys.modules.keys() - known if is_new_folder else ():
            if str(getattr(sys.modules[name], "__dict__", {}).get("__file__")).startswith(
                f"{folder}/{name.split('.')[0]}"
            ):
                del sys.modules[name]
    sys.path.append(folder)  # for what it imports later
    held.callback(_forget_folder, folder)
    return module


def _problems_names() -> ast.Module:
    """What a solution may use without defining it, as it may under the judge."""
    blanks = dict.fromkeys(("name", "model", "described", "file", "version", "workloads", "calls", "fresh"), "0")
    text = Template(TEMPLATE.read_text("utf-8")).substitute(blanks, autocast="")
    return paired.borrowed("Model, Path", text)[0]


def _forget_folder(folder: str) -> None:
    with suppress(ValueError):
        del sys.path[len(sys.path) - 1 - sys.path[::-1].index(folder)]
