"""A problem's three names, and fresh inputs in whatever shape a trial asks for."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from harness import sizes
from harness.catalog import requirements, split
from harness.compare.distance import is_inexact
from harness.job import Source
from harness.model.bundle import Bundle, Spec
from harness.model.construct import converted, derive_seed, precision_of, seed_everything, set_backend_flags
from harness.model.loading import execute
from harness.reference.trials import TRANSFORMS, Shape, Trial
from harness.settings import Settings

_LESS_JITTER = {
    sizes.DRAWN: (sizes.TIED, "sizes with one nominal value were drawn together"),
    sizes.TIED: (sizes.NOMINAL, "it was judged at its nominal sizes alone"),
}


class ProblemError(Exception):
    """The problem cannot judge any solution."""


@dataclass(frozen=True)
class _Pinned:
    sizes: tuple[int, ...]
    specs: tuple[Spec, ...]


class Problem:
    def __init__(self, source: Source, settings: Settings) -> None:
        if fault := source.fault or requirements.unmet(source.text):
            raise ProblemError(fault)
        set_backend_flags(settings)
        names = vars(execute(source, split.reference_half(source.text), "problem"))
        if missing := [name for name in split.PROBLEM_NAMES if not callable(names.get(name))]:
            raise ProblemError(f"the problem defines no {' and no '.join(missing)}")
        self.model_class, self._get_inputs, self._get_init_inputs = (names[name] for name in split.PROBLEM_NAMES)
        self.settings = settings
        self.notes: set[str] = set()
        self._pinned: dict[Shape, _Pinned] = {}
        self._draws_on_device = settings.device != "cpu"
        self._draws_its_own_sizes = self._has_jittered = False
        self._jitter = sizes.DRAWN

    def init_arguments(self, seed: int) -> Bundle:
        seed_everything(derive_seed(seed, "init inputs"))
        with sizes.steered(sizes.NOMINAL):
            return self._bundle(self._get_init_inputs(), "get_init_inputs")

    def is_jittered(self, shape: Shape) -> bool:
        return self._jitter != sizes.NOMINAL and bool(self._pin(shape).sizes)

    def jitter_less(self, why: str) -> bool:
        """Some problems jitter one dimension twice, or one that their model fixes. False if this cannot help."""
        if self._jitter == sizes.NOMINAL or not (self._has_jittered and any(p.sizes for p in self._pinned.values())):
            return False
        self._jitter, instead = _LESS_JITTER[self._jitter]
        self.notes = {f"With its sizes jittered, {why}. So {instead}."}
        self._pinned.clear()
        return True

    def draw(self, trial: Trial) -> Bundle:
        inputs = self._fresh(trial.shape, trial.seed)
        if transform := TRANSFORMS.get(trial.name):
            return inputs.map(lambda x: transform(x) if is_inexact(x) and x.element_size() > 1 else x)
        return inputs

    def _fresh(self, shape: Shape, seed: int) -> Bundle:
        pinned = self._pin(shape)
        if not self._draws_its_own_sizes:
            inputs, _ = self._call(shape.kind, pinned.sizes, seed)
            if inputs.form.specs == pinned.specs:
                return inputs
            self._draws_its_own_sizes = True
        inputs, _ = self._call(shape.kind, shape.given, derive_seed(shape.seed), bulk_seed=seed)
        if inputs.form.specs == pinned.specs:
            return inputs
        self.notes.add(
            "The problem's shapes depend on its random values, so calls that share a shape share their inputs."
        )
        return self._call(shape.kind, shape.given, derive_seed(shape.seed))[0]

    def _pin(self, shape: Shape) -> _Pinned:
        if shape not in self._pinned:
            inputs, chosen = self._call(shape.kind, shape.given, derive_seed(shape.seed))
            self._pinned[shape] = _Pinned(chosen, inputs.form.specs)
        return self._pinned[shape]

    def _call(
        self, kind: str, given: tuple[int, ...], seed: int, bulk_seed: int | None = None
    ) -> tuple[Bundle, tuple[int, ...]]:
        """On a GPU the tensors are drawn there, unless `get_inputs` does something that only works on the CPU."""
        seed_everything(seed)
        self._has_jittered |= kind == sizes.DRAWN
        kind = self._jitter if kind == sizes.DRAWN else kind
        place = torch.device(self.settings.device) if self._draws_on_device else nullcontext()
        try:
            with (
                sizes.steered(kind, given) as chosen,
                place,
                nullcontext() if bulk_seed is None else _FreshBulk(bulk_seed),
            ):
                arguments = self._get_inputs()
        except Exception as error:
            if not self._draws_on_device or isinstance(error, torch.OutOfMemoryError):
                raise
            self._draws_on_device = False
            return self._call(kind, given, seed, bulk_seed)
        return self._bundle(arguments, "get_inputs"), tuple(chosen)

    def _bundle(self, arguments: Any, function: str) -> Bundle:
        if not isinstance(arguments, list | tuple):
            raise ProblemError(f"{function} must return a list of arguments, not {type(arguments).__name__}")
        dtype = precision_of(self.settings)
        return Bundle.of(list(arguments), self.settings.device).map(lambda tensor: converted(tensor, dtype))


class _FreshBulk(TorchFunctionMode):
    """For a problem that draws sizes by itself: small draws repeat, and large ones take other values."""

    def __init__(self, seed: int) -> None:
        self._seed, self._draws = seed, 0

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in (torch.rand, torch.randn, torch.randint, torch.randperm) or result.numel() <= 16:
            return result
        self._draws += 1
        generator = torch.Generator(result.device).manual_seed(derive_seed(self._seed, self._draws))
        return func(*args, **{**(kwargs or {}), "generator": generator, "device": result.device})
