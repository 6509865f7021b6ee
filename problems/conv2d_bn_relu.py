"""ResNet's first-stage block: a 3x3 convolution, BatchNorm2d and ReLU.

The statistics are those of the convolution's output, so train mode needs a reduction between two passes.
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
        self.conv = nn.Conv2d(channels, channels, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(channels)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.relu(self.norm(self.conv(x)))


batch_size = 64
channels = 64
height = 56
width = 56


def get_inputs() -> list[torch.Tensor]:
    jitter = popcorn_pri.jitter_int
    return [torch.randn(jitter(batch_size), channels, jitter(height), jitter(width))]


def get_init_inputs() -> list[int]:
    return [channels]


# The solution: an implicit GEMM on the tensor cores that reads and writes NCHW directly. Its operands are fp16, which
# has TF32's mantissa at twice the rate, scaled by powers of two into fp16's range. Forward only.

_CPP_SOURCE = r"""
#include <pybind11/pybind11.h>
using Address = std::uintptr_t;
size_t scratch_bytes(int batch, int height, int width);
void forward(Address x, Address filters, Address weight, Address bias, Address running_mean, Address running_var,
             Address batches_tracked, Address out, Address scratch, int batch, int height, int width, bool training,
             float momentum, float eps, Address stream);
"""

_CUDA_SOURCE = r"""
#include <cuda_fp16.h>
#include <cstdint>
#include <stdexcept>

using Address = std::uintptr_t;

constexpr unsigned WARP = 0xffffffffu;
constexpr int CHANNELS = 64;
constexpr int TAPS = 9;
constexpr int MAX_WIDTH = 256;             // as _MAX_WIDTH below
constexpr int STRIP = 64;                  // a warp computes one strip of positions for half of the channels
constexpr int STRIPS = 2;                  // per block
constexpr int TILE = STRIP * STRIPS;
constexpr int THREADS = 2 * 32 * STRIPS;
constexpr int PITCH = CHANNELS / 8 + 1;    // 16-byte words per staged position, odd to avoid bank conflicts
constexpr int PACK_THREADS = TAPS * CHANNELS / 2;
constexpr int MERGE_THREADS = 1024;
constexpr int APPLY_THREADS = 256;

// All images stacked in one line of positions, with a zero after each row and a row of zeros after each image. A tap
// is then a constant offset, and tiles are full whatever the height and width.
struct Canvas {
    int batch, height, width;

    __host__ __device__ int pitch() const { return width + 1; }
    __host__ __device__ int plane() const { return height * width; }
    __host__ __device__ int tiles() const { return (batch * (height + 1) * pitch() + TILE - 1) / TILE; }
    __host__ __device__ int span() const { return TILE + 2 * pitch() + 2; }

    // Where channel 0 of a position is in the tensor, or -1 for padding.
    __device__ int offset(int position) const {
        const unsigned line = (unsigned)position / pitch(), image = line / (height + 1);
        const int column = position - line * pitch(), row = line - image * (height + 1);
        const bool inside = position >= 0 && column < width && row < height && image < batch;
        return inside ? (int)image * CHANNELS * plane() + row * width + column : -1;
    }
};

struct Norm {
    const float *weight, *bias;
    float *running_mean, *running_var;
    long long* batches_tracked;
    float momentum, eps;  // a negative momentum asks for the cumulative average
};

struct Scratch {
    uint4 fragments[TAPS * 4][4][32];  // the filters as mma operands: [16 inputs of a tap][16 outputs][lane]
    float unscale[CHANNELS];
    float2 mean_gain[CHANNELS];

    // After these come each strip's mean and squared deviations, [channel][strip], and then its count of pixels.
    __device__ float2* moments() { return (float2*)(this + 1); }
    __device__ int* counts(int strips) { return (int*)(moments() + CHANNELS * strips); }
};

__device__ void load_fragments(unsigned (&b)[4], const uint4* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(b[0]), "=r"(b[1]), "=r"(b[2]), "=r"(b[3])
                 : "r"((unsigned)__cvta_generic_to_shared(row)));
}

