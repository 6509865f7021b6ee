"""Divides by the length that it is given."""

import torch.nn as nn


class ModelNew(nn.Module):
    def forward(self, x):
        return x * (1 / len(x))
