"""A definition's function as a model: one that returns its outputs, or one that is passed them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from harness.engine.model.construct import converted, precision_of
from harness.settings import Settings


@dataclass(frozen=True)
class Outputs:
    """Those of one workload. It is all that either side's model is built with."""

    names: tuple[str, ...]
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[str, ...]
    start_as_zeros: bool  # or as garbage


class Returning(nn.Module):
    """Gives a tensor on the device, or a tuple of several, whichever of the suites' forms the function returns."""

    def __init__(self, function: Callable[..., Any], outputs: Outputs, settings: Settings) -> None:
        super().__init__()
        self._call, self._outputs, self._settings = (function,), outputs, settings  # a module would be registered
        self._is_single, self._on_cpu = len(outputs.names) == 1, settings.device == "cpu"

    def forward(self, /, *inputs: Any) -> Any:
        result = self._call[0](*inputs)
        if self._is_single and self._is_ready(result):
            return result
        if isinstance(result, Mapping):
            result = [result.get(name) for name in self._outputs.names]
        values = tuple(result) if isinstance(result, tuple | list) else (result,)
        if len(values) == len(self._outputs.names) and not all(map(self._is_ready, values)):
            values = tuple(map(self._as_tensor, values, self._outputs.dtypes))
        return values[0] if len(values) == 1 else values

    def _is_ready(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and value.is_cpu == self._on_cpu

    def _as_tensor(self, value: Any, dtype: str) -> Any:
        if isinstance(value, torch.Tensor):
            return value.to(self._settings.device)
        if not isinstance(value, int | float):
            return value
        return torch.tensor(value, dtype=_dtype(dtype, self._settings), device=self._settings.device)


class DestinationPassing(nn.Module):
    """Its caller passes `destinations()` after the inputs, and makes them before any clock starts."""

    def __init__(self, function: Callable[..., Any], outputs: Outputs, settings: Settings) -> None:
        super().__init__()
        self._call, self._outputs, self._settings = (function,), outputs, settings
        self._first = -len(outputs.names)

    def destinations(self) -> list[torch.Tensor]:
        """Garbage has every bit set, which is NaN or -1."""
        outputs, device, made = self._outputs, self._settings.device, []
        for shape, name in zip(outputs.shapes, outputs.dtypes, strict=True):
            made.append(tensor := torch.empty(shape, dtype=_dtype(name, self._settings), device=device))
            garbage = 1 if tensor.dtype == torch.bool else 0xFF
            tensor.view(-1).view(torch.uint8).fill_(0 if outputs.start_as_zeros else garbage)
        return made

    def forward(self, /, *arguments: Any) -> Any:
        self._call[0](*arguments)
        return arguments[-1] if self._first == -1 else arguments[self._first :]


def _dtype(name: str, settings: Settings) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, name)
    return converted(torch.empty(0, dtype=dtype, device="meta"), precision_of(settings)).dtype
