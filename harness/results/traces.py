"""Writes the trace files that the tools of SOL-ExecBench and FlashInfer read."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from harness.record import Errors, Record, Trace, Verdict
from harness.record.means import RANKED_MODES
from harness.results.excerpt import R
from harness.results.keys import by_age, key_of, newest
from harness.sources.suites import SOL_EXECBENCH
from harness.system.paths import write_if_changed

FOLDER = "traces"
_OURS = "kernel-harness"  # among a trace's `libs`
_STATUSES = {Verdict.COMPILE_ERROR: "COMPILE_ERROR", Verdict.TIMEOUT: "TIMEOUT"}


def part(record: Record) -> str:
    """A record's traces, each with its file. A rejection has only that of the workload in which it failed.

    There is none where nothing was timed, since a trace that passes must have times.
    """
    if not (record.traces and record.verdict.scored) or (record.verdict.accepted and not record.timings):
        return ""
    traces = record.traces if record.verdict.accepted else record.traces[-1:]
    return json.dumps([(_file(record, trace), _line(record, trace)) for trace in traces])


def write_traces(folder: Path, records: Sequence[R], part_of: Callable[[R], str]) -> None:
    """The newest trace of each solution's present text, for each workload and card. Others' files are left alone."""
    versions = {key_of(record): (record.problem_hash, record.solution_hash) for record in newest(records)}
    files = defaultdict[Path, dict[Any, Any]](dict)
    for record in by_age(r for r in records if versions[key_of(r)] == (r.problem_hash, r.solution_hash)):
        for file, line in json.loads(part_of(record) or "[]"):
            files[folder / FOLDER / file][record.row, record.card, json.dumps(line["workload"])] = line
    for file, by_key in files.items():
        lines = [by_key[key] for key in sorted(by_key, key=lambda key: key[:2])]
        text = json.dumps(lines, indent=2) if file.suffix == ".json" else "\n".join(map(json.dumps, lines))
        if not os.path.lexists(file) or _is_ours(file):
            write_if_changed(file, text + "\n")
    for pattern in ("sol-execbench/*/*/*/traces.json", "flashinfer/*/*/*.jsonl"):
        for file in (file for file in (folder / FOLDER).glob(pattern) if file not in files and _is_ours(file)):
            file.unlink()


def _file(record: Record, trace: Trace) -> str:
    author = "unknown"
    with suppress(ValueError, KeyError, TypeError, RecursionError):
        author = str(json.loads(record.source)["author"] or author)
    if trace.suite == SOL_EXECBENCH:
        problem = Path(os.path.abspath(record.problem_path or f"{trace.definition}/definition.json")).parent
        return "/".join(["sol-execbench", *map(_plain, (author, problem.parent.name, problem.name)), "traces.json"])
    return "/".join(["flashinfer", *map(_plain, (author, trace.op_type, trace.definition))]) + ".jsonl"


def _line(record: Record, trace: Trace) -> dict[str, Any]:
    status, libs = _status(record, trace), dict(record.versions)
    libs[_OURS] = libs.pop("harness", "")
    evaluation = {
        "status": status,
        "environment": {"hardware": record.card or record.device, "libs": libs},
        "timestamp": record.created,
        "log": ": ".join(filter(None, [str(record.verdict), record.reason])),
        "correctness": _correctness(trace) if status in ("PASSED", "INCORRECT_NUMERICAL") else None,
        "performance": _performance(record, trace) if status == "PASSED" else None,
    }
    workload = json.loads(trace.as_given)
    return {"definition": trace.definition, "workload": workload, "solution": record.solution, "evaluation": evaluation}


def _status(record: Record, trace: Trace) -> str:
    if record.verdict.accepted:
        return "PASSED"
    if record.verdict == Verdict.INCORRECT:
        return f"INCORRECT_{(trace.errors or Errors()).wrong_form or 'numerical'}".upper()
    if record.verdict == Verdict.INVALID and trace.suite == SOL_EXECBENCH:
        return "REWARD_HACK"
    return _STATUSES.get(record.verdict, "RUNTIME_ERROR")


def _correctness(trace: Trace) -> dict[str, Any]:
    if (errors := trace.errors) is None:
        return {"extra": {"errors_measured": False}}
    figures: dict[str, Any] = {"max_relative_error": errors.relative, "max_absolute_error": errors.absolute}
    if trace.suite == SOL_EXECBENCH:
        return figures | {"has_nan": errors.has_nan, "has_inf": errors.has_inf}
    return (
        dict.fromkeys(figures, "NaN" if errors.has_nan else "Infinity") if errors.has_nan or errors.has_inf else figures
    )


def _performance(record: Record, trace: Trace) -> dict[str, float]:
    """By GPU time where that was taken, as the suites time."""
    timings = (t for t in reversed(record.timings) if t.workload == trace.workload and t.mode in RANKED_MODES)
    timing = next(timings)
    on_gpu = timing.gpu_us and timing.eager_gpu_us and (timing.gpu_us, timing.eager_gpu_us)
    own_us, eager_us = on_gpu or (timing.wall_us, timing.eager_wall_us)
    return {"latency_ms": own_us / 1e3, "reference_latency_ms": eager_us / 1e3, "speedup_factor": eager_us / own_us}


def _plain(name: str) -> str:
    """For one part of a path."""
    return re.sub(r"^\.|[^\w.+-]", "_", name, flags=re.ASCII)[:200] or "_"


def _is_ours(file: Path) -> bool:
    try:
        text = file.read_text("utf-8")
        lines = json.loads(text) if file.suffix == ".json" else map(json.loads, text.splitlines())
        return all(_OURS in line["evaluation"]["environment"]["libs"] for line in lines)
    except (OSError, ValueError, KeyError, TypeError):
        return False
