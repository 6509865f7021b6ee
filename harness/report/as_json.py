"""What `--json` prints: one object on one line. Fields may be added; any other change increments SCHEMA."""

import json
from collections.abc import Iterable
from typing import Any

from harness.plain import to_plain
from harness.record import Record
from harness.report import figures, wording
from harness.results.excerpt import Result
from harness.results.ranking import Entry, score, unplaced

SCHEMA = 1
_AS_STORED = (
    "failures", "cautions", "notes", "audit", "gradients", "kernelbench", "device", "card", "versions", "settings",
    "seed", "problem_hash", "solution_hash", "problem_path", "solution_path", "created", "duration_s",
    "own_kernel", "torch_operators", "format",
)  # fmt: skip


def record_summary(record: Record) -> dict[str, Any]:
    """A result outside any table, which so has no place."""
    return own_fields(record) | _placed(unplaced(record))


def own_fields(record: Record) -> dict[str, Any]:
    """A record without its samples, launches, log and source, and with the figures derived from it alone."""
    peak_bytes, eager_peak_bytes = figures.peak_bytes(record) or (None, None)
    summary: dict[str, Any] = to_plain(
        {
            "problem": record.problem,
            "solution": record.solution,
            "verdict": record.verdict,
            "reason": record.reason,
            "feedback": record.feedback(),
            "score": score(record),
            "speedups": figures.speedups(record),
            "speedups_vs_compile": figures.speedups_vs_compile(record),
            "wall_speedups": figures.wall_speedups(record),
            "gpu_speedups": figures.gpu_speedups(record),
            "times": record.times if record.verdict.accepted else {},
            "workloads": record.workloads if record.verdict.accepted else {},
            "times_floor": figures.times_floor(record),
            "timings": [figures.at_shape(timing) for timing in figures.timings(record)],
            "own_kernel_share": record.own_kernel_share,
            "peak_bytes": peak_bytes,
            "eager_peak_bytes": eager_peak_bytes,
            "build_method": figures.build_method(record),
        }
        | {name: getattr(record, name) for name in _AS_STORED}
    )
    return summary


def emit(command: str, payload: dict[str, Any]) -> None:
    """The payload may hold dataclasses. The output is ASCII, so no control character reaches a terminal."""
    print(json.dumps({"schema": SCHEMA, "command": command} | to_plain(payload), allow_nan=False), flush=True)


def emit_results(entries: Iterable[Entry[Result]], own: Iterable[str], more: dict[str, Any]) -> None:
    """The main job's object. `own` has each entry's `own_fields` as JSON text, and `more` the other fields."""
    results = (f"{text[:-1]}, {json.dumps(_placed(entry))[1:]}" for entry, text in zip(entries, own, strict=True))
    start = json.dumps({"schema": SCHEMA, "command": "run"} | to_plain(more), allow_nan=False)
    print(f'{start[:-1]}, "results": [{", ".join(results)}]}}', flush=True)


def _placed(entry: Entry[Result]) -> dict[str, Any]:
    """As in the CSV."""
    ends = (entry.score.value, entry.score.low, entry.score.high) if entry.score else (None, None, None)
    return {"place": wording.rank(entry) or None} | dict(
        zip(("speedup", "speedup_low", "speedup_high"), ends, strict=True)
    )
