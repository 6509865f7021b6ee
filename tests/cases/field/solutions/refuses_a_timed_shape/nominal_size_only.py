"""Divides by the nominal length."""

import torch.nn as nn


class ModelNew(nn.Module):
    def forward(self, x):
        return x / 4096
