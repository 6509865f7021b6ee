"""Builds a model under a seed, so that the reference and a solution start from the same values."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from harness.engine.model import modes, parallel_draws, weights
from harness.engine.model.arguments import bound
from harness.engine.model.seeds import seed_everything
from harness.settings import PRECISIONS, Settings

OnHost = Callable[[list[torch.Tensor]], AbstractContextManager[object]]


@dataclass(frozen=True)
class Built:
    model: nn.Module
    defaults: dict[str, float]  # of each norm layer's tensor that drew other values
    registrations: dict[str, int]  # each parameter's and buffer's position in the order of registration
    was_lazy: bool
    modes: modes.Modes


def set_backend_flags(settings: Settings) -> None:
    """Sets the TF32 flags. It uses torch's old API alone, since a mix of the two makes the getters raise."""
    torch.backends.cudnn.allow_tf32 = True
    torch.backends.cuda.matmul.allow_tf32 = settings.allow_tf32


def precision_of(settings: Settings) -> torch.dtype | None:
    return getattr(torch, PRECISIONS[settings.precision]) if settings.precision else None


def converted(tensor: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    """A floating-point tensor in `dtype`. Integers and 8-bit floats stay, and complex numbers only widen."""
    if tensor.is_complex() and dtype == torch.float64:
        return tensor.to(torch.complex128)
    return tensor.to(dtype) if dtype and tensor.is_floating_point() and tensor.dtype.itemsize > 1 else tensor


def convert(model: nn.Module, dtype: torch.dtype | None) -> nn.Module:
    if dtype is not None:
        model._apply(lambda tensor: converted(tensor, dtype))
        for module in model.modules():
            attributes = vars(module)
            attributes |= {k: converted(v, dtype) for k, v in attributes.items() if isinstance(v, torch.Tensor)}
    return model


def construct(
    factory: Callable[..., Any],
    arguments: Any,
    seed: int,
    settings: Settings,
    *,
    plain: bool = False,
    presets: dict[int, weights.Preset] | None = None,
    first_inputs: Callable[[bool], Any] = lambda is_lazy: None,
    on_host: OnHost = nullcontext,
) -> Built:
    """The model on its device. Unless `plain`, its norm layers start from random values.

    `first_inputs` is told whether the model is lazy. If it returns inputs, one call in eval mode is made on them.
    `on_host` encloses the constructor, which may take seconds and needs no card. Its list receives the weights.
    """
    seed_everything(seed)
    with torch.no_grad(), ExitStack() as stack:
        drawn = {} if plain else stack.enter_context(weights.varied_norms(seed))
        with weights.registrations(presets or {}) as registered, on_host(registered), parallel_draws.on_all_cores():
            model = bound(factory, arguments)()
        if not isinstance(model, nn.Module):
            raise TypeError(f"{type(model).__name__} must derive from torch.nn.Module")
        positions = {id(tensor): position for position, tensor in enumerate(registered)}
        order = {name: positions[id(t)] for name, _, t in weights.named_tensors(model) if id(t) in positions}
        defaults, was_lazy = _defaults(model, drawn), weights.is_lazy(model)
        as_built = modes.as_built(model)
        convert(model.to(settings.device), precision_of(settings))
        if (inputs := first_inputs(was_lazy)) is not None:
            drawn.clear()
            bound(model.eval(), inputs)()
            modes.switch(model, True, as_built)
            defaults |= _defaults(model, drawn)
    return Built(model, defaults, order, was_lazy, as_built)


def _defaults(model: nn.Module, drawn: dict[int, tuple[torch.Tensor, torch.Tensor, float]]) -> dict[str, float]:
    return {
        name: drawn[id(tensor)][2]
        for name, _, tensor in weights.named_tensors(model)
        if id(tensor) in drawn and torch.equal(tensor, drawn[id(tensor)][1])
    }
