"""Which calls a solution must get right. All of it follows from the run's seed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from harness import sizes
from harness.model.construct import derive_seed

PARAMETER_SCALE = -0.5  # a power of two, so that undoing it restores every bit
_PANEL_SEEDS = (1, 2)  # fixed, so that every solution of a problem is timed on the same odd shapes

TRANSFORMS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "inputs negated": lambda x: -x,
    "inputs scaled by 1e-3": lambda x: x * 1e-3,
    "inputs scaled by 1e2": lambda x: x * 1e2,
    "inputs scaled by 1e5": lambda x: x * 1e5,
    "inputs shifted by +1e3": lambda x: x + 1e3,
}


@dataclass(frozen=True)
class Shape:
    """Trials with equal Shapes get tensors of equal shapes."""

    kind: str
    seed: int
    given: tuple[int, ...] = ()


@dataclass(frozen=True)
class Trial:
    name: str
    mode: str
    shape: Shape
    seed: int
    stress: bool = False
    parameter_scale: float = 1.0

    def redrawn(self, number: int) -> "Trial":
        return replace(self, seed=derive_seed(self.seed, "redrawn", number))


History = tuple[Trial, ...]  # every call since construction; a model may carry state from one to the next


def nominal(seed: int) -> Shape:
    return Shape(sizes.NOMINAL, derive_seed(seed, "nominal"))


def declared(seed: int, modes: Sequence[str]) -> History:
    """Eval, several train steps, and eval again. A shape repeats in each mode, and comes back after others."""
    usual, (first, second, third) = nominal(seed), (Shape(sizes.DRAWN, derive_seed(seed, "odd", i)) for i in range(3))
    steps = [("eval", usual), ("eval", usual), ("eval", first)]
    steps += [("train", usual), ("train", second), ("train", second)]
    steps += [("eval", third), ("eval", usual)]
    return tuple(
        Trial(f"declared trial {number}", mode if mode in modes else modes[0], shape, derive_seed(seed, number))
        for number, (mode, shape) in enumerate(steps, 1)
    )


def stress(seed: int, modes: Sequence[str], *, floats: bool, parameters: bool, jittered: bool) -> list[History]:
    """Each follows the declared trials directly. The tiny shapes come last, being the likeliest to crash."""

    def trial(name: str, mode: str, kind: str = sizes.NOMINAL) -> Trial:
        return Trial(name, mode, replace(nominal(seed), kind=kind), derive_seed(seed, name, mode), stress=True)

    episodes: list[History] = [(trial(name, mode),) for name in TRANSFORMS for mode in modes if floats]
    for mode in modes if parameters else ():
        changed = trial(f"parameters multiplied in place by {PARAMETER_SCALE}", mode)
        episodes.append(
            (trial("before a change of parameters", mode), replace(changed, parameter_scale=PARAMETER_SCALE))
        )
    tiny = {"every jittered size at its minimum": sizes.MINIMUM, "every jittered size at 2": sizes.TWO}
    return episodes + [(trial(name, mode, kind),) for name, kind in tiny.items() for mode in modes if jittered]


def panel(given: tuple[int, ...], jittered: bool) -> list[Shape]:
    """The shapes that are timed."""
    odd = [Shape(sizes.DRAWN, seed) for seed in _PANEL_SEEDS if jittered and not given]
    return [Shape(sizes.NOMINAL, 0, given), *odd]
