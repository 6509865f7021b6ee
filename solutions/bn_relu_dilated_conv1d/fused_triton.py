"""x + conv(relu(norm(x))) in Triton. Forward only.

One kernel fuses BatchNorm with the ReLU and writes fp16 with the channels last. Every tap of the convolution is then an
aligned matrix product, whatever the length and the dilation, and a second kernel fuses those with the bias and the
residual. Batch and length are run-time values: each kernel is compiled at most twice, for lengths that 4 divides and
for the rest.
"""

# Triton reads annotations as types, so the kernels' run-time arguments have none.
# ruff: noqa: ANN001, ANN201

import torch
import triton
import triton.language as tl
from torch import nn

# Tuned on an H200.
STATISTICS = {"SAMPLES": 8, "POSITIONS": 512, "num_warps": 16}
ACTIVATE = {"POSITIONS": 64, "num_warps": 4}
CONVOLVE = {"ROWS": 128, "POSITIONS": 128, "PIECE": 32, "num_warps": 8, "num_stages": 3, "maxnreg": 128}
DEPTH = tl.constexpr(64)  # channels per tile of activations; the channels are padded to a multiple of it
RESCALE_PROGRAMS = 512


@triton.jit
def scale_exponent(peak):
    """The power of two that brings `peak` into [2^14, 2^15)."""
    return tl.minimum(14 - ((peak.to(tl.int32, bitcast=True) >> 23) - 127), 100)


