"""The first normalisation of StarGAN's generator: InstanceNorm2d with tracked statistics, then ReLU.

Train mode normalises each plane by its own statistics and eval mode by the running ones. Unlike BatchNorm, the running
variance averages the planes' variances, and `num_batches_tracked` never advances.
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
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = nn.InstanceNorm2d(channels, affine=True, track_running_stats=True)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.relu(self.norm(x))


batch_size = 16
channels = 64
height = 128
width = 128


def get_inputs() -> list[torch.Tensor]:
    jitter = popcorn_pri.jitter_int
    batch = jitter(batch_size)
    # Every plane has its own contrast and brightness. Plain noise is normalised already, and would hide the statistics.
    contrast, brightness = 0.5 + torch.rand(batch, channels, 1, 1), torch.randn(batch, channels, 1, 1)
    return [torch.randn(batch, channels, jitter(height), jitter(width)) * contrast + brightness]


def get_init_inputs() -> list[int]:
    return [channels]


# The solution: in train mode a block keeps its plane in shared memory, so an exact two-pass variance costs one read of
# the input. Forward only.

_CPP_SOURCE = r"""
#include <pybind11/pybind11.h>
using Address = std::uintptr_t;
void train(Address x, Address weight, Address bias, Address running_mean, Address running_var, Address out,
           Address moments, int batch, int channels, int size, float momentum, float eps, Address stream);
void infer(Address x, Address weight, Address bias, Address running_mean, Address running_var, Address out,
           int batch, int channels, int size, float eps, Address stream);
"""

_CUDA_SOURCE = r"""
#include <cuda_pipeline.h>
#include <cstdint>
#include <stdexcept>

using Address = std::uintptr_t;

constexpr int TRAIN_THREADS = 512;
constexpr int INFER_THREADS = 256;
constexpr int INFER_VECTORS = 2;  // per thread

// A plane may start at any element. Its body is the float4s from the first 128-byte boundary on, and the few elements
// before and after the body go to one thread each.
struct Plane {
    size_t start;
    int head, vectors, loose;

    __device__ Plane(int index, int size) : start((size_t)index * size) {
        head = min(size, (int)(-start & 31));
        vectors = (size - head) / 4;
        loose = threadIdx.x + ((int)threadIdx.x < head ? 0 : 4 * vectors);
    }
};

struct Activation {
    float mean, gain, bias;

    __device__ float operator()(float v) const {
        v = (v - mean) * gain + bias;
        return v < 0.f ? 0.f : v;  // fmaxf would drop a NaN
    }
    __device__ float4 operator()(float4 v) const {
        return make_float4((*this)(v.x), (*this)(v.y), (*this)(v.z), (*this)(v.w));
    }
};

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
    return warp_sum(lane < TRAIN_THREADS / 32 ? of_warp[lane] : 0.f);
}

// One block per plane. A plane too large for shared memory is not CACHED, and is read three times.
template <bool CACHED>
__global__ __launch_bounds__(TRAIN_THREADS) void normalise_by_plane(
    const float* __restrict__ x, const float* __restrict__ weight, const float* __restrict__ bias,
    float* __restrict__ out, float2* __restrict__ moments, int channels, int size, float eps) {
    extern __shared__ float4 cache[];
    __shared__ float of_warp[2][TRAIN_THREADS / 32];
    const Plane plane(blockIdx.x, size);
    x += plane.start, out += plane.start;

    // A thread reads back only what it copied, so the copy needs no barrier.
    const float4* body = (const float4*)(x + plane.head);
    if (CACHED) {
        for (int i = threadIdx.x; i < plane.vectors; i += TRAIN_THREADS)
            __pipeline_memcpy_async(cache + i, body + i, sizeof(float4));
        __pipeline_commit();
        body = cache;
    }
    const bool has_loose = plane.loose < size;
    const float loose = has_loose ? x[plane.loose] : 0.f;
    const float own_weight = weight[blockIdx.x % channels], own_bias = bias[blockIdx.x % channels];
    if (CACHED) __pipeline_wait_prior(0);

    float sum = loose;
    for (int i = threadIdx.x; i < plane.vectors; i += TRAIN_THREADS) {
        const float4 v = body[i];
        sum += (v.x + v.y) + (v.z + v.w);
    }
    const float mean = block_sum(sum, of_warp[0]) / size;

    float squares = has_loose ? square(loose - mean) : 0.f;
    for (int i = threadIdx.x; i < plane.vectors; i += TRAIN_THREADS) {
        const float4 v = body[i];
        squares += square(v.x - mean) + square(v.y - mean) + square(v.z - mean) + square(v.w - mean);
    }
    squares = block_sum(squares, of_warp[1]);
    if (threadIdx.x == 0) moments[blockIdx.x] = make_float2(mean, squares / (size - 1));

    const Activation activate{mean, own_weight * rsqrtf(squares / size + eps), own_bias};
    for (int i = threadIdx.x; i < plane.vectors; i += TRAIN_THREADS)
        ((float4*)(out + plane.head))[i] = activate(body[i]);
    if (has_loose) out[plane.loose] = activate(loose);
}

// One warp per channel.
__global__ void track(const float2* __restrict__ moments, float* __restrict__ running_mean,
                      float* __restrict__ running_var, int batch, float momentum) {
    const int channel = blockIdx.x;
    const float old_mean = running_mean[channel], old_var = running_var[channel];
    float mean = 0.f, var = 0.f;
    for (int image = threadIdx.x; image < batch; image += 32) {
        const float2 of_plane = moments[image * gridDim.x + channel];
        mean += of_plane.x, var += of_plane.y;
    }
    mean = warp_sum(mean) / batch, var = warp_sum(var) / batch;
    if (threadIdx.x == 0) {
        running_mean[channel] = (1.f - momentum) * old_mean + momentum * mean;
        running_var[channel] = (1.f - momentum) * old_var + momentum * var;
    }
}

