"""A record's timings as a table of text, for `explain` and the page."""

from harness.record import FORMAT, Record
from harness.report import figures, wording


def timing_table(record: Record) -> list[list[str]]:
    """The titles, and then a row for each workload, mode and shape. A column with nothing in it is left out."""
    rows = [_row(figures.at_shape(timing), record) for timing in figures.timings(record)]
    titles = [title for title in rows[0] if any(row[title] for row in rows)] if rows else []
    return [titles, *([row[title] for title in titles] for row in rows)] if rows else []


def _row(shape: figures.AtShape, record: Record) -> dict[str, str]:
    row = {
        "workload": wording.one_line(shape.workload),
        "inputs": wording.one_line(shape.shape),
        "mode": wording.one_line(shape.mode),
        "speedup": wording.with_margin(shape.speedup),
        "solution": wording.duration(shape.time_us),
        "eager": wording.duration(shape.eager_us),
        "compile": wording.duration(shape.compile_us),
    }
    if record.format != FORMAT and record.device == "cuda":
        row |= {"one call's wall": wording.duration(shape.wall_us), "eager's": wording.duration(shape.eager_wall_us)}
    elif record.settings.rank == "gpu" and record.device == "cuda":
        row |= {"wall speedup": wording.ratio(shape.wall_speedup), "wall time": wording.duration(shape.wall_us)}
    else:
        row |= {"GPU speedup": wording.ratio(shape.gpu_speedup), "GPU time": wording.duration(shape.gpu_us)}
    return row | {"floor": wording.duration(shape.floor_us)}
