"""RMSNorm before an fp8 matrix product: bfloat16 in, float8 codes and one scale for each token out.

A code may fall either way where rounding decides it. Any other difference of one code is a fault.
"""

from types import SimpleNamespace

import torch
from torch import nn
from torch.utils.cpp_extension import load_inline

try:
    from harness import popcorn_pri
except ImportError:  # Without the harness, every size is the nominal one.
    popcorn_pri = SimpleNamespace(jitter_int=lambda default, **_: default)  # type: ignore[assignment]

FP8_MAX = 448.0
MIN_SCALE = 1e-12  # so that a token of zeros is not divided by zero


class Model(nn.Module):
    def __init__(self, hidden_size: int) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(hidden_size, eps=1e-5, dtype=torch.bfloat16)

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the codes, and the scales that they are to be multiplied by."""
        norm = self.norm
        normed = nn.functional.rms_norm(x.float(), norm.normalized_shape, norm.weight.float(), norm.eps)
        scales = (normed.abs().amax(-1, keepdim=True) / FP8_MAX).clamp(min=MIN_SCALE)
        return (normed / scales).clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn), scales


tokens = 8192
hidden_size = 4096


def get_inputs() -> list[torch.Tensor]:
    count = popcorn_pri.jitter_int(tokens)
    # Every token has its own size. Plain noise is normalised already, and would hide the norm.
    return [(torch.randn(count, hidden_size) * (0.5 + 2 * torch.rand(count, 1))).bfloat16()]


def get_init_inputs() -> list[int]:
    return [hidden_size]


# The solution: a block holds a token in registers. The norm's factor is the same for the whole token, so the peak is
# taken before it is known, and one barrier serves both reductions. Forward only.

_CPP_SOURCE = r"""
#include <torch/extension.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

void launch(const void* x, const void* weight, void* codes, float* scales, int tokens, int hidden, float eps,
            float min_scale, cudaStream_t stream);

// The tensor, or a copy of it, laid out for 16-byte loads.
static torch::Tensor aligned(const torch::Tensor& given) {
    const torch::Tensor tensor = given.contiguous();
    return reinterpret_cast<std::uintptr_t>(tensor.data_ptr()) % 16 ? tensor.clone() : tensor;
}

// In Python, these checks and the two allocations take a slow host longer than the kernel takes the GPU.
std::tuple<torch::Tensor, torch::Tensor> forward(torch::Tensor x, torch::Tensor weight, double eps, double min_scale) {
    const bool are_bfloat16 = x.scalar_type() == torch::kBFloat16 && weight.scalar_type() == torch::kBFloat16;
    TORCH_CHECK_VALUE(x.is_cuda() && x.device() == weight.device() && are_bfloat16,
                      "the input and the module must be bfloat16 and on the same GPU");
    const int64_t hidden = weight.numel();
    TORCH_CHECK_VALUE(x.dim() > 0 && x.size(-1) == hidden && x.numel() > 0,
                      "expected a non-empty (..., ", hidden, "), got ", x.sizes());
    const c10::cuda::CUDAGuard guard(x.device());
    x = aligned(x), weight = aligned(weight);
    std::vector<int64_t> shape = x.sizes().vec();
    torch::Tensor codes = torch::empty(shape, x.options().dtype(c10::kFloat8_e4m3fn));
    shape.back() = 1;
    torch::Tensor scales = torch::empty(shape, x.options().dtype(torch::kFloat32));
    launch(x.data_ptr(), weight.data_ptr(), codes.data_ptr(), scales.data_ptr<float>(), scales.numel(), hidden, eps,
           min_scale, c10::cuda::getCurrentCUDAStream());
    return {codes, scales};
}
"""

_CUDA_SOURCE = r"""
#include <cuda_fp8.h>
#include <cstdint>
#include <stdexcept>

constexpr int PER_THREAD = 4;  // vectors of eight bfloat16 values
constexpr int MAX_THREADS = 512;
constexpr float FP8_MAX = 448.f;

__device__ float element(const uint4& vector, int i) {
    const unsigned pair = i < 4 ? (i < 2 ? vector.x : vector.y) : (i < 6 ? vector.z : vector.w);
    return __uint_as_float(i % 2 ? pair & 0xffff0000u : pair << 16);
}

