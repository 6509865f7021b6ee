"""Pickles a Triton kernel, which holds locks and compiled code, as the function and the options that it was made of."""

import re
import sys
from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any

_OPTIONS = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline", "launch_metadata")
_KERNELS = ("JITFunction", "InterpretedFunction", "ConstexprFunction")
_WRAPPERS = ("Autotuner", "Heuristics")


def reduce(value: Any, is_imported: Callable[[str], bool]) -> tuple[Any, ...] | None:
    """None for any other object."""
    kinds = {kind.__name__ for kind in type(value).__mro__ if str(kind.__module__).startswith("triton.")}
    if kinds.isdisjoint((*_KERNELS, *_WRAPPERS)):
        return None
    function = value
    while hasattr(function, "fn"):
        function = function.fn
    home = function.__module__
    if is_imported(home) and (names := [name for name, held in vars(sys.modules[home]).items() if held is value]):
        return getattr, (sys.modules[home], names[0])
    if "Autotuner" in kinds:
        return _autotuned, (type(value), value.fn, value.arg_names, _autotuning(value))
    if "Heuristics" in kinds:
        return None
    if "ConstexprFunction" in kinds:
        return type(value), (function,)
    options = getattr(value, "kwargs", vars(value))
    # Triton also evaluates annotations and defaults, whose names the function's own code does not mention.
    words = set(re.findall(r"\w+", getattr(value, "src", "")))
    named = {name: held for name, held in function.__globals__.items() if name in words and _is_constant(held)}
    arguments = function, {name: options.get(name) for name in _OPTIONS}
    return _jitted, arguments, named, None, None, _add_globals


def _autotuning(tuner: Any) -> dict[str, Any]:
    pruning = {"perf_model": tuner.perf_model, "top_k": tuner.configs_top_k}
    return {
        "configs": tuner.configs,
        "key": tuner.keys,
        "reset_to_zero": tuner.reset_to_zero,
        "restore_value": tuner.restore_value,
        "pre_hook": tuner.pre_hook if tuner.user_defined_pre_hook else None,
        "post_hook": tuner.post_hook if tuner.user_defined_post_hook else None,
        "prune_configs_by": pruning | {"early_config_prune": tuner.early_config_prune},
    }


def _is_constant(value: Any) -> bool:
    """One of Triton's modules, dtypes or `constexpr` values."""
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0] == "triton"
    return type(value).__module__.startswith("triton.language")


def _autotuned(kind: type, kernel: Any, arg_names: list[str], options: dict[str, Any]) -> Any:
    return kind(kernel, arg_names, **options)


def _jitted(function: Callable[..., Any], options: dict[str, Any]) -> Any:
    return import_module("triton").jit(function, **options)


def _add_globals(kernel: Any, named: dict[str, Any]) -> None:
    kernel.fn.__globals__.update(named)
