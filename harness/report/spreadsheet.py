"""`results.csv`: one row for each solution. Nothing ever parses it."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from harness.plain import to_plain
from harness.record import Record, Speedup, Verdict
from harness.report import figures
from harness.report.wording import one_line
from harness.results.keys import key_of
from harness.results.ranking import RANKED_MODES

Cell = str | int | float | None

_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NUMBER = re.compile(r"[+-]?[0-9]+(\.[0-9]+)?")
_TIMES = ("time_us", "eager_us", "compile_us", "floor_us", "wall_us", "eager_wall_us")


def header() -> str:
    return _csv_line(_row(Record(problem="", solution="", verdict=Verdict.CORRECT)))


def line(record: Record, others: Sequence[Record] = ()) -> str:
    """A record's row. `others` are its solution's records under other settings."""
    return _csv_line(_row(replace(record, notes=(*record.notes, *_other_failures(record, others)))).values())


def render(records: Iterable[Record]) -> str:
    """The same columns, with a row for each of `records`, in their order."""
    return header() + "".join(map(line, records))


def _csv_line(cells: Iterable[Cell]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerow(map(cell_text, cells))
    return text.getvalue()


def _row(record: Record) -> dict[str, Cell]:
    speedups, nominal = figures.speedups(record), figures.nominal(record)
    row: dict[str, Cell] = {
        "problem": record.problem,
        "solution": record.solution,
        "verdict": record.verdict.value,
        "reason": record.reason,
        "device": record.device,
    }
    row |= {f"speedup_{mode}": speedups[mode].value if mode in speedups else None for mode in RANKED_MODES}
    row["card"] = record.card
    for mode in RANKED_MODES:
        row |= _interval(f"speedup_{mode}", speedups.get(mode))
    first = next(iter(nominal.values()), None)
    row |= {"clock": first.clock if first else "", "nominal_shape": first.shape if first else ""}
    for mode in RANKED_MODES:
        shape = nominal.get(mode)
        row[f"nominal_speedup_{mode}"] = shape.speedup.value if shape else None
        row |= {f"{name}_{mode}": getattr(shape, name) if shape else None for name in _TIMES}
    for mode in RANKED_MODES:
        row |= _interval(f"speedup_vs_compile_{mode}", figures.speedups_vs_compile(record).get(mode))
    row["times_floor"] = figures.times_floor(nominal.values())
    row |= _interval("speedup_backward", speedups.get("backward"))
    peak_bytes, eager_peak_bytes = figures.peak_bytes(record) or (None, None)
    theirs, walls = record.kernelbench, figures.wall_speedups(record)
    return row | {
        "own_kernel_share": record.own_kernel_share,
        "peak_bytes": peak_bytes,
        "eager_peak_bytes": eager_peak_bytes,
        "gradients": record.gradients,
        "kernelbench_verdict": "" if theirs is None else "correct" if theirs.correct else "incorrect",
        "kernelbench_reason": theirs.reason if theirs else "",
        "build_method": figures.build_method(record),
        "cautions": " ".join(dict.fromkeys(caution.kind for caution in record.cautions)),
        "notes": " | ".join(record.notes),
        "audit": " | ".join(record.audit),
        "mode": record.settings.mode,
        "precision": record.settings.precision,
        "allow_tf32": str(record.settings.allow_tf32).lower(),
        "sizes": " ".join(map(str, record.settings.sizes)),
        "problem_hash": record.problem_hash,
        "solution_hash": record.solution_hash,
        "seed": record.seed,
        "created": record.created,
        "own_kernel": record.own_kernel,
        "torch_operators": " ".join(record.torch_operators),
        **{k: v for mode in RANKED_MODES for k, v in _interval(f"wall_speedup_{mode}", walls.get(mode)).items()},
        "rank": record.settings.rank,
        "run": key_of(record).run,
    }


def _other_failures(newest: Record, records: Sequence[Record]) -> Iterator[str]:
    """Notes on the worse verdicts that the same text has under other settings."""
    for other in records if newest.verdict.accepted else ():
        is_alike = (other.source, other.problem_hash, other.card) == (newest.source, newest.problem_hash, newest.card)
        is_alike &= key_of(other) == key_of(newest)
        if is_alike and other.verdict.scored and other.verdict not in (Verdict.CORRECT, newest.verdict):
            then, now = (to_plain(record.settings.for_verdict()) for record in (other, newest))
            differences = ", ".join(f"{name} {value}" for name, value in then.items() if value != now[name])
            yield f"Under other settings ({differences}) it is {other.verdict}: {one_line(other.reason, 300)}"


def _interval(name: str, speedup: Speedup | None) -> dict[str, Cell]:
    values = (speedup.value, speedup.low, speedup.high) if speedup else (None, None, None)
    return dict(zip((name, f"{name}_low", f"{name}_high"), values, strict=True))


def cell_text(cell: Cell) -> str:
    """A number to five digits, or text on one line that a spreadsheet will not run as a formula."""
    if isinstance(cell, float):
        return repr(float(f"{cell:.5g}"))
    if not isinstance(cell, str):
        return "" if cell is None else str(cell)
    text = one_line(cell)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
