"""x + conv(relu(norm(x))) with the weights held in registers and x streamed through once. Forward only.

`prepare` packs the weights and takes the batch statistics. `conv_hopper` then does everything else, for 256 channels
and 3 taps on a Hopper card; `conv_general` takes every other shape and card. docs/fast-kernel.md explains the design.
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
             bool allow_hopper, uintptr_t stream);
"""

CUDA_SOURCE = r"""
#include <cuda.h>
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
  bool training, hopper;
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

// conv_hopper keeps channels that are equal modulo 4 together, because their rows share an alignment.
__device__ int hopper_channel(int row) { return (row & 128) + 4 * (row & 31) + (row >> 5 & 3); }

__device__ float2 fold_norm(const Call& call, int channel, double mean, float variance) {
  const float scale = call.gamma[channel] / sqrtf(variance + call.eps);
  return make_float2(scale, call.beta[channel] - mean * scale);
}

__device__ float2 fold_running_norm(const Call& call, int channel) {
  return fold_norm(call, channel, call.running_mean[channel], call.running_var[channel]);
}

// One warp scales one output channel's weights into fp16's range and scatters them into fragment order.
__device__ void pack_row(const Call& call, int row, int lane) {
  const int channel = call.hopper ? hopper_channel(row) : row;
  const int count = channel < call.channels ? call.channels * call.taps : 0;
  const float* weight = call.weight + size_t(channel) * count;
  const float bias = count ? call.bias[channel] : 0.f;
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
        const int index = (call.hopper ? hopper_channel(column) : column) * call.taps + tap;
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
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
  const int row = blockIdx.x * kWarps + threadIdx.x / 32, lane = threadIdx.x % 32;
  if (kTraining && row >= call.padded) return channel_statistics(call, blockIdx.x - call.padded / kWarps);
  pack_row(call, row, lane);
  if (call.hopper || lane != 0) return;  // in eval mode conv_hopper folds the norm itself, and so starts sooner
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

// --------------------------------------------------------------------------------------------------- conv_hopper

namespace hopper {

constexpr int kWidth = 64;          // positions per tile
constexpr int kPitch = kWidth + 4;  // a copy starts on a 16-byte boundary, up to 3 floats before its tile
constexpr int kStages = 3;
constexpr int kSteps = 48;       // wgmma steps of 16 channels, over the three taps
constexpr int kSharedSteps = 6;  // the last steps' weights do not fit in registers
constexpr int kThreads = 384;    // two multiplying warpgroups, then a converting one

struct Barriers {
  uint64_t raw_full[kStages], activations_full[kStages], activations_empty[kStages];
};

struct Shared {
  float raw[kStages][128][kPitch];            // this block's half of x; later the residual, then the output
  uint4 activations[kStages][32][kWidth];     // all 256 channels, as wgmma's unswizzled 8 x 8 core matrices
  uint32_t weights[2][kSharedSteps][2][256];  // [warpgroup][step][half of k][64 rows x 4 pairs]
  float2 affine[128], epilogue[128];
  Barriers barriers[2];  // one set for each pass
  float peaks[8];
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

__device__ void barrier_init(uint64_t& barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(&barrier)), "r"(arrivals) : "memory");
}

__device__ void barrier_expect(uint64_t& barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(&barrier)), "r"(bytes)
               : "memory");
}

// Waits until the ring of barriers has completed its use number `index`.
__device__ void barrier_wait(uint64_t (&ring)[kStages], unsigned index) {
  asm volatile(
      "{ .reg .pred done; retry: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra retry; }"
      ::"r"(shared_address(&ring[index % kStages])), "r"(index / kStages % 2) : "memory");
}

__device__ uint32_t cluster_address(const void* pointer, int rank) {
  uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(pointer)), "r"(rank));
  return address;
}

// True in one lane. Unlike a test of the lane, it lets the compiler keep a copy's operands in uniform registers.
__device__ bool elected() {
  uint32_t chosen;
  asm volatile("{ .reg .pred one; elect.sync _|one, ~0; selp.b32 %0, 1, 0, one; }" : "=r"(chosen));
  return chosen;
}

__device__ void store_matrices(uint32_t address, const uint32_t (&v)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};"
               ::"r"(address), "r"(v[0]), "r"(v[1]), "r"(v[2]), "r"(v[3]) : "memory");
}

__device__ void cluster_sync() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// Orders this warp's use of shared memory before a copy or a wgmma that follows.
__device__ void hand_to_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  __syncwarp();
}

__device__ void wait_for_prepare() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// The shuffle tells the compiler that the value is uniform, which keeps descriptors out of the vector registers.
__device__ uint32_t descriptor_start(const void* pointer) {
  return __shfl_sync(~0u, shared_address(pointer) % 0x40000 / 16, 0);
}

// Core matrices lie 1024 bytes apart along k and 128 bytes apart along the other axis.
__device__ uint64_t descriptor(uint32_t address_over_16) {
  return uint64_t(128 / 16) << 32 | (address_over_16 + (1024 / 16 << 16));
}

#define WGMMA(a_operand)                                                                             \
  "{ .reg .pred add; setp.ne.b32 add, %33, 0; wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 "   \
  "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25," \
  "%26,%27,%28,%29,%30,%31}, " a_operand ", %32, add, 1, 1, 0"
#define SUMS4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define SUMS SUMS4(0), SUMS4(4), SUMS4(8), SUMS4(12), SUMS4(16), SUMS4(20), SUMS4(24), SUMS4(28)

__device__ void wgmma(float (&sums)[32], const uint4& a, uint64_t b, int add) {
  asm volatile(WGMMA("{%34,%35,%36,%37}") "; }" : SUMS : "l"(b), "r"(add), "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w));
}

__device__ void wgmma(float (&sums)[32], uint64_t a, uint64_t b) {
  asm volatile(WGMMA("%34") ", 0; }" : SUMS : "l"(b), "r"(1), "l"(a));
}

// A cluster walks tiles that lie one dilation apart, so each serves as all three taps in turn. An empty tile between
// two samples pads both.
struct Tile {
  int sample, origin;

  __device__ static int strip() { return blockIdx.x / 2 * kWidth; }

  // Zero or less for an empty tile. Do not clamp it: ptxas 13.0 miscompiles `max(min(n, 64), 0) == 64`.
  __device__ int width(const Call& call) const {
    return min(call.length - origin, min(call.dilation - strip(), kWidth));
  }

  __device__ Tile next(const Call& call) const {
    return origin - strip() < call.length ? Tile{sample, origin + call.dilation} : Tile{sample + 1, strip()};
  }

  // The tensor map sees four channels as one row, whose stride is a multiple of 16 bytes at any length.
  __device__ int map_row() const { return 64 * sample + blockIdx.x % 2 * 32; }
  __device__ int map_column(const Call& call, int phase) const { return phase * call.length + origin; }
};

// A cluster's share of the work. Tiles 1 to `outputs` are computed; 0 and `outputs + 1` are only read.
struct Walk {
  Tile start;
  unsigned outputs;

  __device__ explicit Walk(const Call& call) {
    const unsigned period = ceil_div(call.length, call.dilation) + 1, tiles = call.batch * period;
    const auto boundary = [&](unsigned i) { return tiles / gridDim.y * i + tiles % gridDim.y * i / gridDim.y; };
    const unsigned first = boundary(blockIdx.y), last = boundary(blockIdx.y + 1), before = first + period - 1;
    start = {int(before / period) - 1, int(before % period) * call.dilation + Tile::strip()};
    outputs = last - first - (last % period == 0);
  }
};

// Ends the first pass. Returns the scale for a second one, or 0 when the first one's results stand.
__device__ float second_pass_scale(const Shared& shared) {
  const float peak = warp_max(shared.peaks[threadIdx.x % 8]);
  return needs_scaling(peak) ? scale_for(peak) : 0.f;
}

// Normalises a warp's 32 channels of one tile.
template <bool kFullWidth>
__device__ void convert_tile(Shared& shared, int stage, int warp, int shift, int width, float& peak) {
  const int lane = threadIdx.x % 32;
  const float* raw = &shared.raw[stage][32 * warp + lane % 4 * 2][shift + lane / 4];
  const float4* affine = reinterpret_cast<const float4*>(shared.affine + 32 * warp) + lane % 4;
  // This order of columns hands a multiplying thread positions 4 apart, so its epilogue has no bank conflicts.
  const int column = lane / 8 * 8 + lane % 4 * 2 + lane / 4 % 2;
  const int inside = (width - lane / 4 + 7) >> 3;
  uint32_t target = shared_address(&shared.activations[stage][blockIdx.x % 2 * 16 + 4 * warp][column]);
#pragma unroll 1  // this warpgroup has 40 registers
  for (int group = 0; group < 4; ++group, raw += 8 * kPitch, affine += 4, target += kWidth * sizeof(uint4)) {
    const float4 norm = *affine;
    float low[8], high[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) low[i] = raw[8 * i], high[i] = raw[kPitch + 8 * i];
    __syncwarp();  // keeps the loads together: the compiler would otherwise wait for them one by one
    uint32_t pairs[2][4];
#pragma unroll
    for (int i = 0; i < 8; ++i)
      pairs[i / 4][i % 4] = activate(fmaf(low[i], norm.x, norm.y), fmaf(high[i], norm.z, norm.w),
                                     kFullWidth || i < inside, peak);
    store_matrices(target, pairs[0]);
    store_matrices(target + 32 * sizeof(uint4), pairs[1]);
  }
}

// Normalises this block's 128 channels of every tile and gives the fp16 result to both blocks of the cluster.
__device__ float convert(const Call& call, Shared& shared, Barriers& barriers, int warp, float scale) {
  const int rank = blockIdx.x % 2, row = threadIdx.x % 128, channel = hopper_channel(128 * rank + row);
  const Walk walk(call);
  if (call.training) wait_for_prepare();
  const float2 affine = call.training ? __ldcg(call.affine + channel) : fold_running_norm(call, channel);
  shared.affine[row] = make_float2(affine.x * scale, affine.y * scale);
  __syncwarp();

  float peak = 0.f;
  Tile tile = walk.start;
#pragma unroll 1
  for (unsigned index = 0; index < walk.outputs + 2; ++index, tile = tile.next(call)) {
    const int stage = index % kStages, shift = tile.map_column(call, warp) & 3, width = tile.width(call);
    uint4* part = shared.activations[stage][16 * rank + 4 * warp];
    barrier_wait(barriers.raw_full, index);
    if (index >= kStages) barrier_wait(barriers.activations_empty, index - kStages);
    if (width == kWidth) convert_tile<true>(shared, stage, warp, shift, width, peak);
    else if (width > 0) convert_tile<false>(shared, stage, warp, shift, width, peak);
    else for (int i = threadIdx.x % 32; i < 4 * kWidth; i += 32) part[i] = uint4{};
    hand_to_async_proxy();
    if (elected()) {
      constexpr int kBytes = 4 * kWidth * sizeof(uint4);
      asm volatile("cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                   ::"r"(cluster_address(part, rank ^ 1)), "r"(shared_address(part)), "n"(kBytes),
                   "r"(cluster_address(&barriers.activations_full[stage], rank ^ 1)) : "memory");
      barrier_expect(barriers.activations_full[stage], kBytes);
    }
  }
  return peak;
}

__device__ void converter_role(const Call& call, Shared& shared, int warp) {
  float scale = 1.f;
#pragma unroll 1
  for (int pass = 0; pass < 2 && scale != 0.f; ++pass) {
    const float peak = warp_max(convert(call, shared, shared.barriers[pass], warp, scale));
    if (pass == 0 && threadIdx.x % 32 < 2) {
      const float* slot = &shared.peaks[blockIdx.x % 2 * 4 + warp];
      asm volatile("st.shared::cluster.f32 [%0], %1;" ::"r"(cluster_address(slot, threadIdx.x % 2)), "f"(peak)
                   : "memory");
    }
    cluster_sync();
    scale = second_pass_scale(shared);
  }
}

// The aligned part of a warp's finished rows, on its way from shared to global memory, two rows at a time.
struct Outbox {
  float* target;
  uint32_t source;
  bool active;

  __device__ float4 read(int pair) const {
    float4 v;
    asm volatile("ld.shared.v4.f32 {%0,%1,%2,%3}, [%4];" : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w)
                 : "r"(source + pair * 2 * kPitch * 4) : "memory");
    return v;
  }

  __device__ void write_next(const Call& call, float4 v) {
    asm volatile("{ .reg .pred active; setp.ne.b32 active, %5, 0; @active st.global.v4.f32 [%0], {%1,%2,%3,%4}; }"
                 ::"l"(target), "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w), "r"(int(active)));
    target += 8ll * call.length;
  }
};

// Each multiplying warp owns 16 channels: it fetches their x, computes their output and stores it.
struct Multiplier {
  const Call& call;
  const CUtensorMap& map;
  Shared& shared;
  const Walk walk;
  const int warp, lane;

  __device__ int map_row(const Tile& tile) const { return tile.map_row() + warp % 2 * 16; }
  __device__ int map_column(const Tile& tile) const { return tile.map_column(call, warp / 2); }

  __device__ void fetch(Barriers& barriers, unsigned index, const Tile& tile) const {
    uint64_t& full = barriers.raw_full[index % kStages];
    if (index >= walk.outputs + 2) return;
    if (tile.width(call) > 0 && elected())
      asm volatile("mbarrier.expect_tx.shared::cta.b64 [%4], %5;"
                   "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                   " [%0], [%1, {%2, %3}], [%4];"
                   ::"r"(shared_address(shared.raw[index % kStages][16 * warp])), "l"(&map),
                   "r"(map_column(tile) & ~3), "r"(map_row(tile)), "r"(shared_address(&full)),
                   "n"(16 * kPitch * 4) : "memory");
    __syncwarp();
    // Every lane arrives, because every lane wrote to this place. racecheck does not accept one lane for the warp.
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(&full)) : "memory");
  }

  __device__ Tile stages_after(Tile tile) const {
#pragma unroll
    for (int i = 0; i < kStages; ++i) tile = tile.next(call);
    return tile;
  }

  __device__ void fill_pipeline(Barriers& barriers) const {
    Tile tile = walk.start;
#pragma unroll 1
    for (int index = 0; index < kStages; ++index, tile = tile.next(call)) fetch(barriers, index, tile);
  }

  __device__ void load_weights(uint4 (&weights)[kSteps - kSharedSteps]) const {
    const int first_row = blockIdx.x % 2 * 128 + 16 * warp;
    const uint4* packed = call.packed + first_row / 16 * kSteps * 32 + lane;
    uint4 spare[kSharedSteps];
#pragma unroll
    for (int step = 0; step < kSharedSteps; ++step) spare[step] = __ldcg(packed + (kSteps - kSharedSteps + step) * 32);
    const float2 epilogue = __ldcg(call.epilogue + first_row + lane % 16);
#pragma unroll
    for (int step = 0; step < kSteps - kSharedSteps; ++step) weights[step] = __ldcg(packed + step * 32);
#pragma unroll
    for (int step = 0; step < kSharedSteps; ++step) {
      auto& target = shared.weights[warp / 4][step];
      const int at = warp % 4 * 64 + lane;
      target[0][at] = spare[step].x, target[0][at + 32] = spare[step].y;
      target[1][at] = spare[step].z, target[1][at + 32] = spare[step].w;
    }
    if (lane < 16) shared.epilogue[16 * warp + lane] = epilogue;
    hand_to_async_proxy();
    asm volatile("bar.sync %0, 128;" ::"r"(1 + warp / 4) : "memory");
  }

  // Issues steps [kBegin, kEnd), all of one tap, as one group. The previous tile's stores go out between the first
  // tap's steps, where the warp would only wait for the tensor cores.
  template <int kBegin, int kEnd>
  __device__ void multiply(float (&sums)[32], const uint4 (&weights)[kSteps - kSharedSteps], unsigned index,
                           Outbox& outbox) const {
    const uint32_t activations = descriptor_start(shared.activations[(index + kBegin / 16 - 1) % kStages]);
    const uint32_t spare = descriptor_start(shared.weights[warp / 4]);
    float4 leaving[2];
    asm volatile("wgmma.fence.sync.aligned;" : SUMS::"memory");
#pragma unroll
    for (int step = kBegin; step < kEnd; ++step) {
      if (step < 16 && step % 4 == 0) leaving[0] = outbox.read(step / 2), leaving[1] = outbox.read(step / 2 + 1);
      const int spare_step = step - (kSteps - kSharedSteps);
      const uint64_t b = descriptor(activations + step % 16 * 128);
      if (spare_step < 0) wgmma(sums, weights[step], b, step > 0);
      else wgmma(sums, descriptor(spare + 128 * spare_step), b);
      if (step < 16 && step % 4 == 3) outbox.write_next(call, leaving[0]), outbox.write_next(call, leaving[1]);
    }
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  }

  __device__ void release(Barriers& barriers, unsigned index) const {
    if (lane < 2)
      asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];"
                   ::"r"(cluster_address(&barriers.activations_empty[index % kStages], lane)) : "memory");
  }

  // Adds the convolution to the residual in place. Shared and global rows have the same alignment, so all but the
  // ends of a row can leave as 16-byte stores. The ends are stored here.
  __device__ Outbox finish(unsigned index, const Tile& tile, const float (&sums)[32], float unscale) const {
    const int begin = map_column(tile) & 3, end = begin + tile.width(call);
    float(*rows)[kPitch] = &shared.raw[index % kStages][16 * warp];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float2 epilogue = shared.epilogue[16 * warp + 8 * half + lane / 4];
      float* residual = &rows[8 * half + lane / 4][begin + lane % 4];
#pragma unroll
      for (int i = 0; i < 16; ++i)
        residual[4 * i] += fmaf(sums[i / 2 * 4 + 2 * half + i % 2], epilogue.x * unscale, epilogue.y);
    }
    hand_to_async_proxy();

    const int stride = 4 * call.length;
    float* out = call.out + 1ll * map_row(tile) * stride + (map_column(tile) & ~3);
    const int column = lane % 16 * 4, edge = lane & 4 ? (end & ~3) + lane % 4 : lane % 4;
    if (edge >= begin && edge < end && (lane & 4 ? end > 3 || !begin : begin > 0)) {
      float* target = out + 1ll * (lane / 8) * stride + edge;
      float edges[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) edges[i] = rows[4 * i + lane / 8][edge];
#pragma unroll
      for (int i = 0; i < 4; ++i, target += 4ll * stride) *target = edges[i];
    }
    __syncwarp();
    const bool active = column >= begin && column + 4 <= end;
    return {out + lane / 16 * stride + column, shared_address(&rows[lane / 16][column]), active};
  }

  __device__ void run_pass(Barriers& barriers, const uint4 (&weights)[kSteps - kSharedSteps], float unscale) const {
    Tile tile = walk.start, ahead = stages_after(tile);
    barrier_wait(barriers.activations_full, 0);
    fetch(barriers, kStages, ahead);  // tile 0 is no output, so its place is free already
    barrier_wait(barriers.activations_full, 1);
    Outbox outbox = {nullptr, shared_address(shared.weights[warp / 4]), false};  // empty: what it reads is dropped
#pragma unroll 1
    for (unsigned index = 1; index <= walk.outputs; ++index, ahead = ahead.next(call)) {
      tile = tile.next(call);
      float sums[32];
      multiply<0, 16>(sums, weights, index, outbox);
      __syncwarp();
      if (index > 1) fetch(barriers, index - 1 + kStages, ahead);
      multiply<16, 20>(sums, weights, index, outbox);
      asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
      release(barriers, index - 1);
      multiply<20, 32>(sums, weights, index, outbox);
      barrier_wait(barriers.activations_full, index + 1);
      multiply<32, 48>(sums, weights, index, outbox);
      asm volatile("wgmma.wait_group.sync.aligned 0;" : SUMS::"memory");
      outbox = finish(index, tile, sums, unscale);
    }
#pragma unroll
    for (int pair = 0; pair < 8; ++pair) outbox.write_next(call, outbox.read(pair));
    hand_to_async_proxy();
  }

  __device__ void run() const {
    fill_pipeline(shared.barriers[0]);
    wait_for_prepare();
    uint4 weights[kSteps - kSharedSteps];
    load_weights(weights);
    float scale = 1.f;
#pragma unroll 1
    for (int pass = 0; pass < 2 && scale != 0.f; ++pass) {
      if (pass == 1) fill_pipeline(shared.barriers[1]);
      run_pass(shared.barriers[pass], weights, inverse_scale(scale));
      cluster_sync();
      scale = second_pass_scale(shared);
    }
    count_batch(call);
  }
};

#endif  // __CUDA_ARCH_FEAT_SM90_ALL

__global__ void __launch_bounds__(kThreads, 1)
    conv_hopper(const __grid_constant__ Call call, const __grid_constant__ CUtensorMap map) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(128) unsigned char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  if (threadIdx.x < 2 * kStages) {
    Barriers& barriers = shared.barriers[threadIdx.x / kStages];
    barrier_init(barriers.raw_full[threadIdx.x % kStages], 256);
    barrier_init(barriers.activations_full[threadIdx.x % kStages], 4);
    barrier_init(barriers.activations_empty[threadIdx.x % kStages], 16);
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  cluster_sync();
  if (warp < 8) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    Multiplier{call, map, shared, Walk(call), warp, int(threadIdx.x % 32)}.run();
  } else {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    converter_role(call, shared, warp - 8);
  }
#else
  __trap();
#endif
}

// Below a dilation of 16, most of a tile would be empty.
bool supports(const Call& call, int device) {
  int major;
  check(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device), "reading the compute capability");
  return major == 9 && call.channels == 256 && call.taps == 3 && call.dilation >= 16 && call.length < 1 << 27 &&
         call.dilation < 1 << 27 && (uintptr_t(call.x) | uintptr_t(call.out)) % 16 == 0;
}

CUtensorMap input_map(const Call& call) {
  static const auto encode = [] {
    void* entry = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &entry, 12000, cudaEnableDefault),
          "finding cuTensorMapEncodeTiled");
    if (!entry) throw std::runtime_error("the driver has no cuTensorMapEncodeTiled");
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(entry);
  }();
  const cuuint64_t sizes[] = {4ull * call.length, 64ull * call.batch}, stride_bytes[] = {16ull * call.length};
  const cuuint32_t box[] = {kPitch, 16}, steps[] = {1, 1};
  CUtensorMap map;
  const CUresult status = encode(&map, CU_TENSOR_MAP_DATA_TYPE_FLOAT32, 2, const_cast<float*>(call.x), sizes,
                                 stride_bytes, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_NONE,
                                 CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) throw std::runtime_error("cuTensorMapEncodeTiled: error " + std::to_string(status));
  return map;
}

void launch(const Call& call, int device, cudaStream_t stream) {
  int processors;
  check(cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, device), "counting multiprocessors");
  check(cudaFuncSetAttribute(conv_hopper, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Shared)),
        "reserving shared memory");
  const int strips = ceil_div(min(call.dilation, call.length), kWidth);
  const int tiles = call.batch * ceil_div(call.length, call.dilation);
  // The fewest walks that finish in the same time: each extra one reads two more tiles.
  const int walks = ceil_div(tiles, ceil_div(tiles, max(1, processors / 2 / strips)));

  cudaLaunchAttribute attributes[2] = {};
  attributes[0].id = cudaLaunchAttributeClusterDimension;
  attributes[0].val.clusterDim = {2, 1, 1};
  attributes[1].id = cudaLaunchAttributeProgrammaticStreamSerialization;  // fetch x while `prepare` still runs
  attributes[1].val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config = {dim3(2 * strips, walks), dim3(kThreads), sizeof(Shared), stream, attributes, 2};
  check(cudaLaunchKernelEx(&config, conv_hopper, call, input_map(call)), "launching conv_hopper");
}

}  // namespace hopper

int padded_channels(int channels) { return ceil_div(channels, general::kDepth) * general::kDepth; }

}  // namespace

size_t workspace_bytes(int channels, int taps) {
  const size_t padded = padded_channels(channels);
  return 2 * padded * sizeof(float2) + padded * padded * taps * sizeof(__half);
}

void forward(uintptr_t x, uintptr_t out, uintptr_t weight, uintptr_t bias, uintptr_t gamma, uintptr_t beta,
             uintptr_t running_mean, uintptr_t running_var, uintptr_t batches_tracked, uintptr_t workspace,
             int batch, int channels, int length, int taps, int dilation, bool training, double momentum, double eps,
             bool allow_hopper, uintptr_t stream_handle) {
  const auto floats = [](uintptr_t address) { return reinterpret_cast<float*>(address); };
  const auto stream = reinterpret_cast<cudaStream_t>(stream_handle);
  const int padded = padded_channels(channels);
  float2* tables = reinterpret_cast<float2*>(workspace);
  Call call = {floats(x), floats(weight), floats(bias), floats(gamma), floats(beta),
               floats(out), floats(running_mean), floats(running_var), reinterpret_cast<long long*>(batches_tracked),
               reinterpret_cast<uint4*>(tables + 2 * padded), tables, tables + padded,
               batch, channels, padded, length, taps, dilation, float(momentum), float(eps), training};
  int device;
  check(cudaGetDevice(&device), "finding the device");
  call.hopper = allow_hopper && hopper::supports(call, device);

  if (training)
    prepare<true, kStatisticsWarps><<<padded / kStatisticsWarps + channels, 32 * kStatisticsWarps, 0, stream>>>(call);
  else
    prepare<false, kEvalWarps><<<padded / kEvalWarps, 32 * kEvalWarps, 0, stream>>>(call);
  check(cudaGetLastError(), "launching prepare");
  if (call.hopper) hopper::launch(call, device, stream);
  else general::launch(call, stream);
}
"""

