"""A record in the form of KernelBench's result. Times are in milliseconds."""

import builtins
import json
import math
import statistics
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from harness.record import LOAD, Record, Verdict
from harness.record.means import RANKED_MODES
from harness.results.scoring import speedup_of

EVALUATOR = "kernel-harness"
NOT_TIMED = -1.0
_USUAL_TRIALS = 5  # what its evaluation script asks for
_REASON_KEYS = {
    Verdict.INCORRECT: "correctness_issue",
    Verdict.INVALID: "correctness_issue",
    Verdict.COMPILE_ERROR: "runtime_error",  # of a kernel that is compiled after the file's import
    Verdict.RUNTIME_ERROR: "runtime_error",
    Verdict.TIMEOUT: "runtime_error",
    Verdict.CRASHED: "runtime_error",
}


@dataclass
class KernelExecResult:
    """KernelBench's result type. It is not frozen, since scripts written for KernelBench add to it."""

    compiled: bool = False
    correctness: bool = False
    metadata: dict[str, Any] = field(default_factory=dict)
    runtime: float = NOT_TIMED
    runtime_stats: dict[str, Any] = field(default_factory=dict)
    ref_runtime: float = NOT_TIMED
    ref_runtime_stats: dict[str, Any] = field(default_factory=dict)

    def model_dump(self, *, exclude: Collection[str] = (), mode: str = "python") -> builtins.dict[str, Any]:
        """Every value is plain data, so `mode` makes no difference."""
        return {name: value for name, value in asdict(self).items() if name not in exclude}

    def model_dump_json(self, *, indent: int | None = None) -> str:
        return json.dumps(self.model_dump(), indent=indent)

    dict, json = model_dump, model_dump_json  # their names in pydantic 1


def result_of(record: Record, *, timed: bool = True, trials: int = _USUAL_TRIALS) -> KernelExecResult:
    """`runtime` is the time at the nominal shape by the clock that ranks, as a mean over the modes and workloads.

    `ref_runtime / runtime` is the record's speedup, which for a jittered problem covers its other shapes too.
    """
    result = KernelExecResult(_was_imported(record), record.verdict.accepted, _metadata(record, trials))
    nominal = [timing for timing in record.nominal_timings if timing.mode in RANKED_MODES]
    times_ms = [timing.time.value_us / 1e3 for timing in nominal if timing.time]
    if not timed or not times_ms or (speedup := speedup_of(record)) is None:
        return result
    result.runtime = statistics.geometric_mean(times_ms)
    result.ref_runtime = result.runtime * speedup
    while result.ref_runtime / result.runtime > speedup:  # rounding must not lift a tie over fast_p's threshold
        result.ref_runtime = math.nextafter(result.ref_runtime, 0)
    result.runtime_stats = _stats(result.runtime, [us for timing in nominal for us in timing.solution_us], record)
    result.ref_runtime_stats = _stats(result.ref_runtime, [us for timing in nominal for us in timing.eager_us], record)
    return result


def _was_imported(record: Record) -> bool:
    """KernelBench's `compiled`: the file was imported, with the builds that it makes then, and defines `ModelNew`."""
    if not record.verdict.scored:
        return record.verdict == Verdict.NEEDS_GPU
    if not record.failures:
        return record.verdict != Verdict.COMPILE_ERROR
    return record.failures[0].trial != LOAD or record.verdict == Verdict.INVALID


def _metadata(record: Record, trials: int) -> dict[str, Any]:
    metadata: dict[str, Any] = {
        "evaluator": EVALUATOR,
        "hardware": record.card,
        "device": record.device,
        "verdict": record.verdict.value,
        "scored": record.verdict.scored,
        "reason": record.reason,
    }
    if not record.verdict.accepted:
        key = _REASON_KEYS.get(record.verdict, "other_error")
        if record.verdict.scored and not _was_imported(record):
            key = "compilation_error"
        metadata |= {key: record.reason, f"{key}_name": record.verdict.value}
    if record.verdict.accepted or record.verdict in (Verdict.INCORRECT, Verdict.INVALID):
        metadata["correctness_trials"] = f"({trials * record.verdict.accepted} / {trials})"
    if record.verdict == Verdict.INCORRECT and record.failures and (difference := record.failures[0].difference):
        for key, value in (("max_difference", difference.largest), ("avg_difference", difference.mean)):
            metadata[key] = [f"{math.nan if value is None else value:.6f}"]
    if record.kernelbench:
        metadata["kernelbench_rule"] = asdict(record.kernelbench)
    if record.own_kernel_share is not None:
        metadata["own_kernel_share"] = record.own_kernel_share
    return metadata


def _stats(typical_ms: float, samples_us: Sequence[float], record: Record) -> dict[str, Any]:
    """Scripts take the time from `mean`, so it holds the figure that the speedup rests on."""
    return {
        "mean": typical_ms,
        "std": statistics.pstdev(samples_us) / 1e3,
        "min": min(samples_us) / 1e3,
        "max": max(samples_us) / 1e3,
        "num_trials": len(samples_us),
        "clock": record.clock,
        "hardware": record.card,
        "device": record.device,
    }
