"""A fingerprint stands for a tensor that is too large to keep."""

import pytest
import torch

from harness.engine.model.outputs import fingerprint


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float32, torch.int64, torch.complex64])
@pytest.mark.parametrize("size", [1, 7, 64, 150])
def test_it_tells_each_place_from_the_others(dtype, size):
    tensors = [torch.zeros(size), *torch.eye(size)]
    assert len({tuple(fingerprint(tensor.to(dtype))) for tensor in tensors}) == len(tensors)


@pytest.mark.parametrize("tensor", [torch.rand(5, 9).T, torch.rand(40)[::3], torch.rand(1).expand(9), torch.rand(0, 3)])
def test_it_does_not_depend_on_the_strides(tensor):
    assert fingerprint(tensor) == fingerprint(tensor.contiguous())
