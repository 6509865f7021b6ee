"""Draws a trial's inputs from a problem. The same trial always gets the same inputs."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from harness import sizes
from harness.engine.compare.distance import is_inexact
from harness.engine.memory_plan import is_out_of_memory
from harness.engine.model.arguments import Arguments, Layout, taken_apart
from harness.engine.model.construct import converted, precision_of
from harness.engine.model.seeds import derive_seed, seed_everything
from harness.engine.model.weights import vary_constants
from harness.engine.problem.draws import Draws, Origins
from harness.engine.problem.freshness import Draw, FreshBulk, freshest_draw
from harness.engine.problem.interface import Problem, Values
from harness.engine.problem.strides import restrided
from harness.engine.problem.zeroes import zero_some
from harness.settings import Settings
from harness.sizes import Size
from harness.trial import Shape, Trial

_LESS_JITTER = {
    sizes.DRAWN: (sizes.TIED, "sizes with one nominal value were drawn together"),
    sizes.TIED: (sizes.NOMINAL, "it was judged at its nominal sizes alone"),
}


@dataclass(frozen=True)
class _Pinned:
    """What a Shape came to when it was first drawn."""

    sizes: tuple[int, ...]
    layout: Layout
    asked: tuple[Size, ...]
    origins: Origins


class Inputs:
    """Those of one workload."""

    def __init__(
        self,
        problem: Problem,
        workload: str,
        settings: Settings,
        jitter: str = sizes.DRAWN,
        notes: tuple[str, ...] = (),
    ) -> None:
        self.problem, self.workload, self.settings = problem, workload, settings
        self._jitter = sizes.NOMINAL if settings.only_sizes else jitter
        self.notes = set(notes)
        self._pinned: dict[Shape, _Pinned] = {}
        self._has_jittered = False

    def init_arguments(self, seed: int) -> Arguments:
        seed_everything(derive_seed(seed, "init inputs"))
        with sizes.steered(sizes.NOMINAL):
            arguments = self._taken_apart(self.problem.init_arguments(self.workload))
        if any(view.parameter for view in arguments.form.layout.views):  # now, so that a constructor may fold them
            values = (arguments := arguments.map(torch.clone)).values
            for layer in (value for value in tree_leaves(values) if isinstance(value, torch.nn.Module)):
                vary_constants(layer, seed)
        return arguments

    def is_jittered(self, shape: Shape) -> bool:
        return bool(self._pin(shape).sizes) and self._jitter != sizes.NOMINAL

    def independent_sizes(self, shape: Shape) -> list[int]:
        """The positions, among the jittered sizes, of those that vary by themselves."""
        nominals = [size.nominal for size in self._pin(shape).asked if not size.is_held and self.is_jittered(shape)]
        return [at for at, n in enumerate(nominals) if self._jitter != sizes.TIED or nominals.index(n) == at]

    def uniform_calls(self, shape: Shape) -> tuple[int, ...]:
        """The calls of `torch.rand`, by their order, whose results are inputs as they came, or as casts."""
        return self._pin(shape).origins.uniform

    def asked(self, shape: Shape) -> tuple[Size, ...] | None:
        """What `get_inputs` asked for, if it has been called for this shape."""
        return self._pinned[shape].asked if shape in self._pinned else None

    def chosen(self, shape: Shape) -> tuple[int, ...]:
        """The sizes that it was given then."""
        return tuple(map(int, self._pinned[shape].sizes)) if shape in self._pinned else ()

    def with_less_jitter(self, why: str) -> "Inputs | None":
        """For a problem that jitters one dimension twice, or one that its model fixes. None if that cannot help."""
        if self._jitter == sizes.NOMINAL or not (self._has_jittered and any(p.sizes for p in self._pinned.values())):
            return None
        jitter, instead = _LESS_JITTER[self._jitter]
        return Inputs(
            self.problem, self.workload, self.settings, jitter, (f"With its sizes jittered, {why}. So {instead}.",)
        )

    def draw(self, trial: Trial) -> Arguments:
        inputs = self._fresh(trial.shape, trial.seed, trial.signed)
        if trial.zeroed:
            zero_some(inputs := inputs.map(torch.clone), self._pin(trial.shape).origins.unstructured, trial.seed)
        if trial.strides:
            return restrided(inputs, trial.strides)
        if (trial.input_scale, trial.input_shift) == (1, 0):
            return inputs

        def stressed(x: torch.Tensor) -> torch.Tensor:
            return (x * trial.input_scale).add_(trial.input_shift) if is_inexact(x) and x.element_size() > 1 else x

        return inputs.map(stressed)

    def _fresh(self, shape: Shape, seed: int, signed: tuple[int, ...]) -> Arguments:
        pinned = self._pin(shape)
        fills = pinned.origins.has_unwritten
        watch = partial(Draws, signed, fills=fills) if signed or fills else nullcontext
        inputs = self._call(shape, pinned.sizes, seed, watch)[0]
        if inputs.form.layout == pinned.layout:
            return inputs
        del inputs  # the problem draws sizes by itself
        inputs = self._call(shape, shape.given, derive_seed(shape.seed), watch, bulk_seed=seed)[0]
        if inputs.form.layout == pinned.layout:
            return inputs
        if not signed:
            self.notes.add(
                "The problem's shapes depend on its random values, so calls that share a shape share their inputs."
            )
        return self._call(shape, shape.given, derive_seed(shape.seed), watch)[0]

    def _pin(self, shape: Shape) -> _Pinned:
        if shape not in self._pinned:
            inputs, steering, (draws, given) = self._call(shape, shape.given, derive_seed(shape.seed), Draws)
            origins = draws.origins(taken_apart(given)[1])
            self._pinned[shape] = _Pinned(tuple(steering.chosen), inputs.form.layout, tuple(steering.asked), origins)
        return self._pinned[shape]

    @cached_property
    def _draw(self) -> Draw:
        def call(draw: Draw, seed: int, given: tuple[int, ...]) -> tuple[Arguments, tuple[int, ...]]:
            inputs, steering, _ = self._call(
                Shape(sizes.NOMINAL, 0), given, seed, partial(Draws, fills=True), draw=draw
            )
            return inputs, tuple(steering.chosen)

        return freshest_draw(self.problem, self.workload, call)

    def _call(
        self,
        shape: Shape,
        given: tuple[int, ...],
        seed: int,
        watch: Callable[[], AbstractContextManager[Any]],
        bulk_seed: int | None = None,
        draw: Draw | None = None,
    ) -> tuple[Arguments, sizes.Steering, tuple[Any, Values]]:
        """On a GPU the tensors are drawn there. If `get_inputs` raises there, this one draw is made on the CPU."""
        self._has_jittered |= shape.kind == sizes.DRAWN
        given = given or self.settings.sizes  # which are there only with `only_sizes`
        draw = draw or self._draw

        def drawn(place: AbstractContextManager[object]) -> tuple[Arguments, sizes.Steering, tuple[Any, Values]]:
            seed_everything(seed)
            bulk = nullcontext() if bulk_seed is None else FreshBulk(bulk_seed)
            kind = self._jitter if shape.kind == sizes.DRAWN else shape.kind
            steering = sizes.Steering(kind, given, shape.enlarged, self._jitter == sizes.TIED)
            with steering.applied(), place, bulk, watch() as watcher:
                values = draw(seed)
            return self._taken_apart(values), steering, (watcher, values)

        on_cpu = self.settings.device == "cpu"
        try:
            return drawn(nullcontext() if on_cpu else torch.device(self.settings.device))
        except Exception as error:
            if on_cpu or is_out_of_memory(error):
                raise
        return drawn(nullcontext())

    def _taken_apart(self, values: Values) -> Arguments:
        arguments = Arguments.of(dict(values) if isinstance(values, Mapping) else list(values), self.settings.device)
        return arguments.map(lambda tensor: converted(tensor, precision_of(self.settings)))
