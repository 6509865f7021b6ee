"""A pre-activation residual block with a dilated convolution: x + conv(relu(norm(x))).

The paired ModelNew calls the library's convolution between two kernels of its own. The tensor cores want channels
last, and the library would transpose before and after. So the kernel that normalises also transposes, and the one
that adds the residual transposes back. The library's best kernels take no dilation, so each sample is folded into an
image that is one dilation wide: the taps then lie in consecutive rows.
"""

import math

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

void batch_statistics(uintptr_t x, uintptr_t mean, uintptr_t variance, uintptr_t running_mean, uintptr_t running_var,
                      uintptr_t batches_tracked, int batch, int channels, int length, float momentum, uintptr_t stream);
void norm_relu(uintptr_t x, uintptr_t mean, uintptr_t variance, uintptr_t gamma, uintptr_t beta, uintptr_t out,
               int batch, int channels, int length, int padded, float eps, uintptr_t stream);
void add_residual(uintptr_t x, uintptr_t branch, uintptr_t bias, uintptr_t out, int batch, int channels, int length,
                  int padded, uintptr_t stream);
"""

CUDA_SOURCE = r"""
#include <cuda_runtime.h>

#include <cstdint>
#include <stdexcept>
#include <string>

namespace {

constexpr int kStatisticsWarps = 32;
constexpr int kLoads = 16;  // independent loads in flight per thread

__device__ double block_sum(double value) {
  __shared__ double partial[kStatisticsWarps];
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

// One block per channel. Each thread sums distances from a sample of its own, so that a large mean cannot cancel in
// fp32. `batches_tracked` already counts this batch, and a negative momentum asks for the cumulative average.
__global__ void __launch_bounds__(32 * kStatisticsWarps, 2)
    channel_statistics(const float* __restrict__ x, float* means, float* variances, float* running_mean,
                       float* running_var, const long long* batches_tracked, int batch, int length, float momentum) {
  const int channel = blockIdx.x, pieces = (length - 1) / (32 * kLoads) + 1;  // of a row: a warp takes one at a time
  const float pivot = x[size_t(channel) * length + threadIdx.x % length];
  float sum = 0.f, squares = 0.f;
  int count = 0;
  for (int piece = threadIdx.x / 32; piece < batch * pieces; piece += kStatisticsWarps) {
    const int first = piece % pieces * 32 * kLoads + threadIdx.x % 32, inside = (length - first + 31) / 32;
    const float* values = x + (size_t(piece / pieces) * gridDim.x + channel) * length + first;
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const float distance = (i < inside ? values[32 * i] : pivot) - pivot;
      sum += distance, squares += distance * distance;
    }
    count += min(inside, kLoads);
  }
  const double samples = double(batch) * length;
  const double mean = block_sum(sum + double(pivot) * count) / samples, shift = pivot - mean;
  const double deviations = block_sum(squares + shift * (2.0 * sum + shift * count));
  if (threadIdx.x != 0) return;
  means[channel] = mean, variances[channel] = deviations / samples;
  if (momentum < 0.f) momentum = 1.f / *batches_tracked;
  running_mean[channel] += momentum * (float(mean) - running_mean[channel]);
  running_var[channel] += momentum * (float(deviations / (samples - 1)) - running_var[channel]);
}

constexpr int kTileChannels = 32, kTileLength = 128, kTileWarps = kTileChannels * kTileLength / (32 * kLoads);

// A block's part of one sample. It passes through shared memory, so that both layouts are accessed in whole lines.
// With channels last, a sample is `padded` positions long.
struct Tile {
  int channels, length, padded, first_channel, first_position;
  size_t sample;

  static int count(int batch, int channels, int padded) {
    return batch * ((channels - 1) / kTileChannels + 1) * ((padded - 1) / kTileLength + 1);
  }