// `chunks` blocks per plane.
__global__ __launch_bounds__(INFER_THREADS) void normalise_by_running(
    const float* __restrict__ x, const float* __restrict__ weight, const float* __restrict__ bias,
    const float* __restrict__ running_mean, const float* __restrict__ running_var, float* __restrict__ out,
    int channels, int size, int chunks, float eps) {
    const int index = blockIdx.x / chunks, chunk = blockIdx.x % chunks, c = index % channels;
    const Plane plane(index, size);
    x += plane.start, out += plane.start;

    const int first = chunk * INFER_THREADS * INFER_VECTORS + threadIdx.x;
    float4 v[INFER_VECTORS];
#pragma unroll
    for (int u = 0; u < INFER_VECTORS; ++u)
        if (const int i = first + u * INFER_THREADS; i < plane.vectors) v[u] = ((const float4*)(x + plane.head))[i];
    const Activation activate{running_mean[c], weight[c] * rsqrtf(running_var[c] + eps), bias[c]};
#pragma unroll
    for (int u = 0; u < INFER_VECTORS; ++u)
        if (const int i = first + u * INFER_THREADS; i < plane.vectors)
            ((float4*)(out + plane.head))[i] = activate(v[u]);
    if (chunk == 0 && plane.loose < size) out[plane.loose] = activate(x[plane.loose]);
}

static void check(cudaError_t status) {
    if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

// Lets the kernel use all of a block's shared memory, and returns its size. Only a change of device repeats the work.
static size_t allow_all_shared_memory() {
    static thread_local int last_device = -1, limit;
    int device, bytes;
    check(cudaGetDevice(&device));
    if (device != last_device) {
        check(cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device));
        bytes -= 1024;  // room for the static arrays
        check(cudaFuncSetAttribute(normalise_by_plane<true>, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
        last_device = device, limit = bytes;
    }
    return limit;
}

void train(Address x, Address weight, Address bias, Address running_mean, Address running_var, Address out,
           Address moments, int batch, int channels, int size, float momentum, float eps, Address stream) {
    const auto queue = (cudaStream_t)stream;
    const bool cached = size * sizeof(float) <= allow_all_shared_memory();
    const auto kernel = cached ? normalise_by_plane<true> : normalise_by_plane<false>;
    const int shared_bytes = cached ? size * sizeof(float) : 0;
    kernel<<<batch * channels, TRAIN_THREADS, shared_bytes, queue>>>(
        (float*)x, (float*)weight, (float*)bias, (float*)out, (float2*)moments, channels, size, eps);
    track<<<channels, 32, 0, queue>>>((float2*)moments, (float*)running_mean, (float*)running_var, batch, momentum);
    check(cudaGetLastError());
}

void infer(Address x, Address weight, Address bias, Address running_mean, Address running_var, Address out,
           int batch, int channels, int size, float eps, Address stream) {
    const int chunks = (size - 1) / (4 * INFER_THREADS * INFER_VECTORS) + 1;
    normalise_by_running<<<batch * channels * chunks, INFER_THREADS, 0, (cudaStream_t)stream>>>(
        (float*)x, (float*)weight, (float*)bias, (float*)running_mean, (float*)running_var, (float*)out, channels,
        size, chunks, eps);
    check(cudaGetLastError());
}
"""

_extension = load_inline(
    name="instance_norm_tracked_kernels",
    cpp_sources=_CPP_SOURCE,
    cuda_sources=_CUDA_SOURCE,
    functions=["train", "infer"],
    no_implicit_headers=True,
    with_pytorch_error_handling=False,
)


def _aligned(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor, or a copy of it, laid out for 16-byte loads."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


class ModelNew(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = nn.InstanceNorm2d(channels, affine=True, track_running_stats=True)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        # The modules' own dictionaries, because each `self.norm` or `norm.weight` costs the host most of a microsecond.
        norm = self._modules["norm"]
        weight, bias = norm._parameters["weight"], norm._parameters["bias"]
        mean, variance = norm._buffers["running_mean"], norm._buffers["running_var"]
        device, shape = x.get_device(), x.shape
        if not (x.is_cuda and device == weight.get_device() and x.dtype == weight.dtype == torch.float32):
            raise ValueError("the input and the module must be float32 and on the same GPU")
        if len(shape) != 4 or shape[1] != norm.num_features or 0 in shape:
            raise ValueError(f"expected a non-empty (N, {norm.num_features}, H, W), got {shape}")
        batch, channels, height, width = shape
        if norm.training and height * width == 1:
            raise ValueError("training needs more than one value per plane")
        if device != torch.cuda.current_device():
            with torch.cuda.device(device):
                return ModelNew.forward(self, x)

        x = _aligned(x)
        out = torch.empty_like(x)
        addresses = [tensor.data_ptr() for tensor in (x, weight, bias, mean, variance, out)]
        sizes, stream = (batch, channels, height * width), torch._C._cuda_getCurrentRawStream(device)
        if norm.training:
            moments = x.new_empty(batch, channels, 2)
            _extension.train(*addresses, moments.data_ptr(), *sizes, norm.momentum or 0.0, norm.eps, stream)
        else:
            _extension.infer(*addresses, *sizes, norm.eps, stream)
        return out
