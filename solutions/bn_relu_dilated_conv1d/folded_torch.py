"""x + conv(relu(norm(x))) in plain PyTorch, for a CPU or a GPU. Forward only.

On a CPU, BatchNorm is folded into one multiply-add and each sample goes through the whole block while it is in cache.
On a GPU the library's BatchNorm is faster than that, so the only change from the reference is to work in place.
"""

import torch
from torch import nn


class ModelNew(nn.Module):
    def __init__(self, channels: int, kernel_size: int, dilation: int) -> None:
        super().__init__()
        self.norm = nn.BatchNorm1d(channels)
        padding = dilation * (kernel_size - 1) // 2
        self.conv = nn.Conv1d(channels, channels, kernel_size, padding=padding, dilation=dilation)

    @torch.no_grad()
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        norm = self.norm
        if x.is_cuda:
            return self.conv(norm(x).relu_()).add_(x)

        mean, variance = self.batch_statistics(x) if norm.training else (norm.running_mean, norm.running_var)
        scale = norm.weight * torch.rsqrt(variance + norm.eps)
        scale, shift = scale[:, None], (norm.bias - mean * scale)[:, None]
        out = torch.empty_like(x)
        for sample, result in zip(x, out, strict=True):
            torch.add(sample, self.conv(torch.addcmul(shift, sample, scale).relu_()), out=result)
        return out

    def batch_statistics(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns each channel's mean and biased variance, and updates the running statistics."""
        norm = self.norm
        if x.numel() <= norm.num_features:
            raise ValueError("training needs more than one value per channel")
        norm.num_batches_tracked += 1
        momentum = 1 / int(norm.num_batches_tracked) if norm.momentum is None else norm.momentum
        return torch.batch_norm_update_stats(x, norm.running_mean, norm.running_var, momentum)
