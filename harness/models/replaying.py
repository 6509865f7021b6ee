"""Records the calls that a run makes into a model, and makes each again from the same state and arguments.

Comparing what the run returns would not do: one flipped near-tie changes the rest of a generated text.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from harness.engine.model.construct import converted
from harness.engine.model.nesting import walk
from harness.engine.model.outputs import BUFFER, GRADIENT, INPUT, OUTPUT, Leaf, flatten
from harness.engine.model.snapshot import Snapshot
from harness.engine.model.weights import named_tensors
from harness.errors import UsageError
from harness.models import fresh
from harness.models.calls import HOOK_TABLES, Call, autocast_dtype, copied, device_of, tensors_in, watching
from harness.models.shapes import outer_signature

_MOST_SHAPES = 8  # for which a call of one module is kept, beside the calls whose number is a power of two


@dataclass
class ModelCall:
    name: str
    module: nn.Module
    call: Call
    state: Snapshot  # the model's, before it
    autocast: torch.dtype | None
    is_inference: bool
    has_backward: bool = False


def state_of(model: nn.Module) -> Snapshot:
    """Its buffers, attributes and modes."""
    hooks = (vars(module)[name] for module in model.modules() for name in HOOK_TABLES if name in vars(module))
    return Snapshot(model, left_out=[*model.parameters(), *hooks])


def record(model: nn.Module, run: Callable[[], object]) -> tuple[list[ModelCall], int]:
    """Some of the run's outermost calls of the model's modules, and how many it made."""
    kept, counts, device = list[ModelCall](), Counter[nn.Module](), device_of(model)
    paths, seen = {module: path or "the model" for path, module in model.named_modules()}, dict[nn.Module, set[Any]]()
    current: list[ModelCall] = []

    def on_entry(module: nn.Module, call: Call) -> None:
        counts[module] += 1
        shapes, signature = seen.setdefault(module, set()), outer_signature(call)
        if counts[module].bit_count() == 1 or (signature not in shapes and len(shapes) < _MOST_SHAPES):
            shapes.add(signature)
            name = f"call {counts[module]} of {paths[module]}"
            modes = autocast_dtype(device), torch.is_inference_mode_enabled()
            current.append(ModelCall(name, module, copied(call), state_of(model), *modes))

    def on_exit(_module: nn.Module, output: Any) -> None:
        if current:
            kept.append(made := current.pop())
            for tensor in (tensor for tensor in tensors_in(output) if tensor.grad_fn):
                tensor.register_hook(lambda _: setattr(made, "has_backward", True))

    with _outermost(model, on_entry, on_exit):
        run()
    if not kept:
        raise UsageError("`run` called no layer of this model. Give a function that calls it, as in lambda: model(x).")
    return kept, counts.total()


def count_calls(model: nn.Module, run: Callable[[], object]) -> int:
    made: list[nn.Module] = []
    with _outermost(model, lambda module, _: made.append(module), lambda *_: None):
        run()
    return len(made)


def with_other_inputs(made: ModelCall) -> ModelCall:
    """Fresh activations, and a first argument of integers in another order. A stale answer then shows."""
    arguments, keywords = call = copied(made.call)
    names = fresh.parameter_names(made.module.forward)
    for part in (list(arguments), keywords):
        tensors = dict(walk(part, INPUT))
        for name in fresh.activations(part, names):
            fresh.Distribution(tensors[name]).fill(tensors[name])
    given = [*arguments, *(keywords[name] for name in names if name in keywords), *keywords.values()]
    first = next((value for value in given if isinstance(value, torch.Tensor)), None)
    if first is not None and first.dtype in (torch.int32, torch.int64) and 0 not in first.stride():
        first.copy_(first.flatten().roll(1).view_as(first))
    return replace(made, name=f"{made.name}, on other inputs", call=call)


def replay(
    model: nn.Module,
    made: ModelCall,
    before: Callable[[], None],
    dtype: torch.dtype | None = None,
    modes: Iterable[AbstractContextManager[object]] = (),
) -> dict[str, Leaf]:
    """The call's outputs, what became of its arguments and the buffers, and any gradients. `dtype` widens it all."""
    made.state.restore()
    before()
    device = device_of(model)
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(made.is_inference))
        stack.enter_context(torch.set_grad_enabled(made.has_backward))
        stack.enter_context(_widened(model, dtype))
        stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        arguments, keywords = copied(made.call, change=lambda memory: converted(memory, dtype))
        with ExitStack() as calling:
            calling.enter_context(torch.autocast(device.type, made.autocast, enabled=bool(made.autocast and not dtype)))
            for mode in modes:
                calling.enter_context(mode)
            output = made.module(*arguments, **keywords)
            gradients = _gradients(model, output) if made.has_backward else {}
        leaves = flatten(output, OUTPUT, device.type) | flatten(
            dict(enumerate(arguments)) | keywords, INPUT, device.type
        )
        tensors = {BUFFER + name: buffer.detach().clone() for name, buffer in model.named_buffers()} | gradients
        return leaves | {name: Leaf("tensor", tensor) for name, tensor in tensors.items()}


def _outermost(
    model: nn.Module, on_entry: Callable[[nn.Module, Call], None], on_exit: Callable[[nn.Module, Any], None]
) -> AbstractContextManager[None]:
    """Not the calls that a backward makes again for a checkpoint."""
    entered: list[nn.Module] = []

    def enter(module: nn.Module, call: Call) -> None:
        entered.append(module)
        if len(entered) == 1 and torch._C._current_graph_task_id() < 0:
            on_entry(module, call)

    def leave(module: nn.Module, output: Any) -> None:
        if entered[-1:] == [module] and entered.pop() is module and not entered:
            on_exit(module, output)

    return watching(model.modules(), enter, leave)


@contextmanager
def _widened(model: nn.Module, dtype: torch.dtype | None) -> Iterator[None]:
    """In place, since not every model can be copied."""
    memories = [(tensor, tensor.data) for _, _, tensor in named_tensors(model)] if dtype else []
    try:
        for tensor, data in memories:
            with torch.inference_mode(tensor.is_inference()):
                tensor.data = converted(data, dtype)
        yield
    finally:
        for tensor, data in memories:
            tensor.data = data


def _gradients(model: nn.Module, output: Any) -> dict[str, torch.Tensor]:
    """Of the parameters, for incoming gradients that are the same in every dtype."""
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    roots, generator = [tensor for tensor in tensors_in(output) if tensor.requires_grad], torch.Generator()
    if not (roots and weights):
        return {}
    steps = (torch.randint(-8, 8, root.shape, generator=generator, dtype=torch.int8, device="cpu") for root in roots)
    incoming = [(2 * step + 1).to(root) / 16 for step, root in zip(steps, roots, strict=True)]
    found = torch.autograd.grad(roots, list(weights.values()), incoming, allow_unused=True)
    return {GRADIENT + name: grad.to_dense() for name, grad in zip(weights, found, strict=True) if grad is not None}
