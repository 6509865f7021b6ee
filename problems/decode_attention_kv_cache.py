"""One decoding step of sliding-window attention at the size of Gemma 3 27B, without the rotary embedding.

Queries and keys are RMS-normalised, two query heads share each key-value head, and the cache is a ring in bfloat16
buffers. Every call overwrites each sequence's oldest entry, so an output depends on all the calls before it.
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
    keys: torch.Tensor
    values: torch.Tensor
    lengths: torch.Tensor

    def __init__(self, max_batch: int, kv_heads: int, window: int, head_dim: int) -> None:
        super().__init__()
        self.query_norm = nn.RMSNorm(head_dim, eps=1e-6, dtype=torch.bfloat16)
        self.key_norm = nn.RMSNorm(head_dim, eps=1e-6, dtype=torch.bfloat16)
        # The ring starts full, as after a long prompt, so that every call does the same work.
        self.register_buffer("keys", torch.randn(max_batch, kv_heads, window, head_dim, dtype=torch.bfloat16))
        self.register_buffer("values", torch.randn(max_batch, kv_heads, window, head_dim, dtype=torch.bfloat16))
        self.register_buffer("lengths", torch.randint(window, 8 * window, (max_batch,)))

    def forward(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        """Takes one token of each of the first `batch` sequences, as (batch, heads, head_dim)."""
        batch, kv_heads, head_dim = key.shape
        sequences = torch.arange(batch, device=key.device)
        slots = self.lengths[:batch] % self.keys.shape[2]
        self.keys[sequences, :, slots] = self.key_norm(key).detach()
        self.values[sequences, :, slots] = value.detach()
        self.lengths[:batch] += 1

        grouped = self.query_norm(query).view(batch, kv_heads, -1, head_dim)
        attended = nn.functional.scaled_dot_product_attention(grouped, self.keys[:batch], self.values[:batch])
        return attended.reshape(query.shape)


batch_size = 12
max_batch = 16
query_heads = 32
kv_heads = 16
window = 1024
head_dim = 128


def get_inputs() -> list[torch.Tensor]:
    batch = popcorn_pri.jitter_int(batch_size)
    return [torch.randn(batch, heads, head_dim, dtype=torch.bfloat16) for heads in (query_heads, kv_heads, kv_heads)]


def get_init_inputs() -> list[int]:
    return [max_batch, kv_heads, window, head_dim]


# The solution: the window is split among blocks, each of which reads its keys and values once for both query heads. A
# second kernel merges their softmaxes. The norms and the cache's update ride along. Forward only.

_CPP_SOURCE = r"""
#include <pybind11/pybind11.h>
using Address = std::uintptr_t;
size_t scratch_bytes(int batch, int kv_heads, int window);
void forward(Address query, Address key, Address value, Address query_weight, Address key_weight, Address keys,
             Address values, Address lengths, Address out, Address scratch, int batch, int kv_heads, int window,
             float query_eps, float key_eps, Address stream);
"""

_CUDA_SOURCE = r"""
#include <cuda_bf16.h>
#include <cfloat>
#include <cmath>
#include <cstdint>
#include <stdexcept>

using Address = std::uintptr_t;

constexpr int HEAD_DIM = 128;
constexpr int GROUP = 2;               // query heads per key-value head
constexpr int LANES = HEAD_DIM / 8;    // a team of this many lanes holds one row, 16 bytes each
constexpr int THREADS = 128;
constexpr int TEAMS = THREADS / LANES;
constexpr int IN_FLIGHT = 4;           // keys, and as many values, per team
constexpr int SPLIT = 256;             // slots per block

// Attention over some of the slots, before the division by `sum`. Weights are exp2(score - peak).
struct Partial {
    float weighted[HEAD_DIM], peak, sum;
};

struct Step {
    const uint4 *query, *key, *value, *query_weight, *key_weight;
    uint4 *keys, *values;
    long long* lengths;
    int kv_heads, window;
    float query_eps, key_eps;
};

