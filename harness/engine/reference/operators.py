"""Watches or changes the operators that the reference runs."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import flop_registry

from harness.engine.compare.distance import is_inexact
from harness.engine.model.taint import OperatorMode, Taint
from harness.engine.ties.choice_operators import Order, Threshold, as_choice

_ACCUMULATING = ("sum", "mean", "norm", "softmax", "var", "std", "dist", "dot", "mv", "avg_pool")
_FUSED_WITH_DROPOUT = ("attention", "rnn", "lstm", "gru")
_ALLOCATING = ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")
_NARROW_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Draw:
    operator: Any
    generators: list[torch.Tensor]  # their states before it
    result: Any


def _generators() -> list[torch.Generator]:
    return [torch.default_generator, *torch.cuda.default_generators[:1]]


def _is_seeded(operator: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in operator.tags


class Observer(OperatorMode):
    """Counts the work, keeps each random draw, and finds the operators whose choices rounding could change."""

    def __init__(self) -> None:
        super().__init__()
        self.flops = 0
        self.rounds = self.allocates = False
        self.draws: list[Draw] = []
        self.drawn = Taint()  # what depends on them
        self.choices: set[str] = set()
        self.with_values: set[str] = set()  # the choices that return values beside their indices

    def operate(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        before = [generator.get_state() for generator in _generators()] if _is_seeded(func) else []
        result = func(*args, **kwargs)
        if has_drawn := not all(map(torch.equal, before, (generator.get_state() for generator in _generators()))):
            self.draws.append(Draw(func, before, result.clone() if isinstance(result, torch.Tensor) else result))
        self.drawn.follow(func, (args, kwargs), result, is_source=has_drawn)
        name = func.overloadpacket.__name__
        self._note_choice(name, as_choice(func, args, kwargs))
        if counter := flop_registry.get(func.overloadpacket):
            self.flops += counter(*args, **kwargs, out_val=result)
        self.allocates |= _leaves_unwritten(func, result)
        computes = counter or torch.Tag.pointwise in func.tags or any(word in name for word in _ACCUMULATING)
        first = result[0] if isinstance(result, tuple) else result
        if name == "_to_copy":  # a cast to fewer bits
            computes = first.element_size() < args[0].element_size()
        self.rounds |= (
            bool(computes) and name != "clone" and isinstance(first, torch.Tensor) and first.is_floating_point()
        )
        return result

    @property
    def only_drops_out(self) -> bool:
        names = (draw.operator.overloadpacket.__name__ for draw in self.draws)
        return all(
            any(word in name for word in ("dropout", "bernoulli", "rand_", *_FUSED_WITH_DROPOUT)) or name == "rand"
            for name in names
        )

    def _note_choice(self, name: str, choice: Threshold | Order | None) -> None:
        if isinstance(choice, Order):
            if not choice.is_stable or (self.rounds and choice.operands[0].is_floating_point()):
                self.choices.add(name)
                self.with_values |= {name} if choice.returns_values else set()
        elif choice and (self.rounds or choice.divides):
            self.choices.add(name)


class Replay(OperatorMode):
    """Gives a run in a wider dtype the random numbers of the reference's own run, which it would not draw by itself."""

    def __init__(self, draws: list[Draw], dtype: torch.dtype) -> None:
        super().__init__()
        self.pending, self._dtype = deque(draws), dtype

    def operate(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not (self.pending and self.pending[0].operator is func):
            return func(*args, **kwargs)
        draw, name = self.pending.popleft(), func.overloadpacket.__name__
        if name == "native_dropout":
            mask = draw.result[1]
            return args[0] * mask * (1 / (1 - args[1]) if args[1] < 1 else 0.0), mask
        if any(word in name for word in _FUSED_WITH_DROPOUT) or not isinstance(draw.result, torch.Tensor):
            for generator, state in zip(_generators(), draw.generators, strict=True):
                generator.set_state(state)
            return func(*args, **kwargs)
        if name.endswith("_"):
            return args[0].copy_(draw.result)
        return draw.result.to(self._dtype, copy=True) if draw.result.is_floating_point() else draw.result.clone()


class Unwritten(OperatorMode):
    """Fills the memory that `torch.empty` gives: with zeros, or to mark it with NaN, and with 1 for other dtypes."""

    def __init__(self, *, marks: bool) -> None:
        super().__init__()
        self._marks = marks

    def operate(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        if _leaves_unwritten(func, result):
            result.fill_((torch.nan if is_inexact(result) else 1) if self._marks else 0)
        return result


def _leaves_unwritten(operator: Any, result: Any) -> bool:
    is_allocation = operator.overloadpacket.__name__ in _ALLOCATING and result.layout == torch.strided
    return is_allocation and result.numel() > 0 and "float4" not in str(result.dtype)


class _Promotion(TorchFunctionMode):
    """Whatever the reference makes or casts as a narrower float is made in the wide dtype."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.Tensor.float, torch.Tensor.half, torch.Tensor.bfloat16):
            return args[0].to(self._dtype, **(kwargs or {}))
        if func is not torch.Tensor.view:
            args = list(map(self._promoted, args))
            kwargs = {key: self._promoted(value) for key, value in (kwargs or {}).items()}
        return func(*args, **(kwargs or {}))

    def _promoted(self, value: Any) -> Any:
        return self._dtype if isinstance(value, torch.dtype) and value in _NARROW_FLOATS else value


@contextmanager
def exactly(dtype: torch.dtype) -> Iterator[None]:
    """Runs the reference without TF32, and with `dtype` for every float of 16 bits or more."""
    with ExitStack() as restored:
        restored.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(dtype)
        for owner, name, value in _without_tf32() if dtype == torch.float32 else ():
            restored.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        with _Promotion(dtype):
            yield


def _without_tf32() -> list[tuple[Any, str, Any]]:
    """By torch's newer flags where it has them, since the older ones cannot be read once a problem has set those."""
    backends: Any = torch.backends
    if not hasattr(backends, "fp32_precision"):
        return [(backends.cudnn, "allow_tf32", False), (backends.cuda.matmul, "allow_tf32", False)]
    owners = backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul, backends.mkldnn.conv
    return [(owner, "fp32_precision", "ieee") for owner in owners]
