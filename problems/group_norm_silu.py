"""GroupNorm and SiLU, which open every residual block of Stable Diffusion's U-Net, here at its 32 x 32 level.

The statistics span a group of channels while the weight and bias change with each channel.
"""

from types import SimpleNamespace

import torch
from torch import nn
from torch.utils.cpp_extension import load_inline

try:
    from harness import popcorn_pri
except ImportError:  # Without the harness, every size is the nominal one.
    popcorn_pri = SimpleNamespace(jitter_int=lambda default, **_: default)  # type: ignore[assignment]


class Model(nn.Module):
    def __init__(self, groups: int, channels: int) -> None:
        super().__init__()
        self.norm = nn.GroupNorm(groups, channels)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return nn.functional.silu(self.norm(x))


batch_size = 32
groups = 32
channels = 640
height = 32
width = 32


def get_inputs() -> list[torch.Tensor]:
    jitter = popcorn_pri.jitter_int
    batch = jitter(batch_size)
    # Every plane has its own spread and offset. Plain noise is normalised already, and would hide the statistics.
    spread, offset = 0.5 + torch.rand(batch, channels, 1, 1), torch.randn(batch, channels, 1, 1)
    return [torch.randn(batch, channels, jitter(height), jitter(width)) * spread + offset]


def get_init_inputs() -> list[int]:
    return [groups, channels]


# The solution: a block keeps its group in shared memory, so an exact two-pass variance costs one read of the input.
# Forward only.

_CPP_SOURCE = r"""
#include <pybind11/pybind11.h>
using Address = std::uintptr_t;
void forward(Address x, Address weight, Address bias, Address out, int batch, int groups, int group_channels,
             int plane, float eps, Address stream);
"""

