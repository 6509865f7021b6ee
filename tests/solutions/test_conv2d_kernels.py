"""The solutions of conv2d_bn_relu against float64, at sizes that the problem itself never draws."""

import functools
import runpy

import pytest
import torch
from torch import nn

from texts import ROOT

FILES = ["problems/conv2d_bn_relu.py", "solutions/conv2d_bn_relu/hopper_wgmma.py"]
SHAPES = [(1, 1, 2), (2, 3, 1), (1, 7, 7), (3, 57, 61), (5, 2, 127), (70, 13, 9), (2, 31, 150), (1, 5, 256)]
SHAPES += [(5, 131, 1), (300, 9, 13), (3, 33, 190), (3, 33, 191), (40, 7, 63), (150, 9, 7), (33, 61, 62), (31, 55, 65)]

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("file", FILES)]
load = functools.cache(lambda file: runpy.run_path(str(ROOT / file)))


@torch.no_grad()
def assert_agrees(file, x, momentum=0.1):
    torch.manual_seed(0)
    model = load(file)["ModelNew"](64)
    model.norm.momentum = momentum
    for tensor in (model.norm.weight, model.norm.bias, model.norm.running_mean, model.norm.running_var):
        tensor.uniform_(0.5, 1.5)
    conv, norm = nn.Conv2d(64, 64, 3, padding=1, bias=False), nn.BatchNorm2d(64, momentum=momentum)
    reference = nn.ModuleDict({"conv": conv, "norm": norm})
    reference.load_state_dict(model.state_dict())
    model.cuda(), reference.to("cuda", torch.float64)
    for training in (False, True, True, False) if x.numel() > 1000 else (False,):
        model.train(training), reference.train(training)
        expected = norm(conv(x.double())).relu()
        assert (model(x) - expected).abs().max() <= 2e-3 * expected.abs().max(), f"training={training}"
        for name, buffer in norm.named_buffers():
            assert (getattr(model.norm, name) - buffer).abs().max() <= 2e-3 * buffer.abs().max(), name


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_awkward_shapes(file, shape):
    assert_agrees(file, torch.randn(shape[0], 64, *shape[1:], device="cuda"))


@pytest.mark.parametrize("scale", [1e-7, 1e5, 1e12])
def test_inputs_beyond_fp16(file, scale):
    assert_agrees(file, torch.randn(9, 64, 30, 41, device="cuda") * scale)


def test_cumulative_average_of_a_strided_input(file):
    assert_agrees(file, torch.randn(3, 20, 21, 64, device="cuda").permute(0, 3, 1, 2), momentum=None)


def test_an_input_off_a_16_byte_boundary(file):
    assert_agrees(file, torch.randn(1 + 3 * 64 * 20 * 21, device="cuda")[1:].view(3, 64, 20, 21))


def test_images_of_very_different_scales(file):
    x = torch.randn(60, 64, 30, 41, device="cuda")
    x[::7] *= 1e5
    assert_agrees(file, x)
