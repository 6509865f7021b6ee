"""Holds a model with solutions in it against its float64 self, by the tolerance that the judge uses."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from harness.engine.compare import tolerance
from harness.engine.compare.distance import is_inexact
from harness.engine.compare.values import Expected, compare_outlines, compare_values
from harness.engine.model.outputs import GRADIENT, OUTPUT, Leaf
from harness.engine.reference.operators import Observer, Replay, exactly
from harness.models.replaying import ModelCall, replay, with_other_inputs
from harness.record import Verdict

Leaves = dict[str, Leaf]
Note = Callable[[str], object]


class NoAnswer(Exception):
    """The model by itself gives nothing to judge by. The message says why."""


def compare(
    model: nn.Module, calls: Sequence[ModelCall], switch: Callable[[bool], None], note: Note
) -> tuple[Verdict, str] | None:
    """The first fault in these calls, or in the first of each module's on other inputs. Raises NoAnswer."""
    others = [with_other_inputs(made) for made in {made.module: made for made in reversed(calls)}.values()]
    judged = False
    for made in (*calls, *others):
        try:
            expected, is_meaningful = _expected(model, made, partial(switch, False), note)
        except Exception as error:
            if any(made is other for other in others):
                note("The model does not take other inputs, so a stale output would pass.")
                continue
            raise NoAnswer(f"{made.name} cannot be made again: {type(error).__name__}: {error}") from error
        judged |= is_meaningful
        try:
            actual = replay(model, made, partial(switch, True))
        except Exception as error:
            return Verdict.RUNTIME_ERROR, f"{made.name}: {type(error).__name__}: {error}"
        if fault := _fault(actual, expected):
            return Verdict.INCORRECT, f"{made.name}: {fault}"
    if not judged:
        raise NoAnswer("no output of the model is near its float64 self, so none can show a fault. Use a wider dtype")
    return None


def _expected(
    model: nn.Module, made: ModelCall, take_out: Callable[[], None], note: Note
) -> tuple[dict[str, Expected], bool]:
    """Also whether some output is near enough to the truth to mean anything."""
    observer = Observer()
    own = replay(model, made, take_out, modes=[observer] * any(module.training for module in model.modules()))
    truths = _truths(model, made, take_out, observer, own, note)
    floats = [made.autocast, *(weight.dtype for weight in model.parameters() if weight.element_size() > 1)]
    narrow = [dtype for dtype in floats if dtype and dtype.is_floating_point]
    expected, is_meaningful = {}, False
    for name, leaf in own.items():
        truth = (truths or own)[name].tensor
        if leaf.tensor is None or truth is None:
            expected[name] = Expected(leaf.outline)
        elif not is_inexact(truth):
            expected[name] = Expected(leaf.outline, truth, alternatives=(leaf.tensor,))
            is_meaningful |= name.startswith(OUTPUT)
        else:
            truth, bands, scales, is_finite = tolerance.sized_up(truth, leaf.tensor, None)
            # A few elements, such as a loss, may be near the truth by chance. Then the model's dtype sets the least.
            shows_error = truths is not None and truth.numel() >= tolerance.POOLED_BELOW_ELEMENTS
            dtype = leaf.tensor.dtype if shows_error else max([leaf.tensor.dtype, *narrow], key=_epsilon)
            allowed = tolerance.allowances(scales, dtype, stress=False, has_truth=shows_error)
            others = () if is_finite else (leaf.tensor,)
            expected[name] = Expected(
                leaf.outline, truth, allowed.pop(0), scales[0].scale, bands, allowed, alternatives=others
            )
            is_meaningful |= name.startswith(OUTPUT) and not scales[0].is_meaningless
    return expected, is_meaningful


def _truths(
    model: nn.Module, made: ModelCall, take_out: Callable[[], None], observer: Observer, own: Leaves, note: Note
) -> Leaves | None:
    """In float64, or else in float32 for a narrower model. None if neither runs or fits."""
    is_narrow = made.autocast or any(weight.element_size() < 4 for weight in model.parameters())
    for dtype in (torch.float64, torch.float32)[: 2 if is_narrow else 1]:
        try:
            modes: list[Any] = [exactly(dtype), *[Replay(observer.draws, dtype)] * bool(observer.draws)]
            truths = replay(model, made, take_out, dtype, modes)
            if _shapes(truths) == _shapes(own):
                return truths
            why = "its result there has another form"
        except Exception as error:
            why = f"{type(error).__name__}: {str(error).partition(chr(10))[0][:100]}"
        note(f"The model does not run in {str(dtype).removeprefix('torch.')} ({why}), so the truth is narrower.")
    return None


def _fault(actual: Leaves, expected: dict[str, Expected]) -> str:
    outlines = {name: leaf.outline for name, leaf in actual.items() if name in expected or GRADIENT not in name}
    if found := compare_outlines(outlines, expected):
        return f"{found[0]} {found[1].message}"
    for name, wanted in expected.items():
        tensor = actual[name].tensor
        if tensor is not None and wanted.truth is not None and (mismatch := compare_values(tensor, wanted)):
            return f"{name} {mismatch.message}"
    return ""


def _shapes(leaves: Leaves) -> dict[str, tuple[int, ...]]:
    return {name: leaf.outline.shape for name, leaf in leaves.items()}


def _epsilon(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps
