// The first two warpgroups. Each holds all the filters in registers. They take tiles in turn, so that one multiplies
// while the other is in its epilogue: `Statistics` or `Output`.
#pragma once

#include "tiles.cuh"

struct Multiplier {
  const Call& call;
  Shared& shared;
  const int team, warp;

  __device__ void start_multiplying(const uint4 (&filters)[kSteps], unsigned index, Sums& sums) const {
    constexpr int kGroupWords = kRingSlots + kTile;
    // The shuffles tell the compiler that these are uniform, which keeps descriptors out of the vector registers.
    const uint32_t ring = __shfl_sync(~0u, shared_address(shared.ring) % 0x40000 / 16, 0);
    const uint32_t corner = __shfl_sync(~0u, (index + call.reach_in_tiles()) * kTile - call.reach(), 0);
    asm volatile("wgmma.fence.sync.aligned;" : SUMS::"memory");
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const int tap = step / 4, slot = (corner + tap / 3 * call.pitch() + tap % 3) % kRingSlots;
      wgmma(sums, filters[step], descriptor(ring + step % 4 * 2 * kGroupWords + slot, kGroupWords), step);
    }
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  }

  // Output `index` reads the inputs from `index` on, and is the last to read that one.
  template <class Epilogue>
  __device__ void run_pass(Barriers& barriers, const uint4 (&filters)[kSteps], Epilogue& epilogue) const {
    const Share share(call);
    Tile tile = share.tile(call, team);
#pragma unroll 1
    for (unsigned index = team; index < share.outputs; index += 2, tile = tile.next(call).next(call)) {
      const Turn turn = {tile, team, warp, index == 0, index + 1 == share.outputs};
      barrier_wait(barriers.ring_full, index + 2 * call.reach_in_tiles());
      const Pixels pixels = shared.pixels[(index + call.reach_in_tiles()) % kRingStages][threadIdx.x % 4];
      if (!turn.is_first) named_wait<256>(kMayMultiply + team);
      Sums sums;
      start_multiplying(filters, index, sums);
      if (!turn.is_last) named_arrive<256>(kMayMultiply + 1 - team);
      epilogue.prepare(call, shared, turn);
      asm volatile("wgmma.wait_group.sync.aligned 0;" : SUMS::"memory");
      barrier_arrive(barriers.ring_empty, index);
      epilogue.take(call, shared, turn, pixels, sums);
    }
  }

  template <class Epilogue>
  __device__ void run() const {
    wait_for_the_last_launch();
    uint4 filters[kSteps];
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
      filters[step] = __ldca(&call.scratch->filters[warp][step][threadIdx.x % 32]);
    Epilogue epilogue;
    float scale = 1.f;
#pragma unroll 1
    for (int pass = 0; scale != 0.f; ++pass) {
      epilogue.begin(call, warp, scale);
      run_pass(shared.barriers[pass], filters, epilogue);
      if (pass == 1) break;
      scale = second_pass_scale(shared);
    }
    epilogue.end(call, warp);
  }
};
