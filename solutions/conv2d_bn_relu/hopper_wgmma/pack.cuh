// The first launch: scales each filter into fp16's range, and lays it out for wgmma.
#pragma once

#include "call.cuh"
#include "instructions.cuh"

// One warp for each output channel. A lane takes two input channels, which are neighbours along wgmma's k.
__global__ void pack_filters(const __grid_constant__ Call call, bool training) {
  let_the_next_launch_start();
  const int warp = blockIdx.x / 16, row = blockIdx.x % 16, channel = channel_of(warp, row), lane = threadIdx.x;
  float values[2][kTaps], peak = 0.f;
#pragma unroll
  for (int i = 0; i < 2 * kTaps; ++i) {
    const int input = channel_of(lane / 8, lane % 8 * 2 + i / kTaps);
    values[i / kTaps][i % kTaps] = call.filters[(channel * kChannels + input) * kTaps + i % kTaps];
    peak = fmaxf(peak, fabsf(values[i / kTaps][i % kTaps]));
  }
  const float scale = fp16_scale(warp_peak(peak));
#pragma unroll
  for (int tap = 0; tap < kTaps; ++tap) {
    uint4& fragment = call.scratch->filters[warp][4 * tap + lane / 8][row % 8 * 4 + lane % 4];
    (&fragment.x)[row / 8 + lane % 8 / 4 * 2] = pack_half2(values[0][tap] * scale, values[1][tap] * scale);
  }
  if (lane < 4) call.scratch->totals[lane][warp][row] = make_double2(0, 0);
  if (lane != 0) return;
  call.scratch->unscale[channel] = 1.f / scale;
  if (training && channel == 0) ++*call.batches_tracked;
}
