"""Zeroes some rows and blocks of a call's inputs, as padding, masks and dead channels do."""

import random
from collections.abc import Collection

import torch

from harness.engine.compare.distance import is_inexact
from harness.engine.model.arguments import Arguments
from harness.engine.model.outputs import bits

_BLOCK = (128, 256)  # at least the usual quantisers' blocks, and aligned like them


def zero_some(inputs: Arguments, unstructured: Collection[int], seed: int) -> None:
    """One slice across each dimension, and one block of the last two. Inputs of one shape get the same.

    That is for the inputs at the positions `unstructured`. Any other may be symmetric, or repeat half of each row as a
    rotary table does. So its rows stay whole, and its matrices too if they are square.
    """
    for position, tensor in enumerate(inputs.tensors):
        is_square = tensor.dim() > 1 and tensor.shape[-1] == tensor.shape[-2]
        whole = 0 if position in unstructured else 1 + is_square
        if is_inexact(tensor) and tensor.numel() > 1 and 0 not in tensor.stride():
            _zero(bits(tensor.detach()), tensor.shape, whole, random.Random(f"{seed} {tensor.shape}"))


def _zero(values: torch.Tensor, shape: torch.Size, whole: int, chooser: random.Random) -> None:
    """The last `whole` dimensions are not cut."""
    cut = [dimension for dimension in range(len(shape) - whole) if shape[dimension] > 1]
    for dimension in cut:
        values.select(dimension, chooser.randrange(shape[dimension])).zero_()
    block = values
    for dimension in (dimension for dimension in cut if dimension >= len(shape) - len(_BLOCK)):
        length = min(_BLOCK[dimension - len(shape)], 1 << (shape[dimension] // 2).bit_length() - 1)
        block = block.narrow(dimension, chooser.randrange(shape[dimension] // length) * length, length)
    if block is not values:
        block.zero_()
