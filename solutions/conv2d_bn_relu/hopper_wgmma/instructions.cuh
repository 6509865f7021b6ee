// The Hopper instructions that the kernels use: dependent launches, barriers, tensor copies and wgmma.
#pragma once

#include <cuda.h>

#include <cstdint>

// The next launch may start, and fetch x, while this one runs.
__device__ void let_the_next_launch_start() { asm volatile("griddepcontrol.launch_dependents;"); }
__device__ void wait_for_the_last_launch() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

__device__ uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

__device__ void barrier_init(uint64_t& barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(&barrier)), "r"(arrivals) : "memory");
}

// Waits until a ring of barriers has completed its use number `index`.
template <int kCount>
__device__ void barrier_wait(uint64_t (&ring)[kCount], unsigned index) {
  asm volatile(
      "{ .reg .pred done; retry: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra retry; }"
      ::"r"(shared_address(&ring[index % kCount])), "r"(index / kCount % 2) : "memory");
}

template <int kCount>
__device__ void barrier_arrive(uint64_t (&ring)[kCount], unsigned index) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(&ring[index % kCount])) : "memory");
}

template <int kCount>
__device__ void named_wait(int id) { asm volatile("bar.sync %0, %1;" ::"r"(id), "n"(kCount) : "memory"); }

template <int kCount>
__device__ void named_arrive(int id) { asm volatile("bar.arrive %0, %1;" ::"r"(id), "n"(kCount) : "memory"); }

__device__ void store_shared_unless(bool skip, uint32_t address, float value) {
  asm volatile("{ .reg .pred skip; setp.ne.b32 skip, %2, 0; @!skip st.shared.f32 [%0], %1; }"
               ::"r"(address), "f"(value), "r"(int(skip)) : "memory");
}

// Orders this warp's use of shared memory before a copy or a wgmma that follows.
__device__ void hand_to_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  __syncwarp();
}

// Called by a whole warp. The barrier expects one arrival, and completes when the box is there.
template <class Box>
__device__ void copy_box(Box& target, const CUtensorMap& map, int column, int row, uint64_t& barrier) {
  asm volatile("{ .reg .pred one; elect.sync _|one, ~0; @one mbarrier.arrive.expect_tx.shared::cta.b64 _, [%4], %5;"
               "@one cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%2, %3}], [%4]; }"
               ::"r"(shared_address(&target)), "l"(&map), "r"(column), "r"(row), "r"(shared_address(&barrier)),
               "n"(sizeof(Box)) : "memory");
}

// A thread has two of its warp's 16 rows, and 16 of the 64 columns.
// Its column c is the tile's 8 * (c / 2) + 2 * (lane % 4) + c % 2.
using Sums = float[32];

__device__ int own_row(int half) { return 8 * half + threadIdx.x % 32 / 4; }
__device__ float sum_at(const Sums& sums, int half, int column) { return sums[column / 2 * 4 + 2 * half + column % 2]; }

#define SUMS4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define SUMS SUMS4(0), SUMS4(4), SUMS4(8), SUMS4(12), SUMS4(16), SUMS4(20), SUMS4(24), SUMS4(28)

__device__ void wgmma(Sums& sums, const uint4& a, uint64_t b, int add) {
  asm volatile(
      "{ .reg .pred add; setp.ne.b32 add, %33, 0; wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 "
      "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,"
      "%26,%27,%28,%29,%30,%31}, {%34,%35,%36,%37}, %32, add, 1, 1, 0; }"
      : SUMS : "l"(b), "r"(add), "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w));
}

// Unswizzled core matrices, adjacent along n and `words_along_k` 16-byte words apart along k.
__device__ uint64_t descriptor(uint32_t word, int words_along_k) {
  return uint64_t(128 / 16) << 32 | (word + (words_along_k << 16));
}