_CUDA_SOURCE = r"""
#include <cuda_pipeline.h>
#include <cstdint>
#include <stdexcept>

using Address = std::uintptr_t;

constexpr int THREADS = 512;

__device__ float square(float v) { return v * v; }

__device__ float warp_sum(float v) {
    for (int step = 16; step; step /= 2) v += __shfl_xor_sync(0xffffffffu, v, step);
    return v;
}

__device__ float block_sum(float v, float* of_warp) {
    const int lane = threadIdx.x % 32;
    v = warp_sum(v);
    if (lane == 0) of_warp[threadIdx.x / 32] = v;
    __syncthreads();
    return warp_sum(lane < THREADS / 32 ? of_warp[lane] : 0.f);
}

// One block per group of one image. A group too large for shared memory is not CACHED, and is read three times.
template <bool CACHED>
__global__ __launch_bounds__(THREADS) void group_norm_silu(
    const float* __restrict__ x, const float* __restrict__ weight, const float* __restrict__ bias,
    float* __restrict__ out, int groups, int group_channels, int plane, float eps) {
    extern __shared__ float4 cache[];
    __shared__ float of_warp[2][THREADS / 32];
    const int thread = threadIdx.x, size = group_channels * plane;
    const size_t start = (size_t)blockIdx.x * size;
    x += start, out += start;

    // A group may start at any element. Its body is the float4s from the first 128-byte boundary on, and the few
    // elements before and after the body go to one thread each.
    const int head = min(size, (int)(-start & 31)), vectors = (size - head) / 4;
    const int loose_index = thread < head ? thread : thread + 4 * vectors;
    const bool has_loose = loose_index < size;

    // A thread reads back only what it copied, so the copy needs no barrier.
    const float4* body = (const float4*)(x + head);
    if (CACHED) {
        for (int i = thread; i < vectors; i += THREADS) __pipeline_memcpy_async(cache + i, body + i, sizeof(float4));
        __pipeline_commit();
        body = cache;
    }
    const float loose = has_loose ? x[loose_index] : 0.f;
    const int first_channel = blockIdx.x % groups * group_channels;
    float2* affine = (float2*)(cache + (CACHED ? vectors : 0));
    for (int c = thread; c < group_channels; c += THREADS)
        affine[c] = make_float2(weight[first_channel + c], bias[first_channel + c]);
    if (CACHED) __pipeline_wait_prior(0);

    float sum = loose;
    for (int i = thread; i < vectors; i += THREADS) {
        const float4 v = body[i];
        sum += (v.x + v.y) + (v.z + v.w);
    }
    const float mean = block_sum(sum, of_warp[0]) / size;

    float squares = has_loose ? square(loose - mean) : 0.f;
    for (int i = thread; i < vectors; i += THREADS) {
        const float4 v = body[i];
        squares += square(v.x - mean) + square(v.y - mean) + square(v.z - mean) + square(v.w - mean);
    }
    const float rstd = rsqrtf(block_sum(squares, of_warp[1]) / size + eps);

    const auto activate = [=](float v, float2 weight_bias) {
        v = (v - mean) * (rstd * weight_bias.x) + weight_bias.y;
        return __fdividef(v, 1.f + __expf(-v));
    };
    // The channel and the place in its plane advance by addition: a division per vector would cost as much as SiLU.
    const int channel_step = 4 * THREADS / plane, place_step = 4 * THREADS % plane;
    int channel = (head + 4 * thread) / plane, place = (head + 4 * thread) % plane;
    for (int i = thread; i < vectors; i += THREADS) {
        float2 a[4];
        a[0] = a[1] = a[2] = a[3] = affine[channel];
        if (place + 3 >= plane) {
#pragma unroll
            for (int e = 1, c = channel, p = place; e < 4; ++e) {
                if (++p == plane) p = 0, ++c;
                a[e] = affine[c];
            }
        }
        const float4 v = body[i];
        ((float4*)(out + head))[i] =
            make_float4(activate(v.x, a[0]), activate(v.y, a[1]), activate(v.z, a[2]), activate(v.w, a[3]));
        channel += channel_step, place += place_step;
        if (place >= plane) place -= plane, ++channel;
    }
    if (has_loose) out[loose_index] = activate(loose, affine[loose_index / plane]);
}

static void check(cudaError_t status) {
    if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

// Lets the kernels use all of a block's shared memory, and returns its size. Only a change of device repeats the work.
static size_t allow_all_shared_memory() {
    static thread_local int last_device = -1, limit;
    int device, bytes;
    check(cudaGetDevice(&device));
    if (device != last_device) {
        check(cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device));
        bytes -= 1024;  // room for the static arrays
        check(cudaFuncSetAttribute(group_norm_silu<true>, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
        check(cudaFuncSetAttribute(group_norm_silu<false>, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
        last_device = device, limit = bytes;
    }
    return limit;
}

void forward(Address x, Address weight, Address bias, Address out, int batch, int groups, int group_channels,
             int plane, float eps, Address stream) {
    const size_t affine_bytes = group_channels * sizeof(float2), group_bytes = sizeof(float) * group_channels * plane;
    const bool cached = affine_bytes + group_bytes <= allow_all_shared_memory();
    const auto kernel = cached ? group_norm_silu<true> : group_norm_silu<false>;
    const int shared_bytes = affine_bytes + (cached ? group_bytes : 0);
    kernel<<<batch * groups, THREADS, shared_bytes, (cudaStream_t)stream>>>(
        (float*)x, (float*)weight, (float*)bias, (float*)out, groups, group_channels, plane, eps);
    check(cudaGetLastError());
}
"""

_extension = load_inline(
    name="group_norm_silu_kernels",
    cpp_sources=_CPP_SOURCE,
    cuda_sources=_CUDA_SOURCE,
    functions=["forward"],
    no_implicit_headers=True,
    with_pytorch_error_handling=False,
)


def _aligned(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor, or a copy of it, laid out for 16-byte loads."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


class ModelNew(nn.Module):
    def __init__(self, groups: int, channels: int) -> None:
        super().__init__()
        self.norm = nn.GroupNorm(groups, channels)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        norm, device, shape = self.norm, x.get_device(), x.shape
        weight = norm.weight
        if not (x.is_cuda and device == weight.get_device() and x.dtype == weight.dtype == torch.float32):
            raise ValueError("the input and the module must be float32 and on the same GPU")
        if len(shape) != 4 or shape[1] != norm.num_channels or 0 in shape:
            raise ValueError(f"expected a non-empty (N, {norm.num_channels}, H, W), got {shape}")
        if device != torch.cuda.current_device():
            with torch.cuda.device(device):
                return ModelNew.forward(self, x)

        x = _aligned(x)
        out = torch.empty_like(x)
        batch, channels, height, width = shape
        addresses = (x.data_ptr(), weight.data_ptr(), norm.bias.data_ptr(), out.data_ptr())
        sizes = (batch, norm.num_groups, channels // norm.num_groups, height * width)
        _extension.forward(*addresses, *sizes, norm.eps, torch._C._cuda_getCurrentRawStream(device))
        return out
