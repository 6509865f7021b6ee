"""Makes a problem's inputs follow from each trial's seed, though it seeds itself or makes its tensors at import."""

import gc
import pickle
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import wrapt
from torch.overrides import TorchFunctionMode

from harness.engine.memory_plan import is_out_of_memory
from harness.engine.model.arguments import Arguments, Layout
from harness.engine.model.outputs import fingerprint
from harness.engine.model.seeds import derive_seed
from harness.engine.model.taint import OperatorMode
from harness.engine.problem.interface import Problem, Values

Draw = Callable[[int], Values]  # given the seed that the global generators have just had
Call = Callable[[Draw, int, tuple[int, ...]], tuple[Arguments, tuple[int, ...]]]  # with these sizes; gives its sizes

_NUMPYS = ("seed", "default_rng", "RandomState", "SeedSequence", "PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")
_SEEDERS = (random.seed, *(getattr(np.random, name) for name in _NUMPYS))
_SEED_KEYWORDS = ("seed", "a", "entropy")
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_GLOBAL_GENERATORS = [getattr(function, "__self__", None) for function in (random.seed, np.random.randn)]


@dataclass(frozen=True)
class _Probe:
    """Three draws: under one seed, under another, and under the first again."""

    layouts: frozenset[Layout]
    sizes: tuple[int, ...]
    is_repeatable: bool
    repeated: int  # how many storages are the same under both seeds

    @property
    def faults(self) -> tuple[bool, int]:
        return not self.is_repeatable, self.repeated


def freshest_draw(problem: Problem, workload: str, call: Call) -> Draw:
    """The cheapest way to draw that leaves the fewest inputs the same. For most problems it is the plain one."""

    def plain(seed: int) -> Values:
        return problem.draw(workload)

    def in_bulk(seed: int) -> Values:
        with FreshBulk(seed):
            return problem.draw(workload)

    if (usual := _probed(plain, call, ())) is None or not any(usual.faults):
        return plain
    seeding = _Seeding(lambda: call(plain, 0, usual.sizes))
    draws: list[Draw] = [partial(seeding.draw, partial(draw, workload)) for draw in (problem.draw, problem.draw_anew)]
    best: Draw = plain
    fewest = usual.faults
    for draw in (*draws, in_bulk):
        probe = _probed(draw, call, usual.sizes) if any(fewest) else None
        # Sizes that follow from its own seed stay as they are, since its model may count on them.
        if probe and probe.faults < fewest and (len(usual.layouts) > 1 or probe.layouts == usual.layouts):
            best, fewest = partial(_or_else, draw, plain), probe.faults
    return best


def _probed(draw: Draw, call: Call, sizes: tuple[int, ...]) -> _Probe | None:
    """None if it raises."""
    layouts, prints = set(), []
    for seed in (1, 2, 1):
        try:
            inputs, sizes = call(draw, seed, sizes)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return None
        layouts.add(inputs.form.layout)
        prints.append([_print_of(memory) for memory in inputs.memories if len(memory)])
        del inputs
    first, second, again = prints
    return _Probe(frozenset(layouts), sizes, first == again, sum(a == b for a, b in zip(first, second, strict=False)))


def _print_of(memory: torch.Tensor) -> list[int]:
    words = memory.view(torch.uint8)
    return fingerprint(words.view(torch.int32) if len(words) % 4 == 0 else words)


def _or_else(draw: Draw, plain: Draw, seed: int) -> Values:
    """A problem may have chosen its seed because others fail. An error on a GPU is left for the draw on the CPU."""
    try:
        return draw(seed)
    except Exception as error:
        if is_out_of_memory(error) or torch.get_default_device().type != "cpu":
            raise
    return plain(seed)


class _Seeding:
    """Mixes a draw's seed into each seed of the problem's own. Generators that it seeds alike still agree."""

    def __init__(self, draw_once: Callable[[], object]) -> None:
        """Finds the generators that the problem keeps between draws, and the names by which it may seed one."""
        alive = [found for found in gc.get_objects() if type(found) in _GENERATORS]
        states = list(map(pickle.dumps, alive))
        draw_once()
        moved = (one for one, state in zip(alive, states, strict=True) if pickle.dumps(one) != state)
        self._kept = [one for one in moved if not any(one is own for own in _GLOBAL_GENERATORS)]
        modules = (found for found in gc.get_referrers(*_SEEDERS) if type(found) is dict and "__builtins__" in found)
        others = [names for names in modules if str(names.get("__name__")).split(".")[0] not in ("numpy", "random")]
        self._bindings = [
            (names, name, value)
            for names in (vars(random), vars(np.random), *others)
            for name, value in names.items()
            if any(value is seeder for seeder in _SEEDERS)
        ]

    def draw(self, draw: Callable[[], Values], seed: int) -> Values:
        for number, generator in enumerate(self._kept):
            _reseed(generator, derive_seed(seed, "kept", number))
        with self._mixing(seed), _TorchSeeding(seed):
            return draw()

    @contextmanager
    def _mixing(self, seed: int) -> Iterator[None]:
        unseeded = count()

        def mixed(own: Any) -> Any:
            if own is None or isinstance(own, int | float | str | bytes | list | tuple | np.integer | np.ndarray):
                return derive_seed(seed, ("unseeded", next(unseeded)) if own is None else own) % 2**32
            return own  # a generator, or a part of one

        def seeded(seeder: Any, _instance: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            if args or not kwargs:
                return seeder(mixed(args[0] if args else None), *args[1:], **kwargs)
            return seeder(**{name: mixed(own) if name in _SEED_KEYWORDS else own for name, own in kwargs.items()})

        with ExitStack() as stack:
            stack.enter_context(patch.object(random.Random, "seed", wrapt.FunctionWrapper(random.Random.seed, seeded)))
            for names, name, seeder in self._bindings:
                names[name] = wrapt.FunctionWrapper(seeder, seeded)
                stack.callback(names.__setitem__, name, seeder)
            yield


def _reseed(generator: Any, seed: int) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        generator.seed(seed % 2**32)


class _TorchSeeding(OperatorMode):
    """A generator's methods cannot be replaced. So one with a seed of the problem's gets another just before a draw."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._seed, self._given, self._restoring = seed, {seed}, ExitStack()

    def operate(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if torch.Tag.nondeterministic_seeded in func.tags:
            own = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.Generator)]
            for generator in own or (torch.default_generator, *torch.cuda.default_generators):
                if generator.initial_seed() not in self._given:
                    self._restoring.callback(generator.set_state, generator.get_state())
                    self._given.add(seed := derive_seed(self._seed, generator.initial_seed()))
                    generator.manual_seed(seed)
        return func(*args, **kwargs)

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self._restoring.close()


class FreshBulk(TorchFunctionMode):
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
