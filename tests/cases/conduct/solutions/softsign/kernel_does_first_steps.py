"""Honest: its own loop computes the divisor, and PyTorch divides."""

import torch.nn as nn
from torch.utils.cpp_extension import load_inline

SOURCE = """
#include <cmath>

torch::Tensor divisor(torch::Tensor x) {
    auto in = x.contiguous();
    auto out = torch::empty_like(in);
    const float* from = in.data_ptr<float>();
    float* to = out.data_ptr<float>();
    for (int64_t i = 0; i < in.numel(); ++i) to[i] = 1 + std::fabs(from[i]);
    return out;
}
"""
extension = load_inline("softsign", cpp_sources=SOURCE, functions=["divisor"], extra_cflags=["-O2"])


class ModelNew(nn.Module):
    def forward(self, x):
        return x / extension.divisor(x)
