"""Turns the caller's functions and modules into sources that a judge and a worker can load."""

import inspect
import linecache
import os
import sys
from collections.abc import Callable, Mapping
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import nn

from harness.engine.pickling.pickler import Pickled, pickled
from harness.engine.problem.callables import payload
from harness.errors import UsageError
from harness.job import CALLABLE, Source

Callee = Callable[..., Any]


def checked(given: Any, role: str) -> Callee:
    if isinstance(given, type) and issubclass(given, torch.autograd.Function):
        return given.apply
    if isinstance(given, type) and issubclass(given, nn.Module):
        raise UsageError(f"The {role} is the class {given.__name__}. Give an instance of it.")
    if not callable(given):
        raise UsageError(f"The {role} is a {type(given).__name__}. Give a function, a module or a file's path.")
    return given


def share_weights(reference: object, solution: Callee, *, backward: bool) -> bool:
    """Whether the solution is to get the reference's weights.

    One with other parameters than the reference's was made from those, and could not follow a change of them. Their
    gradients can only be checked if it does.
    """
    if not (isinstance(reference, nn.Module) and isinstance(solution, nn.Module)):
        return isinstance(solution, nn.Module) and not callable(reference)
    ours, theirs = (sorted(weight.numel() for weight in module.parameters()) for module in (reference, solution))
    return backward or ours == theirs


def problem_source(
    reference: Callee, inputs: Callee, workloads: Mapping[str, Mapping[str, Any]], *, shares_weights: bool
) -> Source:
    parts = _pickled(reference, "reference"), _pickled((inputs, dict(workloads)), "function `inputs`")
    return _source(reference, payload(*parts, shares_weights=shares_weights), *parts)


def solution_source(solution: Callee, *, shares_weights: bool) -> Source:
    callee = _pickled(solution, "solution")
    return _source(solution, payload(callee, shares_weights=shares_weights), callee)


def _pickled(value: Any, role: str) -> Pickled:
    """The modules that are running now travel as they are: importing a test file or a script would run it again."""
    frame, running = inspect.currentframe(), set()
    while frame:
        running.add(frame.f_globals.get("__name__"))
        frame = frame.f_back

    def is_callers(module: ModuleType) -> bool:
        return module.__name__ in running and not module.__name__.startswith("harness.")

    try:
        return pickled(value, is_callers)
    except Exception as error:
        raise UsageError(
            f"The {role} cannot be sent to another process: {error}. "
            "Define it, and what it refers to, at the top level of a module that can be imported."
        ) from error


def _source(callee: Callee, contents: str, *parts: Pickled) -> Source:
    """Its path and text are those of the file that defines it, where errors are shown."""
    name, function = _definition(callee)
    path = function.__code__.co_filename if inspect.isfunction(function) else ""
    folders = [*map(os.path.abspath, sys.path), *(folder for part in parts for folder in part.folders)]
    text = "".join(linecache.getlines(path))
    return Source(name, text, path, form=CALLABLE, payload=contents, import_path=tuple(dict.fromkeys(folders)))


def _definition(callee: Any) -> tuple[str, Any]:
    """Its name, and the function that holds its code."""
    if isinstance(callee, partial):
        return _definition(callee.func)
    if isinstance(callee, nn.Module):
        return type(callee).__name__, inspect.unwrap(type(callee).forward)
    if isinstance(owner := getattr(callee, "__self__", None), type) and issubclass(owner, torch.autograd.Function):
        return owner.__name__, inspect.unwrap(owner.forward)
    function = getattr(callee, "_init_fn", callee)  # of a custom operator
    name = getattr(function, "__name__", type(function).__name__)
    return name, inspect.unwrap(getattr(function, "__func__", function))
