"""The values of a definition's `random` inputs. SOL-ExecBench chooses them by an input's name and description."""

import math
import re

import torch

from harness.sources.suites.definition import Operand

_UNIFORM = {"A": (-1.0, -0.001), "A_log": (-5.0, -1.0), "g": (-5.0, 0.0), "A_cumsum": (-0.1, 0.0)}
_MASKS = ("x_mask", "text_mask", "aspect_ratio_mask", "drop_mask", "attention_mask")
_BINARY = ("binary", "{0, 1}", "0 or 1", "1.0 for valid", "0.0 for masked")
_FLOAT4_MIDPOINTS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)


def by_dtype(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    if dtype == torch.bool:
        return torch.randint(0, 2, shape, dtype=dtype)
    if not dtype.is_floating_point:
        return torch.randint(
            max(torch.iinfo(dtype).min, -1024), min(torch.iinfo(dtype).max + 1, 1024), shape, dtype=dtype
        )
    if dtype == torch.float4_e2m1fn_x2:  # the shape counts codes, of which a byte holds two
        values = torch.randn(shape)
        codes = (torch.bucketize(values.abs(), torch.tensor(_FLOAT4_MIDPOINTS)) + 8 * (values < 0)).to(torch.uint8)
        return (codes[..., ::2] | codes[..., 1::2] << 4).view(dtype)
    return torch.randn(shape, dtype=dtype) if dtype.itemsize > 1 else torch.randn(shape).clamp(-2, 2).to(dtype)


def by_name(name: str, operand: Operand, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """The first rule that fits counts."""
    if not dtype.is_floating_point or dtype.itemsize == 1:
        return by_dtype(shape, dtype)
    words, is_square = operand.description.lower(), len(shape) > 1 and shape[-1] == shape[-2]
    if norm := re.search(r"norm\d*_(weight|bias)$", name):
        return torch.full(shape, float(norm[1] == "weight"), dtype=dtype)
    if is_square and (name in ("attention_mask", "causal_mask") or ("attention mask" in words and "causal" in words)):
        return torch.full(shape, torch.finfo(dtype).min, dtype=dtype).triu(1)
    if name in _MASKS or (name.endswith("_mask") and any(word in words for word in _BINARY)):
        return torch.randint(0, 2, shape).to(dtype)
    if re.fullmatch(r"(cos|sin)(_cached)?|rope_(cos|sin)", name):
        return (torch.cos if "cos" in name else torch.sin)(torch.randn(shape).clamp(-math.pi, math.pi)).to(dtype)
    if re.search(r"(^|_)(r?std|var)\d*$|^variance\d*$|_variance$", name):
        return torch.randn(shape, dtype=dtype).abs() + 0.1
    if name in _UNIFORM:
        values = torch.zeros(shape, dtype=dtype).uniform_(*_UNIFORM[name])
        return values.cumsum(-1) if name == "A_cumsum" else values
    if name in ("attn_weights", "attention_weights", "routing_weights") or ("softmax" in words and "output" in words):
        return torch.randn(shape).softmax(-1).to(dtype)
    if len(shape) > 1 and re.search(r"(^weight|_weights?|_projs?|_weight_matrix)\d*$", name):
        return torch.randn(shape, dtype=dtype) / math.sqrt(shape[-1])
    return by_dtype(shape, dtype)