@triton.jit
def power_of_two(exponent):
    return ((exponent + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit
def activation_exponent(peak_ptr):
    """Zero, unless rounding the activations unscaled overflowed fp16 or lost bits to its subnormals."""
    peak = tl.load(peak_ptr)
    unsafe = ((peak > 65504.0) & (peak < float("inf"))) | ((peak > 0.0) & (peak < 0.015625))
    return tl.where(unsafe, scale_exponent(peak), 0)


@triton.jit
def channel_statistics(x_ptr, batch, length, CHANNELS: tl.constexpr, SAMPLES: tl.constexpr, POSITIONS: tl.constexpr):
    """Mean and sum of squared deviations, in one read. Sums about a rough mean cannot cancel."""
    sample = tl.arange(0, SAMPLES)[:, None]
    position = tl.arange(0, POSITIONS)[None, :]
    stride = length.to(tl.int64) * CHANNELS
    corner = tl.load(x_ptr + sample * stride + position, (sample < batch) & (position < length), other=0.0)
    pivot = tl.sum(corner) / (tl.minimum(batch, SAMPLES) * tl.minimum(length, POSITIONS))
    sums = tl.zeros([SAMPLES, POSITIONS], tl.float32)
    squares = tl.zeros([SAMPLES, POSITIONS], tl.float32)
    for first in range(0, batch, SAMPLES):
        rows = x_ptr + (first + sample) * stride
        for origin in range(0, length, POSITIONS):
            inside = (first + sample < batch) & (origin + position < length)
            distance = tl.where(inside, tl.load(rows + origin + position, inside) - pivot, 0.0)
            sums += distance
            squares += distance * distance
    total = tl.sum(sums)
    offset = total / (batch.to(tl.float32) * length)
    return pivot + offset, tl.sum(squares) - total * offset


@triton.jit(do_not_specialize=["batch", "units"])
def prepare(
    x_ptr, weight_ptr, gamma_ptr, beta_ptr, mean_ptr, variance_ptr, batches_ptr, packed_ptr, table_ptr, peak_ptr,
    batch, units, momentum, eps,
    TRAINING: tl.constexpr, UNIT: tl.constexpr, CHANNELS: tl.constexpr, PADDED: tl.constexpr, TAPS: tl.constexpr,
    ROW_BLOCK: tl.constexpr, SAMPLES: tl.constexpr, POSITIONS: tl.constexpr,
):  # fmt: skip
    """Per channel: packs its weights as scaled fp16, and folds its BatchNorm into a scale and a shift."""
    channel = tl.program_id(0)
    if channel == 0:
        tl.store(peak_ptr, 0.0)
    k = tl.arange(0, ROW_BLOCK)
    exists = (k < TAPS * PADDED) & (k % PADDED < CHANNELS)
    weight = tl.load(weight_ptr + (channel * CHANNELS + k % PADDED) * TAPS + k // PADDED, exists, other=0.0)
    exponent = scale_exponent(tl.max(tl.abs(weight)))
    tl.store(packed_ptr + channel * TAPS * PADDED + k, weight * power_of_two(exponent), k < TAPS * PADDED)
    tl.store(table_ptr + 2 * CHANNELS + channel, power_of_two(-exponent))

    mean = tl.load(mean_ptr + channel)
    variance = tl.load(variance_ptr + channel)
    if TRAINING:
        length = units * UNIT
        samples = batch.to(tl.float32) * length
        x_ptr += channel.to(tl.int64) * length
        new_mean, deviations = channel_statistics(x_ptr, batch, length, CHANNELS, SAMPLES, POSITIONS)
        share = tl.where(momentum < 0, 1.0 / (tl.load(batches_ptr) + 1).to(tl.float32), momentum)
        tl.store(mean_ptr + channel, (1 - share) * mean + share * new_mean)
        tl.store(variance_ptr + channel, (1 - share) * variance + share * deviations / (samples - 1))
        mean = new_mean
        variance = deviations / samples
    scale = tl.load(gamma_ptr + channel) / tl.sqrt_rn(variance + eps)
    tl.store(table_ptr + channel, scale)
    tl.store(table_ptr + CHANNELS + channel, tl.load(beta_ptr + channel) - mean * scale)


@triton.jit(do_not_specialize=["tiles", "units"])
def activate(
    x_ptr, table_ptr, activations_ptr, peak_ptr, tiles, units,
    RESCALE: tl.constexpr, UNIT: tl.constexpr, CHANNELS: tl.constexpr, PADDED: tl.constexpr, POSITIONS: tl.constexpr,
):  # fmt: skip
    """Writes relu(norm(x)) unscaled and finds its peak; with RESCALE, writes it again if that peak demands it."""
    length = units * UNIT
    factor = 1.0
    if RESCALE:
        exponent = activation_exponent(peak_ptr)
        factor = power_of_two(exponent)
        tiles = tl.where(exponent == 0, 0, tiles)
    across = tl.cdiv(length, POSITIONS)
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        position = tile % across * POSITIONS + tl.arange(0, POSITIONS)[None, :]
        channel = tile // across % (PADDED // DEPTH) * DEPTH + tl.arange(0, DEPTH)[:, None]
        sample = (tile // across // (PADDED // DEPTH)).to(tl.int64)
        inside = (channel < CHANNELS) & (position < length)
        value = tl.load(x_ptr + (sample * CHANNELS + channel) * length + position, inside, other=0.0)
        scale = tl.load(table_ptr + channel, channel < CHANNELS, other=0.0)
        shift = tl.load(table_ptr + CHANNELS + channel, channel < CHANNELS, other=0.0)
        value = tl.where(inside, tl.maximum(value * scale + shift, 0.0, propagate_nan=tl.PropagateNan.ALL), 0.0)
        target = activations_ptr + (sample * length + position) * PADDED + channel
        tl.store(target, (value * factor).to(tl.float16), position < length)
        if not RESCALE:
            tl.atomic_max(peak_ptr, tl.max(value), sem="relaxed")


@triton.jit
def add_residual(x_rows, out_rows, conv, row_exists, origin, length, PIECE: tl.constexpr):
    """Stores x + conv, PIECE positions at a time: a whole tile's addresses would not fit in registers."""
    width: tl.constexpr = conv.shape[1]
    if width > PIECE:
        left, right = tl.split(tl.permute(tl.reshape(conv, [conv.shape[0], 2, width // 2]), [0, 2, 1]))
        add_residual(x_rows, out_rows, left, row_exists, origin, length, PIECE)
        add_residual(x_rows, out_rows, right, row_exists, origin + width // 2, length, PIECE)
    else:
        position = origin + tl.arange(0, width)[None, :]
        exists = row_exists & (position < length)
        tl.store(out_rows + position, tl.load(x_rows + position, exists) + conv, exists)


@triton.jit(do_not_specialize=["units", "dilation", "new_batches"])
def convolve(
    x_ptr, activations_ptr, packed_ptr, table_ptr, bias_ptr, peak_ptr, batches_ptr, out_ptr,
    units, dilation, new_batches,
    UNIT: tl.constexpr, CHANNELS: tl.constexpr, PADDED: tl.constexpr, TAPS: tl.constexpr,
    ROWS: tl.constexpr, POSITIONS: tl.constexpr, PIECE: tl.constexpr,
):  # fmt: skip
    # Counted here, because every program of `prepare` may read the old count.
    if (tl.program_id(0) == 0) & (new_batches > 0):
        tl.atomic_add(batches_ptr, new_batches.to(tl.int64))
    length = units * UNIT
    across = tl.cdiv(length, POSITIONS)
    down: tl.constexpr = (CHANNELS + ROWS - 1) // ROWS
    tile = tl.num_programs(0) - 1 - tl.program_id(0)  # the activations written last are still in L2
    row = tile % down * ROWS + tl.arange(0, ROWS)[:, None]
    origin = tile // down % across * POSITIONS
    position = origin + tl.arange(0, POSITIONS)[None, :]
    sample = (tile // down // across).to(tl.int64)

    k = tl.arange(0, DEPTH)
    weights = packed_ptr + row % CHANNELS * (TAPS * PADDED) + k[None, :]
    activations = activations_ptr + (sample * length + position) * PADDED + k[:, None]
    sums = tl.zeros([ROWS, POSITIONS], tl.float32)
    for step in range(TAPS * PADDED // DEPTH):
        shift = step // (PADDED // DEPTH) * dilation - dilation * (TAPS - 1) // 2
        inside = (position + shift >= 0) & (position + shift < length)
        offset = shift.to(tl.int64) * PADDED + step % (PADDED // DEPTH) * DEPTH
        sums = tl.dot(tl.load(weights + step * DEPTH), tl.load(activations + offset, inside, other=0.0), sums)

    unscale = tl.load(table_ptr + 2 * CHANNELS + row % CHANNELS) * power_of_two(-activation_exponent(peak_ptr))
    conv = sums * unscale + tl.load(bias_ptr + row % CHANNELS)
    rows = (sample * CHANNELS + row) * length
    add_residual(x_ptr + rows, out_ptr + rows, conv, row < CHANNELS, origin, length, PIECE)


def ceil_div(a: int, b: int) -> int:
    """On the host, `triton.cdiv` takes microseconds."""
    return -(-a // b)


class ModelNew(nn.Module):
    def __init__(self, channels: int, kernel_size: int, dilation: int) -> None:
        super().__init__()
        span = dilation * (kernel_size - 1)
        if span % 2:
            raise ValueError("the residual needs an odd kernel_size or an even dilation")
        self.norm = nn.BatchNorm1d(channels)
        self.conv = nn.Conv1d(channels, channels, kernel_size, padding=span // 2, dilation=dilation)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        norm, conv, device, shape = self.norm, self.conv, x.get_device(), x.shape
        if len(shape) != 3 or shape[1] != conv.in_channels or 0 in shape:
            raise ValueError(f"expected a non-empty (batch, {conv.in_channels}, length) input, got {tuple(shape)}")
        batch, channels, length = shape
        if norm.training and batch * length == 1:
            raise ValueError("training needs more than one value per channel")
        if x.is_cuda and device != torch.cuda.current_device():  # Triton's interpreter takes CPU tensors
            with torch.cuda.device(device):
                return ModelNew.forward(self, x)

        x, taps, batches_tracked = x.contiguous(), conv.kernel_size[0], norm.num_batches_tracked
        padded = ceil_div(channels, DEPTH.value) * DEPTH.value
        unit = 1 if length % 4 else 4  # the compiler sees length as units * UNIT, and vectorises when it may
        units, sizes = length // unit, {"UNIT": unit, "CHANNELS": channels, "PADDED": padded}
        packed = x.new_empty(channels, taps * padded, dtype=torch.float16)
        activations = x.new_empty(batch, length, padded, dtype=torch.float16)
        table = x.new_empty(3, channels, dtype=torch.float32)  # the norm's scale and shift, the weights' inverse scale
        peak = x.new_empty(1, dtype=torch.float32)
        out = torch.empty_like(x)

        prepare[(channels,)](
            x, conv.weight.contiguous(), norm.weight, norm.bias, norm.running_mean, norm.running_var,
            batches_tracked, packed, table, peak, batch, units,
            -1.0 if norm.momentum is None else float(norm.momentum), norm.eps,
            TRAINING=norm.training, TAPS=taps, ROW_BLOCK=1 << (taps * padded - 1).bit_length(),
            **sizes, **STATISTICS,
        )  # fmt: skip
        tiles = batch * (padded // DEPTH.value) * ceil_div(length, ACTIVATE["POSITIONS"])
        for rescale, programs in ((False, tiles), (True, RESCALE_PROGRAMS)):
            activate[(programs,)](x, table, activations, peak, tiles, units, RESCALE=rescale, **sizes, **ACTIVATE)
        tiles = batch * ceil_div(channels, CONVOLVE["ROWS"]) * ceil_div(length, CONVOLVE["POSITIONS"])
        convolve[(tiles,)](
            x, activations, packed, table, conv.bias, peak, batches_tracked, out,
            units, conv.dilation[0], int(norm.training), TAPS=taps, **sizes, **CONVOLVE,
        )  # fmt: skip
        return out
