"""`harness.apply`: puts solutions into one instance of a model, and takes them out again."""

import os
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from harness.errors import UsageError
from harness.models import verifying
from harness.models.calls import device_of, require_module, require_run
from harness.models.capturing import NoSuchLayer
from harness.models.loading import Factory, factory_of
from harness.models.patches import Patch

_patched: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def apply(model: nn.Module, solutions: Mapping[str, str | os.PathLike[str] | Factory]) -> "Applied":
    """Each key is a class's name, or one module's path. Each value is a solution's file, or its class.

    The solutions run in this process, outside any sandbox, until the end of the `with` block or `remove()`.
    """
    require_module(model)
    if not (isinstance(solutions, Mapping) and solutions):
        raise UsageError('Give the solutions by layer, as in {"LlamaRMSNorm": "solutions/rms_norm/mine.py"}.')
    layers = {name: _layers_named(model, name) for name in solutions}
    chosen = [layer for found in layers.values() for layer in found]
    if twice := [layer for layer in chosen if layer in _patched or chosen.count(layer) > 1]:
        raise UsageError(
            f"A {type(twice[0]).__name__} would have two solutions. Name it once, and remove an earlier one."
        )
    device, patches = device_of(model), {}
    with ExitStack() as held, torch.random.fork_rng([device] if device.type == "cuda" else []):
        for name, solution in solutions.items():
            factory = factory_of(solution, held)
            with torch.no_grad():
                patches[name] = [Patch(layer, factory, device) for layer in layers[name]]
        for patch in (patch for found in patches.values() for patch in found):
            held.callback(_patched.discard, patch.layer)
            held.callback(patch.take_out)
            _patched.add(patch.layer)
            patch.put_in()
        return Applied(model, patches, held.pop_all())


class Applied:
    def __init__(self, model: nn.Module, patches: dict[str, list[Patch]], held: ExitStack) -> None:
        self._model, self._patches, self._held, self._is_in = model, patches, held, True

    @property
    def calls(self) -> dict[str, int]:
        """How often each solution has been called, over all its layers."""
        return {name: sum(patch.calls for patch in patches) for name, patches in self._patches.items()}

    def verify(self, run: Callable[[], object], *, time_budget_s: float = 3.0) -> verifying.Outcome:
        """Compares the whole model with and without the solutions, and times `run()` both ways.

        It calls `run` many times: at least 18, and then for as long as the budget lasts.
        """
        require_run(run)
        if not self._is_in:
            raise UsageError("The solutions have been taken out. Call `verify` inside the `with` block.")
        before = self.calls

        def require_called() -> None:
            if idle := [name for name, calls in self.calls.items() if calls == before[name]]:
                raise UsageError(f"`run` never called the solution for {idle[0]}, so there is nothing to verify.")

        with self._left_in():
            return verifying.verify(self._model, run, self._switch, require_called, time_budget_s)

    def remove(self) -> None:
        self._held.close()
        self._is_in = False

    def __enter__(self) -> "Applied":
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        self.remove()
        if kind is None and (idle := [name for name, calls in self.calls.items() if not calls]):
            warnings.warn(f"The solution for {', '.join(idle)} was never called.", stacklevel=2)

    def __repr__(self) -> str:
        counts = (f"{name} in {len(self._patches[name])} layers, {calls} calls" for name, calls in self.calls.items())
        return f"<{'Applied' if self._is_in else 'Removed'}: {'; '.join(counts)}>"

    def _switch(self, is_on: bool) -> None:
        for patch in (patch for found in self._patches.values() for patch in found):
            (patch.put_in if is_on else patch.take_out)()

    @contextmanager
    def _left_in(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._switch(True)


def _layers_named(model: nn.Module, name: str) -> list[nn.Module]:
    modules = dict(model.named_modules(remove_duplicate=False))
    found = [module for module in model.modules() if type(module).__name__ == name]
    if not (found or name in modules):
        classes = dict.fromkeys(type(module).__name__ for module in modules.values())
        raise NoSuchLayer(name, [*classes, *modules], "a layer of this model")
    return found or [modules[name]]
