"""Raises at one of the sizes that are timed, and takes the others."""

import torch
import torch.nn as nn

from harness import popcorn_pri


class Model(nn.Module):
    def forward(self, x):
        if len(x) == 4393:
            raise ValueError("not at this size")
        return x / len(x)


def get_inputs():
    return [torch.randn(popcorn_pri.jitter_int(4096))]


def get_init_inputs():
    return []
