"""Lists a workload's declared trials, its stress trials and its timed shapes. They follow from the run's seed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from harness import sizes
from harness.engine.model.seeds import derive_seed
from harness.trial import BACKWARD, BROADCAST, EXPANDED, STRIDED, History, Shape, Trial

PARAMETER_SCALE = -0.5  # a power of two, so that undoing it restores every bit
_PANEL_SEEDS = (1, 2)  # fixed, so that every solution of a problem is timed on the same odd shapes
_INPUT_CHANGES = (  # a name, a scale and a shift
    ("inputs negated", -1.0, 0.0),
    ("inputs scaled by 1e-3", 1e-3, 0.0),
    ("inputs scaled by 1e2", 1e2, 0.0),
    ("inputs scaled by 1e5", 1e5, 0.0),
    ("inputs shifted by +1e3", 1.0, 1e3),
)
_INCOMING = {
    STRIDED: "a strided incoming gradient, as `cat` gives",
    BROADCAST: "an incoming gradient expanded over rows, as `sum(0)` gives",
    EXPANDED: "an expanded incoming gradient, as `sum()` gives",
}


@dataclass(frozen=True)
class Trials:
    seed: int
    modes: tuple[str, ...]
    workload: str = ""

    @property
    def nominal(self) -> Shape:
        return Shape(sizes.NOMINAL, derive_seed(self.seed, "nominal"))

    def one(self, name: str, mode: str, shape: Shape | None = None, **changes: Any) -> Trial:
        """A trial whose inputs follow from its name and mode. By default it has the nominal shape."""
        seed = derive_seed(self.seed, name, mode)
        return Trial(name, mode, shape or self.nominal, seed, workload=self.workload, **changes)

    def odd(self, number: int) -> Shape:
        return Shape(sizes.DRAWN, derive_seed(self.seed, "odd", number))

    @cached_property
    def declared(self) -> History:
        """Eval, several train steps, and eval again. A shape repeats in each mode, and comes back after others."""
        usual, (first, second, third) = self.nominal, map(self.odd, range(3))
        steps = [("eval", usual), ("eval", usual), ("eval", first)]
        steps += [("train", usual), ("train", second), ("train", second)]
        steps += [("eval", third), ("eval", usual)]
        return tuple(
            self.one(f"declared trial {number}", mode if mode in self.modes else self.modes[0], shape)
            for number, (mode, shape) in enumerate(steps, 1)
        )

    def signed(self, mode: str, calls: tuple[int, ...], *, is_all: bool) -> Trial:
        """A declared trial in which these calls of `torch.rand` draw from `torch.randn`."""
        which = "torch.rand" if is_all else f"call {calls[0] + 1} of torch.rand"
        return self.one(f"declared trial with torch.randn for {which}", mode, signed=calls)

    def gradients(self) -> list[Trial]:
        """At two shapes, and then with the incoming gradient laid out in each way that autograd passes it."""
        packed = [self.one(f"gradient trial {n}", BACKWARD, s) for n, s in enumerate((self.nominal, self.odd(1)), 1)]
        return packed + [self.one(name, BACKWARD, incoming=layout) for layout, name in _INCOMING.items()]

    def stress(self, *, floats: bool, parameters: bool, jittered: bool, enlarged: Sequence[int]) -> list[History]:
        """Episodes of one to three calls, each made straight after the declared trials.

        The tiny shapes come last, being the likeliest to crash.
        """

        def trial(name: str, mode: str, kind: str = sizes.NOMINAL, enlarged: int = 0, **changes: Any) -> Trial:
            return self.one(name, mode, replace(self.nominal, kind=kind, enlarged=enlarged), stress=True, **changes)

        episodes: list[History] = [
            (trial(name, mode, input_scale=scale, input_shift=shift),)
            for name, scale, shift in (_INPUT_CHANGES if floats else ())
            for mode in self.modes
        ]
        episodes += [(trial("some rows and blocks zeroed", mode, zeroed=True),) for mode in self.modes if floats]
        for mode in self.modes if parameters else ():
            changed = trial(
                f"parameters multiplied in place by {PARAMETER_SCALE}", mode, parameter_scale=PARAMETER_SCALE
            )
            episodes.append((trial("before a change of parameters", mode), changed))
        for mode in self.modes:
            first = trial("an output kept over two more calls", mode)
            episodes.append((first, redrawn(first, 1), replace(redrawn(first, 2), rereads=2)))
        for position in enlarged:
            name = f"jittered size {position + 1} at {sizes.ENLARGEMENT} times its nominal value"
            episodes += [(trial(name, mode, sizes.LARGE, position),) for mode in self.modes]
        tiny = {"every jittered size at its minimum": sizes.MINIMUM, "every jittered size at 2": sizes.TWO}
        return episodes + [(trial(name, mode, kind),) for name, kind in tiny.items() for mode in self.modes if jittered]


def redrawn(trial: Trial, number: int) -> Trial:
    """The same trial under another seed."""
    return replace(trial, seed=derive_seed(trial.seed, "redrawn", number))


def alike(first: Trial, second: Trial) -> bool:
    """Whether two trials put the model under the same stress, whatever their modes and seeds."""
    return replace(first, name=second.name, mode=second.mode, seed=second.seed) == second


def panel(given: tuple[int, ...], jittered: bool) -> list[Shape]:
    """The shapes that are timed."""
    odd = [Shape(sizes.DRAWN, seed) for seed in _PANEL_SEEDS if jittered and not given]
    return [Shape(sizes.NOMINAL, 0, given), *odd]
