"""Which orders of a `topk`, a sort or an `argmax` are valid, given ties and near-ties."""

from dataclasses import dataclass
from functools import cached_property

import torch


@dataclass(frozen=True)
class Ranking:
    """Rows of scores, of which the indices at some ranks are selected."""

    scores: torch.Tensor  # true ones, ranked along the last dimension
    bound: torch.Tensor  # how far rounding may move each
    descending: bool
    first: int  # the first rank that is selected
    count: int
    stable: bool  # equal scores come in the order of their indices
    any_order: bool = False  # among those selected

    @cached_property
    def order(self) -> torch.Tensor:
        return self.scores.argsort(dim=-1, descending=self.descending, stable=True)

    def rivals(self, most: int) -> int:
        """The most other scores, up to `most`, that one selected score could change places with."""
        ranked = self.order[..., : self.first + self.count + most]
        scores, bound = self.scores.gather(-1, ranked), self.bound.gather(-1, ranked)
        found = int(self.any_order and self.count > 1)
        for step in range(1, min(most, ranked.shape[-1] - 1) + 1):
            ahead, behind = (slice(None, -step), slice(step, None))
            near = _near(scores[..., ahead], scores[..., behind], bound[..., ahead] + bound[..., behind])
            selected = slice(max(0, self.first - step), self.first + self.count)
            if not near[..., selected].any():
                break
            if not self.stable or (near & (scores[..., ahead] != scores[..., behind]))[..., selected].any():
                found = step
        return found

    def variant(self, number: int, period: int) -> torch.Tensor:
        """Another valid selection. Every `period`-th rank wins all its near-ties, or in an odd variant loses them.

        A winner takes the equal scores behind it along, so that each place in their run sees all its members. A loser
        goes alone, so that a run whose payload repeats itself still shows as one.
        """
        scores, bound = self.scores.gather(-1, self.order), self.bound.gather(-1, self.order)
        steps = torch.arange(scores.shape[-1], device=scores.device).expand(scores.shape)
        runs = torch.cat([steps[..., :1], (scores[..., 1:] != scores[..., :-1]).cumsum(-1)], -1)
        ranks = runs if self.stable else steps  # equal scores then share a rank, and so their fate
        turns = steps if self.stable or number % 2 else _rotated(runs, steps, number // 2, period)
        loses = (ranks % period == number // 2 % period) == bool(number % 2)
        if scores.is_floating_point():
            scores = scores + torch.where(loses == self.descending, -bound, bound)
        winners_first = turns.gather(-1, loses.gather(-1, turns).to(torch.uint8).argsort(dim=-1, stable=True))
        places = scores.gather(-1, winners_first).argsort(dim=-1, descending=self.descending, stable=True)
        chosen = self.order.gather(-1, winners_first.gather(-1, places))[..., self.first : self.first + self.count]
        return chosen.roll(number, -1) if self.any_order else chosen

    def faults(self, chosen: torch.Tensor) -> tuple[str, torch.Tensor] | None:
        """The first rule that the leading selected indices break, and where; None if they are valid."""
        size, count = self.scores.shape[-1], chosen.shape[-1]
        if (outside := (chosen < 0) | (chosen >= size)).any():
            return "is out of range", outside
        steps = torch.arange(count, device=chosen.device).expand(chosen.shape)
        places = torch.full_like(self.order, count).scatter_reduce(-1, chosen, steps, "amin")
        if (repeated := places.gather(-1, chosen) != steps).any():
            return "repeats an index", repeated
        ranks = self.order.argsort(dim=-1).gather(-1, chosen)
        due = self.order.gather(-1, self.first + (ranks.argsort(dim=-1).argsort(dim=-1) if self.any_order else steps))
        scores = self.scores.gather(-1, chosen)
        bound = self.bound.gather(-1, chosen) + self.bound.gather(-1, due)
        if (misplaced := ~_near(scores, self.scores.gather(-1, due), bound)).any():
            return "points at a score of another rank, with no tie or near-tie to excuse it", misplaced
        before = self.order.gather(-1, (ranks - 1).clamp(min=0))
        overtakes = (ranks > 0) & (self.scores.gather(-1, before) == scores) & (places.gather(-1, before) > steps)
        if self.stable and overtakes.any():
            return "breaks a tie in another order than the one that PyTorch promises", overtakes
        return None

    def completed(self, chosen: torch.Tensor) -> torch.Tensor:
        """A whole selection that begins with the valid indices `chosen`."""
        taken = torch.zeros_like(self.order, dtype=torch.uint8).scatter(-1, chosen, 1).gather(-1, self.order)
        rest = self.order.gather(-1, taken.argsort(dim=-1, stable=True))
        return torch.cat([chosen, rest[..., : self.count - chosen.shape[-1]]], -1)


@dataclass(frozen=True)
class Selection:
    """An output that holds the leading indices of a ranking, as the operator returned them."""

    key: tuple[str, int]  # the operator's name, and how many of that name came before it
    position: int  # among the forward's rankings that have ties
    ranking: Ranking
    shape: tuple[int, ...]  # of those indices, with the ranked dimension where the operator had it
    dim: int

    def rows(self, output: torch.Tensor) -> torch.Tensor:
        return output.long().reshape(self.shape).movedim(self.dim, -1)

    def laid_out(self, rows: torch.Tensor, output: torch.Tensor) -> torch.Tensor:
        return rows.movedim(-1, self.dim).reshape(output.shape)


def _rotated(runs: torch.Tensor, steps: torch.Tensor, winner: int, period: int) -> torch.Tensor:
    """`steps`, rotated within each run until one that is `winner` modulo `period` comes first. `runs` rises."""
    starts, ends = (torch.searchsorted(runs, runs, side=side) for side in ("left", "right"))
    return starts + (steps - starts + (winner - starts) % period) % (ends - starts)


def _near(first: torch.Tensor, second: torch.Tensor, bound: torch.Tensor) -> torch.Tensor:
    if not first.is_floating_point():
        return first == second
    return (first == second) | ((first - second).abs() <= bound) | (first.isnan() & second.isnan())
