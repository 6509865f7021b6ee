// The epilogue of train mode's first convolution, which keeps only the batch statistics.
#pragma once

#include "tiles.cuh"

// Over the four lanes that have the same rows.
__device__ double2 quad_sum(double2 value) {
  for (int other = 1; other < 4; other *= 2)
    value.x += __shfl_xor_sync(~0u, value.x, other), value.y += __shfl_xor_sync(~0u, value.y, other);
  return value;
}

// Each tile's deviations are taken from the thread's own mean, so that a large mean cannot cancel in fp32.
struct Statistics {
  double2 totals[2];
  float unscale[2];

  __device__ void begin(const Call& call, int warp, float scale) {
    for (int half = 0; half < 2; ++half)
      totals[half] = {}, unscale[half] = __ldcg(call.scratch->unscale + channel_of(warp, own_row(half))) / scale;
  }

  __device__ void prepare(const Call&, Shared&, const Turn&) const {}

  __device__ void take(const Call&, Shared&, const Turn&, const Pixels& pixels, const Sums& sums) {
    const auto each = [&](auto use) {
#pragma unroll
      for (int column = 0; column < 16; ++column)
        if (!pixels.is_padding(column)) use(0, sum_at(sums, 0, column)), use(1, sum_at(sums, 1, column));
    };
    int count = 16;
    for (const uint32_t word : pixels.words) count -= __popc(word & kTile * 0x01010101);
    float total[2] = {}, deviations[2] = {};
    each([&](int half, float value) { total[half] += value; });
    const float mean[2] = {__fdividef(total[0], max(count, 1)), __fdividef(total[1], max(count, 1))};
    each([&](int half, float value) { deviations[half] += (value - mean[half]) * (value - mean[half]); });
    for (int half = 0; half < 2; ++half) {
      totals[half].x += double(mean[half]) * count;
      totals[half].y += deviations[half] + double(mean[half]) * count * mean[half];
    }
  }

  __device__ void end(const Call& call, int warp) const {
    for (int half = 0; half < 2; ++half) {
      const double2 own = quad_sum({totals[half].x * unscale[half], totals[half].y * unscale[half] * unscale[half]});
      double2& all = call.scratch->totals[blockIdx.x % 4][warp][own_row(half)];
      if (threadIdx.x % 4 < 2) atomicAdd(&all.x + threadIdx.x % 4, threadIdx.x % 4 ? own.y : own.x);
    }
  }
};

// A channel's mean and biased variance, in the launch after. Called by four lanes together.
__device__ float2 batch_moments(const Call& call, int warp, int row) {
  const double2 totals = quad_sum(__ldcg(&call.scratch->totals[threadIdx.x % 4][warp][row]));
  const double weight = 1 / (double(call.batch) * call.plane()), mean = totals.x * weight;
  const double variance = totals.y * weight - mean * mean;
  return {float(mean), variance < 0 ? 0.f : float(variance)};
}

// Called by both multiplying warpgroups of one block, in the launch after.
__device__ void update_running_statistics(const Call& call, int warp) {
  const int row = own_row(threadIdx.x / 128), channel = channel_of(warp, row);
  const auto [mean, variance] = batch_moments(call, warp, row);
  if (threadIdx.x % 4) return;
  const float momentum = call.momentum < 0.f ? 1.f / *call.batches_tracked : call.momentum;
  const float samples = call.batch * call.plane(), unbiased = variance * (samples / (samples - 1));
  call.running_mean[channel] = (1.f - momentum) * call.running_mean[channel] + momentum * mean;
  call.running_var[channel] = (1.f - momentum) * call.running_var[channel] + momentum * unbiased;
}
