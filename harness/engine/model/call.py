"""Calls a model once, and collects its outputs, buffers and changed inputs by name."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from harness.engine.model import modes
from harness.engine.model.arguments import Form, bound
from harness.engine.model.nesting import walk
from harness.engine.model.outputs import BUFFER, GRADIENT, INPUT, OUTPUT, Leaf, as_leaf, flatten
from harness.engine.model.seeds import seed_everything
from harness.engine.model.state import LinkedState
from harness.trial import BACKWARD


@dataclass(frozen=True)
class Call:
    form: Form
    mode: str
    seed: int
    guarded_bytes: tuple[int, ...] | None = None  # the outputs' sizes, to have free memory poisoned and watched


@dataclass(frozen=True)
class Prepared:
    """One call with its arguments bound. Only `run` belongs on the clock."""

    run: Callable[[], Any]  # gives the output; in backward mode, the output and the gradients
    arguments: Any
    given: dict[str, Any]  # each value among the arguments, by its leaf's name
    variables: dict[str, torch.Tensor] | None  # in backward mode, what the gradients are taken of

    def output(self, result: Any) -> Any:
        return result if self.variables is None else result[0]


class ModelCaller:
    def __init__(self, model: nn.Module, state: LinkedState, device: str, built_modes: modes.Modes) -> None:
        self.model, self.state, self._device, self._built_modes = model, state, device, built_modes
        self.forward: Callable[..., Any] = model
        self._cotangents: dict[str, torch.Tensor] = {}
        self._training: bool | None = None

    def enter(self, mode: str, seed: int) -> None:
        """Sets the model's mode, autograd and the generators, for the calls that follow."""
        training = mode != "eval"
        if self._training != training or modes.has_left(self.model, training, self._built_modes):
            # Only on a change, as a user would: `train` is no hook for work before each call.
            modes.switch(self.model, training, self._built_modes)
            self._training = training
        torch.set_grad_enabled(mode == BACKWARD)
        seed_everything(seed)

    def prepare(self, form: Form, mode: str, tensors: Sequence[torch.Tensor]) -> Prepared:
        if mode == BACKWARD:
            tensors = [t.detach().requires_grad_(t.is_floating_point() or t.is_complex()) for t in tensors]
        arguments = form.bind(tensors)
        forward, given = bound(self.forward, arguments), dict(walk(arguments, INPUT))
        if mode != BACKWARD:
            return Prepared(forward, arguments, given, None)
        candidates = given | self.state.tensors("parameter")
        variables = {name: t for name, t in candidates.items() if isinstance(t, torch.Tensor) and t.requires_grad}
        return Prepared(partial(self._with_gradients, forward, variables), arguments, given, variables)

    def collect(self, call: Prepared, result: Any) -> dict[str, Leaf]:
        torch.set_grad_enabled(False)
        leaves = flatten(call.output(result), OUTPUT, self._device)
        for name, value in walk(call.arguments, INPUT):  # the call may have changed its arguments' fields too
            if value is call.given.get(name) and isinstance(value, torch.Tensor):
                leaves[name] = Leaf("tensor", value.detach())
            elif name not in call.given or not _is_unchanged(call.given[name], value):
                leaves[name] = as_leaf(value, name, self._device)
        for name, tensor in self.state.tensors("buffer").items():
            leaves[BUFFER + name] = Leaf("tensor", self.state.laid_out(name, tensor))
        for name, gradient in zip(call.variables, result[1], strict=False) if call.variables else ():
            if gradient is not None:
                dense = gradient.to_dense()
                leaves[GRADIENT + name] = Leaf(
                    "tensor", dense if name in call.given else self.state.laid_out(name, dense)
                )
        return leaves

    def _with_gradients(
        self, forward: Callable[[], Any], variables: dict[str, torch.Tensor]
    ) -> tuple[Any, Sequence[torch.Tensor | None]]:
        output = forward()
        roots = {name: t for name, t in walk(output, OUTPUT) if isinstance(t, torch.Tensor) and t.requires_grad}
        if not (roots and variables):
            return output, ()
        seeds = [self._cotangent(name, root) for name, root in roots.items()]
        return output, torch.autograd.grad(list(roots.values()), list(variables.values()), seeds, allow_unused=True)

    def _cotangent(self, name: str, root: torch.Tensor) -> torch.Tensor:
        """The gradient fed into an output: odd sixteenths, which every dtype holds. It is made once for a shape."""
        kept = self._cotangents.get(name)
        if kept is None or (kept.shape, kept.dtype) != (root.shape, root.dtype):
            generator = torch.Generator(root.device).manual_seed(sum(name.encode()))
            steps = torch.randint(-8, 8, root.shape, generator=generator, device=root.device, dtype=torch.int8)
            kept = self._cotangents[name] = (steps * 2 + 1).to(root.dtype) / 16
        return kept


def _is_unchanged(before: Any, after: Any) -> bool:
    return before is after or (type(before) is type(after) and type(after) in (int, float, str) and before == after)
