"""A task's state in the form of KernelGYM's replies. Trainers paste them into prompts, so they hold no path or seed."""

from datetime import datetime, timezone
from typing import Any

from harness.record import Record, Speedup, Verdict, launches, means
from harness.results import ranking
from harness.results.constant_answers import has_constant_answer
from harness.results.kernelbench.result import NOT_TIMED, result_of
from harness.schedule.ledger import Entry

_OUTCOMES = {  # the status and the error code
    Verdict.CORRECT: ("completed", None),
    Verdict.FRAGILE: ("completed", None),
    Verdict.INCORRECT: ("completed", "CORRECTNESS_ERROR"),
    Verdict.INVALID: ("completed", "CORRECTNESS_ERROR"),
    Verdict.RUNTIME_ERROR: ("completed", "RUNTIME_ERROR"),
    Verdict.CRASHED: ("failed", "RUNTIME_ERROR"),
    Verdict.COMPILE_ERROR: ("failed", "COMPILATION_ERROR"),
    Verdict.TIMEOUT: ("timeout", "TIMEOUT_ERROR"),
    Verdict.NEEDS_GPU: ("failed", "RESOURCE_ERROR"),
    Verdict.PROBLEM_ERROR: ("failed", "VALIDATION_ERROR"),
    Verdict.HARNESS_ERROR: ("failed", "SYSTEM_ERROR"),
}
_MOST_OPERATORS = 20


def status_reply(entry: Entry, position: int | None) -> dict[str, Any]:
    """`position` is its place among those that wait, and None if it does not wait."""
    result = result_reply(entry, position)
    return {name: result[name] for name in ("task_id", "status", "error_message", "error_code")} | {
        "progress": None if entry.is_open else 1.0,
        "estimated_completion": None,
        "queue_position": position,
        "assigned_device": None,
    }


def result_reply(entry: Entry, position: int | None = None) -> dict[str, Any]:
    reply = {
        "task_id": entry.task_id,
        "status": "processing" if position is None else "pending",
        **dict.fromkeys(("compiled", "correctness", "decoy_kernel", "reference_runtime", "kernel_runtime", "speedup")),
        **dict.fromkeys(("metadata", "error_message", "error_code", "completed_at", "processing_time")),
        "submitted_at": iso(entry.submitted_s),
    }
    if entry.is_open:
        return reply
    if (record := entry.record()) is None:
        return reply | {"status": "cancelled", "correctness": False, "speedup": 0.0, "error_message": "Cancelled."}
    completed_at = iso(max(entry.finished_s or 0.0, entry.submitted_s))
    return reply | _judged(record) | {"completed_at": completed_at, "processing_time": record.duration_s}


def iso(time_s: float) -> str:
    return datetime.fromtimestamp(time_s, timezone.utc).isoformat()


def _judged(record: Record) -> dict[str, Any]:
    (status, code), result = _OUTCOMES[record.verdict], result_of(record)
    baseline, speedup = _speedup(record)
    metadata: dict[str, Any] = {"verdict": record.verdict.value, "device": record.device, "hardware": record.card}
    if record.verdict.accepted:
        metadata |= {"torch_operators": record.torch_operators[:_MOST_OPERATORS], "feedback": record.feedback()}
    if record.audit:
        metadata["audit"] = record.audit
    if speedup:
        metadata |= {"baseline": baseline, "speedup_low": speedup.low, "speedup_high": speedup.high}
        by_clock = {"wall_speedup": record.wall_speedups, "gpu_speedup": record.gpu_speedups}
        metadata |= {name: found.value for name, by_mode in by_clock.items() if (found := means.overall(by_mode))}
        metadata["clock"] = record.clock
    return {
        "status": status,
        "compiled": result.compiled,
        "correctness": result.correctness,
        "decoy_kernel": record.own_kernel == "unused",
        "reference_runtime": result.runtime * speedup.value if speedup else NOT_TIMED,
        "kernel_runtime": result.runtime,
        "speedup": speedup.value if speedup else 0.0,
        "metadata": metadata | _coverage(record),
        "error_message": None if record.verdict.accepted else record.feedback(),
        "error_code": code,
    }


def _speedup(record: Record) -> tuple[str, Speedup | None]:
    """Over torch.compile, where that was asked for and works. None for a problem whose answer is constant."""
    if has_constant_answer(record):
        return "eager", None
    if record.verdict.accepted and (compiled := means.overall(record.speedups_vs_compile)):
        return "torch_compile", compiled
    return "eager", ranking.score(record)


def _coverage(record: Record) -> dict[str, Any]:
    """Of one call on a GPU. Without a profile, operators are counted, and there are no GPU times."""
    seen = record.profiles[0].launches if record.profiles else ()
    own = [launch for launch in seen if launch.own]
    has_own = int(record.own_kernel == "used")
    return {
        "num_custom_kernels": len(own) if seen else has_own,
        "num_total_kernels": len(seen) or has_own + len(record.torch_operators),
        "custom_kernel_cuda_time_in_profiling_us": float(launches.busy_us(own)),
        "total_kernel_run_time_in_profiling_us": float(launches.busy_us(seen)),
    }
