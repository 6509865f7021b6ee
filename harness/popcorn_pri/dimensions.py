"""Sizes that change from trial to trial."""

import math
import os
from collections.abc import Sequence

import torch

from harness import sizes

_SEQUENCES = (
    *("S_MAX", "context_length", "length", "max_len", "max_seq_len"),
    *("num_tokens", "seq_len", "sequence_length", "time_steps"),
)
# What the awkward mode does to a size of a given name: the step from an odd size, and the most it may become.
_OFF_THE_TILE = {
    **dict.fromkeys(_SEQUENCES, (2, 65536)),
    **dict.fromkeys(("B", "batch", "batch_size", "bs"), (2, 64)),
    **dict.fromkeys(("K", "M", "N"), (2, 8192)),
    **dict.fromkeys(("num_edges", "num_nodes", "num_vertices"), (3, 6144)),
}
_LONGEST_PAIRED_SEQUENCE = 65
_WIDTHS = ("channels", "d_model", "dim", "hidden_dim", "in_channels", "out_channels")


def trial_int(low: int, high: int) -> int:
    """A uniform integer between the two, inclusive."""
    return sizes.hold(lambda: _uniform(*sorted((low, high))))


def jitter_int(
    default: int, *, min_ratio: float = 0.85, max_ratio: float = 1.15, minimum: int = 1, align: int = 1
) -> int:
    """A size near `default`, rounded down to a multiple of `align`."""

    def draw() -> int:
        low = max(minimum, int(default * min_ratio))
        high = max(low, int(default * max_ratio))
        return max(align, _uniform(low, high) // align * align)

    return sizes.choose(default, draw, minimum=minimum, align=align)


def sample_input_mode(
    *, p_large_band: float | None = None, p_awkward: float | None = None, p_wide: float | None = None
) -> str:
    """How `trial_dim` should vary this trial's sizes. The three weights need not add up to 1."""
    weights = {
        "large_band": _setting(p_large_band, "P_LARGE_BAND", 0.6),
        "awkward": _setting(p_awkward, "P_AWKWARD", 0.3),
        "wide": _setting(p_wide, "P_WIDE", 0.1),
    }
    left = float(torch.rand((), device="cpu")) * sum(weights.values())
    for mode, weight in weights.items():
        if left < weight:
            return mode
        left -= weight
    return "large_band"


def trial_dim(
    center: int,
    name: str = "",
    *,
    mode: str | None = None,
    min_ratio: float | None = None,
    max_ratio: float | None = None,
    minimum: int = 1,
    align: int = 1,
    pair_attention: bool = False,
) -> int:
    """Within 10% of `center` (`large_band`), within 20% (`wide`), or just past it and unaligned (`awkward`)."""

    def draw() -> int:
        chosen = sample_input_mode() if mode is None else mode
        if chosen == "awkward":
            return _awkward(center, name, pair_attention)
        if chosen == "wide":
            low, high = _setting(None, "JITTER_WIDE_MIN", 0.8), _setting(None, "JITTER_WIDE_MAX", 1.2)
        else:
            low, high = _setting(min_ratio, "JITTER_MIN", 0.9), _setting(max_ratio, "JITTER_MAX", 1.1)
        return jitter_int(center, min_ratio=low, max_ratio=high, minimum=minimum, align=align)

    return sizes.choose(center, draw, minimum=minimum, align=align)


def sample_multihead_dims(
    num_heads_default: int,
    head_dim_default: int,
    *,
    head_choices: Sequence[int] = (4, 8, 16),
    dim_choices: Sequence[int] = (16, 32, 64),
) -> tuple[int, int]:
    """A usual head count and head size near the defaults."""
    return head_count(num_heads_default, head_choices), _one_near(head_dim_default, dim_choices, reach=32)


def head_count(default: int, choices: Sequence[int] = (4, 8, 16)) -> int:
    return _one_near(default, choices, reach=8)


def varied(center: int, name: str, mode: str | None, align: int = 1) -> int:
    """A size for the input makers, which `popcorn2` problems give a mode and `popcorn` problems do not."""
    return jitter_int(center, align=align) if mode is None else trial_dim(center, name, mode=mode, align=align)


def _awkward(center: int, name: str, pair_attention: bool) -> int:
    if name in _WIDTHS and center >= 32:
        return min(center + (7 if center % 16 else 8), 512)
    if name not in _OFF_THE_TILE or center < 2:
        return center
    step_from_odd, most = _OFF_THE_TILE[name]
    if pair_attention and name in _SEQUENCES:
        most = _LONGEST_PAIRED_SEQUENCE
    return min(center + (step_from_odd if center % 2 else 1), most)


def _one_near(default: int, choices: Sequence[int], reach: int) -> int:
    near = [choice for choice in choices if abs(choice - default) <= reach] or choices
    return sizes.hold(lambda: near[_uniform(0, len(near) - 1)])


def _uniform(low: int, high: int) -> int:
    return int(torch.randint(low, high + 1, (1,), device="cpu"))


def _setting(given: float | None, variable: str, default: float) -> float:
    """An argument, else PopcornBench's environment variable, else the default."""
    if given is not None:
        return given
    text = os.environ.get(f"POPCORN2_{variable}") or default
    try:
        if 0 <= (value := float(text)) < math.inf:
            return value
    except ValueError:
        pass
    raise ValueError(f"POPCORN2_{variable} is {text!r}. Set it to a number of at least 0, or unset it.")
