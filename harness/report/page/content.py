"""What the page holds of one record, as three pieces of JSON: its row, its details, and its log and source."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from harness.record import LOAD, Record, Speedup, Verdict
from harness.record.reasons import circumstances, terms_in
from harness.report import figures, wording
from harness.report.failure_place import cause_first, failing_line, first_error
from harness.report.timing_table import timing_table
from harness.results.keys import key_of
from harness.results.ranking import time_of

_ROW_REASON_CHARACTERS = 300
_SOURCE_CHARACTERS = 200_000
_LOG_END_CHARACTERS = 4_000  # kept of each end of a long log
_LINE_CHARACTERS = 1_000


def embedded(data: Any) -> str:
    """JSON on one line of ASCII that cannot end or hide the script element around it."""
    return json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")


def row(record: Record, others: Sequence[Record]) -> str:
    """Without its rank and its score, which depend on its table."""
    speedups, times_floor, time = figures.speedups(record), figures.times_floor(record), time_of(record)
    compile_speedup = figures.compile_speedup(record)
    fields = {
        "model": wording.one_line(key_of(record).run),
        "reason": wording.one_line(cause_first(record), _ROW_REASON_CHARACTERS),
        "cautions": [wording.one_line(kind) for kind in dict.fromkeys(caution.kind for caution in record.cautions)],
        "kernel": record.own_kernel if record.verdict.accepted else "",
        "time": time and [_rounded(time.value_us)],
        "other": interval(figures.other_score(record)),
        "workloads": wording.one_line(wording.by_workload(record), _ROW_REASON_CHARACTERS),
        "byWall": figures.lacks_gpu_time(record),
        "train": interval(speedups.get("train")),
        "eval": interval(speedups.get("eval")),
        "compile": interval(figures.score_vs_compile(record)),
        "compileMark": compile_speedup and _rounded(compile_speedup),
        "floor": times_floor and [_rounded(times_floor)],
    }
    name = wording.one_line(wording.solution_name(record, others))
    return embedded({"solution": name, "verdict": record.verdict} | _non_empty(fields))


def detail(record: Record) -> str:
    """It has the first error and the failing line too, so that a page without this row's texts still shows them."""
    log, line = _log(record), failing_line(record) if record.verdict != Verdict.CORRECT else 0
    lines = log.split("\n")
    fields = {
        "reason": wording.printable(record.reason),
        "remarks": [wording.printable(remark) for remark in dict.fromkeys(_remarks(record))],
        "error": "\n".join(_line(lines[number]) for number in first_error(log)),
        "line": line and [line, _line(record.source.split("\n")[line - 1])],
        "timings": timing_table(record),
        "facts": _non_empty({name: wording.one_line(value) for name, value in _facts(record).items()}),
    }
    return embedded(_non_empty(fields))


def texts(record: Record) -> str:
    source = record.source[:_SOURCE_CHARACTERS] + "\n[cut short here]" * (len(record.source) > _SOURCE_CHARACTERS)
    log = _shortened(_log(record))
    error = first_error(log)
    fields = {"log": wording.printable(log), "errorLine": error and error[0] + 1, "source": wording.printable(source)}
    return embedded(_non_empty(fields))


def _non_empty(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value}


def interval(speedup: Speedup | None) -> list[float] | None:
    return [_rounded(value) for value in (speedup.value, speedup.low, speedup.high)] if speedup else None


def _rounded(value: float) -> float:
    return float(f"{value:.5g}")


def _log(record: Record) -> str:
    return "" if record.verdict == Verdict.CORRECT else record.log


def _line(text: str) -> str:
    return wording.printable(text[:_LINE_CHARACTERS] + "..." * (len(text) > _LINE_CHARACTERS))


def _shortened(log: str) -> str:
    """A long log from a little before its first error, and then its end."""
    if len(log) <= 2 * _LOG_END_CHARACTERS:
        return log
    error = first_error(log)
    error_at = sum(len(line) + 1 for line in log.split("\n")[: error[0]]) if error else 0
    start = log.find("\n", error_at - _LOG_END_CHARACTERS // 2) + 1 if error_at > _LOG_END_CHARACTERS // 2 else 0
    stop, end = start + _LOG_END_CHARACTERS, len(log) - _LOG_END_CHARACTERS
    kept = log[start:] if stop >= end else f"{log[start:stop]}\n[cut short here]\n{log[end:]}"
    return "[cut short here]\n" * (start > 0) + kept


def _remarks(record: Record) -> Iterator[str]:
    """The reason names only the first few failed trials, and is cut at a limit. The others are listed here."""
    for failure in record.failures:
        if failure.message not in record.reason:
            yield f"{', '.join((failure.trial, *circumstances(failure)))}: " * (failure.trial != LOAD) + failure.message
    yield from terms_in(record.reason)
    yield from filter(None, [wording.by_workload(record)])
    yield from [wording.NO_GPU_TIME] * figures.lacks_gpu_time(record)
    yield from (f"Caution ({caution.kind}): {caution.advice}" for caution in record.cautions)
    yield from (f"Note: {note}" for note in record.notes)


def _facts(record: Record) -> dict[str, str]:
    peaks, share, theirs = figures.peak_bytes(record), record.own_kernel_share, record.kernelbench
    return {
        "Measured on": wording.machine(record.device, record.card),
        "Peak memory": f"{wording.size(peaks[0])} (eager {wording.size(peaks[1])})" if peaks else "",
        "In its own kernels": "" if share is None else f"{share:.0%} of its GPU time",
        "Own kernel": record.own_kernel,
        "PyTorch operators": ", ".join(record.torch_operators),
        "Gradients": record.gradients,
        **({f"{theirs.suite}'s rule": f"{'in' * (not theirs.correct)}correct {theirs.reason}"} if theirs else {}),
        "Build": figures.build_method(record),
        "File": record.solution_path,
        "Seed": str(record.seed),
        "Judged": wording.moment(record.created),
        "Software": ", ".join(f"{name} {version}" for name, version in record.versions.items() if version),
    }
