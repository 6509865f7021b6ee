// The epilogue that normalises a tile and stores it.
//
// A tile's pixels seldom end where a 32-byte sector does, and writing a sector in two parts is slow. So each tile
// leaves its last, partial sector to the next one, which the other warpgroup has.
#pragma once

#include "statistics.cuh"

// The column of the tensor map at which a warp's results start, given that of their first pixel. There is room for the
// rest of that pixel's sector, and shared and global rows have the same alignment.
__device__ int results_origin(int column) { return (column & ~3) - 4; }

__device__ void take_over(const Call& call, Shared& shared, const Turn& turn) {
  if (turn.is_first) return;
  named_wait<256>(kMayTakeOver + turn.team);
  if (turn.tile.origin == 0) return;
  const int row = threadIdx.x % 32 / 2, column = threadIdx.x % 2 * 4;
  const int distance = results_origin(turn.tile.map_column(call, turn.warp)) -
                       results_origin(turn.tile.map_column(call, turn.warp, -kTile));
  reinterpret_cast<float4&>(shared.results[turn.team][turn.warp][row][column]) =
      reinterpret_cast<const float4&>(shared.results[1 - turn.team][turn.warp][row][distance + column]);
  __syncwarp();
}

// Stores one column of every other row.
template <class Word>
__device__ void store_column(const float* source, float* target, int stride) {
  Word words[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) words[i] = reinterpret_cast<const Word&>(source[2 * i * sizeof(Results) / 16 / 4]);
#pragma unroll
  for (int i = 0; i < 8; ++i) reinterpret_cast<Word&>(target[2 * i * stride]) = words[i];
}

// Half a warp takes the even rows and half the odd ones, whose sectors may start elsewhere. Only the ends of an image
// or of the block's share need 4-byte stores.
__device__ void store(const Call& call, const Results& results, const Turn& turn) {
  const int row = threadIdx.x % 32 / 16, lane = threadIdx.x % 16, stride = 4 * call.plane();
  const int first = turn.tile.map_column(call, turn.warp), last = turn.tile.map_column(call, turn.warp, kTile);
  if (first == last) return;
  const bool opens = turn.is_first || turn.tile.origin == 0;
  const bool closes = turn.is_last || last == (turn.warp + 1) * call.plane();
  const auto sector_start = [&](int column) { return column - (row * stride + column & 7); };
  const int origin = results_origin(first);
  const int begin = (opens ? first : sector_start(first)) - origin, end = (closes ? last : sector_start(last)) - origin;
  float* out = call.out + ((turn.tile.map_row() + row) * stride + origin);
  const int body = begin + 3 & ~3, column = body + 4 * lane;
  if (column + 4 <= end) store_column<float4>(results[row] + column, out + column, stride);
  if (!opens && !closes) return;
  const int tail = max(body, min(end & ~3, body + kTile)), edge = lane < 4 ? begin + lane : tail + lane - 4;
  if (edge < end && (lane >= 4 || edge < body)) store_column<float>(results[row] + edge, out + edge, stride);
}

__device__ float relu(float value) {
  asm("max.NaN.f32 %0, %0, 0f00000000;" : "+f"(value));  // fmaxf would drop a NaN
  return value;
}

template <bool kTraining>
struct Output {
  float gain[2], shift[2];

  __device__ void begin(const Call& call, int warp, float scale) {
    for (int half = 0; half < 2; ++half) {
      const int channel = channel_of(warp, own_row(half));
      const auto [mean, variance] = kTraining ? batch_moments(call, warp, own_row(half))
                                              : make_float2(call.running_mean[channel], call.running_var[channel]);
      const float factor = call.gamma[channel] * rsqrtf(variance + call.eps);
      gain[half] = factor * __fdividef(__ldcg(call.scratch->unscale + channel), scale);
      shift[half] = call.beta[channel] - mean * factor;
    }
  }

  __device__ void prepare(const Call& call, Shared& shared, const Turn& turn) const { take_over(call, shared, turn); }

  __device__ void take(const Call& call, Shared& shared, const Turn& turn, const Pixels& pixels,
                       const Sums& sums) const {
    Results& results = shared.results[turn.team][turn.warp];
    const int first = turn.tile.map_column(call, turn.warp);
    const uint32_t row = shared_address(&results[own_row(0)][first - results_origin(first)]);
#pragma unroll
    for (int column = 0; column < 16; ++column)
      for (int half = 0; half < 2; ++half)
        store_shared_unless(pixels.is_padding(column), pixels.address(column, row) + half * sizeof(Results) / 2,
                            relu(fmaf(sum_at(sums, half, column), gain[half], shift[half])));
    __syncwarp();
    if (!turn.is_last) named_arrive<256>(kMayTakeOver + 1 - turn.team);
    store(call, results, turn);
    __syncwarp();
  }

  // The last block has no more tiles than any other.
  __device__ void end(const Call& call, int warp) const {
    if (kTraining && blockIdx.x == gridDim.x - 1) update_running_statistics(call, warp);
  }
};
