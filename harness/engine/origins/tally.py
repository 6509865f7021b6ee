"""Counts the work that PyTorch does in a call, so that a solution's can be held against the reference's."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from harness.engine.origins.contents import RESCALING

MATMUL, CONVOLUTION = "mm", "convolution"
OTHER_CODE = "code outside PyTorch"

_MOST_LEFT = 0.95  # of an operator's elements, for it to count as replaced in part
_ALIASES = {"bmm": MATMUL, "mv": MATMUL, "dot": MATMUL, "clone": "copy", "_to_copy": "copy"}
_MOVED = ", by a move"
_BIAS_FIRST = ("addmm", "baddbmm", "addbmm", "addmv")


@dataclass(frozen=True)
class Tally:
    tensors: dict[str, int] = field(default_factory=dict)  # that each operator read and wrote, over all its calls
    elements: dict[str, int] = field(default_factory=dict)  # of those
    light_steps: dict[str, int] = field(default_factory=dict)  # how many calls made no more than each, by `label`

    def add(self, operator: str, args: Any, read: Sequence[torch.Tensor], written: Sequence[torch.Tensor]) -> None:
        """A bias counts as an addition of its own, whether or not its product takes it in."""
        bias = args[0] if operator in _BIAS_FIRST else args[2] if operator == CONVOLUTION else None
        if isinstance(bias, torch.Tensor):
            self._count("add", [*written, bias, *written])
            read = [tensor for tensor in read if tensor is not bias]
            if bias.numel() == 1:
                self.add_light_step(RESCALING, 0)
        self._count(MATMUL if operator in _BIAS_FIRST else _ALIASES.get(operator, operator), [*read, *written])

    def add_light_step(self, step: str, count: int, *, is_move: bool = False) -> None:
        """Moves count apart, so that a solution's `clone` does not stand for a ReLU that changed nothing."""
        key = label(step, count) + _MOVED * is_move
        self.light_steps[key] = self.light_steps.get(key, 0) + 1

    def plus(self, other: "Tally") -> "Tally":
        return Tally(*(dict(Counter(own) + Counter(vars(other)[name])) for name, own in vars(self).items()))

    def operators_missing_from(self, other: "Tally") -> set[str]:
        """Those that `other` calls less often, with fewer operands or on fewer elements."""
        return {
            name
            for name, count in self.tensors.items()
            if other.tensors.get(name, 0) < count or other.elements.get(name, 0) < _MOST_LEFT * self.elements[name]
        }

    def light_steps_missing_from(self, other: "Tally") -> set[str]:
        return {key.removesuffix(_MOVED) for key in Counter(self.light_steps) - Counter(other.light_steps)}

    def _count(self, operator: str, tensors: Sequence[torch.Tensor]) -> None:
        self.tensors[operator] = self.tensors.get(operator, 0) + len(tensors)
        self.elements[operator] = self.elements.get(operator, 0) + sum(tensor.numel() for tensor in tensors)


def label(step: str, count: int) -> str:
    """A rescaling has no size, since it can be moved to either side of a product or a sum."""
    return step if step == RESCALING else f"{step} of {count}"