extension = load_inline(
    name="bn_relu_dilated_conv1d_hopper_wgmma",
    cpp_sources=CPP_SOURCE,
    cuda_sources=CUDA_SOURCE,
    functions=["workspace_bytes", "forward"],
    extra_cuda_cflags=[
        "-O3",
        "-gencode=arch=compute_90a,code=sm_90a",
        # Every other card compiles conv_general from PTX when it first runs.
        "-gencode=arch=compute_80,code=compute_80",
        "-gencode=arch=compute_75,code=compute_75",
    ],
    no_implicit_headers=True,
    with_pytorch_error_handling=False,
)


class ModelNew(nn.Module):
    allow_hopper = True  # False sends every shape to conv_general

    def __init__(self, channels: int, kernel_size: int, dilation: int) -> None:
        super().__init__()
        span = dilation * (kernel_size - 1)
        if span % 2:
            raise ValueError("the residual needs an odd kernel_size or an even dilation")
        self.norm = nn.BatchNorm1d(channels)
        self.conv = nn.Conv1d(channels, channels, kernel_size, padding=span // 2, dilation=dilation)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        norm, conv = self.norm, self.conv
        floats = (conv.weight, conv.bias, norm.weight, norm.bias, norm.running_mean, norm.running_var)
        if not x.is_cuda or any(t.device != x.device or t.dtype != torch.float32 for t in (x, *floats)):
            raise RuntimeError("the input and the model must be float32 and on the same CUDA device")
        if x.dim() != 3 or x.shape[1] != conv.in_channels or x.numel() == 0:
            raise ValueError(f"expected a non-empty (batch, {conv.in_channels}, length) input, got {tuple(x.shape)}")
        batch, channels, length = x.shape
        if norm.training and batch * length == 1:
            raise ValueError("training needs more than one value per channel")

        x, weight, taps = x.contiguous(), conv.weight.contiguous(), conv.kernel_size[0]
        out = torch.empty_like(x)
        workspace = x.new_empty(extension.workspace_bytes(channels, taps), dtype=torch.uint8)
        with torch.cuda.device(x.device):
            extension.forward(
                *(t.data_ptr() for t in (x, out, weight, *floats[1:], norm.num_batches_tracked, workspace)),
                *(batch, channels, length, taps, conv.dilation[0]),
                norm.training,
                -1.0 if norm.momentum is None else norm.momentum,
                norm.eps,
                self.allow_hopper,
                torch.cuda.current_stream().cuda_stream,
            )
        return out
