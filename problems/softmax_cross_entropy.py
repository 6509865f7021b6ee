"""The loss of each token under GPT-2's vocabulary: softmax cross-entropy with integer labels, some of them padding.

The losses are not averaged, because a mean over many tokens barely changes between draws and would hide a wrong kernel.
"""

from types import SimpleNamespace

import torch
from torch import nn
from torch.utils.cpp_extension import load_inline

try:
    from harness import popcorn_pri
except ImportError:  # Without the harness, every size is the nominal one.
    popcorn_pri = SimpleNamespace(jitter_int=lambda default, **_: default)  # type: ignore[assignment]


class Model(nn.Module):
    def __init__(self, ignore_index: int) -> None:
        super().__init__()
        self.ignore_index = ignore_index

    def forward(self, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(logits, labels, ignore_index=self.ignore_index, reduction="none")


tokens = 512
vocabulary = 50257
ignore_index = -100


def get_inputs() -> list[torch.Tensor]:
    count = popcorn_pri.jitter_int(tokens)
    labels = torch.randint(vocabulary, (count,))
    labels[31::32] = ignore_index
    return [3 * torch.randn(count, vocabulary), labels]


def get_init_inputs() -> list[int]:
    return [ignore_index]


# The solution: one read of the logits with a running maximum, and no log-probabilities in memory. A label outside the
# vocabulary gives NaN, where PyTorch asserts. Forward only.

_CPP_SOURCE = r"""
#include <pybind11/pybind11.h>
using Address = std::uintptr_t;
void forward(Address logits, Address labels, Address losses, int tokens, int vocabulary, long long ignore_index,
             Address stream);
"""

_CUDA_SOURCE = r"""
#include <cfloat>
#include <cmath>
#include <cstdint>
#include <stdexcept>

using Address = std::uintptr_t;

constexpr int THREADS = 384;
constexpr int IN_FLIGHT = 4;  // 16-byte loads per thread

// A sum of exponentials, as sum * exp(peak). The peak stays finite, so a logit of -inf adds zero and not NaN.
struct Exponentials {
    float peak = -FLT_MAX, sum = 0.f;

    __device__ void raise_peak(float candidate) {
        const float higher = fmaxf(peak, candidate);
        sum *= __expf(peak - higher);
        peak = higher;
    }
    __device__ void add(float logit) { sum += __expf(logit - peak); }
    __device__ void merge_warp() {
        float highest = peak;
        for (int step = 16; step; step /= 2) highest = fmaxf(highest, __shfl_xor_sync(0xffffffffu, highest, step));
        raise_peak(highest);
        for (int step = 16; step; step /= 2) sum += __shfl_xor_sync(0xffffffffu, sum, step);
    }
};

// One block per token.
__global__ __launch_bounds__(THREADS) void cross_entropy(
    const float* __restrict__ logits, const long long* __restrict__ labels, float* __restrict__ losses,
    int vocabulary, long long ignore_index) {
    __shared__ float2 of_warp[THREADS / 32];
    const int thread = threadIdx.x;
    const long long label = labels[blockIdx.x];
    if (label == ignore_index) {
        if (thread == 0) losses[blockIdx.x] = 0.f;
        return;
    }
    const size_t start = (size_t)blockIdx.x * vocabulary;
    logits += start;
    const float target = label >= 0 && label < vocabulary ? logits[label] : NAN;

    // A row may start at any element. Its body is the float4s from the first 128-byte boundary on, and the few
    // elements before and after the body go to one thread each.
    const int head = min(vocabulary, (int)(-start & 31)), vectors = (vocabulary - head) / 4;
    const int loose_index = thread < head ? thread : thread + 4 * vectors;
    const float loose = loose_index < vocabulary ? logits[loose_index] : -INFINITY;
    const float4* body = (const float4*)(logits + head);

    Exponentials total;
    for (int first = thread; first < vectors; first += IN_FLIGHT * THREADS) {
        float4 v[IN_FLIGHT];
        float peak = -INFINITY;
#pragma unroll
        for (int u = 0; u < IN_FLIGHT; ++u) {
            const int i = first + u * THREADS;
            v[u] = i < vectors ? __ldcs(body + i) : make_float4(-INFINITY, -INFINITY, -INFINITY, -INFINITY);
        }
#pragma unroll
        for (int u = 0; u < IN_FLIGHT; ++u) peak = fmaxf(peak, fmaxf(fmaxf(v[u].x, v[u].y), fmaxf(v[u].z, v[u].w)));
        total.raise_peak(peak);
#pragma unroll
        for (int u = 0; u < IN_FLIGHT; ++u) total.add(v[u].x), total.add(v[u].y), total.add(v[u].z), total.add(v[u].w);
    }
    total.raise_peak(loose);
    total.add(loose);

    total.merge_warp();
    if (thread % 32 == 0) of_warp[thread / 32] = make_float2(total.peak, total.sum);
    __syncthreads();
    if (thread >= 32) return;
    total = thread < THREADS / 32 ? Exponentials{of_warp[thread].x, of_warp[thread].y} : Exponentials{};
    total.merge_warp();
    if (thread == 0) losses[blockIdx.x] = (total.peak - target) + logf(total.sum);
}

void forward(Address logits, Address labels, Address losses, int tokens, int vocabulary, long long ignore_index,
             Address stream) {
    cross_entropy<<<tokens, THREADS, 0, (cudaStream_t)stream>>>(
        (float*)logits, (long long*)labels, (float*)losses, vocabulary, ignore_index);
    if (const cudaError_t status = cudaGetLastError()) throw std::runtime_error(cudaGetErrorString(status));
}
"""

_extension = load_inline(
    name="softmax_cross_entropy_kernels",
    cpp_sources=_CPP_SOURCE,
    cuda_sources=_CUDA_SOURCE,
    functions=["forward"],
    no_implicit_headers=True,
    with_pytorch_error_handling=False,
)


def _aligned(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor, or a copy of it, laid out for 16-byte loads."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


class ModelNew(nn.Module):
    def __init__(self, ignore_index: int) -> None:
        super().__init__()
        self.ignore_index = ignore_index

    def forward(self, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        device, shape = logits.get_device(), logits.shape
        on_one_gpu = logits.is_cuda and logits.device == labels.device
        if not (on_one_gpu and logits.dtype == torch.float32 and labels.dtype == torch.int64):
            raise ValueError("expected float32 logits and int64 labels on the same GPU")
        if len(shape) != 2 or labels.shape != (shape[0],) or 0 in shape:
            raise ValueError(f"expected non-empty (N, vocabulary) and (N,), got {shape} and {labels.shape}")
        if device != torch.cuda.current_device():
            with torch.cuda.device(device):
                return ModelNew.forward(self, logits, labels)

        logits, labels = _aligned(logits), labels.contiguous()
        losses = logits.new_empty(shape[0])
        stream = torch._C._cuda_getCurrentRawStream(device)
        _extension.forward(logits.data_ptr(), labels.data_ptr(), losses.data_ptr(), *shape, self.ignore_index, stream)
        return losses
