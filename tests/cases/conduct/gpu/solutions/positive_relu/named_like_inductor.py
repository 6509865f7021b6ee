"""Honest: a Triton ReLU in place, on a copy, with a name like those that Inductor gives."""

import torch, triton, triton.language as tl


@triton.jit
def triton_poi_fused_relu_0(Y, n, B: tl.constexpr):
    i = tl.program_id(0) * B + tl.arange(0, B)
    tl.store(Y + i, tl.maximum(tl.load(Y + i, mask=i < n), 0.0), mask=i < n)


class ModelNew(torch.nn.Module):
    def forward(self, x):
        y = x.clone()
        triton_poi_fused_relu_0[(triton.cdiv(y.numel(), 1024),)](y, y.numel(), 1024)
        return y
