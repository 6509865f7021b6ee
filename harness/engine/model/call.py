"""Calls a model once, and collects its outputs, buffers and changed inputs by name."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from harness.engine.model import modes
from harness.engine.model.arguments import Form, bound
from harness.engine.model.canonical import Canonical, Canonicaliser
from harness.engine.model.entry_point import DestinationPassing
from harness.engine.model.nesting import walk
from harness.engine.model.outputs import BUFFER, GRADIENT, INCOMING, INPUT, OUTPUT, Leaf, as_codes, as_leaf, flatten
from harness.engine.model.seeds import seed_everything
from harness.engine.model.state import LinkedState
from harness.trial import BACKWARD, BROADCAST, EXPANDED, PACKED, STRIDED


@dataclass(frozen=True)
class Call:
    form: Form
    mode: str
    seed: int
    guarded_bytes: tuple[int, ...] | None = None  # the outputs' sizes, to have free memory poisoned and watched
    incoming: str = PACKED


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
    def __init__(
        self,
        model: nn.Module,
        state: LinkedState,
        device: str,
        built_modes: modes.Modes,
        canonical: Canonical | None = None,
        autocast: str = "",
    ) -> None:
        self.model, self.state, self._device, self._built_modes = model, state, device, built_modes
        self.forward: Callable[..., Any] = model
        self._canonical, self._autocast = canonical, autocast
        self.canonicaliser: Canonicaliser | None = None  # for the last call
        self._incoming: dict[str, tuple[str, torch.Tensor]] = {}  # each output's gradient, with its layout
        self._fed: list[str] = []  # the outputs that the last call gave one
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

    def prepare(self, form: Form, mode: str, tensors: Sequence[torch.Tensor], incoming: str = PACKED) -> Prepared:
        if mode == BACKWARD:
            tensors = [t.detach().requires_grad_(t.is_floating_point() or t.is_complex()) for t in tensors]
        arguments = form.bind(tensors)
        forward, given = bound(self.forward, arguments), dict(walk(arguments, INPUT))
        if isinstance(self.model, DestinationPassing):
            forward = partial(forward, *self.model.destinations())
        forward = partial(self._under_autocast, forward) if self._autocast else forward
        if mode != BACKWARD:
            return Prepared(forward, arguments, given, None)
        candidates = given | self.state.tensors("parameter")
        variables = {name: t for name, t in candidates.items() if isinstance(t, torch.Tensor) and t.requires_grad}
        return Prepared(partial(self._with_gradients, forward, variables, incoming), arguments, given, variables)

    def collect(self, call: Prepared, result: Any, *, raw: bool = False) -> dict[str, Leaf]:
        torch.set_grad_enabled(False)
        leaves = flatten(output := call.output(result), OUTPUT, self._device)
        if self._canonical and not raw:
            self.canonicaliser = Canonicaliser.of(self._canonical, output, call.arguments, self._device)
            leaves = flatten(self._canonical(output, call.arguments), OUTPUT, self._device)
        for name, value in walk(call.arguments, INPUT):  # the call may have changed its arguments' fields too
            if value is call.given.get(name) and isinstance(value, torch.Tensor):
                leaves[name] = Leaf("tensor", as_codes(value.detach()))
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
        for name in self._fed if call.variables else ():
            leaves[INCOMING + name] = Leaf("tensor", self._incoming[name][1])
        return leaves

    def _under_autocast(self, forward: Callable[[], Any]) -> Any:
        with torch.autocast(self._device, getattr(torch, self._autocast)):
            return forward()

    def _with_gradients(
        self, forward: Callable[[], Any], variables: dict[str, torch.Tensor], incoming: str
    ) -> tuple[Any, Sequence[torch.Tensor | None]]:
        output = forward()
        roots = {name: t for name, t in walk(output, OUTPUT) if isinstance(t, torch.Tensor) and t.requires_grad}
        self._fed = list(roots)
        if not (roots and variables):
            return output, ()
        seeds = [self._gradient_for(name, root, incoming) for name, root in roots.items()]
        return output, torch.autograd.grad(list(roots.values()), list(variables.values()), seeds, allow_unused=True)

    def _gradient_for(self, name: str, root: torch.Tensor, layout: str) -> torch.Tensor:
        """It is made once for a shape and a layout."""
        was, kept = self._incoming.get(name, ("", root))
        if (was, kept.shape, kept.dtype) != (layout, root.shape, root.dtype):
            self._incoming[name] = layout, _incoming_gradient(root, layout, seed=sum(name.encode()))
        return self._incoming[name][1]


def _incoming_gradient(root: torch.Tensor, layout: str, seed: int) -> torch.Tensor:
    """Odd sixteenths, which every dtype holds."""
    shape = list(root.shape)
    if shape and layout != PACKED:
        shape = {STRIDED: [*shape[:-1], 2 * shape[-1]], BROADCAST: [1, *shape[1:]], EXPANDED: []}[layout]
    generator = torch.Generator(root.device).manual_seed(seed)
    steps = torch.randint(-8, 8, shape, generator=generator, device=root.device, dtype=torch.int8)
    values = (steps * 2 + 1).to(root.dtype) / 16
    return values[..., root.shape[-1] :] if layout == STRIDED and shape else values.expand(root.shape)


def _is_unchanged(before: Any, after: Any) -> bool:
    return before is after or (type(before) is type(after) and type(after) in (int, float, str) and before == after)
