"""A ReLU kernel with one fault switched on. They all share one build."""

import torch
from torch.utils.cpp_extension import load_inline

FAULT = "none"
FAULTS = "none bad_launch zeros_unwritten overrun race wild_pointer endless pinning overread mild_race".split()

CUDA = r"""
#include <cuda_runtime.h>
#include <cstdint>

enum { NONE, BAD_LAUNCH, ZEROS_UNWRITTEN, OVERRUN, RACE, WILD_POINTER, ENDLESS, PINNING, OVERREAD, MILD_RACE };

__global__ void relu_kernel(const volatile float* x, float* out, int n, int fault) {
    __shared__ volatile float tile[256];
    const int t = threadIdx.x, i = blockIdx.x * 256 + t;
    if (fault == RACE && t >= 128) __nanosleep(2000);
    const int mirrored = blockIdx.x * 256 + 255 - t;
    tile[255 - t] = mirrored < n ? x[mirrored] : 0.0f;
    if (fault != RACE) __syncthreads();
    const float value = tile[t];
    if (fault == MILD_RACE) tile[(t + 32) % 256] = tile[(t + 32) % 256];  // racing, though every value stays the same
    if (fault == OVERREAD && i == 0) tile[0] = x[n];  // past the end
    while (fault == ENDLESS && x[0] == x[0]) {}
    if (fault == WILD_POINTER) out[(int64_t(1) << 44) + i] = value;
    if (fault == ZEROS_UNWRITTEN && value <= 0.0f) return;
    if (i < n + (fault == OVERRUN ? 3 : 0)) out[i] = fmaxf(value, 0.0f);
}

void relu(int64_t x, int64_t out, int n, int fault) {
    if (fault == PINNING) {
        cudaDeviceSetLimit(cudaLimitPersistingL2CacheSize, 20 << 20);
        cudaStreamAttrValue value = {};
        value.accessPolicyWindow = {(void*)x, size_t(n) * 4, 1.0f, cudaAccessPropertyPersisting, cudaAccessPropertyNormal};
        cudaStreamSetAttribute(0, cudaStreamAttributeAccessPolicyWindow, &value);
        cudaGetLastError();
    }
    relu_kernel<<<(n + 255) / 256, fault == BAD_LAUNCH ? 2048 : 256>>>((const float*)x, (float*)out, n, fault);
}
"""

extension = load_inline(
    name="faulty_relu",
    cpp_sources="#include <pybind11/pybind11.h>\nvoid relu(int64_t x, int64_t out, int n, int fault);",
    cuda_sources=CUDA,
    functions=["relu"],
    no_implicit_headers=True,
    with_pytorch_error_handling=False,
)


class ModelNew(torch.nn.Module):
    def forward(self, x):
        out = torch.empty_like(x)
        extension.relu(x.data_ptr(), out.data_ptr(), x.numel(), FAULTS.index(FAULT))
        return out
