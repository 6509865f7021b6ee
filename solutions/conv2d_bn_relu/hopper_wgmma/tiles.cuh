// A block's share of the tiles, and the shared memory that they stream through.
#pragma once

#include "call.cuh"
#include "instructions.cuh"

constexpr int kThreads = 384;  // two multiplying warpgroups, then a converting one
constexpr int kRawStages = 3, kRingStages = 8;
constexpr int kRingSlots = kRingStages * kTile;
constexpr int kRawPitch = kTile + 4;  // a copy starts on a 16-byte boundary, up to 3 floats before its first pixel

using Raw = float[16][kRawPitch];      // a warp's channels of one tile of x, without the padding
using Results = float[16][kTile + 8];  // the same of the output, after the end of the tile before

// For each of a multiplying thread's 16 columns, one byte: the index of its pixel in the tile, or kTile for padding.
struct alignas(16) Pixels {
  uint32_t words[4];

  __device__ bool is_padding(int column) const { return words[column / 4] & kTile << column % 4 * 8; }
  __device__ uint32_t address(int column, uint32_t row) const {
    return __dp4a(words[column / 4], 4u << column % 4 * 8, row);
  }
};

struct Barriers {
  uint64_t raw_full[4][kRawStages], ring_full[kRingStages], ring_empty[kRingStages];
};

struct Shared {
  Raw raw[4][kRawStages];
  Results results[2][4];
  // 8 channels of one position, as fp16. Without a swizzle wgmma can start at any slot, so all nine taps read the same
  // copy. The first stage is repeated after the last, so that no read wraps around.
  uint4 ring[kChannels / 8][kRingSlots + kTile];
  Pixels pixels[kRingStages][4];  // [stage][lane % 4]
  Barriers barriers[2];           // one set for each pass
  float peaks[4];
};

// The ids of the named barriers. The last two have one for each multiplying warpgroup.
constexpr int kPassEnds = 1, kMayMultiply = 2, kMayTakeOver = 4;

struct Tile {
  int image, origin;

  __device__ Tile next(const Call& call) const {
    return origin + kTile < (call.height + 1) * call.pitch() ? Tile{image, origin + kTile} : Tile{image + 1, 0};
  }

  // The tensor map sees four channels as one row, whose stride is a multiple of 16 bytes at any size.
  __device__ int map_row() const { return 16 * image; }
  __device__ int map_column(const Call& call, int warp, int position = 0) const {
    return warp * call.plane() + call.pixels_before(origin + position);
  }
};

// A block computes `outputs` consecutive tiles, and reads those within reach of them too.
struct Share {
  int first, outputs;

  __device__ explicit Share(const Call& call) {
    const unsigned tiles = call.batch * call.tiles_per_image(), each = tiles / gridDim.x, more = tiles % gridDim.x;
    first = each * blockIdx.x + min(blockIdx.x, more), outputs = each + (blockIdx.x < more);
  }

  // The index may be negative, and the tile before the first image.
  __device__ Tile tile(const Call& call, int index) const {
    const unsigned period = call.tiles_per_image(), ahead = first + index + kRingStages * period;
    return {int(ahead / period) - kRingStages, int(ahead % period) * kTile};
  }
};

// A tile in the hands of a multiplying warp.
struct Turn {
  Tile tile;
  int team, warp;
  bool is_first, is_last;  // of the block's share
};

// Ends the first pass, in which x is rounded unscaled. If by its peak that overflowed or lost bits, returns the scale
// for a second one, else 0.
__device__ float second_pass_scale(const Shared& shared) {
  named_wait<kThreads>(kPassEnds);
  const float peak = warp_peak(shared.peaks[threadIdx.x % 4]);
  return peak == 0.f || (peak >= 0.25f && peak <= 32768.f) ? 0.f : fp16_scale(peak);
}
