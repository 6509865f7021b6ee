"""Which of a call's tensors get fresh values, and values that are distributed like the captured ones."""

import inspect
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch

from harness.engine.model.nesting import walk
from harness.engine.model.outputs import INPUT, as_codes

# Words in the name of an argument that follows from positions, and whose structure a kernel may rely on.
_TABLES = {"mask", "masks", "position", "positions", "pos", "freqs", "cos", "sin", "rope", "rotary", "alibi"}
_SENTINEL = 1e8  # and beyond: what a mask adds
_FEWEST_IN_A_CHANNEL = 16


def parameter_names(forward: Callable[..., Any]) -> list[str]:
    """Of the parameters that can be given by position and by keyword alike."""
    with suppress(ValueError, TypeError):
        parameters = inspect.signature(forward).parameters.values()
        if all(parameter.kind != parameter.POSITIONAL_ONLY for parameter in parameters):
            return [parameter.name for parameter in parameters if parameter.kind == parameter.POSITIONAL_OR_KEYWORD]
    return []


def activations(arguments: Sequence[Any] | dict[str, Any], names: Sequence[str]) -> list[str]:
    """The floating-point tensors but for masks, position tables and whole numbers, by the names of their leaves.

    `names` are those of the positional arguments. The first such tensor may hold whole numbers, as an image does.
    """
    found: list[str] = []
    for key, argument in arguments.items() if isinstance(arguments, dict) else enumerate(arguments):
        name = key if isinstance(key, str) else "".join(names[key : key + 1])
        for path, value in walk(argument, ""):
            if isinstance(value, torch.Tensor) and can_be_drawn(value):
                is_table = not _TABLES.isdisjoint(re.findall("[a-z]+", f"{name} {path}".lower()))
                is_whole = bool(((wide := _real(value).float()) == wide.round()).all())
                found += [] if is_table or (is_whole and found) else [f"{INPUT}[{key!r}]{path}"]
    return found


class Distribution:
    """Each channel's own values, with what lies between neighbouring ones. Zeros and sentinels keep their places."""

    def __init__(self, captured: torch.Tensor) -> None:
        real = _real(captured)
        values = real.to(torch.float64 if real.dtype == torch.float64 else torch.float32, copy=True)
        is_drawn = (values != 0) & (values.abs() < min(_SENTINEL, torch.finfo(real.dtype).max / 2))
        self._axis = _channel_axis(values.where(is_drawn, 0), is_drawn)
        self._captured, self._is_drawn = _by_channel(values, self._axis), _by_channel(is_drawn, self._axis)
        self._sorted = self._captured.where(self._is_drawn, torch.inf).sort().values
        self._last = (self._is_drawn.sum(1, keepdim=True) - 1).clamp_min(0)

    @torch.no_grad()
    def fill(self, tensor: torch.Tensor) -> None:
        """Overwrites a tensor like the captured one, from the global generator."""
        place = torch.rand_like(self._sorted) * self._last
        below = place.long().minimum(self._last)
        ends = (self._sorted.gather(1, index) for index in (below, (below + 1).minimum(self._last)))
        drawn = torch.lerp(next(ends), next(ends), place - below).where(self._is_drawn, self._captured)
        target = _real(tensor) if self._axis is None else _real(tensor).movedim(self._axis, 0)
        target.copy_(drawn.reshape(target.shape))


def can_be_drawn(tensor: torch.Tensor) -> bool:
    is_float = tensor.is_complex() or (tensor.is_floating_point() and as_codes(tensor) is tensor)
    return is_float and tensor.numel() > 0 and type(tensor) is torch.Tensor and tensor.layout == torch.strided


def _real(tensor: torch.Tensor) -> torch.Tensor:
    """A view of each element once, as real numbers."""
    once = [min(size, 1) if step == 0 else size for size, step in zip(tensor.shape, tensor.stride(), strict=True)]
    tensor = tensor.detach().as_strided(once, tensor.stride(), tensor.storage_offset())
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _by_channel(tensor: torch.Tensor, axis: int | None) -> torch.Tensor:
    return tensor.reshape(1, -1) if axis is None else tensor.movedim(axis, 0).reshape(tensor.shape[axis], -1)


def _channel_axis(values: torch.Tensor, is_drawn: torch.Tensor) -> int | None:
    """The axis whose slices differ most in mean and magnitude, among those whose slices have enough values."""
    spreads = {}
    for axis in (axis for axis, size in enumerate(values.shape) if size > 1):
        counts, rows = _by_channel(is_drawn, axis).sum(1), _by_channel(values, axis)
        if len(used := counts[counts > 0]) > 1 and used.median() >= _FEWEST_IN_A_CHANNEL:
            spreads[axis] = sum(float((part.sum(1)[counts > 0] / used).var()) for part in (rows, rows.abs()))
    return max(spreads, key=spreads.__getitem__, default=None)