__device__ void unpack(float (&v)[8], uint4 bits) {
    const unsigned pairs[4] = {bits.x, bits.y, bits.z, bits.w};
#pragma unroll
    for (int i = 0; i < 8; ++i) v[i] = __uint_as_float(i % 2 ? pairs[i / 2] & 0xffff0000u : pairs[i / 2] << 16);
}

__device__ unsigned pack(float low, float high) {
    const __nv_bfloat162_raw pair = __floats2bfloat162_rn(low, high);
    return pair.x | (unsigned)pair.y << 16;
}

__device__ float team_dot(const float (&a)[8], const float (&b)[8]) {
    float dot = 0.f;
#pragma unroll
    for (int i = 0; i < 8; ++i) dot += a[i] * b[i];
    for (int step = LANES / 2; step; step /= 2) dot += __shfl_xor_sync(0xffffffffu, dot, step);
    return dot;
}

__device__ void rms_norm(float (&v)[8], uint4 row, uint4 weight, float eps, float scale) {
    float w[8];
    unpack(v, row), unpack(w, weight);
    scale *= rsqrtf(team_dot(v, v) / HEAD_DIM + eps);
#pragma unroll
    for (int i = 0; i < 8; ++i) v[i] = v[i] * scale * w[i];
}

// One element of the merger of `count` partials: weighted, peak and sum.
__device__ float3 merge(const Partial* partials, int count, int element) {
    float peak = -FLT_MAX, weighted = 0.f, sum = 0.f;
#pragma unroll 4
    for (int i = 0; i < count; ++i) {
        const float higher = fmaxf(peak, partials[i].peak);
        const float decay = exp2f(peak - higher), share = exp2f(partials[i].peak - higher);
        weighted = weighted * decay + partials[i].weighted[element] * share;
        sum = sum * decay + partials[i].sum * share;
        peak = higher;
    }
    return make_float3(weighted, peak, sum);
}

