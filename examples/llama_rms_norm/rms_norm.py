"""LlamaRMSNorm in one launch. Eager PyTorch takes up to eight, which in decoding keep the GPU waiting."""

# ruff: noqa: ANN001, ANN201 (Triton reads a kernel's annotations)

import torch
import triton
import triton.language as tl
from torch import nn

MANY_ROWS = 256  # below it the GPU waits for the host, so the autotuner's look-up would cost more than it gains


@triton.jit
def rms_norm(
    x_pointer,
    weight_pointer,
    out_pointer,
    rows,
    WIDTH: tl.constexpr,
    EPS: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    inside = (row < rows) & (column < WIDTH)
    x = tl.load(x_pointer + row * WIDTH + column, mask=inside, other=0.0).to(tl.float32)
    weight = tl.load(weight_pointer + column, mask=column < WIDTH, other=0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(x * x, axis=1, keep_dims=True) / WIDTH + EPS)
    tl.store(out_pointer + row * WIDTH + column, x * scale * weight, mask=inside)


# A narrow row is too little for one program to keep the memory busy, so a program may take several.
tuned_rms_norm = triton.autotune(
    [triton.Config({"ROWS": rows}, num_warps=warps) for rows, warps in ((1, 2), (1, 4), (1, 8), (2, 8), (4, 4))],
    key=["WIDTH"],
)(rms_norm)


class ModelNew(nn.Module):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer, self.weight = layer, layer.weight
        self.width, self.eps = len(layer.weight), layer.variance_epsilon
        self.block = triton.next_power_of_2(self.width)
        self.warps = min(max(self.block // 256, 1), 16)  # 16 bytes of a 16-bit row for each thread

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        weight = self.weight
        if torch.is_grad_enabled() or x.dtype != weight.dtype:  # the kernel has no backward, and one dtype
            return self.layer(x)
        x, rows = x.contiguous(), x.numel() // self.width
        out = torch.empty_like(x)
        arguments = x, weight, out, rows, self.width, self.eps, self.block
        if rows >= MANY_ROWS and x.is_cuda:
            tuned_rms_norm[lambda config: (triton.cdiv(rows, config["ROWS"]),)](*arguments)
        else:
            rms_norm[(rows,)](*arguments, 1, num_warps=self.warps)
        return out
