"""Puts a solution's outputs through a problem's `canonical`, nested as the reference's were."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from harness.engine.model.arguments import Form, taken_apart
from harness.engine.model.nesting import walk
from harness.engine.model.outputs import OUTPUT, Leaf, Outline, flatten

Canonical = Callable[[Any, Any], Any]  # of an output and the call's inputs


@dataclass(frozen=True)
class Canonicaliser:
    """For one call."""

    function: Canonical
    inputs: Any
    device: str
    outlines: dict[str, Outline]  # of the reference's outputs as it returned them
    nesting: Form
    names: tuple[str, ...]  # of the tensors in that nesting

    @classmethod
    def of(cls, function: Canonical, output: Any, inputs: Any, device: str) -> "Canonicaliser":
        names = {id(value): name for name, value in walk(output, OUTPUT)}
        nesting, tensors = taken_apart(output)
        outlines = {name: leaf.outline for name, leaf in flatten(output, OUTPUT, device).items()}
        return cls(function, inputs, device, outlines, nesting, tuple(names[id(tensor)] for tensor in tensors))

    def leaves(self, outputs: Mapping[str, torch.Tensor]) -> dict[str, Leaf]:
        """Raises whatever the function raises. Indices are used on the host, where a wrong one ends no context."""
        tensors, inputs = [outputs[name] for name in self.names], self.inputs
        if all(tensor.is_floating_point() or tensor.is_complex() for tensor in tensors):
            return flatten(self.function(self.nesting.bind(tensors), inputs), OUTPUT, self.device)
        tensors, inputs = tree_map_only(torch.Tensor, torch.Tensor.cpu, (tensors, inputs))
        output = self.function(self.nesting.bind(tensors), inputs)
        return flatten(tree_map_only(torch.Tensor, lambda tensor: tensor.to(self.device), output), OUTPUT, self.device)
