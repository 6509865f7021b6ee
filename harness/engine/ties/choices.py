"""Records the discrete choices of the reference's forward, makes other runs repeat them, and flips its near-ties.

A run in float64 that made its own choices would differ from the reference by whole codes or experts. Made to repeat
them, it differs by rounding alone. Further runs then show what each near-tie can change.
"""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils._pytree import tree_map

from harness.engine.compare.distance import widened
from harness.engine.compare.selection import Ranking, Selection
from harness.engine.compare.tolerance import RANKING_SHARE, ROUNDING_SHARE
from harness.engine.model.taint import OperatorMode
from harness.engine.ties.choice_operators import Order, Threshold, as_choice
from harness.engine.ties.rounding_bound import RoundingBound, bound_for

Key = tuple[str, int]  # an operator's name, and how many of that name came before it
Forced = dict[Key, torch.Tensor]  # the indices that some rankings are to select

_NUDGES = ("up", "down", "typical", "outward", "either way", "either way")  # one for each variant, in turn
_TYPICAL_NUDGES, _MANY_FLIPS = ("typical", "outward"), 500
_FIRST_RIVALS, _MOST_RIVALS = 31, 1023
_RIVALS_BUDGET = 1 << 22  # each rival costs two runs, so a large ranking gets fewer


@dataclass(frozen=True)
class _Made:
    operands: list[torch.Tensor]
    outcome: Any  # a ranking's indices, or a threshold's result


@dataclass(frozen=True)
class _NearTies:
    """What is known of one call that could have gone another way."""

    bounds: list[RoundingBound]  # one for each operand
    rivals: int = 0
    is_stable: bool = False