// The sum of x and the largest y.
__device__ float2 warp_reduce(float2 v) {
    for (int step = 16; step; step /= 2) {
        v.x += __shfl_xor_sync(0xffffffffu, v.x, step);
        v.y = fmaxf(v.y, __shfl_xor_sync(0xffffffffu, v.y, step));
    }
    return v;
}

// One block per token.
__global__ __launch_bounds__(MAX_THREADS, 2) void normalise_and_quantise(
    const uint4* __restrict__ x, const uint4* __restrict__ weight, uint2* __restrict__ codes,
    float* __restrict__ scales, int columns, float eps, float min_scale) {
    __shared__ float2 of_warp[MAX_THREADS / 32];
    x += (size_t)blockIdx.x * columns, codes += (size_t)blockIdx.x * columns;
    uint4 own[PER_THREAD];
#pragma unroll
    for (int v = 0; v < PER_THREAD; ++v) {
        const int column = threadIdx.x + v * blockDim.x;
        own[v] = column < columns ? x[column] : uint4{};
    }

    float weighted[PER_THREAD][8], squares = 0.f, peak = 0.f;
#pragma unroll
    for (int v = 0; v < PER_THREAD; ++v) {
        const uint4 w = weight[min((int)(threadIdx.x + v * blockDim.x), columns - 1)];
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            const float value = element(own[v], i);
            weighted[v][i] = value * element(w, i);
            squares += value * value, peak = fmaxf(peak, fabsf(weighted[v][i]));
        }
    }
    float2 total = warp_reduce(make_float2(squares, peak));
    if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = total;
    __syncthreads();
    total = {};
    for (int warp = 0; warp < blockDim.x / 32; ++warp)
        total.x += of_warp[warp].x, total.y = fmaxf(total.y, of_warp[warp].y);

    const float rstd = rsqrtf(total.x / (8 * columns) + eps), unclamped = total.y * rstd / FP8_MAX;
    const float scale = unclamped < min_scale ? min_scale : unclamped;  // fmaxf would drop a NaN
    if (threadIdx.x == 0) scales[blockIdx.x] = scale;
    const float factor = rstd / scale;
    const auto four_codes = [&](const float* four) {
        return __nv_fp8x4_e4m3(make_float4(four[0] * factor, four[1] * factor, four[2] * factor, four[3] * factor)).__x;
    };
#pragma unroll
    for (int v = 0; v < PER_THREAD; ++v)
        if (const int column = threadIdx.x + v * blockDim.x; column < columns)
            codes[column] = make_uint2(four_codes(weighted[v]), four_codes(weighted[v] + 4));
}

void launch(const void* x, const void* weight, void* codes, float* scales, int tokens, int hidden, float eps,
            float min_scale, cudaStream_t stream) {
    const int threads = ((hidden / 8 - 1) / (32 * PER_THREAD) + 1) * 32;
    normalise_and_quantise<<<tokens, threads, 0, stream>>>(
        (const uint4*)x, (const uint4*)weight, (uint2*)codes, scales, hidden / 8, eps, min_scale);
    if (const cudaError_t status = cudaGetLastError()) throw std::runtime_error(cudaGetErrorString(status));
}
"""

_extension = load_inline(
    name="rms_norm_fp8_quant_kernels",
    cpp_sources=_CPP_SOURCE,
    cuda_sources=_CUDA_SOURCE,
    functions=["forward"],
    no_implicit_headers=True,
)

_MAX_HIDDEN_SIZE = 16384


class ModelNew(nn.Module):
    def __init__(self, hidden_size: int) -> None:
        super().__init__()
        if hidden_size % 8 or hidden_size > _MAX_HIDDEN_SIZE:
            raise ValueError(f"the hidden size must be a multiple of 8 up to {_MAX_HIDDEN_SIZE}, not {hidden_size}")
        self.norm = nn.RMSNorm(hidden_size, eps=1e-5, dtype=torch.bfloat16)

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        norm = self._modules["norm"]  # each `self.norm` or `norm.weight` costs the host about a microsecond
        return _extension.forward(x, norm._parameters["weight"], norm.eps, MIN_SCALE)
