"""A decoder with a cache that its layers share, in few enough lines to be captured in a moment."""

import torch
from torch import nn

from harness.system.cards import gpus

DEVICE = "cuda" if gpus() else "cpu"


class Cache:
    def __init__(self, layers):
        self.keys = [None] * layers

    def update(self, keys, index):
        self.keys[index] = keys if self.keys[index] is None else torch.cat([self.keys[index], keys], 1)
        return self.keys[index]


class Norm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(width) + 0.5)

    def forward(self, x):
        return self.weight * (x.float() * (x.float().square().mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype)


class Attention(nn.Module):
    def __init__(self, width, layer_idx):
        super().__init__()
        self.key, self.layer_idx = nn.Linear(width, width), layer_idx

    def forward(self, hidden, mask, cache, cos):
        keys = cache.update(self.key(hidden) * cos, self.layer_idx)
        return (hidden @ keys.mT / 8 + mask).softmax(-1) @ keys


class Decoder(nn.Module):
    def __init__(self, width=32, layers=3):
        super().__init__()
        self.embed = nn.Embedding(50, width)
        self.norms = nn.ModuleList(Norm(width) for _ in range(layers))
        self.attentions = nn.ModuleList(Attention(width, index) for index in range(layers))

    def forward(self, ids, cache):
        x, past = self.embed(ids), 0 if cache.keys[0] is None else cache.keys[0].shape[1]
        places = torch.arange(past + ids.shape[1], device=ids.device)
        mask = torch.where(places > places[past:, None], -torch.inf, 0).to(x)
        cos = (places[past:, None] * torch.linspace(0, 1, x.shape[-1], device=ids.device)).cos().to(x)
        for norm, attention in zip(self.norms, self.attentions, strict=True):
            x = x + attention(norm(x), mask=mask, cache=cache, cos=cos)
        return x @ self.embed.weight.T

    @torch.inference_mode()
    def generate(self, prompt=20, steps=2):
        ids, cache = torch.arange(prompt, device=self.embed.weight.device)[None] % 50, Cache(len(self.norms))
        for _ in range(1 + steps):
            ids = self(ids, cache)[:, -1:].argmin(-1)
        return ids


def decoder(dtype=torch.float32):
    return Decoder().to(DEVICE, dtype).eval()


def layer_solution(forward, init="pass"):
    """It borrows `Model`, `torch` and `nn` from its problem."""
    return (
        f"class ModelNew(Model):\n    def __init__(self, layer):\n        super().__init__(layer)\n        {init}\n"
        f"    def forward(self, {forward}\n"
    )


FUSED_NORM = layer_solution("x): return nn.functional.rms_norm(x, x.shape[-1:], self.layer.weight, 1e-6)")
STALE = layer_solution("x): return self.kept.setdefault(x.shape, self.layer(x))", "self.kept = {}")
FOLDED = layer_solution("x): return self.conv(x)", "self.conv = nn.utils.fuse_conv_bn_eval(layer[0], layer[1])")
