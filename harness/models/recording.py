"""Runs a model once, and keeps a sample of each kind of call that its layers get."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from harness.models import shapes
from harness.models.calls import Call, autocast_dtype, copied, device_of, tensors_in, watching
from harness.models.shapes import Family, Group
from harness.models.shares import Shares

MOST_FAMILIES = 64  # of one class, which bounds the memory
_COPIED_BUFFER_BYTES = 256 << 20  # larger buffers are taken for weights, and read when the layer is saved
_HOST = torch.device("cpu")


@dataclass(frozen=True)
class Sample:
    """A layer and its arguments just before one call. Parameters are the model's own, and the rest is on the host."""

    path: str
    layer: nn.Module
    call: Call
    device: torch.device
    autocast: torch.dtype | None


class Recording:
    """The first layer that gets some arguments speaks for the equal layers that get the same.

    Only its calls are looked at in depth. A cache that all layers share looks different to each of them.
    """

    def __init__(self, model: nn.Module, run: Callable[[], object]) -> None:
        self.paths = {module: path for path, module in model.named_modules()}
        self.calls: Counter[str] = Counter()  # by path
        self.shares = Shares(device := device_of(model))
        self._device = device
        self._families: dict[type, dict[Hashable, Family]] = defaultdict(dict)
        self._configurations: dict[tuple[nn.Module, bool], int] = {}
        self._numbers: dict[Hashable, int] = {}
        self._speakers: dict[Hashable, tuple[nn.Module, Group | None]] = {}  # each with the group of its last call
        with watching(self.paths, self._on_entry, self._on_exit):
            self.shares.resume()
            run()
            self.shares.pause()

    def groups(self, kind: type) -> list[Group]:
        """Each one's sample is a `Sample`, or the exception that copying it raised."""
        return [group for family in self._families[kind].values() for group in family.groups]

    def _on_entry(self, module: nn.Module, call: Call) -> None:
        self.shares.pause()
        path, autocast = self.paths[module], autocast_dtype(self._device)
        layer = self._configuration(module), autocast
        speaker, group = self._speakers.get(kind := (layer, shapes.outer_signature(call)), (module, None))
        if speaker is module:
            self._speakers[kind] = module, self._count(module, layer, call, autocast)
        elif group:
            group.current.calls[path] += 1
        self.calls[path] += 1
        self.shares.enter(path, kind)
        self.shares.resume()

    def _on_exit(self, module: nn.Module, _output: Any) -> None:
        self.shares.pause()
        self.shares.leave(self.paths[module])
        self.shares.resume()

    def _configuration(self, module: nn.Module) -> int:
        if (key := (module, module.training)) not in self._configurations:
            self._configurations[key] = self._numbers.setdefault(shapes.configuration(module), len(self._numbers))
        return self._configurations[key]

    def _count(self, module: nn.Module, layer: Hashable, call: Call, autocast: torch.dtype | None) -> Group | None:
        signature, families = shapes.whole_signature(call), self._families[type(module)]
        if (key := (layer, signature.family)) not in families and len(families) == MOST_FAMILIES:
            return None
        group = families.setdefault(key, Family()).add(signature.sizes, self.paths[module])
        if group.sample is None:
            try:
                group.sample = self._sample(module, call, autocast)
            except Exception as error:  # which matters only if this layer is saved
                group.sample = error.with_traceback(None)
        return group

    def _sample(self, module: nn.Module, call: Call, autocast: torch.dtype | None) -> Sample:
        buffers = list(module.buffers())
        shared = buffers if sum(buffer.nbytes for buffer in buffers) > _COPIED_BUFFER_BYTES else []
        device = next((tensor.device for tensor in tensors_in(call) if not tensor.is_cpu), device_of(module))
        return Sample(self.paths[module], copied(module, _HOST, shared=shared), copied(call, _HOST), device, autocast)
