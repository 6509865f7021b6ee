"""Moves inputs and weights by a few roundings, to find the integer results that rounding decides."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from harness.engine.model.arguments import Arguments
from harness.engine.model.outputs import bits

COUNT = 16


def nudged_inputs(inputs: Arguments, number: int) -> Arguments:
    return inputs.map(lambda tensor: _nudged(tensor, number))


@contextmanager
def nudged_parameters(model: nn.Module, number: int) -> Iterator[None]:
    saved = [(parameter, parameter.data) for parameter in model.parameters()]
    for parameter, values in saved:
        parameter.data = _nudged(values, number)
    try:
        yield
    finally:
        for parameter, values in saved:
            parameter.data = values


def _nudged(tensor: torch.Tensor, number: int) -> torch.Tensor:
    """Each value moved by a few roundings. Equal values stay equal and whole numbers whole, so real ties are kept."""
    if not tensor.is_floating_point() or tensor.element_size() == 1:
        return tensor.clone()
    hashed = bits(tensor).long() * (0x9E3779B1 + 0xC657CA * (number // 2)) >> 20
    direction = (hashed % 3 - 1).to(tensor.dtype) * (-1) ** number  # probes come in opposite pairs
    # Up to what a long float32 sum loses. Half precision accumulates in float32, so one rounding is all.
    roundings = (4, 16, 64, 256)[number // 2 % 4] if tensor.element_size() >= 4 else 1
    nudged = tensor * (1 + direction * roundings * torch.finfo(tensor.dtype).eps)
    return torch.where(tensor == tensor.round(), tensor, nudged)
