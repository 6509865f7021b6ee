"""How far each element may move because a near-tie inside the forward may go either way."""

from dataclasses import dataclass

import torch

from harness.engine.compare.distance import is_inexact, widened


@dataclass(frozen=True)
class Groups:
    """Runs of positions along one axis, within which tied elements may come in any order."""

    axis: int
    numbers: torch.Tensor  # each element's run; -1 in a last run that other elements may enter

    def sorted(self, tensor: torch.Tensor) -> torch.Tensor:
        """Each run in rising order, with zeros for an open one."""
        by_value = tensor.argsort(dim=self.axis, stable=True)
        order = by_value.gather(self.axis, self.numbers.gather(self.axis, by_value).argsort(dim=self.axis, stable=True))
        return tensor.masked_fill(self.numbers < 0, 0).gather(self.axis, order)


@dataclass(frozen=True)
class Leeway:
    reach: torch.Tensor  # for each element; 0 where no near-tie has any effect
    rms: float | None  # of all the moves together, where they are many enough to average
    groups: Groups | None

    def excusing(self, actual: torch.Tensor, truth: torch.Tensor) -> torch.Tensor:
        """`actual`, moved towards the truth as far as each element's reach allows."""
        error = widened(actual) - widened(truth)
        within = (self.reach > 0) & ((error.abs() <= self.reach) | self.reach.isinf())
        if is_inexact(truth) and not truth.is_complex():
            actual = widened(actual) - error.nan_to_num(0, 0, 0).clamp(-self.reach, self.reach)
        return torch.where(within, truth, actual)
