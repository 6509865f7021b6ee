"""x + conv(relu(norm(x))) with the weights held in registers and x streamed through once. Forward only.

`prepare` packs the weights and takes the batch statistics. `conv_hopper` then does everything else, for 256 channels
and 3 taps on a Hopper card; `conv_general` takes every other shape and card. The CUDA is in the folder of this name,
and docs/fast-kernel.md explains the design.
"""

from pathlib import Path

import torch
from torch import nn
from torch.utils.cpp_extension import load_inline

CPP_SOURCE = r"""
#include <pybind11/pybind11.h>

size_t workspace_bytes(int channels, int taps);
void forward(uintptr_t x, uintptr_t out, uintptr_t weight, uintptr_t bias, uintptr_t gamma, uintptr_t beta,
             uintptr_t running_mean, uintptr_t running_var, uintptr_t batches_tracked, uintptr_t workspace,
             int batch, int channels, int length, int taps, int dilation, bool training, double momentum, double eps,
             bool allow_hopper, uintptr_t stream);
"""

extension = load_inline(
    name="bn_relu_dilated_conv1d_hopper_wgmma",
    cpp_sources=CPP_SOURCE,
    cuda_sources='#include "forward.cuh"',
    extra_include_paths=[str(Path(__file__).parent / "hopper_wgmma")],
    functions=["workspace_bytes", "forward"],
    extra_cuda_cflags=[
        "-O3",
        "-gencode=arch=compute_90a,code=sm_90a",
        # Every other card compiles conv_general from PTX when it first runs.
        "-gencode=arch=compute_80,code=compute_80",
        "-gencode=arch=compute_75,code=compute_75",
    ],
    no_implicit_headers=True,
    with_pytorch_error_handling=False,
)


class ModelNew(nn.Module):
    allow_hopper = True  # False sends every shape to conv_general

    def __init__(self, channels: int, kernel_size: int, dilation: int) -> None:
        super().__init__()
        span = dilation * (kernel_size - 1)
        if span % 2:
            raise ValueError("the residual needs an odd kernel_size or an even dilation")
        self.norm = nn.BatchNorm1d(channels)
        self.conv = nn.Conv1d(channels, channels, kernel_size, padding=span // 2, dilation=dilation)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        norm, conv, device, shape = self.norm, self.conv, x.get_device(), x.shape
        floats = (conv.weight.contiguous(), conv.bias, norm.weight, norm.bias, norm.running_mean, norm.running_var)
        for tensor in (x, *floats):
            if not (tensor.is_cuda and tensor.get_device() == device and tensor.dtype == torch.float32):
                raise RuntimeError("the input and the model must be float32 and on the same CUDA device")
        if len(shape) != 3 or shape[1] != conv.in_channels or 0 in shape:
            raise ValueError(f"expected a non-empty (batch, {conv.in_channels}, length) input, got {tuple(shape)}")
        batch, channels, length = shape
        if norm.training and batch * length == 1:
            raise ValueError("training needs more than one value per channel")
        if device != torch.cuda.current_device():
            with torch.cuda.device(device):
                return ModelNew.forward(self, x)

        x, taps = x.contiguous(), conv.kernel_size[0]
        out = torch.empty_like(x)
        workspace = x.new_empty(extension.workspace_bytes(channels, taps), dtype=torch.uint8)
        addresses = [tensor.data_ptr() for tensor in (x, out, *floats, norm.num_batches_tracked, workspace)]
        sizes = (batch, channels, length, taps, conv.dilation[0])
        momentum = -1.0 if norm.momentum is None else norm.momentum
        stream = torch._C._cuda_getCurrentRawStream(device)
        extension.forward(*addresses, *sizes, norm.training, momentum, norm.eps, self.allow_hopper, stream)
        return out