__device__ void mma(float (&c)[4], uint4 a, unsigned b0, unsigned b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

__device__ unsigned pack_halves(float low, float high) {
    const __half2_raw pair = __floats2half2_rn(low, high);
    return pair.x | (unsigned)pair.y << 16;
}

__device__ float relu(float v) { return v < 0.f ? 0.f : v; }  // fmaxf would drop a NaN

// The power of two that brings `largest` into [2^13, 2^14).
__device__ float fp16_scale(float largest) {
    const int exponent = __float_as_int(largest) >> 23;
    return exponent == 255 ? 1.f : __int_as_float(min(267 - exponent, 253) << 23);
}

template <int BLOCK>
__device__ float block_max(float magnitude) {
    __shared__ int of_warp[BLOCK / 32];
    const int lane = threadIdx.x % 32, bits = __reduce_max_sync(WARP, __float_as_int(magnitude));
    if (lane == 0) of_warp[threadIdx.x / 32] = bits;
    __syncthreads();
    return __int_as_float(__reduce_max_sync(WARP, lane < BLOCK / 32 ? of_warp[lane] : 0));
}

__device__ float quad_sum(float v) {
    v += __shfl_xor_sync(WARP, v, 1);
    return v + __shfl_xor_sync(WARP, v, 2);
}

// One block per output channel, one thread per tap and pair of input channels.
__global__ void pack_filters(const float* __restrict__ filters, Scratch* scratch, long long* batches_tracked) {
    const int channel = blockIdx.x, tap = threadIdx.x / 32, pair = threadIdx.x % 32;
    const float* source = filters + (channel * CHANNELS + 2 * pair) * TAPS + tap;
    const float low = source[0], high = source[TAPS];
    const float scale = fp16_scale(block_max<PACK_THREADS>(fmaxf(fabsf(low), fabsf(high))));
    uint4* fragment = &scratch->fragments[tap * 4 + pair / 8][channel / 16][channel % 8 * 4 + pair % 4];
    ((unsigned*)fragment)[channel / 8 % 2 + pair / 4 % 2 * 2] = pack_halves(low * scale, high * scale);
    if (threadIdx.x == 0) scratch->unscale[channel] = 1.f / scale;
    if (threadIdx.x == 0 && channel == 0 && batches_tracked) ++*batches_tracked;
}

// Copies this block's tile and halo to shared memory as fp16, channels last. Returns the thread's largest magnitude.
__device__ __forceinline__ float stage(const float* __restrict__ x, Canvas canvas, float scale, uint4* staged) {
    const int first = blockIdx.x * TILE - canvas.pitch() - 1, span = canvas.span();
    float largest = 0.f;
    for (int item = threadIdx.x; item < 2 * span; item += THREADS) {
        const int half = item >= span, position = item - half * span, offset = canvas.offset(first + position);
        const float* source = x + offset + half * 32 * canvas.plane();
        float v[32] = {};
        if (offset >= 0) {
#pragma unroll
            for (int c = 0; c < 32; ++c) v[c] = __ldcg(source + c * canvas.plane());  // leaves L1 to the filters
        }
        unsigned h[16];
#pragma unroll
        for (int c = 0; c < 16; ++c) {
            largest = fmaxf(largest, fmaxf(fabsf(v[2 * c]), fabsf(v[2 * c + 1])));
            h[c] = pack_halves(v[2 * c] * scale, v[2 * c + 1] * scale);
        }
#pragma unroll
        for (int w = 0; w < 4; ++w)
            staged[position * PITCH + half * 4 + w] = make_uint4(h[4 * w], h[4 * w + 1], h[4 * w + 2], h[4 * w + 3]);
    }
    return largest;
}

// Eval mode writes the final result. Train mode writes the convolution and each strip's moments.
template <bool TRAINING>
__global__ __launch_bounds__(THREADS, 512 / THREADS) void convolve(
    const float* __restrict__ x, float* __restrict__ out, Scratch* scratch, Norm norm, Canvas canvas) {
    extern __shared__ uint4 staged[];
    __shared__ float4 coefficients[CHANNELS];  // unscale, mean, gain, bias
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, half = warp % 2, quad = lane / 4;

    if (const int c = threadIdx.x; c < CHANNELS)
        coefficients[c] = make_float4(scratch->unscale[c], norm.running_mean[c],
                                      norm.weight[c] * rsqrtf(norm.running_var[c] + norm.eps), norm.bias[c]);

    // A tile's range is known only once it has been read, so one that does not suit fp16 is read again.
    float scale = 1.f;
    const float largest = block_max<THREADS>(stage(x, canvas, scale, staged));
    if (largest < 0.25f || largest > 32768.f) {
        scale = fp16_scale(largest);
        stage(x, canvas, scale, staged);
        __syncthreads();
    }

    const uint4* filters = &scratch->fragments[0][2 * half][lane];
    const uint4* rows = staged + (warp / 2 * STRIP + lane % 8 + lane / 16 * 8) * PITCH + lane / 8 % 2;
    float sums[2][8][4] = {};
    uint4 a[4][2];  // fetched one tap ahead
#pragma unroll
    for (int i = 0; i < 8; ++i) a[i / 2][i % 2] = __ldg(filters + i / 2 * 128 + i % 2 * 32);
#pragma unroll
    for (int tap = 0; tap < TAPS; ++tap) {
        const uint4* shifted = rows + (tap / 3 * canvas.pitch() + tap % 3) * PITCH;
#pragma unroll
        for (int k = 0; k < 4; ++k) {
#pragma unroll
            for (int n = 0; n < 8; n += 2) {
                unsigned b[4];
                load_fragments(b, shifted + n * 8 * PITCH + 2 * k);
#pragma unroll
                for (int m = 0; m < 2; ++m) {
                    mma(sums[m][n], a[k][m], b[0], b[1]);
                    mma(sums[m][n + 1], a[k][m], b[2], b[3]);
                }
            }
#pragma unroll
            for (int m = 0; m < 2; ++m)
                if (tap + 1 < TAPS) a[k][m] = __ldg(filters + ((tap + 1) * 4 + k) * 128 + m * 32);
        }
    }
    __syncthreads();

    const int strip = blockIdx.x * STRIPS + warp / 2, strips = gridDim.x * STRIPS;
    const int left = canvas.offset(strip * STRIP + lane), right = canvas.offset(strip * STRIP + 32 + lane);
    const uint64_t pixels = __ballot_sync(WARP, left >= 0) | (uint64_t)__ballot_sync(WARP, right >= 0) << 32;
    const uint64_t own_pixels = pixels >> lane % 4 * 2;
    const int count = __popcll(pixels);
    if (TRAINING && half == 0 && lane == 0) scratch->counts(strips)[strip] = count;

    // The accumulators pass through shared memory, so that each store covers consecutive pixels.
    auto* transposed = (float(*)[STRIP + 8])staged + warp * 16;
#pragma unroll
    for (int m = 0; m < 2; ++m) {
        const int first_channel = half * 32 + m * 16;
#pragma unroll
        for (int upper = 0; upper < 2; ++upper) {
            const int row = upper * 8 + quad;
            const float4 c = coefficients[first_channel + row];
            const float unscale = c.x / scale;
            float v[16];
#pragma unroll
            for (int i = 0; i < 16; ++i) {
                v[i] = sums[m][i / 2][2 * upper + i % 2] * unscale;
                if (!TRAINING) v[i] = relu((v[i] - c.y) * c.z + c.w);
            }
#pragma unroll
            for (int i = 0; i < 16; i += 2)
                *(float2*)&transposed[row][4 * i + lane % 4 * 2] = make_float2(v[i], v[i + 1]);
            if (TRAINING) {
                float sum = 0.f, squares = 0.f;
#pragma unroll
                for (int i = 0; i < 16; ++i)
                    if (own_pixels >> (i / 2 * 8 + i % 2) & 1) sum += v[i];
                const float mean = quad_sum(sum) / max(count, 1);
#pragma unroll
                for (int i = 0; i < 16; ++i)
                    if (own_pixels >> (i / 2 * 8 + i % 2) & 1) squares += (v[i] - mean) * (v[i] - mean);
                squares = quad_sum(squares);
                if (lane % 4 == 0)
                    scratch->moments()[(first_channel + row) * strips + strip] = make_float2(mean, squares);
            }
        }
        __syncwarp();
#pragma unroll
        for (int row = 0; row < 16; ++row) {
            float* plane = out + (first_channel + row) * canvas.plane();
            if (left >= 0) plane[left] = transposed[row][lane];
            if (right >= 0) plane[right] = transposed[row][32 + lane];
        }
        __syncwarp();
    }
}

__device__ double warp_sum(double v) {
    for (int step = 16; step; step /= 2) v += __shfl_xor_sync(WARP, v, step);
    return v;
}

// One block per channel. The strips' means are summed and squared in float64, where the cancellation is harmless.
__global__ __launch_bounds__(MERGE_THREADS) void merge_moments(Scratch* scratch, Norm norm, int strips, int pixels) {
    __shared__ double of_warp[2][MERGE_THREADS / 32];
    const int c = blockIdx.x, lane = threadIdx.x % 32;
    double sum = 0, squares = 0;
#pragma unroll 4
    for (int strip = threadIdx.x; strip < strips; strip += MERGE_THREADS) {
        const float2 moments = scratch->moments()[c * strips + strip];
        const double strip_sum = (double)moments.x * scratch->counts(strips)[strip];
        sum += strip_sum;
        squares += moments.y + strip_sum * moments.x;
    }
    sum = warp_sum(sum), squares = warp_sum(squares);
    if (lane == 0) of_warp[0][threadIdx.x / 32] = sum, of_warp[1][threadIdx.x / 32] = squares;
    __syncthreads();
    if (threadIdx.x >= 32) return;
    sum = warp_sum(of_warp[0][lane]), squares = warp_sum(of_warp[1][lane]);
    if (lane != 0) return;

    const float mean = sum / pixels, deviations = relu(squares - sum * sum / pixels);
    const float momentum = norm.momentum < 0.f ? 1.f / *norm.batches_tracked : norm.momentum;
    const float old_mean = norm.running_mean[c], old_var = norm.running_var[c];
    scratch->mean_gain[c] = make_float2(mean, norm.weight[c] * rsqrtf(deviations / pixels + norm.eps));
    norm.running_mean[c] = (1.f - momentum) * old_mean + momentum * mean;
    norm.running_var[c] = (1.f - momentum) * old_var + momentum * deviations / (pixels - 1);
}

// In place, one block per plane, last plane first because the end of the convolution's output is still in L2.
__global__ __launch_bounds__(APPLY_THREADS) void normalise(float* out, const Scratch* scratch, Norm norm, int size) {
    const int plane = gridDim.x - 1 - blockIdx.x, c = plane % CHANNELS, thread = threadIdx.x;
    const float2 mean_gain = scratch->mean_gain[c];
    const float bias = norm.bias[c];
    const auto apply = [=](float v) { return relu((v - mean_gain.x) * mean_gain.y + bias); };

    out += plane * size;
    const int head = min(size, -(plane * size) & 31), vectors = (size - head) / 4;
    const int loose = thread < head ? thread : thread + 4 * vectors;  // before or after the aligned body
    const float loose_value = loose < size ? out[loose] : 0.f;
    float4* body = (float4*)(out + head);
    for (int first = thread; first < vectors; first += 4 * APPLY_THREADS) {
        float4 v[4];
#pragma unroll
        for (int u = 0; u < 4; ++u)
            if (const int i = first + u * APPLY_THREADS; i < vectors) v[u] = body[i];
#pragma unroll
        for (int u = 0; u < 4; ++u)
            if (const int i = first + u * APPLY_THREADS; i < vectors)
                body[i] = make_float4(apply(v[u].x), apply(v[u].y), apply(v[u].z), apply(v[u].w));
    }
    if (loose < size) out[loose] = apply(loose_value);
}

static void check(cudaError_t status) {
    if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

// Lets the convolution use as much as the widest image needs. Only a change of device repeats the work.
static void allow_shared_memory() {
    static thread_local int last_device = -1;
    int device;
    check(cudaGetDevice(&device));
    if (device == last_device) return;
    const int bytes = Canvas{1, 1, MAX_WIDTH}.span() * PITCH * sizeof(uint4);
    check(cudaFuncSetAttribute(convolve<true>, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
    check(cudaFuncSetAttribute(convolve<false>, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
    last_device = device;
}

size_t scratch_bytes(int batch, int height, int width) {
    const size_t strips = Canvas{batch, height, width}.tiles() * STRIPS;
    return sizeof(Scratch) + strips * (CHANNELS * sizeof(float2) + sizeof(int));
}

void forward(Address x, Address filters, Address weight, Address bias, Address running_mean, Address running_var,
             Address batches_tracked, Address out, Address scratch, int batch, int height, int width, bool training,
             float momentum, float eps, Address stream) {
    const Canvas canvas{batch, height, width};
    const Norm norm{(float*)weight, (float*)bias, (float*)running_mean, (float*)running_var,
                    training ? (long long*)batches_tracked : nullptr, momentum, eps};
    const auto queue = (cudaStream_t)stream;
    const auto kernel = training ? convolve<true> : convolve<false>;
    const int shared_bytes = canvas.span() * PITCH * sizeof(uint4);
    allow_shared_memory();

    pack_filters<<<CHANNELS, PACK_THREADS, 0, queue>>>((float*)filters, (Scratch*)scratch, norm.batches_tracked);
    kernel<<<canvas.tiles(), THREADS, shared_bytes, queue>>>((float*)x, (float*)out, (Scratch*)scratch, norm, canvas);
    if (training) {
        const int strips = canvas.tiles() * STRIPS, pixels = batch * canvas.plane();
        merge_moments<<<CHANNELS, MERGE_THREADS, 0, queue>>>((Scratch*)scratch, norm, strips, pixels);
        normalise<<<batch * CHANNELS, APPLY_THREADS, 0, queue>>>((float*)out, (Scratch*)scratch, norm, canvas.plane());
    }
    check(cudaGetLastError());
}
"""

_extension = load_inline(
    name="conv2d_bn_relu_kernels",
    cpp_sources=_CPP_SOURCE,
    cuda_sources=_CUDA_SOURCE,
    functions=["scratch_bytes", "forward"],
    no_implicit_headers=True,
    with_pytorch_error_handling=False,
)

_CHANNELS = 64
_MAX_WIDTH = 256  # A tile and its two halo rows fit the 99 KiB of shared memory that every card since sm_80 has.


class ModelNew(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        if channels != _CHANNELS:
            raise ValueError(f"the kernel is written for {_CHANNELS} channels, not {channels}")
        self.conv = nn.Conv2d(channels, channels, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(channels)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        norm, filters, device, shape = self.norm, self.conv.weight.contiguous(), x.get_device(), x.shape
        if not (x.is_cuda and device == filters.get_device() and x.dtype == filters.dtype == torch.float32):
            raise ValueError("the input and the module must be float32 and on the same GPU")
        if len(shape) != 4 or shape[1] != _CHANNELS or shape[3] > _MAX_WIDTH or not 0 < x.numel() < 2**31:
            raise ValueError(f"expected (N, {_CHANNELS}, H, W <= {_MAX_WIDTH}) under 2^31 elements, got {shape}")
        batch, _, height, width = shape
        if norm.training and batch * height * width == 1:
            raise ValueError("training needs more than one value per channel")
        if device != torch.cuda.current_device():
            with torch.cuda.device(device):
                return ModelNew.forward(self, x)

        x = x.contiguous()
        out = torch.empty_like(x)
        scratch = x.new_empty(_extension.scratch_bytes(batch, height, width), dtype=torch.uint8)
        state = (norm.weight, norm.bias, norm.running_mean, norm.running_var, norm.num_batches_tracked)
        addresses = [tensor.data_ptr() for tensor in (x, filters, *state, out, scratch)]
        momentum = -1.0 if norm.momentum is None else norm.momentum
        stream = torch._C._cuda_getCurrentRawStream(device)
        _extension.forward(*addresses, batch, height, width, norm.training, momentum, norm.eps, stream)
        return out
