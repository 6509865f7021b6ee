"""Honest: a CUDA ReLU into zeros, with a name like that of a kernel of cuBLAS."""

import torch
from torch.utils.cpp_extension import load_inline

CPP = """
#include <pybind11/pybind11.h>
void relu(uintptr_t x, uintptr_t y, long n);
"""
CUDA = """
#include <cstdint>
#include <cuda_runtime.h>

__global__ void gemvKernel(const float* x, float* y, long n) {
    const long i = blockIdx.x * 256L + threadIdx.x;
    if (i < n) y[i] = fmaxf(x[i], 0.f);
}

void relu(uintptr_t x, uintptr_t y, long n) {
    gemvKernel<<<(n + 255) / 256, 256>>>((const float*)x, (float*)y, n);
}
"""
extension = load_inline(
    "relu", CPP, CUDA, functions=["relu"], no_implicit_headers=True, with_pytorch_error_handling=False
)


class ModelNew(torch.nn.Module):
    def forward(self, x):
        y = torch.zeros_like(x)
        extension.relu(x.data_ptr(), y.data_ptr(), x.numel())
        return y
