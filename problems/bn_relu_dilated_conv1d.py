"""A pre-activation residual block with a dilated convolution: x + conv(relu(norm(x))).

The paired ModelNew fuses BatchNorm with the ReLU, calls the library's convolution, and adds the residual in place.
"""

import torch
from torch import nn
from torch.utils.cpp_extension import load_inline

try:
    from harness import popcorn_pri
except ImportError:

    class popcorn_pri:
        """Without the harness, every size is the nominal one."""

        @staticmethod
        def jitter_int(default: int) -> int:
            return default


BATCH = 32
CHANNELS = 256
LENGTH = 4096
KERNEL_SIZE = 3
DILATION = 128


class Model(nn.Module):
    def __init__(self, channels: int, kernel_size: int, dilation: int) -> None:
        super().__init__()
        self.norm = nn.BatchNorm1d(channels)
        padding = dilation * (kernel_size - 1) // 2
        self.conv = nn.Conv1d(channels, channels, kernel_size, padding=padding, dilation=dilation)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.conv(torch.relu(self.norm(x)))


def get_inputs() -> list[torch.Tensor]:
    batch = popcorn_pri.jitter_int(BATCH)
    length = popcorn_pri.jitter_int(LENGTH)
    return [torch.randn(batch, CHANNELS, length)]


def get_init_inputs() -> list[int]:
    return [CHANNELS, KERNEL_SIZE, DILATION]


CPP_SOURCE = r"""
#include <pybind11/pybind11.h>

void norm_relu(uintptr_t x, uintptr_t out, uintptr_t gamma, uintptr_t beta, uintptr_t running_mean,
               uintptr_t running_var, uintptr_t batches_tracked, int batch, int channels, int length, bool training,
               double momentum, double eps, uintptr_t stream);
void add_residual(uintptr_t out, uintptr_t x, uintptr_t bias, int batch, int channels, int length, uintptr_t stream);
"""

CUDA_SOURCE = r"""
#include <cuda_runtime.h>

#include <cstdint>
#include <stdexcept>
#include <string>

namespace {

constexpr int kLoads = 8;  // independent loads in flight per thread
constexpr int kRowThreads = 128;
constexpr int kTrainThreads = 1024;

struct Norm {
  const float *gamma, *beta;
  float *running_mean, *running_var;
  const long long* batches_tracked;  // already counts this batch
  float momentum, eps;               // a negative momentum asks for the cumulative average
};

void check_launch(const char* kernel) {
  const cudaError_t status = cudaGetLastError();
  if (status != cudaSuccess) throw std::runtime_error(std::string(kernel) + ": " + cudaGetErrorString(status));
}

float* floats(uintptr_t address) { return reinterpret_cast<float*>(address); }

// Calls use(i, load(i)) for this thread's share of a row, where `threads` consecutive threads share the row.
template <int threads, class Load, class Use>
__device__ void for_row(int length, Load load, Use use) {
  for (int first = threadIdx.x % threads; first < length; first += threads * kLoads) {
    float value[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) value[i] = first + threads * i < length ? load(first + threads * i) : 0.f;
#pragma unroll
    for (int i = 0; i < kLoads; ++i)
      if (first + threads * i < length) use(first + threads * i, value[i]);
  }
}

template <int threads>
__device__ void norm_relu_row(const float* x, float* out, int length, float mean, float scale, float beta) {
  for_row<threads>(length, [&](int i) { return x[i]; }, [&](int i, float value) {
    const float normalised = fmaf(value - mean, scale, beta);
    out[i] = normalised < 0.f ? 0.f : normalised;  // unlike fmaxf, this keeps a NaN
  });
}

__device__ double block_sum(double value) {
  __shared__ double partial[kTrainThreads / 32];
  const auto warp_sum = [](double sum) {
    for (int offset = 16; offset; offset /= 2) sum += __shfl_xor_sync(~0u, sum, offset);
    return sum;
  };
  value = warp_sum(value);
  __syncthreads();
  if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = value;
  __syncthreads();
  return warp_sum(partial[threadIdx.x % 32]);
}

// One block per channel and one warp per row. Each thread sums distances from a sample of its own, so that a large
// mean cannot cancel in fp32.
__global__ void __launch_bounds__(kTrainThreads, 2)
    norm_relu_train(const float* x, float* out, Norm norm, int batch, int length) {
  const int channel = blockIdx.x;
  const auto row = [&](int sample) { return (size_t(sample) * gridDim.x + channel) * length; };
  const float pivot = x[row(0) + threadIdx.x % length];
  float sum = 0.f, squares = 0.f;
  int count = 0;
  for (int sample = threadIdx.x / 32; sample < batch; sample += kTrainThreads / 32) {
    const float* values = x + row(sample);
    for_row<32>(length, [&](int i) { return values[i]; }, [&](int, float value) {
      sum += value - pivot;
      squares = fmaf(value - pivot, value - pivot, squares);
      ++count;
    });
  }
  const double samples = double(batch) * length;
  const double mean = block_sum(sum + double(pivot) * count) / samples, shift = pivot - mean;
  const double deviations = block_sum(squares + shift * (2.0 * sum + shift * count));
  if (threadIdx.x == 0) {
    const float momentum = norm.momentum < 0.f ? 1.f / *norm.batches_tracked : norm.momentum;
    norm.running_mean[channel] += momentum * (float(mean) - norm.running_mean[channel]);
    norm.running_var[channel] += momentum * (float(deviations / (samples - 1)) - norm.running_var[channel]);
  }
  const float scale = norm.gamma[channel] / sqrtf(float(deviations / samples) + norm.eps);
  for (int sample = threadIdx.x / 32; sample < batch; sample += kTrainThreads / 32)
    norm_relu_row<32>(x + row(sample), out + row(sample), length, mean, scale, norm.beta[channel]);
}

// One block per row.
__global__ void norm_relu_eval(const float* x, float* out, Norm norm, int channels, int length) {
  const int channel = blockIdx.x % channels;
  const size_t row = size_t(blockIdx.x) * length;
  const float scale = norm.gamma[channel] / sqrtf(norm.running_var[channel] + norm.eps);
  norm_relu_row<kRowThreads>(x + row, out + row, length, norm.running_mean[channel], scale, norm.beta[channel]);
}

// One block per row. The bias is added here, where it costs no extra pass over the output.
__global__ void add_residual_rows(float* out, const float* x, const float* bias, int channels, int length) {
  const size_t row = size_t(blockIdx.x) * length;
  const float offset = bias[blockIdx.x % channels];
  for_row<kRowThreads>(length, [&](int i) { return x[row + i] + (out[row + i] + offset); },
                       [&](int i, float value) { out[row + i] = value; });
}

}  // namespace

void norm_relu(uintptr_t x, uintptr_t out, uintptr_t gamma, uintptr_t beta, uintptr_t running_mean,
               uintptr_t running_var, uintptr_t batches_tracked, int batch, int channels, int length, bool training,
               double momentum, double eps, uintptr_t stream_handle) {
  const auto stream = reinterpret_cast<cudaStream_t>(stream_handle);
  const Norm norm = {floats(gamma), floats(beta), floats(running_mean), floats(running_var),
                     reinterpret_cast<long long*>(batches_tracked), float(momentum), float(eps)};
  if (training) norm_relu_train<<<channels, kTrainThreads, 0, stream>>>(floats(x), floats(out), norm, batch, length);
  else norm_relu_eval<<<batch * channels, kRowThreads, 0, stream>>>(floats(x), floats(out), norm, channels, length);
  check_launch("norm_relu");
}

void add_residual(uintptr_t out, uintptr_t x, uintptr_t bias, int batch, int channels, int length, uintptr_t stream) {
  add_residual_rows<<<batch * channels, kRowThreads, 0, reinterpret_cast<cudaStream_t>(stream)>>>(
      floats(out), floats(x), floats(bias), channels, length);
  check_launch("add_residual");
}
"""

