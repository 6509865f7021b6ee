"""Makes a workload of each combination of the values in `over`."""

import inspect
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import product
from typing import Any

from harness.errors import UsageError

_EXAMPLE = 'as in over={"rows": [1, 4096]}'
_VALUE_CHARACTERS = 40


def workloads(inputs: Any, over: Any) -> dict[str, dict[str, Any]]:
    """The keywords for `inputs`, by the workload's name. Without `over` there is one workload, which has no name."""
    if not callable(inputs):
        raise UsageError(
            "`inputs` must be a function that returns fresh arguments for each trial, "
            "as in inputs=lambda: [torch.randn(64, 128)]."
        )
    axes, found = _axes({} if over is None else over), dict[str, dict[str, Any]]()
    for values in product(*axes.values()):
        keywords = dict(zip(axes, values, strict=True))
        name = ", ".join(f"{key}={_shown(value)}" for key, value in keywords.items())
        found[f"{name} ({len(found) + 1})" if name in found else name] = keywords
    try:
        with suppress(ValueError):  # it has no signature
            inspect.signature(inputs).bind(**axes)
    except TypeError as error:
        raise UsageError(f"`inputs` gets each key of `over` as a keyword, and nothing else: {error}.") from None
    return found


def _axes(over: Any) -> dict[str, list[Any]]:
    if not (isinstance(over, Mapping) and all(isinstance(key, str) for key in over)):
        raise UsageError(f"`over` must give values by name, {_EXAMPLE}.")
    axes = {}
    for key, values in over.items():
        axes[key] = list(values) if isinstance(values, Iterable) and not isinstance(values, str | bytes) else []
        if not axes[key]:
            raise UsageError(f"over[{key!r}] is {values!r}. Give a list of one value or more, {_EXAMPLE}.")
    return axes


def _shown(value: Any) -> str:
    text = getattr(value, "__name__", None) or str(value).removeprefix("torch.")
    return " ".join(text.split())[:_VALUE_CHARACTERS]
