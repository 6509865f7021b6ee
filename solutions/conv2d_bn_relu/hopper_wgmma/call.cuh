// The arguments of one call, and the line of positions that the images are laid out on.
#pragma once

#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>

constexpr int kChannels = 64, kTaps = 9;
constexpr int kSteps = kTaps * kChannels / 16;  // of wgmma, for one tile
constexpr int kTile = 64;                       // positions

// A warp works on every fourth channel, since those planes have the same alignment at any size.
__device__ int channel_of(int warp, int row) { return 4 * row + warp; }

struct Scratch {
  uint4 filters[4][kSteps][32];  // [warp][step][lane]: wgmma's A fragments
  // Of the convolution's results and of their squares, as [copy][warp][row]. Atomics on one copy would queue.
  double2 totals[4][4][16];
  float unscale[kChannels];  // the inverse of each filter's scale
};

// All images lie on one line of positions. Each row is followed by a zero, and each image by a row of zeros and as
// many more as fill its last tile. A tap is then a constant offset.
struct Call {
  const float *x, *filters, *gamma, *beta;
  float *running_mean, *running_var, *out;
  long long* batches_tracked;
  Scratch* scratch;
  int batch, height, width;
  float momentum, eps;     // a negative momentum asks for the cumulative average
  unsigned inverse_pitch;  // 2^32 / pitch, rounded up

  __host__ __device__ int pitch() const { return width + 1; }
  __host__ __device__ int plane() const { return height * width; }
  __host__ __device__ int tiles_per_image() const { return ((height + 1) * pitch() + kTile - 1) / kTile; }
  __host__ __device__ int reach() const { return pitch() + 1; }  // of the taps, to either side
  __host__ __device__ int reach_in_tiles() const { return (reach() + kTile - 1) / kTile; }

  // How many pixels of an image lie before this position in it. A position is padding if the next has no more.
  __device__ int pixels_before(int position) const {
    return min(position - int(__umulhi(position, inverse_pitch)), plane());
  }
};

// The power of two that brings `peak` into [2^13, 2^14).
__device__ float fp16_scale(float peak) {
  const int exponent = __float_as_int(peak) >> 23;
  return exponent == 255 ? 1.f : __int_as_float(min(267 - exponent, 253) << 23);
}

__device__ uint32_t pack_half2(float low, float high) {
  const __half2_raw pair = __floats2half2_rn(low, high);
  return pair.x | uint32_t(pair.y) << 16;
}

__device__ float warp_peak(float magnitude) {
  return __int_as_float(__reduce_max_sync(~0u, __float_as_int(magnitude)));
}