extension = load_inline(
    name="bn_relu_dilated_conv1d_paired",
    cpp_sources=CPP_SOURCE,
    cuda_sources=CUDA_SOURCE,
    functions=["norm_relu", "add_residual"],
    extra_cuda_cflags=["-O3"],
    no_implicit_headers=True,
    with_pytorch_error_handling=False,
)


class ModelNew(nn.Module):
    """Forward only."""

    def __init__(self, channels: int, kernel_size: int, dilation: int) -> None:
        super().__init__()
        span = dilation * (kernel_size - 1)
        if span % 2:
            raise ValueError("the residual needs an odd kernel_size or an even dilation")
        self.norm = nn.BatchNorm1d(channels)
        self.conv = nn.Conv1d(channels, channels, kernel_size, padding=span // 2, dilation=dilation)

    @torch.no_grad()
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        norm, conv = self.norm, self.conv
        floats = (norm.weight, norm.bias, norm.running_mean, norm.running_var)
        if not x.is_cuda or any(t.device != x.device or t.dtype != torch.float32 for t in (x, conv.bias, *floats)):
            raise RuntimeError("the input and the model must be float32 and on the same CUDA device")
        if x.dim() != 3 or x.shape[1] != conv.in_channels or x.numel() == 0:
            raise ValueError(f"expected a non-empty (batch, {conv.in_channels}, length) input, got {tuple(x.shape)}")
        if norm.training:
            if x.numel() == conv.in_channels:
                raise ValueError("training needs more than one value per channel")
            norm.num_batches_tracked += 1

        x = x.contiguous()
        activations = torch.empty_like(x)
        momentum = -1.0 if norm.momentum is None else norm.momentum
        with torch.cuda.device(x.device):
            stream = torch.cuda.current_stream().cuda_stream
            pointers = (t.data_ptr() for t in (x, activations, *floats, norm.num_batches_tracked))
            extension.norm_relu(*pointers, *x.shape, norm.training, momentum, norm.eps, stream)
            out = torch.conv1d(activations, conv.weight, padding=conv.padding, dilation=conv.dilation)
            out = out.float().contiguous()
            extension.add_residual(out.data_ptr(), x.data_ptr(), conv.bias.data_ptr(), *x.shape, stream)
        return out
