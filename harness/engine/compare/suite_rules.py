"""Each suite's own test of an output against the reference's. None of them decides a verdict here."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import torch

from harness.engine.compare.distance import chunks
from harness.engine.model.arguments import dtype_name
from harness.engine.model.outputs import Outline
from harness.record import KERNELBENCH, Errors
from harness.sources.suites import FLASHINFER, KERNELBENCH_HARD, SOL_EXECBENCH
from harness.sources.suites.definition import Tolerance

Outputs = Mapping[str, torch.Tensor]
_HARDS_DEFAULTS = {"float16": 1e-2, "bfloat16": 1e-2, "float8_e4m3fn": 0.1, "float8_e5m2": 0.1}
_HARDS_DEFAULTS |= {"int8": 0.0, "int32": 0.0, "int64": 0.0}


class Rule:
    """A method that returns text gives the reason for a rejection, or nothing."""

    suite: str
    trials: int
    mode = "eval"
    has_default_weights = False  # both models are built afresh under one seed, and nothing is copied
    caveat = ""  # for a note
    is_applied = True  # false where the suite has an evaluator of its own for this problem

    def source_fault(self, text: str) -> str:
        return ""

    def form_fault(self, wanted: Mapping[str, Outline], actual: Mapping[str, Outline]) -> str:
        wrong = (name for name, outline in wanted.items() if not self.fits(outline, actual.get(name)))
        return next((f"{name} is {actual.get(name) or 'missing'}, expected {wanted[name]}" for name in wrong), "")

    def fits(self, wanted: Outline, actual: Outline | None) -> bool:
        return actual == wanted

    def values_fault(self, wanted: Outputs, actual: Outputs, inputs: list[torch.Tensor]) -> str:
        faults = ((name, self.fault(wanted[name], actual[name])) for name in wanted)
        return next((f"{name}: {why}" if len(wanted) > 1 else why for name, why in faults if why), "")

    def fault(self, wanted: torch.Tensor, actual: torch.Tensor) -> str:
        raise NotImplementedError

    def scale(self, wanted: torch.Tensor) -> torch.Tensor:
        """What the suite divides an error by, to make it relative."""
        return wanted.abs() + 1e-8

    def errors(self, wanted: Outputs, actual: Outputs) -> Errors:
        """The largest finite ones, as a trace file gives them."""
        absolute, relative, has_nan, has_inf = 0.0, 0.0, False, False
        for want, got in (pair for name in wanted for pair in _floats(wanted[name], actual[name])):
            error = (got - want).abs()
            absolute = max(absolute, float(error.nan_to_num(0, 0).max()))
            relative = max(relative, float((error / self.scale(want)).nan_to_num(0, 0).max()))
            has_nan |= bool((got.isnan() & ~want.isnan()).any())
            has_inf |= bool((got.isinf() & (got != want)).any())
        return Errors(absolute, relative, has_nan, has_inf)


@dataclass
class KernelBenchRule(Rule):
    tolerance: float
    suite, trials, mode, has_default_weights = KERNELBENCH, 5, "train", True

    def form_fault(self, wanted: Mapping[str, Outline], actual: Mapping[str, Outline]) -> str:
        if (outline := wanted.get("output")) is None or outline.kind != "tensor":
            return "its rule only takes a single tensor as the output"
        given = actual.get("output")
        return "" if given == outline else f"the output is {given or 'not a tensor'}, expected {outline}"

    def fault(self, wanted: torch.Tensor, actual: torch.Tensor) -> str:
        if all(torch.allclose(want, got, self.tolerance, self.tolerance) for want, got in chunks(wanted, actual)):
            return ""
        largest = max(float((want.double() - got.double()).abs().max()) for want, got in chunks(wanted, actual))
        return f"not allclose at {self.tolerance:g}: the largest difference is {largest:.3g}"


@dataclass
class SolExecBenchRule(Rule):
    tolerance: Tolerance
    caveat: str = ""
    suite, trials = SOL_EXECBENCH, 10

    def scale(self, wanted: torch.Tensor) -> torch.Tensor:
        return wanted.abs().clamp(min=self.tolerance.max_atol)

    def fault(self, wanted: torch.Tensor, actual: torch.Tensor) -> str:
        stated, tally, is_wanted, is_given = self.tolerance, _Tally(), False, False
        for want, got in _floats(wanted, actual):
            if stated.allow_negative_inf:
                kept = ~(want.isneginf() & got.isneginf())
                want, got = want[kept], got[kept]
            if not (got.isfinite().all() and want.isfinite().all()):
                return f"{'the reference' if got.isfinite().all() else 'it'} has NaN or infinity"
            is_wanted, is_given = is_wanted or bool(want.any()), is_given or bool(got.any())
            tally.add(error := (got - want).abs(), error > stated.max_atol + stated.max_rtol * want.abs())
        if is_wanted and not is_given:
            return "it is all zeros"
        if tally.largest > stated.max_error_cap:
            return f"the largest difference is {tally.largest:.3g}, above the cap of {stated.max_error_cap:g}"
        return tally.fault(stated.max_atol, stated.max_rtol, stated.required_matched_ratio)


@dataclass
class FlashInferRule(Rule):
    matched_share: float = 1.0
    is_applied: bool = True
    caveat: str = ""
    suite, trials = FLASHINFER, 3

    def fault(self, wanted: torch.Tensor, actual: torch.Tensor) -> str:
        tally = _Tally()
        for want, got in _floats(wanted, actual):
            if not got.isfinite().all():
                return "it has NaN or infinity"
            tally.add(error := (got - want).abs(), (error > 0.01) & (error / self.scale(want) > 0.01))
        return tally.fault(0.01, 0.01, self.matched_share)


@dataclass
class KernelBenchHardRule(Rule):
    tolerances: Mapping[str, list[float]] = field(default_factory=dict)  # atol and rtol, by dtype
    forbidden: tuple[str, ...] = ()
    is_top_k: bool = False  # so the second output is judged by the values that it selects from the first input
    suite, trials = KERNELBENCH_HARD, 3
    caveat = "KernelBench-Hard's rule was applied without the rescaled and generated cases of its check.py."

    def source_fault(self, text: str) -> str:
        return next((f"its text holds the forbidden {word}" for word in self.forbidden if word in text), "")

    def fits(self, wanted: Outline, actual: Outline | None) -> bool:
        return actual is not None and (actual.kind, actual.shape) == (wanted.kind, wanted.shape)

    def values_fault(self, wanted: Outputs, actual: Outputs, inputs: list[torch.Tensor]) -> str:
        if self.is_top_k and len(wanted) == 2:
            (values, indices), scores = wanted, inputs[0]
            chosen = actual[indices].long()
            if chosen.min() < 0 or chosen.max() >= scores.shape[-1]:
                return f"{indices} is out of range"
            wanted, actual = dict.fromkeys(wanted, wanted[values]), {**actual, indices: scores.gather(-1, chosen)}
        return super().values_fault(wanted, actual, inputs)

    def fault(self, wanted: torch.Tensor, actual: torch.Tensor) -> str:
        dtype, tally = dtype_name(wanted.dtype), _Tally()
        atol, rtol = self.tolerances.get(dtype) or [_HARDS_DEFAULTS.get(dtype, 1e-4)] * 2
        for want, got in _floats(wanted, actual, torch.float32 if atol or rtol else torch.float64):
            if not got.isfinite().all():
                return "it has NaN or infinity"
            tally.add((got - want).abs(), ~torch.isclose(want, got, rtol, atol))
        return tally.fault(atol, rtol, 1.0)


@dataclass
class _Tally:
    elements: int = 0
    wrong: int = 0
    largest: float = 0.0

    def add(self, error: torch.Tensor, is_wrong: torch.Tensor) -> None:
        self.elements, self.wrong = self.elements + error.numel(), self.wrong + int(is_wrong.sum())
        self.largest = max(self.largest, float(error.nan_to_num(0, math.inf).max()) if error.numel() else 0.0)

    def fault(self, atol: float, rtol: float, matched_share: float) -> str:
        if not self.wrong or 1 - self.wrong / self.elements >= matched_share:
            return ""
        allowed = f", and it allows {100 * (1 - matched_share):.3g}%" * (matched_share < 1)
        missed = f"{self.wrong:,} of {self.elements:,} elements miss atol {atol:g} and rtol {rtol:g}{allowed}"
        return f"{missed}: the largest difference is {self.largest:.3g}"


def _floats(
    wanted: torch.Tensor, actual: torch.Tensor, dtype: torch.dtype = torch.float32
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    return ((want.to(dtype), got.to(dtype)) for want, got in chunks(wanted, actual))
