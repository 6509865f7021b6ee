// What nvcc gives the host half of a .cu file without being asked, for when g++ compiles that half.

#include <cuda_runtime.h>
#include <math.h>
#include <stdlib.h>

// These concern only the device half.
#undef __launch_bounds__
#undef __cluster_dims__
#undef __maxnreg__
#undef __grid_constant__
#define __launch_bounds__(...)
#define __cluster_dims__(...)
#define __maxnreg__(...)
#define __grid_constant__

// nvcc turns `kernel<<<...>>>(arguments)` into this call followed by `kernel(arguments)`.
extern "C" unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block = 1, size_t shared_bytes = 0,
                                                struct CUstream_st* stream = 0);

// cuda_runtime.h shows these only to nvcc.
template <class T> static inline cudaError_t cudaFuncSetAttribute(T* kernel, cudaFuncAttribute attribute, int value) {
  return ::cudaFuncSetAttribute((const void*)kernel, attribute, value);
}
template <class T> static inline cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, T* kernel) {
  return ::cudaFuncGetAttributes(attributes, (const void*)kernel);
}
template <class T> static inline cudaError_t cudaFuncSetCacheConfig(T* kernel, cudaFuncCache config) {
  return ::cudaFuncSetCacheConfig((const void*)kernel, config);
}

// The overloads of crt/math_functions.hpp, and no others: a call that is ambiguous there must be ambiguous here.
#define HARNESS_MIN_MAX(R, A, B, least, greatest)                           \
  static inline R min(const A a, const B b) { R x = a, y = b; return least; } \
  static inline R max(const A a, const B b) { R x = a, y = b; return greatest; }
#define HARNESS_INTEGERS(T)                                                  \
  HARNESS_MIN_MAX(T, T, T, x < y ? x : y, x > y ? x : y)                       \
  HARNESS_MIN_MAX(unsigned T, unsigned T, unsigned T, x < y ? x : y, x > y ? x : y) \
  HARNESS_MIN_MAX(unsigned T, T, unsigned T, x < y ? x : y, x > y ? x : y)     \
  HARNESS_MIN_MAX(unsigned T, unsigned T, T, x < y ? x : y, x > y ? x : y)
HARNESS_INTEGERS(int)
HARNESS_INTEGERS(long)
HARNESS_INTEGERS(long long)
HARNESS_MIN_MAX(float, float, float, fminf(x, y), fmaxf(x, y))
HARNESS_MIN_MAX(double, double, double, fmin(x, y), fmax(x, y))
HARNESS_MIN_MAX(double, float, double, fmin(x, y), fmax(x, y))
HARNESS_MIN_MAX(double, double, float, fmin(x, y), fmax(x, y))
#define rsqrtf(x) (static_cast<float>(1.0 / sqrt(static_cast<double>(static_cast<float>(x)))))