class _ChoiceMode(OperatorMode):
    def __init__(self, names: Collection[str]) -> None:
        super().__init__()
        self.names, self._seen = names, Counter[str]()

    def operate(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = func.overloadpacket.__name__
        if name in self.names and (choice := as_choice(func, args, kwargs)):
            self._seen[name] += 1
            if (result := self.choose((name, self._seen[name]), choice, lambda: func(*args, **kwargs))) is not None:
                return result
        return func(*args, **kwargs)

    def choose(self, key: Key, choice: Threshold | Order, run: Any) -> Any:
        """The call's result, or None to let it run."""
        raise NotImplementedError


class Scrambler(_ChoiceMode):
    """Shifts the indices of rankings and leaves their values, to show whether the indices are used at all."""

    def choose(self, key: Key, choice: Threshold | Order, run: Any) -> Any:
        values, indices = run()
        return values, (indices + 1) % choice.operands[0].shape[getattr(choice, "dim", 0)]


class Recorder(_ChoiceMode):
    """For the reference's own run."""

    def __init__(self, names: Collection[str], forced: Forced) -> None:
        super().__init__(names)
        self.made: dict[Key, _Made] = {}
        self.forced = forced

    def choose(self, key: Key, choice: Threshold | Order, run: Any) -> Any:
        operands = [operand.detach().clone() for operand in choice.operands]
        if isinstance(choice, Order):
            result = choice.deliver(self.forced[key]) if key in self.forced else run()
            self.made[key] = _Made(operands, choice.indices(result).clone())
        else:
            result = run()
            self.made[key] = _Made(operands, tree_map(torch.clone, result))
        return result


class Follower(_ChoiceMode):
    """Repeats the recorded choices. With `study`, it also finds which of them were near-ties."""

    def __init__(self, recorder: Recorder, *, study: bool) -> None:
        super().__init__(recorder.names)
        self._recorder, self._study = recorder, study
        self.near_ties: dict[Key, _NearTies] = {}
        self.has_too_many_ties = False  # for the variants to show every valid selection
        self.has_overflowed = False  # the reference chose from infinities that are truly finite
        self._rankings: dict[Key, tuple[Ranking, int]] = {}

    def choose(self, key: Key, choice: Threshold | Order, run: Any) -> Any:
        made = self._recorder.made.get(key)
        if made is None or [t.shape for t in made.operands] != [t.shape for t in choice.operands]:
            return None
        if self._study:
            pairs = zip(made.operands, choice.operands, strict=True)
            self.has_overflowed |= any(bool((true.isfinite() & ~own.isfinite()).any()) for own, true in pairs)
        if isinstance(choice, Order):
            if self._study and key not in self._recorder.forced:
                self._study_order(key, choice, made)
            return choice.deliver(made.outcome)
        if self._study:
            self._study_threshold(key, choice, made)
        return choice.deliver(made.outcome, choice.operands[0].dtype)

    @property
    def reorders(self) -> bool:
        return bool(self._rankings)

    @property
    def period(self) -> int:
        return 1 + max((ties.rivals for ties in self.near_ties.values()), default=0)

    def variants(self) -> list["Flipper"]:
        """A mode for each run that it takes to flip every near-tie."""
        has_thresholds = self.near_ties.keys() - self._rankings.keys()
        count = max(2 * self.period if self.reorders else 0, len(_NUDGES) if has_thresholds else 0)
        return [Flipper(self._recorder, self.near_ties, number, self.period) for number in range(count)]

    def further_variants(self) -> list["Flipper"]:
        """`variants` again, for as many rivals as may be followed. Empty if there are no more."""
        period, self.has_too_many_ties = self.period, False
        for key, (ranking, _) in self._rankings.items():
            self.near_ties[key] = replace(self.near_ties[key], rivals=self._rivals(ranking, _MOST_RIVALS))
        return self.variants() if self.period > period else []

    def selection_in(self, output: torch.Tensor) -> Selection | None:
        """The ranking with ties whose leading indices this integer output holds, if there is one."""
        for position, (key, (ranking, dim)) in enumerate(self._rankings.items()):
            rows = self._recorder.made[key].outcome
            count, rest = divmod(output.numel(), rows.numel() // rows.shape[-1])
            if not rest and 0 < count <= rows.shape[-1] and (count == rows.shape[-1] or not ranking.any_order):
                leading = rows[..., :count].movedim(-1, dim)
                if torch.equal(leading.reshape(-1), output.reshape(-1).to(leading)):
                    return Selection(key, position, ranking, tuple(leading.shape), dim)
        return None

    def _study_order(self, key: Key, choice: Order, made: _Made) -> None:
        scores = choice.operands[0].detach()
        bound = bound_for(made.operands[0], scores, RANKING_SHARE)
        ranking = choice.ranking(bound.of(scores))
        if ranking.stable and ranking.faults(made.outcome):  # rounding has parted scores that are truly equal
            ranking = replace(ranking, stable=False)
        if rivals := self._rivals(ranking, _FIRST_RIVALS):
            self.near_ties[key] = _NearTies([bound], rivals, ranking.stable)
            self._rankings[key] = replace(ranking, scores=ranking.scores.detach().clone()), choice.dim

    def _rivals(self, ranking: Ranking, most: int) -> int:
        most = max(3, min(most, _RIVALS_BUDGET // ranking.scores.numel()))
        rivals = ranking.rivals(most)
        self.has_too_many_ties |= rivals == most
        return rivals

    def _study_threshold(self, key: Key, choice: Threshold, made: _Made) -> None:
        pairs = zip(made.operands, choice.operands, strict=True)
        bounds = [bound_for(own, true.detach(), ROUNDING_SHARE, is_rounded=choice.divides) for own, true in pairs]
        reach = _reach(choice, bounds)
        if any(_differs(choice.moved_by(change), made.outcome).any() for change in (reach, -reach)):
            self.near_ties[key] = _NearTies(bounds)


class Flipper(_ChoiceMode):
    """Nudges the values at each near-tie, in one of several ways."""

    def __init__(self, recorder: Recorder, near_ties: dict[Key, _NearTies], number: int, period: int) -> None:
        super().__init__(recorder.names)
        self._forced, self._near_ties, self._number, self._period = recorder.forced, near_ties, number, period
        self._nudge, self._flips = _NUDGES[number % len(_NUDGES)], 0

    @property
    def is_typical(self) -> bool:
        return self._nudge in _TYPICAL_NUDGES and self._flips >= _MANY_FLIPS

    def choose(self, key: Key, choice: Threshold | Order, run: Any) -> Any:
        ties = self._near_ties.get(key)
        if isinstance(choice, Order):
            if ties is None:
                return choice.deliver(self._forced[key]) if key in self._forced else None
            ranking = replace(choice.ranking(ties.bounds[0].of(choice.operands[0])), stable=ties.is_stable)
            return choice.deliver(ranking.variant(self._number, self._period))
        if ties is None:
            return None
        reach = _reach(choice, ties.bounds)
        result = choice.moved_by(reach * self._direction(choice.operands[0], reach))
        if self._nudge in _TYPICAL_NUDGES:
            self._flips += int(_differs(result, choice.moved_by(0)).sum())
        return choice.deliver(result, choice.operands[0].dtype)

    def _direction(self, values: torch.Tensor, reach: torch.Tensor) -> torch.Tensor | float:
        if self._nudge in ("up", "down"):
            return 1.0 if self._nudge == "up" else -1.0
        if self._nudge == "outward":
            return values.sign() / 4
        generator = torch.Generator(reach.device).manual_seed(self._number)
        uniform = torch.rand(reach.shape, generator=generator, device=reach.device, dtype=reach.dtype) - 0.5
        return uniform if self._nudge == "typical" else uniform.sign()


def _reach(choice: Threshold, bounds: list[RoundingBound]) -> torch.Tensor:
    """How far rounding may move the operand against its threshold."""
    first, *others = (bound.of(operand.detach()) for bound, operand in zip(bounds, choice.operands, strict=False))
    reach = sum(others, first)
    if choice.is_comparison:
        # An exact tie, as of a value with its row's k-th largest, is the same in any precision, unless it has a rival.
        gap = (choice.args[0] - choice.args[1]).abs()
        rivalled = ((gap > 0) & (gap <= reach)).any(dim=-1, keepdim=True)
        reach = reach * ((gap > 0) | rivalled)
    return reach


def _differs(first: Any, second: Any) -> torch.Tensor:
    first, second = (widened(result[0] if isinstance(result, tuple) else result) for result in (first, second))
    return (first != second) & ~(first.isnan() & second.isnan())
