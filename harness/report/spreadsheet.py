"""`results.csv`: one row for each solution. Nothing ever parses it."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from harness.plain import to_plain
from harness.record import Record, Speedup, Verdict
from harness.record.means import RANKED_MODES, overall
from harness.report import figures
from harness.report.wording import one_line, rank
from harness.results.excerpt import Result
from harness.results.keys import key_of
from harness.results.ranking import Entry, time_of, unplaced

Cell = str | int | float | None

_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NUMBER = re.compile(r"[+-]?[0-9]+(\.[0-9]+)?")
_PLACED = ("place", "speedup", "speedup_low", "speedup_high")  # they depend on the table, as `eager_scale` does


def header() -> str:
    return _csv_line([*_row(Record(problem="", solution="", verdict=Verdict.CORRECT)), "eager_scale"]) + "\n"


def own_cells(record: Record, others: Sequence[Record] = ()) -> str:
    """A record's row, with a tab where its place goes. `others` are its solution's records under other settings."""
    row = _row(replace(record, notes=(*record.notes, *_other_failures(record, others))))
    cells, start = list(row.values()), list(row).index(_PLACED[0])
    return f"{_csv_line(cells[:start])}\t{_csv_line(cells[start + len(_PLACED) :])}"


def line(cells: str, entry: Entry[Result]) -> str:
    """`cells` are the `own_cells` of the entry's record."""
    before, _, after = cells.partition("\t")
    placed = (rank(entry), *_interval("speedup", entry.score).values(), entry.eager_scale if entry.score else None)
    *middle, last = map(cell_text, placed)
    return ",".join((before, *middle, after, last)) + "\n"


def render(records: Iterable[Record]) -> str:
    """The same columns, with a row for each of `records`, in their order. They have no place."""
    return header() + "".join(line(own_cells(record), unplaced(record)) for record in records)


def _csv_line(cells: Iterable[Cell]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="").writerow(map(cell_text, cells))
    return text.getvalue()


def _row(record: Record) -> dict[str, Cell]:
    speedups = figures.speedups(record)
    first: dict[str, Cell] = {
        "problem": record.problem,
        "solution": record.solution,
        "verdict": record.verdict.value,
        **dict.fromkeys(_PLACED),
        **{f"speedup_{mode}": speedups[mode].value if mode in speedups else None for mode in RANKED_MODES},
        "own_kernel": record.own_kernel,
        "card": record.card,
        "reason": record.reason,
    }
    return first | _speedups(record) | _times(record) | _findings(record) | _conditions(record)


def _speedups(record: Record) -> dict[str, Cell]:
    row: dict[str, Cell] = {}
    for name, by_mode, modes in (
        ("speedup", figures.speedups(record), figures.MODES),
        ("wall_speedup", figures.wall_speedups(record), RANKED_MODES),
        ("gpu_speedup", figures.gpu_speedups(record), RANKED_MODES),
        ("speedup_vs_compile", figures.speedups_vs_compile(record), RANKED_MODES),
    ):
        for mode in modes:
            row |= _interval(f"{name}_{mode}", by_mode.get(mode))
    each = ((name, overall(part.speedups)) for name, part in record.workloads.items() if record.verdict.accepted)
    return row | {"workload_speedups": " | ".join(f"{name} {cell_text(one.value)}" for name, one in each if one)}


def _times(record: Record) -> dict[str, Cell]:
    """The one that ranks, and then those at the nominal shape of the first workload."""
    time, nominal = time_of(record), figures.nominal(record)
    ends = (time.value_us, time.low_us, time.high_us) if time else (None, None, None)
    row: dict[str, Cell] = dict(zip(("mean_time_us", "mean_time_us_low", "mean_time_us_high"), ends, strict=True))
    row |= {"clock": nominal[0].clock if nominal else "", "nominal_shape": nominal[0].shape if nominal else ""}
    shapes = {mode: next((shape for shape in nominal if shape.mode == mode), None) for mode in RANKED_MODES}
    row |= {f"nominal_speedup_{mode}": shape.speedup.value if shape else None for mode, shape in shapes.items()}
    for name in ("time_us", "eager_us", "compile_us", "wall_us", "eager_wall_us", "gpu_us", "eager_gpu_us", "floor_us"):
        row |= {f"{name}_{mode}": getattr(shape, name, None) for mode, shape in shapes.items()}
    return row | {"times_floor": figures.times_floor(record)}


def _findings(record: Record) -> dict[str, Cell]:
    peak_bytes, eager_peak_bytes = figures.peak_bytes(record) or (None, None)
    theirs = record.kernelbench
    return {
        "torch_operators": " ".join(record.torch_operators),
        "own_kernel_share": record.own_kernel_share,
        "peak_bytes": peak_bytes,
        "eager_peak_bytes": eager_peak_bytes,
        "build_method": figures.build_method(record),
        "gradients": record.gradients,
        "kernelbench_verdict": "" if theirs is None else "correct" if theirs.correct else "incorrect",
        "kernelbench_reason": theirs.reason if theirs else "",
        "cautions": " ".join(dict.fromkeys(caution.kind for caution in record.cautions)),
        "notes": " | ".join(record.notes),
        "audit": " | ".join(record.audit),
    }


def _conditions(record: Record) -> dict[str, Cell]:
    return {
        "run": key_of(record).run,
        "problem_hash": record.problem_hash,
        "solution_hash": record.solution_hash,
        "seed": record.seed,
        "created": record.created,
        "format": record.format,
        "device": record.device,
        "mode": record.settings.mode,
        "precision": record.settings.precision,
        "allow_tf32": str(record.settings.allow_tf32).lower(),
        "sizes": " ".join(map(str, record.settings.sizes)),
        "workloads": " | ".join(record.settings.workloads),
        "rank": record.settings.rank,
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