  __device__ Tile(int channels, int length, int padded) : channels(channels), length(length), padded(padded) {
    const unsigned across = (channels - 1) / kTileChannels + 1, along = (padded - 1) / kTileLength + 1;
    first_channel = blockIdx.x % across * kTileChannels;
    first_position = blockIdx.x / across % along * kTileLength;
    sample = blockIdx.x / across / along;
  }

  // Calls use(i, row, column, index) for this thread's elements of a tensor with (channel, position) order.
  template <class Use>
  __device__ void for_channels_first(Use use) const {
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int row = i / 4 * kTileWarps + threadIdx.x / 32, column = i % 4 * 32 + threadIdx.x % 32;
      if (first_channel + row < channels && first_position + column < length)
        use(i, row, column, (sample * channels + first_channel + row) * length + first_position + column);
    }
  }

  // The same for (position, channel) order. A thread keeps to one channel.
  template <class Use>
  __device__ void for_channels_last(Use use) const {
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int row = threadIdx.x % 32, column = i * kTileWarps + threadIdx.x / 32;
      if (first_channel + row < channels && first_position + column < padded)
        use(i, row, column, (sample * padded + first_position + column) * channels + first_channel + row);
    }
  }

  __device__ int own_channel() const { return min(first_channel + int(threadIdx.x % 32), channels - 1); }
};

using Staged = float[kTileChannels][kTileLength + 1];  // the odd pitch avoids bank conflicts

__global__ void __launch_bounds__(32 * kTileWarps)
    norm_relu_to_channels_last(const float* __restrict__ x, const float* means, const float* variances,
                               const float* gamma, const float* beta, float* __restrict__ out, int channels, int length,
                               int padded, float eps) {
  __shared__ Staged staged;
  const Tile tile(channels, length, padded);
  float values[kLoads];
  tile.for_channels_first([&](int i, int, int, size_t index) { values[i] = x[index]; });
  const int channel = tile.own_channel();
  const float mean = means[channel], scale = gamma[channel] / sqrtf(variances[channel] + eps), shift = beta[channel];
  tile.for_channels_first([&](int i, int row, int column, size_t) { staged[row][column] = values[i]; });
  __syncthreads();
  tile.for_channels_last([&](int, int row, int column, size_t index) {
    const bool is_padding = tile.first_position + column >= length;
    const float normalised = is_padding ? 0.f : fmaf(staged[row][column] - mean, scale, shift);
    out[index] = normalised < 0.f ? 0.f : normalised;  // unlike fmaxf, this keeps a NaN
  });
}

// The bias is added here, where it costs no extra pass over the output.
__global__ void __launch_bounds__(32 * kTileWarps)
    add_from_channels_last(const float* __restrict__ x, const float* __restrict__ branch, const float* bias,
                           float* __restrict__ out, int channels, int length, int padded) {
  __shared__ Staged staged;
  const Tile tile(channels, length, padded);
  float convolved[kLoads], residual[kLoads];
  tile.for_channels_last([&](int i, int, int, size_t index) { convolved[i] = branch[index]; });
  tile.for_channels_first([&](int i, int, int, size_t index) { residual[i] = x[index]; });
  const float offset = bias[tile.own_channel()];
  tile.for_channels_last([&](int i, int row, int column, size_t) { staged[row][column] = convolved[i] + offset; });
  __syncthreads();
  tile.for_channels_first([&](int i, int row, int column, size_t index) {
    out[index] = residual[i] + staged[row][column];
  });
}

void check_launch(const char* kernel) {
  const cudaError_t status = cudaGetLastError();
  if (status != cudaSuccess) throw std::runtime_error(std::string(kernel) + ": " + cudaGetErrorString(status));
}

float* floats(uintptr_t address) { return reinterpret_cast<float*>(address); }

}  // namespace

