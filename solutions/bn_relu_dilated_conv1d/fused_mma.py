"""x + conv(relu(norm(x))) in two kernels, for any shape and any card from Turing on. Forward only.

`prepare` packs the weights as fp16 and takes the batch statistics. `conv_general` normalises, applies the ReLU,
convolves on the tensor cores with mma.sync, and adds the bias and the residual.
"""

import torch
from torch import nn
from torch.utils.cpp_extension import load_inline

CPP_SOURCE = r"""
#include <pybind11/pybind11.h>

size_t workspace_bytes(int channels, int taps);
void forward(uintptr_t x, uintptr_t out, uintptr_t weight, uintptr_t bias, uintptr_t gamma, uintptr_t beta,
             uintptr_t running_mean, uintptr_t running_var, uintptr_t batches_tracked, uintptr_t workspace,
             int batch, int channels, int length, int taps, int dilation, bool training, double momentum, double eps,
             uintptr_t stream);
"""

CUDA_SOURCE = r"""
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <stdexcept>
#include <string>

namespace {

struct Call {
  const float *x, *weight, *bias, *gamma, *beta;
  float *out, *running_mean, *running_var;
  long long* batches_tracked;
  uint4* packed;     // fp16 weights as mma fragments: [padded / 16 rows][taps * padded / 16 steps][32 lanes]
  float2* affine;    // per input channel: norm(x) = x * affine.x + affine.y
  float2* epilogue;  // per packed row: the inverse of the row's scale, and its bias
  int batch, channels, padded, length, taps, dilation;
  float momentum, eps;  // a negative momentum asks for the cumulative average
  bool training;
};

void check(cudaError_t status, const char* what) {
  if (status != cudaSuccess) throw std::runtime_error(std::string(what) + ": " + cudaGetErrorString(status));
}

__host__ __device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

// ---------------------------------------------------------------------------------------------------- fp16 range

// The power of two that brings `peak` into [2^14, 2^15). Multiplying by it, and by its inverse, is exact.
__device__ float scale_for(float peak) {
  const int exponent = (__float_as_int(peak) >> 23) - 127;
  return __int_as_float((127 + min(14 - exponent, 100)) << 23);
}

__device__ float inverse_scale(float scale) { return __int_as_float((254 << 23) - __float_as_int(scale)); }

// Activations are first rounded unscaled. Their peak then tells whether that overflowed or lost bits to subnormals.
__device__ bool needs_scaling(float peak) {
  return (peak > 65504.f && peak < INFINITY) || (peak > 0.f && peak < 0x1p-6f);
}

__device__ float warp_max(float value) {
  for (int offset = 16; offset; offset /= 2) value = fmaxf(value, __shfl_xor_sync(~0u, value, offset));
  return value;
}

__device__ uint32_t pack_half2(float low, float high) {
  const __half2 pair = __floats2half2_rn(low, high);
  return reinterpret_cast<const uint32_t&>(pair);
}

// Rounds relu() of two normalised values to fp16 and raises `peak`. Padding is zero after the ReLU.
__device__ uint32_t activate(float low, float high, bool inside, float& peak) {
  uint32_t pair;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.relu.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
#else
  pair = pack_half2(low < 0.f ? 0.f : low, high < 0.f ? 0.f : high);
#endif
  peak = inside ? fmaxf(peak, fmaxf(low, high)) : peak;
  return inside ? pair : 0;
}

__device__ uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// ------------------------------------------------------------------------------------------------------- prepare

__device__ float2 fold_norm(const Call& call, int channel, double mean, float variance) {
  const float scale = call.gamma[channel] / sqrtf(variance + call.eps);
  return make_float2(scale, call.beta[channel] - mean * scale);
}

__device__ float2 fold_running_norm(const Call& call, int channel) {
  return fold_norm(call, channel, call.running_mean[channel], call.running_var[channel]);
}

// One warp scales one output channel's weights into fp16's range and scatters them into fragment order.
__device__ void pack_row(const Call& call, int row, int lane) {
  const int count = row < call.channels ? call.channels * call.taps : 0;
  const float* weight = call.weight + size_t(row) * count;
  const float bias = count ? call.bias[row] : 0.f;
  float peak = 0.f;
  for (int first = lane; first < count; first += 32 * 24) {
#pragma unroll
    for (int i = 0; i < 24; ++i) peak = fmaxf(peak, fabsf(__ldg(weight + min(first + 32 * i, count - 1))));
  }
  const float scale = scale_for(warp_max(peak));
  if (lane == 0) call.epilogue[row] = make_float2(inverse_scale(scale), bias);

  const int steps_per_tap = call.padded / 16;
  uint32_t* fragments = reinterpret_cast<uint32_t*>(call.packed + size_t(row / 16) * call.taps * steps_per_tap * 32);
  for (int tap = 0; tap < call.taps; ++tap) {
#pragma unroll 4
    for (int k = 2 * lane; k < call.padded; k += 64) {
      const auto scaled = [&](int column) {
        const int index = column * call.taps + tap;
        return index < count ? __ldg(weight + index) * scale : 0.f;
      };
      const int owner = row % 8 * 4 + k % 8 / 2, slot = row % 16 / 8 + k % 16 / 8 * 2;
      fragments[((tap * steps_per_tap + k / 16) * 32 + owner) * 4 + slot] = pack_half2(scaled(k), scaled(k + 1));
    }
  }
}

constexpr int kStatisticsWarps = 16;
constexpr int kTeam = 16;  // threads that share a range of the channel
constexpr int kStatisticsLoads = 4;

// One block reads one channel once. Each thread sums distances from a sample of its own, so a large mean cannot cancel
// in fp32, and the threads are combined in fp64. Teams walk backwards, which leaves in L2 what the convolution reads
// first.
__device__ void channel_statistics(const Call& call, int channel) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int chunks_per_row = ceil_div(call.length, 4 * kTeam * kStatisticsLoads);
  const long long chunks = 1ll * call.batch * chunks_per_row;
  const int team = threadIdx.x / kTeam, teams = 32 * kStatisticsWarps / kTeam;
  const int begin = chunks * team / teams, end = chunks * (team + 1) / teams;
  const float pivot = call.x[size_t(channel) * call.length + threadIdx.x % call.length];
  float sum = 0.f, squares = 0.f;
  int count = 0;
  const auto add = [&](float value) {
    sum += value - pivot;
    squares = fmaf(value - pivot, value - pivot, squares);
    ++count;
  };
  for (int chunk = end - 1; chunk >= begin; --chunk) {
    const float* row = call.x + (size_t(chunk / chunks_per_row) * call.channels + channel) * call.length;
    const int head = min(int(-(reinterpret_cast<uintptr_t>(row) / 4) % 4), call.length);
    const int vectors = (call.length - head) / 4;
    const int first = chunk % chunks_per_row * kTeam * kStatisticsLoads + lane % kTeam;
    const float4* body = reinterpret_cast<const float4*>(row + head) + first;
    float4 loaded[kStatisticsLoads];
#pragma unroll
    for (int i = 0; i < kStatisticsLoads; ++i)
      if (first + kTeam * i < vectors) loaded[i] = __ldg(body + kTeam * i);
    if (first < call.length - 4 * vectors) add(row[first < head ? first : first + 4 * vectors]);
#pragma unroll
    for (int i = 0; i < kStatisticsLoads; ++i)
      if (first + kTeam * i < vectors) add(loaded[i].x), add(loaded[i].y), add(loaded[i].z), add(loaded[i].w);
  }

  __shared__ double2 partial[kStatisticsWarps];
  const auto warp_sum = [](double2 value) {
    for (int offset = 16; offset; offset /= 2) {
      value.x += __shfl_xor_sync(~0u, value.x, offset);
      value.y += __shfl_xor_sync(~0u, value.y, offset);
    }
    return value;
  };
  const double origin = call.x[size_t(channel) * call.length], shift = pivot - origin;
  double2 total = warp_sum(make_double2(sum + count * shift, squares + shift * (2.0 * sum + count * shift)));
  if (lane == 0) partial[warp] = total;
  __syncthreads();
  if (warp != 0) return;
  total = warp_sum(lane < kStatisticsWarps ? partial[lane] : make_double2(0, 0));
  if (lane != 0) return;

  const double samples = double(call.batch) * call.length, mean = origin + total.x / samples;
  const double deviations = total.y - total.x * total.x / samples;
  const float momentum = call.momentum < 0.f ? 1.f / (*call.batches_tracked + 1) : call.momentum;
  const float old_mean = call.running_mean[channel], old_variance = call.running_var[channel];
  call.affine[channel] = fold_norm(call, channel, mean, deviations / samples);
  call.running_mean[channel] = (1.f - momentum) * old_mean + momentum * float(mean);
  call.running_var[channel] = (1.f - momentum) * old_variance + momentum * float(deviations / (samples - 1));
}

constexpr int kEvalWarps = 4;

// The first blocks pack the weights. In training, one more block per channel takes its statistics.
template <bool kTraining, int kWarps>
__global__ void __launch_bounds__(32 * kWarps, 2) prepare(const __grid_constant__ Call call) {
  const int row = blockIdx.x * kWarps + threadIdx.x / 32, lane = threadIdx.x % 32;
  if (kTraining && row >= call.padded) return channel_statistics(call, blockIdx.x - call.padded / kWarps);
  pack_row(call, row, lane);
  if (lane != 0) return;
  if (row >= call.channels) call.affine[row] = make_float2(0.f, 0.f);
  else if (!kTraining) call.affine[row] = fold_running_norm(call, row);
}

// Left to the convolution, because every block of `prepare` may read the old count.
__device__ void count_batch(const Call& call) {
  if (call.training && blockIdx.x == 0 && blockIdx.y == 0 && threadIdx.x == 0) ++*call.batches_tracked;
}

// -------------------------------------------------------------------------------------------------- conv_general

namespace general {

constexpr int kPositions = 128, kRows = 256;  // a block's tile; each of its 8 warps takes 32 rows
constexpr int kDepth = 64;                    // input channels per pipeline stage
constexpr int kPitch = kPositions + 4;

union Shared {
  uint4 activations[2][kDepth / 8][kPositions];  // 8 channels of one position per element
  float staging[8][8][kPitch];                   // [warp][row][position]
};

__device__ void mma(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#if __CUDA_ARCH__ >= 800
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
  for (int half = 0; half < 2; ++half)
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(half ? b1 : b0));
#endif
}

// Accumulates the block's tile with the activations times `scale`, and returns the largest that this thread made.
__device__ float multiply(const Call& call, Shared& shared, const float* sample, int origin, int first_row, float scale,
                          float (&sums)[8][4][4]) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int stages_per_tap = call.padded / kDepth, stages = call.taps * stages_per_tap;
  // Warps beyond the last row repeat its work and store nothing.
  const uint4* packed = call.packed + size_t(min(first_row, call.padded - 32) / 16) * stages * 4 * 32 + lane;
  float raw[4][8], peak = 0.f;
  bool inside[4];
  uint4 weights[4][2];

  const auto load_input = [&](int stage) {
    const int channel = stage % stages_per_tap * kDepth + 8 * warp;
    const int position = origin + lane + stage / stages_per_tap * call.dilation - call.dilation * (call.taps - 1) / 2;
#pragma unroll
    for (int i = 0; i < 4; ++i) inside[i] = unsigned(position + 32 * i) < unsigned(call.length);
#pragma unroll
    for (int c = 0; c < 8; ++c) {
      const float* source = sample + size_t(min(channel + c, call.channels - 1)) * call.length + position;
#pragma unroll
      for (int i = 0; i < 4; ++i) raw[i][c] = inside[i] ? source[32 * i] : 0.f;
    }
  };
  const auto load_weights = [&](int stage, int step) {
#pragma unroll
    for (int half = 0; half < 2; ++half) weights[step][half] = packed[((half * stages + stage) * 4 + step) * 32];
    __syncwarp();  // or the compiler delays these loads until they are needed
  };

  load_input(0);
#pragma unroll
  for (int step = 0; step < 4; ++step) load_weights(0, step);
#pragma unroll
  for (int i = 0; i < 128; ++i) sums[i / 16][i / 4 % 4][i % 4] = 0.f;

  for (int stage = 0; stage < stages; ++stage) {
    auto& activations = shared.activations[stage % 2];
    float2 affine[8];
#pragma unroll
    for (int c = 0; c < 8; ++c) affine[c] = __ldg(call.affine + stage % stages_per_tap * kDepth + 8 * warp + c);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto value = [&](int c) { return fmaf(raw[i][c], affine[c].x * scale, affine[c].y * scale); };
      const auto pair = [&](int c) { return activate(value(c), value(c + 1), inside[i], peak); };
      activations[warp][32 * i + lane] = uint4{pair(0), pair(2), pair(4), pair(6)};
    }
    const int next = min(stage + 1, stages - 1);
    load_input(next);
    __syncthreads();
#pragma unroll
    for (int step = 0; step < 4; ++step) {
#pragma unroll
      for (int m = 0; m < 8; ++m) {
        uint32_t a[4];
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                     : "=r"(a[0]), "=r"(a[1]), "=r"(a[2]), "=r"(a[3])
                     : "r"(shared_address(&activations[2 * step + lane / 16][16 * m + lane % 16]))
                     : "memory");
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          mma(sums[m][2 * half], a, weights[step][half].x, weights[step][half].z);
          mma(sums[m][2 * half + 1], a, weights[step][half].y, weights[step][half].w);
        }
      }
      load_weights(next, step);
    }
  }
  return peak;
}

__global__ void __launch_bounds__(256, 1) conv_general(const __grid_constant__ Call call) {
  __shared__ Shared shared;
  __shared__ float peaks[8];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, tiles = ceil_div(call.length, kPositions);
  const size_t sample = size_t(blockIdx.x / tiles) * call.channels * call.length;
  const int origin = blockIdx.x % tiles * kPositions, first_row = blockIdx.y * kRows + 32 * warp;
  count_batch(call);

  float sums[8][4][4], scale = 1.f;
#pragma unroll 1
  for (int pass = 0; pass < 2; ++pass) {
    float peak = warp_max(multiply(call, shared, call.x + sample, origin, first_row, scale, sums));
    if (lane == 0) peaks[warp] = peak;
    __syncthreads();
    peak = warp_max(peaks[lane % 8]);
    if (pass == 1 || !needs_scaling(peak)) break;
    scale = scale_for(peak);
  }

  // Through shared memory, so that a warp reads and writes whole lines whatever the alignment.
  auto& staging = shared.staging[warp];
#pragma unroll
  for (int n = 0; n < 4; ++n) {
    const int row = first_row + 8 * n;
    if (row >= call.channels) break;
    const size_t offset = sample + size_t(row) * call.length + origin + lane;
    const auto exists = [&](int r, int i) { return row + r < call.channels && origin + lane + 32 * i < call.length; };
    float residual[8][4];
    float2 epilogue[8];
#pragma unroll
    for (int r = 0; r < 8; ++r) {
      epilogue[r] = __ldg(call.epilogue + row + r);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        residual[r][i] = exists(r, i) ? call.x[offset + size_t(r) * call.length + 32 * i] : 0.f;
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 32; ++i) staging[lane % 4 * 2 + i % 2][i / 2 * 8 + lane / 4] = sums[i / 4][n][i % 4];
    __syncwarp();
#pragma unroll
    for (int r = 0; r < 8; ++r) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float conv = fmaf(staging[r][32 * i + lane], epilogue[r].x * inverse_scale(scale), epilogue[r].y);
        if (exists(r, i)) call.out[offset + size_t(r) * call.length + 32 * i] = residual[r][i] + conv;
      }
    }
  }
}

void launch(const Call& call, cudaStream_t stream) {
  const dim3 grid(call.batch * ceil_div(call.length, kPositions), ceil_div(call.channels, kRows));
  conv_general<<<grid, 256, 0, stream>>>(call);
  check(cudaGetLastError(), "launching conv_general");
}

}  // namespace general

int padded_channels(int channels) { return ceil_div(channels, general::kDepth) * general::kDepth; }

}  // namespace

size_t workspace_bytes(int channels, int taps) {
  const size_t padded = padded_channels(channels);
  return 2 * padded * sizeof(float2) + padded * padded * taps * sizeof(__half);
}

void forward(uintptr_t x, uintptr_t out, uintptr_t weight, uintptr_t bias, uintptr_t gamma, uintptr_t beta,
             uintptr_t running_mean, uintptr_t running_var, uintptr_t batches_tracked, uintptr_t workspace,
             int batch, int channels, int length, int taps, int dilation, bool training, double momentum, double eps,
             uintptr_t stream_handle) {
  const auto floats = [](uintptr_t address) { return reinterpret_cast<float*>(address); };
  const auto stream = reinterpret_cast<cudaStream_t>(stream_handle);
  const int padded = padded_channels(channels);
  float2* tables = reinterpret_cast<float2*>(workspace);
  Call call = {floats(x), floats(weight), floats(bias), floats(gamma), floats(beta),
               floats(out), floats(running_mean), floats(running_var), reinterpret_cast<long long*>(batches_tracked),
               reinterpret_cast<uint4*>(tables + 2 * padded), tables, tables + padded,
               batch, channels, padded, length, taps, dilation, float(momentum), float(eps), training};

  if (training)
    prepare<true, kStatisticsWarps><<<padded / kStatisticsWarps + channels, 32 * kStatisticsWarps, 0, stream>>>(call);
  else
    prepare<false, kEvalWarps><<<padded / kEvalWarps, 32 * kEvalWarps, 0, stream>>>(call);
  check(cudaGetLastError(), "launching prepare");
  general::launch(call, stream);
}
"""

extension = load_inline(
    name="bn_relu_dilated_conv1d_fused_mma",
    cpp_sources=CPP_SOURCE,
    cuda_sources=CUDA_SOURCE,
    functions=["workspace_bytes", "forward"],
    extra_cuda_cflags=["-O3"],
    no_implicit_headers=True,
    with_pytorch_error_handling=False,
)


class ModelNew(nn.Module):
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
        extension.forward(*addresses, *sizes, norm.training, momentum, norm.eps, stream)
        return out
