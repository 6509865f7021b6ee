// The convolution's kernel, on one block for each multiprocessor, and the launches.
#pragma once

#include <algorithm>
#include <stdexcept>
#include <string>

#include "converter.cuh"
#include "multiplier.cuh"
#include "output.cuh"
#include "pack.cuh"

template <class Epilogue>
__global__ void __launch_bounds__(kThreads, 1)
    convolve(const __grid_constant__ Call call, const __grid_constant__ CUtensorMap map) {
  extern __shared__ __align__(128) unsigned char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  if (threadIdx.x == 256) asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
  let_the_next_launch_start();
  static_assert(kRingStages == 8, "one stage for each multiplying warp");
  if (lane == 0) {  // a warp initialises barriers one at a time, so all warps share the work
    for (Barriers& barriers : shared.barriers) {
      if (warp < kRingStages) barrier_init(barriers.ring_full[warp], 128), barrier_init(barriers.ring_empty[warp], 128);
      else for (uint64_t& barrier : barriers.raw_full[warp - 8]) barrier_init(barrier, 1);
    }
  }
  hand_to_async_proxy();
  __syncthreads();
  if (warp < 8) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 216;");
    Multiplier{call, shared, warp / 4, warp % 4}.run<Epilogue>();
  } else {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 72;");
    Converter{call, map, shared, warp - 8, lane}.run();
  }
}

static void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

// Only a change of device repeats the work.
static void allow_shared_memory() {
  static thread_local int last_device = -1;
  int device;
  check(cudaGetDevice(&device));
  if (device == last_device) return;
  check(cudaFuncSetAttribute(convolve<Output<false>>, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Shared)));
  check(cudaFuncSetAttribute(convolve<Statistics>, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Shared)));
  check(cudaFuncSetAttribute(convolve<Output<true>>, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Shared)));
  last_device = device;
}

static CUtensorMap input_map(const Call& call) {
  static const auto encode = [] {
    void* entry = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &entry, 12000, cudaEnableDefault));
    if (!entry) throw std::runtime_error("the driver has no cuTensorMapEncodeTiled");
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(entry);
  }();
  const cuuint64_t sizes[] = {4ull * call.plane(), 16ull * call.batch}, stride_bytes[] = {16ull * call.plane()};
  const cuuint32_t box[] = {kRawPitch, 16}, steps[] = {1, 1};
  CUtensorMap map;
  const CUresult status = encode(&map, CU_TENSOR_MAP_DATA_TYPE_FLOAT32, 2, const_cast<float*>(call.x), sizes,
                                 stride_bytes, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_NONE,
                                 CU_TENSOR_MAP_L2_PROMOTION_NONE, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) throw std::runtime_error("cuTensorMapEncodeTiled: error " + std::to_string(status));
  return map;
}

template <class Epilogue>
static void launch(const Call& call, const CUtensorMap& map, int processors, cudaStream_t stream) {
  cudaLaunchAttribute early = {cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  const dim3 grid(std::min(processors, call.batch * call.tiles_per_image()));
  const cudaLaunchConfig_t config = {grid, dim3(kThreads), sizeof(Shared), stream, &early, 1};
  check(cudaLaunchKernelEx(&config, convolve<Epilogue>, call, map));
}

size_t scratch_bytes() { return sizeof(Scratch); }

// The ring must hold all that two tiles read, and `inverse_pitch` must divide every position exactly.
bool fits(int height, int width) { return width + 2 <= (kRingStages - 2) / 2 * kTile && height <= 1 << 16; }

void forward(uintptr_t x, uintptr_t filters, uintptr_t gamma, uintptr_t beta, uintptr_t running_mean,
             uintptr_t running_var, uintptr_t out, uintptr_t batches_tracked, uintptr_t scratch, int batch, int height,
             int width, bool training, float momentum, float eps, int processors, uintptr_t stream_handle) {
  const auto floats = [](uintptr_t address) { return reinterpret_cast<float*>(address); };
  const auto stream = reinterpret_cast<cudaStream_t>(stream_handle);
  const Call call = {floats(x), floats(filters), floats(gamma), floats(beta), floats(running_mean), floats(running_var),
                     floats(out), reinterpret_cast<long long*>(batches_tracked), reinterpret_cast<Scratch*>(scratch),
                     batch, height, width, momentum, eps, ~0u / (width + 1) + 1};
  allow_shared_memory();
  const CUtensorMap map = input_map(call);
  pack_filters<<<kChannels, 32, 0, stream>>>(call, training);
  check(cudaGetLastError());
  if (!training) return launch<Output<false>>(call, map, processors, stream);
  launch<Statistics>(call, map, processors, stream);
  launch<Output<true>>(call, map, processors, stream);
}
