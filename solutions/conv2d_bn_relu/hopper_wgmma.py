"""relu(norm(conv(x))) on a Hopper card, with x streamed through a ring in shared memory. Forward only.

The CUDA is in the folder of this name, and docs/fast-kernel.md explains the design.
"""

import functools
from pathlib import Path

import torch
from torch import nn
from torch.utils.cpp_extension import load_inline

CPP_SOURCE = r"""
#include <pybind11/pybind11.h>

size_t scratch_bytes();
bool fits(int height, int width);
void forward(uintptr_t x, uintptr_t filters, uintptr_t gamma, uintptr_t beta, uintptr_t running_mean,
             uintptr_t running_var, uintptr_t out, uintptr_t batches_tracked, uintptr_t scratch, int batch, int height,
             int width, bool training, float momentum, float eps, int processors, uintptr_t stream);
"""

extension = load_inline(
    name="conv2d_bn_relu_hopper_wgmma",
    cpp_sources=CPP_SOURCE,
    cuda_sources='#include "forward.cuh"',
    extra_include_paths=[str(Path(__file__).parent / "hopper_wgmma")],
    functions=["scratch_bytes", "fits", "forward"],
    extra_cuda_cflags=["-O3", "-gencode=arch=compute_90a,code=sm_90a"],
    no_implicit_headers=True,
    with_pytorch_error_handling=False,
)
device_properties = functools.cache(torch.cuda.get_device_properties)


class ModelNew(nn.Module):
    """PyTorch takes what the kernel is not written for: other cards, other channel counts and very large images."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(channels, channels, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(channels)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        # The modules' own dictionaries, because each `self.norm` or `norm.weight` costs the host most of a microsecond.
        conv, norm = self._modules["conv"], self._modules["norm"]
        filters, parameters, buffers = conv._parameters["weight"], norm._parameters, norm._buffers
        device, shape = x.get_device(), x.shape
        if not (x.is_cuda and device == filters.get_device() and x.dtype == filters.dtype == torch.float32):
            raise ValueError("the input and the module must be float32 and on the same GPU")
        card = device_properties(device)
        fits = len(shape) == 4 and shape[1] == filters.shape[0] == 64 and extension.fits(shape[2], shape[3])
        if not (card.major == 9 and fits and 64 < x.numel() < 2**31):
            return torch.relu(norm(conv(x)))
        if device != torch.cuda.current_device():
            with torch.cuda.device(device):
                return ModelNew.forward(self, x)

        x, filters = x.contiguous(), filters.contiguous()
        if x.data_ptr() % 16:  # a tensor map needs that alignment
            x = x.clone()
        out, scratch = torch.empty_like(x), x.new_empty(extension.scratch_bytes(), dtype=torch.uint8)
        batch, _, height, width = shape
        extension.forward(
            x.data_ptr(),
            filters.data_ptr(),
            parameters["weight"].data_ptr(),
            parameters["bias"].data_ptr(),
            buffers["running_mean"].data_ptr(),
            buffers["running_var"].data_ptr(),
            out.data_ptr(),
            buffers["num_batches_tracked"].data_ptr(),
            scratch.data_ptr(),
            batch,
            height,
            width,
            norm.training,
            -1.0 if norm.momentum is None else norm.momentum,
            norm.eps,
            card.multi_processor_count,
            torch._C._cuda_getCurrentRawStream(device),
        )
        return out
