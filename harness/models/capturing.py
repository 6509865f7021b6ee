"""`harness.capture`: a model's layers by class, each of which can be saved as a problem."""

import difflib
import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from tabulate import tabulate
from torch import nn

from harness.engine.model.arguments import dtype_name
from harness.errors import UsageError
from harness.models import saving
from harness.models.calls import require_module, require_run, tensors_in
from harness.models.recording import MOST_FAMILIES, Recording, Sample
from harness.system.notices import say_once

_MOST_SHOWN = 3  # shapes in a row of the table


def capture(model: nn.Module, run: Callable[[], object]) -> "Layers":
    """Calls `run()` once, which may call the model in any way. The result prints as a table."""
    require_module(model)
    require_run(run)
    recording = Recording(model, run)
    if not recording.calls:
        raise UsageError("`run` called no layer of this model. Give the model that it calls.")
    return Layers(type(model).__name__, recording)


class NoSuchLayer(UsageError, KeyError):
    def __init__(self, name: object, known: Sequence[str], what: str) -> None:
        close = difflib.get_close_matches(str(name), known) or known[:10]
        super().__init__(f"{name!r} is neither the class nor the path of {what}. Try one of: {', '.join(close)}.")

    def __str__(self) -> str:
        return str(self.args[0])


class Layer:
    """The modules of one class, or the one at a path, as the run called them."""

    def __init__(self, name: str, model: str, modules: Sequence[nn.Module], recording: Recording) -> None:
        self.name, self._model = name, model
        self.paths = tuple(recording.paths[module] for module in modules)
        self.calls = sum(recording.calls[path] for path in self.paths)
        self.share = recording.shares.of(set(self.paths))  # of the run's time, with all that they call
        groups = (group for kind in dict.fromkeys(map(type, modules)) for group in recording.groups(kind))
        counted = ((group.sample, sum(group.calls[path] for path in self.paths)) for group in groups)
        self._samples = [(sample, calls) for sample, calls in counted if calls]

    @property
    def most_gain(self) -> float:
        """The whole run's speedup if these layers took no time."""
        return 1 / (1 - self.share) if self.share < 1 else math.inf

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """Of each workload's first tensor, the most called first."""
        firsts = (tensors_in(sample.call)[:1] for sample in self._by_calls())
        return list(dict.fromkeys(tuple(tensor.shape) for first in firsts for tensor in first))

    @property
    def dtypes(self) -> list[str]:
        tensors = (tensor for sample in self._by_calls() for tensor in tensors_in(sample.call))
        return list(dict.fromkeys(dtype_name(tensor.dtype) for tensor in tensors))

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Writes a problem, and its data beside it. Its `Model`, and a `ModelNew`, take one argument: the layer."""
        if fault := next((sample for sample, _ in self._samples if not isinstance(sample, Sample)), None):
            raise UsageError(f"{self.name} or its arguments cannot be copied: {fault}. Save a layer inside it.")
        if missed := self.calls - sum(calls for _, calls in self._samples):
            why = f"{self.name} has over {MOST_FAMILIES} kinds of calls, so {missed} calls were not kept"
            if not self._samples:
                raise UsageError(f"{why}. Capture a part of the model.")
            say_once(f"{why}.")
        return saving.save(Path(path).expanduser(), self.name, self._model, self._samples)

    def __repr__(self) -> str:
        return _table([self])

    def _by_calls(self) -> list[Sample]:
        return [sample for sample, _ in sorted(self._samples, key=lambda pair: -pair[1]) if isinstance(sample, Sample)]


class Layers(Mapping[str, Layer]):
    """By class name, the largest share first. A module's path, such as `layer2.0.downsample`, gives that one alone."""

    def __init__(self, model: str, recording: Recording) -> None:
        self._model, self._recording, by_class = model, recording, defaultdict(list)
        self._called = {path: module for module, path in recording.paths.items() if recording.calls[path]}
        for module in self._called.values():
            by_class[type(module).__name__].append(module)
        layers = (Layer(name, model, modules, recording) for name, modules in by_class.items())
        self._layers = {layer.name: layer for layer in sorted(layers, key=lambda layer: -layer.share)}

    def __getitem__(self, name: str) -> Layer:
        if name in self._layers:
            return self._layers[name]
        if name not in self._called:
            raise NoSuchLayer(name, [*self._layers, *self._called], "a layer that the run called")
        return Layer(name, self._model, [self._called[name]], self._recording)

    def __iter__(self) -> Iterator[str]:
        return iter(self._layers)

    def __len__(self) -> int:
        return len(self._layers)

    def __repr__(self) -> str:
        return _table(list(self._layers.values()))


def _table(layers: Sequence[Layer]) -> str:
    def row(layer: Layer) -> list[object]:
        shapes = ["x".join(map(str, shape)) or "scalar" for shape in layer.shapes]
        more = f" and {len(shapes) - _MOST_SHOWN} more" * (len(shapes) > _MOST_SHOWN)
        gain = f"{layer.most_gain:.2f}x" if layer.most_gain < 100 else ">100x"
        counts = len(layer.paths), layer.calls
        return [
            layer.name,
            *counts,
            f"{layer.share:.1%}",
            gain,
            ", ".join(layer.dtypes),
            ", ".join(shapes[:_MOST_SHOWN]) + more,
        ]

    headers = "layer", "modules", "calls", "share", "most gain", "dtypes", "shapes"
    aligned = "left", "right", "right", "right", "right", "left", "left"
    return str(tabulate(map(row, layers), headers, colalign=aligned, disable_numparse=True))
