"""Draws a constructor's large random tensors on all cores, with exactly the values that one core would give.

Drawing on the card would be faster still, but gives other values. Three weights drawn in turn would then no longer
equal one fused weight, and a verdict would depend on the model's size.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, wraps
from typing import Any
from unittest.mock import patch

import torch

from harness.engine.model import twister
from harness.system import memory
from harness.system.processes import usable_cores

Fill = Callable[..., torch.Tensor]

PART = twister.BLOCK << 13  # elements; also a multiple of the 16 that `normal_` transforms together
_SERIAL = 1 << 14  # elements. For a longer copy, each part's thread would start a thread for every core.
_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


@contextmanager
def on_all_cores() -> Iterator[None]:
    """For `nn.init` and so for every layer. `torch.randn` stays, since torch keeps tables of its own functions."""
    with (
        patch.object(torch.Tensor, "uniform_", _filling(torch.Tensor.uniform_)),
        patch.object(torch.Tensor, "normal_", _filling(_in_float32(torch.Tensor.normal_))),
    ):
        yield


@cache
def _in_float32(fill: Fill) -> Fill:
    """Rounds 16-bit values from float32 at every size, as torch 2.14 does. 2.11's own way is six times as slow."""

    @wraps(fill)
    def fill_and_round(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        if not (_is_plain(tensor) and tensor.dtype.itemsize == 2):
            return fill(tensor, *args, **kwargs)
        wide = fill(torch.empty_like(tensor, dtype=torch.float32), *args, **kwargs)
        torch._foreach_copy_(*(torch.atleast_1d(one).split(_SERIAL) for one in (tensor, wide)))
        return tensor

    return fill_and_round


def _filling(fill: Fill) -> Fill:
    @wraps(fill)
    def fill_in_parts(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        if not _can_split(tensor, fill):
            return fill(tensor, *args, **kwargs)
        generator = kwargs.pop("generator", None) or torch.default_generator
        memory.prefer_huge_pages(tensor.data_ptr(), tensor.nbytes)
        _in_parts(lambda part, **own: fill(part, *args, **kwargs, **own), tensor.detach().view(-1), generator, PART)
        return tensor

    return fill_in_parts


def _is_plain(tensor: torch.Tensor) -> bool:
    """A tracer or a dispatch mode would not see what other threads do."""
    return (
        not (torch.compiler.is_compiling() or torch.jit.is_tracing() or torch._C._len_torch_dispatch_stack())
        and type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and (tensor.device.type, tensor.layout) == ("cpu", torch.strided)
        and tensor.dtype in _DTYPES
    )


def _can_split(tensor: torch.Tensor, fill: Fill) -> bool:
    return (
        _is_plain(tensor)
        and tensor.numel() >= 2 * PART
        and tensor.is_contiguous()
        and not tensor.is_inference()
        and usable_cores() > 1
        and splits_exactly(fill, tensor.dtype)
    )


@cache
def splits_exactly(fill: Fill, dtype: torch.dtype) -> bool:
    """Tried on a small tensor, since torch does not promise how it uses its generator."""
    whole, split = torch.empty(2, 2500, dtype=dtype, device="cpu")
    ours, theirs = (torch.Generator().manual_seed(1) for _ in range(2))
    fill(whole, generator=theirs)
    try:
        _in_parts(fill, split, ours, twister.BLOCK)
    except RuntimeError:
        return False
    return torch.equal(whole, split) and torch.equal(ours.get_state(), theirs.get_state())


def _in_parts(fill: Fill, flat: torch.Tensor, generator: torch.Generator, size: int) -> None:
    """Each run of parts gets a generator that starts where the run before it will end."""

    def fill_each(run: Sequence[torch.Tensor], own: torch.Generator) -> None:
        for part in run:
            fill(part, generator=own)

    parts, cores = flat.tensor_split(list(range(size, len(flat) - size + 1, size))), usable_cores()
    # Jumps follow one another, so there are few. Each new distance takes 25 ms to work out, so it is a power of two.
    length = 1 << (len(parts) // (4 * cores)).bit_length()
    blocks = length * size // twister.BLOCK * (2 if flat.dtype == torch.float64 else 1)
    *runs, last = (parts[start : start + length] for start in range(0, len(parts), length))
    with ThreadPoolExecutor(cores) as pool:
        filled = []
        for run in runs:
            filled.append(pool.submit(fill_each, run, generator.clone_state()))
            twister.jump(generator, blocks)
        fill_each(last, generator)
    for future in filled:
        future.result()
