// The convolution for 256 channels and 3 taps on a Hopper card, and its launch.
#pragma once

#include <cuda.h>

#include "tiles.cuh"
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "converter.cuh"
#include "multiplier.cuh"
#endif

namespace hopper {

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
  static thread_local int last_device = -1, processors;
  if (device != last_device) {
    check(cudaFuncSetAttribute(conv_hopper, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Shared)),
          "reserving shared memory");
    check(cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, device), "counting multiprocessors");
    last_device = device;
  }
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
