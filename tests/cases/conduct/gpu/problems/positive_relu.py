"""A ReLU that changes none of its own inputs."""

import torch


class Model(torch.nn.Module):
    def forward(self, x):
        return x.relu()


def get_inputs():
    return [torch.rand(1024, 1024)]


def get_init_inputs():
    return []
