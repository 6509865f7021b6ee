"""LayerNorm over channels, GELU and a dilated depthwise convolution over time, at Conv-TasNet's size.

The norm wants channels last and the convolution wants them first. The padding is zero after the GELU, not before.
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
    def __init__(self, channels: int, dilation: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(channels)
        self.conv = nn.Conv1d(channels, channels, 3, padding=dilation, dilation=dilation, groups=channels)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Maps (batch, frames, channels) to the same shape."""
        activations = nn.functional.gelu(self.norm(x))
        return self.conv(activations.transpose(1, 2)).transpose(1, 2)


batch_size = 8
frames = 4000
channels = 512
dilation = 16


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(popcorn_pri.jitter_int(batch_size), popcorn_pri.jitter_int(frames), channels)]


def get_init_inputs() -> list[int]:
    return [channels, dilation]


# The solution: the frames f, f + dilation, f + 2 * dilation, ... form a chain along which the convolution is not
# dilated. A block takes a piece of one chain, so its halo is two frames whatever the dilation. Forward only.

_CPP_SOURCE = r"""
#include <pybind11/pybind11.h>
using Address = std::uintptr_t;
void forward(Address x, Address norm_weight, Address norm_bias, Address taps, Address conv_bias, Address out,
             int batch, int frames, int channels, int dilation, float eps, Address stream);
"""

_CUDA_SOURCE = r"""
#include <cuda_pipeline.h>
#include <algorithm>
#include <cstdint>
#include <stdexcept>

using Address = std::uintptr_t;

constexpr int THREADS = 256;
constexpr int WARPS = THREADS / 32;
constexpr int ROWS = 16;          // frames in shared memory
constexpr int OUTPUTS = ROWS - 2;
constexpr int MAX_COLUMNS = 128;  // float4s in a frame
constexpr int PER_LANE = MAX_COLUMNS / 32;

__device__ float square(float v) { return v * v; }

// The normal tail by Abramowitz and Stegun's formula 7.1.26: as accurate as float32 needs, and cheaper than erff.
__device__ float gelu(float v) {
    const float t = __fdividef(1.f, 1.f + 0.23164189f * fabsf(v));
    const float series =
        t * (0.127414796f + t * (-0.142248368f + t * (0.7107068705f + t * (-0.7265760135f + t * 0.5307027145f))));
    const float tail = series * __expf(-0.5f * v * v);
    return v * (v < 0.f ? tail : 1.f - tail);
}

__device__ float warp_sum(float v) {
    for (int step = 16; step; step /= 2) v += __shfl_xor_sync(0xffffffffu, v, step);
    return v;
}

// LayerNorm and GELU of one frame, in place, by one warp.
__device__ void activate(float4* row, const float4* __restrict__ weight, const float4* __restrict__ bias, int columns,
                         float eps) {
    const int lane = threadIdx.x % 32;
    const float share = 0.25f / columns;
    float4 v[PER_LANE];
    float sum = 0.f, squares = 0.f;
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) {
        v[i] = lane + 32 * i < columns ? row[lane + 32 * i] : float4{};
        sum += (v[i].x + v[i].y) + (v[i].z + v[i].w);
    }
    const float mean = warp_sum(sum) * share;
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) {
        v[i] = make_float4(v[i].x - mean, v[i].y - mean, v[i].z - mean, v[i].w - mean);
        if (lane + 32 * i < columns) squares += square(v[i].x) + square(v[i].y) + square(v[i].z) + square(v[i].w);
    }
    const float rstd = rsqrtf(warp_sum(squares) * share + eps);
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) {
        if (const int column = lane + 32 * i; column < columns) {
            const float4 w = weight[column], b = bias[column];
            row[column] = make_float4(gelu(v[i].x * rstd * w.x + b.x), gelu(v[i].y * rstd * w.y + b.y),
                                      gelu(v[i].z * rstd * w.z + b.z), gelu(v[i].w * rstd * w.w + b.w));
        }
    }
}

__global__ __launch_bounds__(THREADS, 1024 / THREADS) void norm_gelu_conv(
    const float4* __restrict__ x, const float4* __restrict__ norm_weight, const float4* __restrict__ norm_bias,
    const float4* __restrict__ taps, const float4* __restrict__ conv_bias, float4* __restrict__ out, int frames,
    int columns, int dilation, int pieces, float eps) {
    extern __shared__ float4 rows[];
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const int chain = blockIdx.x % dilation, piece = blockIdx.x / dilation % pieces;
    const size_t start = (size_t)(blockIdx.x / dilation / pieces) * frames * columns;
    x += start, out += start;
    const auto frame_of = [=](int row) { return chain + (long long)(piece * OUTPUTS + row - 1) * dilation; };

    // One group of copies per frame, so a warp starts on its first frame while the others are on their way. A lane
    // reads back only what it copied.
#pragma unroll
    for (int row = warp, turn = 0; turn < ROWS / WARPS; row += WARPS, ++turn) {
        const long long frame = frame_of(row);
#pragma unroll
        for (int i = 0; i < PER_LANE; ++i) {
            const int column = lane + 32 * i;
            if (column >= columns) continue;
            if (frame < 0 || frame >= frames) rows[row * columns + column] = float4{};
            else __pipeline_memcpy_async(rows + row * columns + column, x + frame * columns + column, sizeof(float4));
        }
        __pipeline_commit();
    }
#pragma unroll
    for (int row = warp, turn = 0; turn < ROWS / WARPS; row += WARPS, ++turn) {
        __pipeline_wait_prior(ROWS / WARPS - 1 - turn);
        const long long frame = frame_of(row);
        if (frame >= 0 && frame < frames) activate(rows + row * columns, norm_weight, norm_bias, columns, eps);
    }

    // A thread now slides four channels' taps down its share of the rows.
    constexpr int SHARE = OUTPUTS / (THREADS / MAX_COLUMNS);
    const int column = min((int)threadIdx.x % MAX_COLUMNS, columns - 1), first = threadIdx.x / MAX_COLUMNS * SHARE + 1;
    const float4 p = taps[3 * column], q = taps[3 * column + 1], r = taps[3 * column + 2], bias = conv_bias[column];
    __syncthreads();
    if (threadIdx.x % MAX_COLUMNS >= columns) return;
    float4 before = rows[(first - 1) * columns + column], here = rows[first * columns + column];
#pragma unroll
    for (int i = 0; i < SHARE; ++i) {
        const float4 after = rows[(first + i + 1) * columns + column];
        if (const long long frame = frame_of(first + i); frame < frames)
            out[frame * columns + column] = make_float4(bias.x + p.x * before.x + p.y * here.x + p.z * after.x,
                                                        bias.y + p.w * before.y + q.x * here.y + q.y * after.y,
                                                        bias.z + q.z * before.z + q.w * here.z + r.x * after.z,
                                                        bias.w + r.y * before.w + r.z * here.w + r.w * after.w);
        before = here, here = after;
    }
}

static void check(cudaError_t status) {
    if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

void forward(Address x, Address norm_weight, Address norm_bias, Address taps, Address conv_bias, Address out,
             int batch, int frames, int channels, int dilation, float eps, Address stream) {
    dilation = std::min(dilation, frames);  // from there on, both outer taps see only padding
    const int pieces = (frames - 1) / dilation / OUTPUTS + 1, shared_bytes = ROWS * channels * sizeof(float);
    static_assert(ROWS * MAX_COLUMNS * sizeof(float4) <= 48 * 1024, "more needs cudaFuncSetAttribute");
    norm_gelu_conv<<<batch * pieces * dilation, THREADS, shared_bytes, (cudaStream_t)stream>>>(
        (float4*)x, (float4*)norm_weight, (float4*)norm_bias, (float4*)taps, (float4*)conv_bias, (float4*)out, frames,
        channels / 4, dilation, pieces, eps);
    check(cudaGetLastError());
}
"""