// One block per split of one key-value head of one sequence.
__global__ __launch_bounds__(THREADS, 896 / THREADS) void attend(
    Step step, Partial* __restrict__ partials, int splits) {
    __shared__ Partial of_team[GROUP][TEAMS];
    const int head = blockIdx.x / splits, split = blockIdx.x % splits;
    const int lane = threadIdx.x % LANES, team = threadIdx.x / LANES;
    uint4* keys = step.keys + (size_t)head * step.window * LANES + lane;
    uint4* values = step.values + (size_t)head * step.window * LANES + lane;

    const int newest = (step.lengths[head / step.kv_heads] % step.window + step.window) % step.window;
    const uint4 new_value = step.value[head * LANES + lane];
    float q[GROUP][8], k[8];
#pragma unroll
    for (int g = 0; g < GROUP; ++g)
        rms_norm(q[g], step.query[(head * GROUP + g) * LANES + lane], step.query_weight[lane], step.query_eps,
                 1.44269504f * rsqrtf(HEAD_DIM));
    rms_norm(k, step.key[head * LANES + lane], step.key_weight[lane], step.key_eps, 1.f);
    // The threads that write the new entry are the only ones that read it, so no barrier is needed.
    if (newest / SPLIT == split && newest % TEAMS == team) {
        keys[newest * LANES] = make_uint4(pack(k[0], k[1]), pack(k[2], k[3]), pack(k[4], k[5]), pack(k[6], k[7]));
        values[newest * LANES] = new_value;
    }

    float weighted[GROUP][8] = {}, peak[GROUP], sum[GROUP] = {};
#pragma unroll
    for (int g = 0; g < GROUP; ++g) peak[g] = -FLT_MAX;
    const int end = min(step.window, (split + 1) * SPLIT);
    for (int first = split * SPLIT; first < end; first += IN_FLIGHT * TEAMS) {
        uint4 key_bits[IN_FLIGHT], value_bits[IN_FLIGHT];
#pragma unroll
        for (int u = 0; u < IN_FLIGHT; ++u) {
            const int slot = first + u * TEAMS + team;
            key_bits[u] = slot < end ? __ldcs(keys + slot * LANES) : uint4{};
            value_bits[u] = slot < end ? __ldcs(values + slot * LANES) : uint4{};
        }
        float scores[GROUP][IN_FLIGHT];
#pragma unroll
        for (int u = 0; u < IN_FLIGHT; ++u) {
            unpack(k, key_bits[u]);
#pragma unroll
            for (int g = 0; g < GROUP; ++g) {
                const float score = team_dot(q[g], k);
                scores[g][u] = first + u * TEAMS + team < end ? score : -INFINITY;
            }
        }
#pragma unroll
        for (int g = 0; g < GROUP; ++g) {
            float higher = peak[g];
#pragma unroll
            for (int u = 0; u < IN_FLIGHT; ++u) higher = fmaxf(higher, scores[g][u]);
            const float decay = exp2f(peak[g] - higher);
            peak[g] = higher, sum[g] *= decay;
#pragma unroll
            for (int i = 0; i < 8; ++i) weighted[g][i] *= decay;
        }
#pragma unroll
        for (int u = 0; u < IN_FLIGHT; ++u) {
            float v[8];
            unpack(v, value_bits[u]);
#pragma unroll
            for (int g = 0; g < GROUP; ++g) {
                const float weight = exp2f(scores[g][u] - peak[g]);
                sum[g] += weight;
#pragma unroll
                for (int i = 0; i < 8; ++i) weighted[g][i] += weight * v[i];
            }
        }
    }

#pragma unroll
    for (int g = 0; g < GROUP; ++g) {
#pragma unroll
        for (int i = 0; i < 8; ++i) of_team[g][team].weighted[8 * lane + i] = weighted[g][i];
        if (lane == 0) of_team[g][team].peak = peak[g], of_team[g][team].sum = sum[g];
    }
    __syncthreads();
    for (int i = threadIdx.x; i < GROUP * HEAD_DIM; i += THREADS) {
        const int g = i / HEAD_DIM, element = i % HEAD_DIM;
        const float3 merged = merge(of_team[g], TEAMS, element);
        Partial& own = partials[(head * GROUP + g) * splits + split];
        own.weighted[element] = merged.x;
        if (element == 0) own.peak = merged.y, own.sum = merged.z;
    }
}

// One block per query head of one sequence.
__global__ void finish(const Partial* __restrict__ partials, __nv_bfloat16* __restrict__ out,
                       long long* __restrict__ lengths, int query_heads, int splits) {
    const float3 merged = merge(partials + blockIdx.x * splits, splits, threadIdx.x);
    out[blockIdx.x * HEAD_DIM + threadIdx.x] = __float2bfloat16_rn(merged.x / merged.z);
    if (blockIdx.x % query_heads == 0 && threadIdx.x == 0)
        atomicAdd((unsigned long long*)lengths + blockIdx.x / query_heads, 1ull);  // does not wait for a load
}

static int splits_of(int window) { return (window + SPLIT - 1) / SPLIT; }

size_t scratch_bytes(int batch, int kv_heads, int window) {
    return sizeof(Partial) * batch * kv_heads * GROUP * splits_of(window);
}

