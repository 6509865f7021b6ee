// The third warpgroup: each of its warps fetches 16 channels of every tile, and puts them in the ring as fp16.
#pragma once

#include "tiles.cuh"

// A warp's channels of one position of a tile.
struct Slot {
  int position, pixel;
  bool inside;  // or else it is padding
  float values[16];
};

struct Converter {
  const Call& call;
  const CUtensorMap& map;
  Shared& shared;
  const int warp, lane;

  // Copies stay inside the tensor, since those that are filled with zeros are several times slower.
  __device__ int first_column(const Tile& tile) const {
    return min(tile.map_column(call, warp) & ~3, max(4 * call.plane() - kRawPitch, 0));
  }

  __device__ void fetch(Barriers& barriers, unsigned index, const Tile& tile) const {
    const int stage = index % kRawStages, row = 16 * min(max(tile.image, 0), call.batch - 1);
    copy_box(shared.raw[warp][stage], map, first_column(tile), row, barriers.raw_full[warp][stage]);
  }

  __device__ Slot read(unsigned index, const Tile& tile, int position) const {
    const int column = tile.map_column(call, warp, position), next = tile.map_column(call, warp, position + 1);
    const int pixel = column - tile.map_column(call, warp), in_copy = column - first_column(tile);
    Slot slot = {position, pixel, next > column && unsigned(tile.image) < call.batch};
    const float* source = &shared.raw[warp][index % kRawStages][0][slot.inside ? in_copy : 0];
#pragma unroll
    for (int row = 0; row < 16; ++row) slot.values[row] = source[row * kRawPitch];
    return slot;
  }

  // Returns the slot's peak.
  template <bool kScaled>
  __device__ float write(unsigned index, const Slot& slot, float scale) const {
    const auto& [position, pixel, inside, values] = slot;
    const int stage = index % kRingStages;
    float peak = 0.f;
#pragma unroll
    for (int group = 0; group < 2; ++group) {
      uint32_t pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float low = values[8 * group + 2 * i], high = values[8 * group + 2 * i + 1];
        peak = fmaxf(peak, fmaxf(fabsf(low), fabsf(high)));
        pairs[i] = !inside ? 0 : kScaled ? pack_half2(low * scale, high * scale) : pack_half2(low, high);
      }
      uint4* word = &shared.ring[2 * warp + group][stage * kTile + position];
      *word = make_uint4(pairs[0], pairs[1], pairs[2], pairs[3]);
      if (stage == 0) word[kRingSlots] = make_uint4(pairs[0], pairs[1], pairs[2], pairs[3]);
    }
    uint8_t* pixels = reinterpret_cast<uint8_t*>(&shared.pixels[stage][position / 2 % 4]);
    if (warp == position / 32) pixels[position / 8 * 2 + position % 2] = inside ? pixel : kTile;
    return inside ? peak : 0.f;
  }

  // Returns the peak of what this thread read.
  template <bool kScaled>
  __device__ float run_pass(Barriers& barriers, float scale) const {
    const Share share(call);
    const unsigned inputs = share.outputs + 2 * call.reach_in_tiles();
    Tile tile = share.tile(call, -call.reach_in_tiles()), ahead = tile;
#pragma unroll 1
    for (unsigned index = 0; index < min(inputs, kRawStages); ++index, ahead = ahead.next(call))
      fetch(barriers, index, ahead);
    float peak = 0.f;
#pragma unroll 1
    for (unsigned index = 0; index < inputs; ++index, tile = tile.next(call), ahead = ahead.next(call)) {
      if (index >= kRingStages) barrier_wait(barriers.ring_empty, index - kRingStages);
      barrier_wait(barriers.raw_full[warp], index);
      const Slot slots[] = {read(index, tile, lane), read(index, tile, 32 + lane)};
      __syncwarp();  // keeps the loads together: the compiler would otherwise wait for them one by one
#pragma unroll
      for (const Slot& slot : slots) peak = fmaxf(peak, write<kScaled>(index, slot, scale));
      hand_to_async_proxy();
      barrier_arrive(barriers.ring_full, index);
      if (index + kRawStages < inputs) fetch(barriers, index + kRawStages, ahead);
    }
    return peak;
  }

  __device__ void run() const {
    const float peak = warp_peak(run_pass<false>(shared.barriers[0], 1.f));
    if (lane == 0) shared.peaks[warp] = peak;
    if (const float scale = second_pass_scale(shared)) run_pass<true>(shared.barriers[1], scale);
  }
};