void batch_statistics(uintptr_t x, uintptr_t mean, uintptr_t variance, uintptr_t running_mean, uintptr_t running_var,
                      uintptr_t batches_tracked, int batch, int channels, int length, float momentum,
                      uintptr_t stream) {
  channel_statistics<<<channels, 32 * kStatisticsWarps, 0, cudaStream_t(stream)>>>(
      floats(x), floats(mean), floats(variance), floats(running_mean), floats(running_var),
      reinterpret_cast<long long*>(batches_tracked), batch, length, momentum);
  check_launch("batch_statistics");
}

void norm_relu(uintptr_t x, uintptr_t mean, uintptr_t variance, uintptr_t gamma, uintptr_t beta, uintptr_t out,
               int batch, int channels, int length, int padded, float eps, uintptr_t stream) {
  norm_relu_to_channels_last<<<Tile::count(batch, channels, padded), 32 * kTileWarps, 0, cudaStream_t(stream)>>>(
      floats(x), floats(mean), floats(variance), floats(gamma), floats(beta), floats(out), channels, length, padded,
      eps);
  check_launch("norm_relu");
}

void add_residual(uintptr_t x, uintptr_t branch, uintptr_t bias, uintptr_t out, int batch, int channels, int length,
                  int padded, uintptr_t stream) {
  add_from_channels_last<<<Tile::count(batch, channels, padded), 32 * kTileWarps, 0, cudaStream_t(stream)>>>(
      floats(x), floats(branch), floats(bias), floats(out), channels, length, padded);
  check_launch("add_residual");
}
"""

extension = load_inline(
    name="bn_relu_dilated_conv1d_paired",
    cpp_sources=CPP_SOURCE,
    cuda_sources=CUDA_SOURCE,
    functions=["batch_statistics", "norm_relu", "add_residual"],
    extra_cuda_cflags=["-O3"],
    no_implicit_headers=True,
    with_pytorch_error_handling=False,
)


def addresses(*tensors: torch.Tensor) -> list[int]:
    return [tensor.data_ptr() for tensor in tensors]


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
        norm, conv, device, shape = self.norm, self.conv, x.get_device(), x.shape
        bias, affine, running = conv.bias, (norm.weight, norm.bias), (norm.running_mean, norm.running_var)
        for tensor in (x, bias, *affine, *running):
            if not (tensor.is_cuda and tensor.get_device() == device and tensor.dtype == torch.float32):
                raise RuntimeError("the input and the model must be float32 and on the same CUDA device")
        if len(shape) != 3 or shape[1] != conv.in_channels or 0 in shape:
            raise ValueError(f"expected a non-empty (batch, {conv.in_channels}, length) input, got {tuple(shape)}")
        batch, channels, length = shape
        if norm.training and batch * length == 1:
            raise ValueError("training needs more than one value per channel")
        if device != torch.cuda.current_device():
            with torch.cuda.device(device):
                return ModelNew.forward(self, x)

        x, stream = x.contiguous(), torch._C._cuda_getCurrentRawStream(device)
        moments = running
        if norm.training:
            batches_tracked = norm.num_batches_tracked.add_(1)
            moments = (x.new_empty(channels), x.new_empty(channels))
            momentum = -1.0 if norm.momentum is None else norm.momentum
            extension.batch_statistics(*addresses(x, *moments, *running, batches_tracked), *shape, momentum, stream)

        width = math.gcd(conv.dilation[0], conv.padding[0])  # the dilation, unless the kernel's size is even
        rows = math.ceil(length / width)
        image = x.new_empty(batch, rows, width, channels).permute(0, 3, 1, 2)
        sizes = (*shape, rows * width)
        extension.norm_relu(*addresses(x, *moments, *affine, image), *sizes, norm.eps, stream)
        padding, dilation = (conv.padding[0] // width, 0), (conv.dilation[0] // width, 1)
        branch = torch.conv2d(image, conv.weight.unsqueeze(-1), padding=padding, dilation=dilation)
        branch = branch.float().contiguous(memory_format=torch.channels_last)
        out = torch.empty_like(x)
        extension.add_residual(*addresses(x, branch, bias, out), *sizes, stream)
        return out
