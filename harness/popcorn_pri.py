"""The input helpers that problems in the PopcornBench dialect use as a global."""

import torch

from harness import sizes


def jitter_int(
    default: int, *, min_ratio: float = 0.85, max_ratio: float = 1.15, minimum: int = 1, align: int = 1
) -> int:
    """A size near `default`, from torch's global generator, rounded down to a multiple of `align`."""

    def draw() -> int:
        low = max(minimum, int(default * min_ratio))
        high = max(low, int(default * max_ratio))
        return max(align, int(torch.randint(low, high + 1, (1,), device="cpu")) // align * align)

    return sizes.choose(default, draw, minimum=minimum, align=align)