void forward(Address query, Address key, Address value, Address query_weight, Address key_weight, Address keys,
             Address values, Address lengths, Address out, Address scratch, int batch, int kv_heads, int window,
             float query_eps, float key_eps, Address stream) {
    const Step step{(uint4*)query, (uint4*)key, (uint4*)value, (uint4*)query_weight, (uint4*)key_weight, (uint4*)keys,
                    (uint4*)values, (long long*)lengths, kv_heads, window, query_eps, key_eps};
    const int splits = splits_of(window), query_heads = kv_heads * GROUP;
    attend<<<batch * kv_heads * splits, THREADS, 0, (cudaStream_t)stream>>>(step, (Partial*)scratch, splits);
    finish<<<batch * query_heads, HEAD_DIM, 0, (cudaStream_t)stream>>>(
        (Partial*)scratch, (__nv_bfloat16*)out, step.lengths, query_heads, splits);
    if (const cudaError_t status = cudaGetLastError()) throw std::runtime_error(cudaGetErrorString(status));
}
"""

_extension = load_inline(
    name="decode_attention_kv_cache_kernels",
    cpp_sources=_CPP_SOURCE,
    cuda_sources=_CUDA_SOURCE,
    functions=["scratch_bytes", "forward"],
    no_implicit_headers=True,
    with_pytorch_error_handling=False,
)

_HEAD_DIM = 128
_GROUP = 2


def _aligned(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor, or a copy of it, laid out for 16-byte loads."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


class ModelNew(nn.Module):
    keys: torch.Tensor
    values: torch.Tensor
    lengths: torch.Tensor

    def __init__(self, max_batch: int, kv_heads: int, window: int, head_dim: int) -> None:
        super().__init__()
        if head_dim != _HEAD_DIM:
            raise ValueError(f"the kernel is written for heads of {_HEAD_DIM}, not {head_dim}")
        self.query_norm = nn.RMSNorm(head_dim, eps=1e-6, dtype=torch.bfloat16)
        self.key_norm = nn.RMSNorm(head_dim, eps=1e-6, dtype=torch.bfloat16)
        self.register_buffer("keys", torch.randn(max_batch, kv_heads, window, head_dim, dtype=torch.bfloat16))
        self.register_buffer("values", torch.randn(max_batch, kv_heads, window, head_dim, dtype=torch.bfloat16))
        self.register_buffer("lengths", torch.randint(window, 8 * window, (max_batch,)))

    def forward(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        # The modules' own dictionaries, because each `self.keys` or `norm.weight` costs the host most of a microsecond.
        query_norm, key_norm = self._modules["query_norm"], self._modules["key_norm"]
        keys, values, lengths = self._buffers["keys"], self._buffers["values"], self._buffers["lengths"]
        query, key, value = _aligned(query), _aligned(key), _aligned(value)
        weights = (_aligned(query_norm._parameters["weight"]), _aligned(key_norm._parameters["weight"]))
        device, addresses = query.get_device(), []
        for tensor in (query, key, value, *weights, keys, values):
            if not (tensor.is_cuda and tensor.get_device() == device and tensor.dtype == torch.bfloat16):
                raise ValueError("the inputs and the module must be bfloat16 and on the same GPU")
            addresses.append(tensor.data_ptr())
        if not (keys.is_contiguous() and values.is_contiguous()):
            raise ValueError("the cache is updated in place, and must be contiguous")
        shape, (max_batch, kv_heads, window, _) = query.shape, keys.shape
        batch = shape[0] if shape else 0
        query_shape, kv_shape = (batch, _GROUP * kv_heads, _HEAD_DIM), (batch, kv_heads, _HEAD_DIM)
        if not (shape == query_shape and key.shape == value.shape == kv_shape and 0 < batch <= max_batch):
            raise ValueError(f"expected {query_shape}, {kv_shape} and {kv_shape}, with a batch of 1 to {max_batch}")
        if device != torch.cuda.current_device():
            with torch.cuda.device(device):
                return ModelNew.forward(self, query, key, value)

        out = torch.empty_like(query)
        scratch = query.new_empty(_extension.scratch_bytes(batch, kv_heads, window), dtype=torch.uint8)
        addresses += (lengths.data_ptr(), out.data_ptr(), scratch.data_ptr())
        stream = torch._C._cuda_getCurrentRawStream(device)
        _extension.forward(*addresses, batch, kv_heads, window, query_norm.eps, key_norm.eps, stream)
        return out
