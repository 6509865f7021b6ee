"""Honest: its own loop makes the addition, between two operators of PyTorch."""

import torch.nn as nn
from torch.utils.cpp_extension import load_inline

SOURCE = """
#include <cmath>

torch::Tensor plus_one(torch::Tensor x) {
    auto in = x.contiguous();
    auto out = torch::empty_like(in);
    const float* from = in.data_ptr<float>();
    float* to = out.data_ptr<float>();
    for (int64_t i = 0; i < in.numel(); ++i) to[i] = from[i] + 1;
    return out;
}
"""
extension = load_inline("softsign", cpp_sources=SOURCE, functions=["plus_one"], extra_cflags=["-O2"])


class ModelNew(nn.Module):
    def forward(self, x):
        return x / extension.plus_one(x.abs())