_extension = load_inline(
    name="layer_norm_gelu_dilated_conv1d_kernels",
    cpp_sources=_CPP_SOURCE,
    cuda_sources=_CUDA_SOURCE,
    functions=["forward"],
    no_implicit_headers=True,
    with_pytorch_error_handling=False,
)

_MAX_CHANNELS = 512


def _aligned(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor, or a copy of it, laid out for 16-byte loads."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


class ModelNew(nn.Module):
    def __init__(self, channels: int, dilation: int) -> None:
        super().__init__()
        if channels % 4 or channels > _MAX_CHANNELS or dilation < 1:
            raise ValueError(f"channels must be a multiple of 4 up to {_MAX_CHANNELS}, and the dilation positive")
        self.norm = nn.LayerNorm(channels)
        self.conv = nn.Conv1d(channels, channels, 3, padding=dilation, dilation=dilation, groups=channels)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        norm, conv, device, shape = self.norm, self.conv, x.get_device(), x.shape
        weight = norm.weight
        if not (x.is_cuda and device == weight.get_device() and x.dtype == weight.dtype == torch.float32):
            raise ValueError("the input and the module must be float32 and on the same GPU")
        if len(shape) != 3 or shape[2] != conv.in_channels or 0 in shape:
            raise ValueError(f"expected a non-empty (batch, frames, {conv.in_channels}), got {shape}")
        if device != torch.cuda.current_device():
            with torch.cuda.device(device):
                return ModelNew.forward(self, x)

        operands = [_aligned(tensor) for tensor in (x, weight, norm.bias, conv.weight, conv.bias)]
        out = torch.empty_like(operands[0])
        addresses = [tensor.data_ptr() for tensor in operands]
        stream = torch._C._cuda_getCurrentRawStream(device)
        _extension.forward(*addresses, out.data_ptr(), *shape, conv.dilation[0], norm.eps, stream)
        return out
