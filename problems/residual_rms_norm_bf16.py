"""The residual addition and RMSNorm between two sublayers of Llama 3 8B, in bfloat16.

It has two inputs and two outputs, and its solution has a backward pass.
"""

import functools
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.utils.cpp_extension import load_inline

try:
    from harness import popcorn_pri
except ImportError:  # Without the harness, every size is the nominal one.
    popcorn_pri = SimpleNamespace(jitter_int=lambda default, **_: default)  # type: ignore[assignment]


class Model(nn.Module):
    def __init__(self, hidden_size: int) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(hidden_size, eps=1e-5, dtype=torch.bfloat16)

    def forward(self, x: torch.Tensor, residual: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the next sublayer's input and the new residual."""
        total = x + residual
        return self.norm(total), total


tokens = 4096
hidden_size = 4096


def get_inputs() -> list[torch.Tensor]:
    count = popcorn_pri.jitter_int(tokens)
    return [torch.randn(count, hidden_size, dtype=torch.bfloat16) for _ in range(2)]


def get_init_inputs() -> list[int]:
    return [hidden_size]


# The solution: a block holds a token in registers, so each pass reads and writes every tensor once. The weight's
# gradient is summed in float32 in a fixed order, without atomics.

_CPP_SOURCE = r"""
#include <pybind11/pybind11.h>
using Address = std::uintptr_t;
void forward(Address x, Address residual, Address weight, Address normed, Address total, Address rstd, int tokens,
             int hidden, float eps, Address stream);
void backward(Address grad_normed, Address grad_total, Address total, Address weight, Address rstd, Address grad_x,
              Address partials, Address grad_weight, int tokens, int hidden, int blocks, Address stream);
"""

_CUDA_SOURCE = r"""
#include <cuda_bf16.h>
#include <cstdint>
#include <stdexcept>

using Address = std::uintptr_t;

constexpr int PER_THREAD = 2;  // vectors
constexpr int MAX_THREADS = 1024 / PER_THREAD;

// Eight bfloat16 values.
struct alignas(16) Vector {
    unsigned pairs[4];

    __device__ float operator[](int i) const {
        return __uint_as_float(i % 2 ? pairs[i / 2] & 0xffff0000u : pairs[i / 2] << 16);
    }
    template <typename Element>
    __device__ static Vector of(Element element) {
        Vector vector;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const __nv_bfloat162_raw pair = __floats2bfloat162_rn(element(2 * i), element(2 * i + 1));
            vector.pairs[i] = pair.x | (unsigned)pair.y << 16;
        }
        return vector;
    }
};

// This thread's vectors of a row, and zeros past its end.
__device__ void load(Vector (&own)[PER_THREAD], const Vector* __restrict__ row, int columns) {
#pragma unroll
    for (int v = 0; v < PER_THREAD; ++v) {
        const int column = threadIdx.x + v * blockDim.x;
        const uint4 bits = column < columns ? *(const uint4*)(row + column) : uint4{};
        own[v] = Vector{{bits.x, bits.y, bits.z, bits.w}};
    }
}

__device__ void store(Vector* row, int v, int columns, Vector own) {
    if (const int column = threadIdx.x + v * blockDim.x; column < columns)
        *(uint4*)(row + column) = make_uint4(own.pairs[0], own.pairs[1], own.pairs[2], own.pairs[3]);
}

__device__ float warp_sum(float v) {
    for (int step = 16; step; step /= 2) v += __shfl_xor_sync(0xffffffffu, v, step);
    return v;
}

__device__ float block_sum(float v, float* of_warp) {
    const int lane = threadIdx.x % 32;
    v = warp_sum(v);
    if (lane == 0) of_warp[threadIdx.x / 32] = v;
    __syncthreads();
    return warp_sum(lane < blockDim.x / 32 ? of_warp[lane] : 0.f);
}

// One block per token.
__global__ __launch_bounds__(MAX_THREADS) void add_and_normalise(
    const Vector* __restrict__ x, const Vector* __restrict__ residual, const Vector* __restrict__ weight,
    Vector* __restrict__ normed, Vector* __restrict__ total, float* __restrict__ rstds, int columns, float eps) {
    __shared__ float of_warp[32];
    const size_t start = (size_t)blockIdx.x * columns;
    Vector a[PER_THREAD], b[PER_THREAD], w[PER_THREAD], sum[PER_THREAD];
    load(a, x + start, columns);
    load(b, residual + start, columns);
    load(w, weight, columns);

    float squares = 0.f;
#pragma unroll
    for (int v = 0; v < PER_THREAD; ++v) {
        sum[v] = Vector::of([&](int i) { return a[v][i] + b[v][i]; });  // rounded first, as the reference does
        store(total + start, v, columns, sum[v]);
#pragma unroll
        for (int i = 0; i < 8; ++i) squares += sum[v][i] * sum[v][i];
    }
    const float rstd = rsqrtf(block_sum(squares, of_warp) / (8 * columns) + eps);
    if (rstds && threadIdx.x == 0) rstds[blockIdx.x] = rstd;
#pragma unroll
    for (int v = 0; v < PER_THREAD; ++v)
        store(normed + start, v, columns, Vector::of([&](int i) { return sum[v][i] * rstd * w[v][i]; }));
}

// With u = total * rstd and g = grad_normed * weight: grad_x = rstd * (g - u * mean(g * u)) + grad_total.
// A block takes every gridDim.x-th token, and leaves its share of the weight's gradient in a row of `partials`.
__global__ __launch_bounds__(MAX_THREADS) void input_gradient(
    const Vector* __restrict__ grad_normed, const Vector* __restrict__ grad_total, const Vector* __restrict__ total,
    const Vector* __restrict__ weight, const float* __restrict__ rstds, Vector* __restrict__ grad_x,
    float4* __restrict__ partials, int tokens, int columns) {
    __shared__ float of_warp[2][32];  // used in turn, so that one barrier per token is enough
    Vector w[PER_THREAD];
    load(w, weight, columns);
    float grad_w[PER_THREAD][8] = {};

    for (int token = blockIdx.x, turn = 0; token < tokens; token += gridDim.x, turn ^= 1) {
        const size_t start = (size_t)token * columns;
        Vector grad[PER_THREAD], sum[PER_THREAD], skip[PER_THREAD];
        load(grad, grad_normed + start, columns);
        load(sum, total + start, columns);
        load(skip, grad_total + start, grad_total ? columns : 0);
        const float rstd = rstds[token];

        float dot = 0.f;
#pragma unroll
        for (int v = 0; v < PER_THREAD; ++v) {
#pragma unroll
            for (int i = 0; i < 8; ++i) {
                const float product = grad[v][i] * (sum[v][i] * rstd);
                grad_w[v][i] += product;
                dot += product * w[v][i];
            }
        }
        const float slope = block_sum(dot, of_warp[turn]) / (8 * columns) * rstd;
#pragma unroll
        for (int v = 0; v < PER_THREAD; ++v) {
            const auto element = [&](int i) { return rstd * (grad[v][i] * w[v][i] - sum[v][i] * slope) + skip[v][i]; };
            store(grad_x + start, v, columns, Vector::of(element));
        }
    }
#pragma unroll
    for (int v = 0; v < PER_THREAD; ++v) {
        if (const int column = threadIdx.x + v * blockDim.x; column < columns) {
            float4* own = partials + 2 * (blockIdx.x * columns + column);
            own[0] = make_float4(grad_w[v][0], grad_w[v][1], grad_w[v][2], grad_w[v][3]);
            own[1] = make_float4(grad_w[v][4], grad_w[v][5], grad_w[v][6], grad_w[v][7]);
        }
    }
}

// A block of 32 warps sums 32 columns of `partials`.
__global__ __launch_bounds__(1024) void weight_gradient(
    const float* __restrict__ partials, __nv_bfloat16* __restrict__ grad_weight, int rows, int hidden) {
    __shared__ float sums[32][33];
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, first = blockIdx.x * 32;
    float sum = 0.f;
    if (first + lane < hidden) {
#pragma unroll 4
        for (int row = warp; row < rows; row += 32) sum += partials[row * hidden + first + lane];
    }
    sums[warp][lane] = sum;
    __syncthreads();
    sum = warp_sum(sums[lane][warp]);
    if (lane == 0 && first + warp < hidden) grad_weight[first + warp] = __float2bfloat16_rn(sum);
}

static void check(cudaError_t status) {
    if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

static int threads_for(int hidden) { return ((hidden / 8 - 1) / (32 * PER_THREAD) + 1) * 32; }

void forward(Address x, Address residual, Address weight, Address normed, Address total, Address rstd, int tokens,
             int hidden, float eps, Address stream) {
    add_and_normalise<<<tokens, threads_for(hidden), 0, (cudaStream_t)stream>>>(
        (Vector*)x, (Vector*)residual, (Vector*)weight, (Vector*)normed, (Vector*)total, (float*)rstd, hidden / 8, eps);
    check(cudaGetLastError());
}

void backward(Address grad_normed, Address grad_total, Address total, Address weight, Address rstd, Address grad_x,
              Address partials, Address grad_weight, int tokens, int hidden, int blocks, Address stream) {
    input_gradient<<<blocks, threads_for(hidden), 0, (cudaStream_t)stream>>>(
        (Vector*)grad_normed, (Vector*)grad_total, (Vector*)total, (Vector*)weight, (float*)rstd, (Vector*)grad_x,
        (float4*)partials, tokens, hidden / 8);
    weight_gradient<<<(hidden + 31) / 32, 1024, 0, (cudaStream_t)stream>>>(
        (float*)partials, (__nv_bfloat16*)grad_weight, blocks, hidden);
    check(cudaGetLastError());
}
"""

_extension = load_inline(
    name="residual_rms_norm_bf16_kernels",
    cpp_sources=_CPP_SOURCE,
    cuda_sources=_CUDA_SOURCE,
    functions=["forward", "backward"],
    no_implicit_headers=True,
    with_pytorch_error_handling=False,
)

_MAX_HIDDEN_SIZE = 8192
_BACKWARD_BLOCKS_PER_SM = 2
_device_properties = functools.cache(torch.cuda.get_device_properties)


def _aligned(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor, or a copy of it, laid out for 16-byte loads."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def _add_and_normalise(
    x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float, rstd_address: int = 0
) -> tuple[torch.Tensor, torch.Tensor]:
    x, residual, weight = _aligned(x), _aligned(residual), _aligned(weight)
    normed, total = torch.empty_like(x), torch.empty_like(x)
    addresses = (x.data_ptr(), residual.data_ptr(), weight.data_ptr(), normed.data_ptr(), total.data_ptr())
    hidden, stream = weight.numel(), torch._C._cuda_getCurrentRawStream(x.get_device())
    _extension.forward(*addresses, rstd_address, x.numel() // hidden, hidden, eps, stream)
    return normed, total


class _AddRmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float
    ) -> tuple[torch.Tensor, torch.Tensor]:
        rstd = x.new_empty(x.numel() // weight.numel(), dtype=torch.float32)
        normed, total = _add_and_normalise(x, residual, weight, eps, rstd.data_ptr())
        ctx.save_for_backward(total, _aligned(weight), rstd)
        ctx.set_materialize_grads(False)
        return normed, total

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(
        ctx: Any, grad_normed: torch.Tensor | None, grad_total: torch.Tensor | None
    ) -> tuple[torch.Tensor | None, ...]:
        if grad_normed is None:
            return grad_total, grad_total, None, None
        total, weight, rstd = ctx.saved_tensors
        tokens, hidden, device = rstd.numel(), weight.numel(), total.get_device()
        blocks = min(tokens, _BACKWARD_BLOCKS_PER_SM * _device_properties(device).multi_processor_count)

        grad_normed, grad_total = _aligned(grad_normed), None if grad_total is None else _aligned(grad_total)
        grad_x, grad_weight = torch.empty_like(total), torch.empty_like(weight)
        partials = rstd.new_empty(blocks, hidden)
        tensors = (grad_normed, grad_total, total, weight, rstd, grad_x, partials, grad_weight)
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        stream = torch._C._cuda_getCurrentRawStream(device)  # autograd has made this device the current one
        _extension.backward(*addresses, tokens, hidden, blocks, stream)
        return grad_x, grad_x, grad_weight, None


class ModelNew(nn.Module):
    def __init__(self, hidden_size: int) -> None:
        super().__init__()
        if hidden_size % 8 or hidden_size > _MAX_HIDDEN_SIZE:
            raise ValueError(f"the hidden size must be a multiple of 8 up to {_MAX_HIDDEN_SIZE}, not {hidden_size}")
        self.norm = nn.RMSNorm(hidden_size, eps=1e-5, dtype=torch.bfloat16)

    def forward(self, x: torch.Tensor, residual: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        norm, device = self.norm, x.get_device()
        weight = norm.weight
        on_one_gpu = x.is_cuda and device == residual.get_device() == weight.get_device()
        if not (on_one_gpu and x.dtype == residual.dtype == weight.dtype == torch.bfloat16):
            raise ValueError("the inputs and the module must be bfloat16 and on the same GPU")
        shape, hidden = x.shape, weight.numel()
        if shape != residual.shape or not shape or shape[-1] != hidden or 0 in shape:
            raise ValueError(f"expected two equal, non-empty (..., {hidden}), got {shape} and {residual.shape}")
        if device != torch.cuda.current_device():
            with torch.cuda.device(device):
                return ModelNew.forward(self, x, residual)

        # Autograd's bookkeeping takes the host longer than the kernel takes the card.
        if torch.is_grad_enabled() and (weight.requires_grad or x.requires_grad or residual.requires_grad):
            return _AddRmsNorm.apply(x, residual, weight, norm.eps)
        return _add_and_normalise(x, residual, weight, norm.eps)
