"""The score table as pandas frames: its numbers, and the same as text. Every format is written from these."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING

from harness.report import wording
from harness.report.scores.rows import ALL_SOLUTIONS, Column, Row, columns_of, level_of
from harness.results.intervals import Estimate

if TYPE_CHECKING:
    from pandas import DataFrame

DASH = "-"
COUNTS = ("tried", "unjudged", "fragile")  # fields of a scorecard
LEGEND = (
    "Tried counts problems; unjudged and fragile count solutions. "
    "Each figure has its 95% interval over the problems. A dash was not measured."
)


def numbers(rows: Sequence[Row]) -> "DataFrame":
    """The same columns whatever the rows are: the labels, and then each figure with its `_low` and `_high`."""
    import pandas

    # Names are escaped first, since pandas refuses the surrogates that stand for a file name's undecodable bytes.
    names = pandas.DataFrame(
        {
            "results": wording.one_line(row.results),
            "run": ALL_SOLUTIONS if row.run is None else wording.one_line(row.run),
            "level": row.level,
            "variant": wording.one_line(row.variant),
            "measured_on": row.venue,
            "problems": row.figures.problems or None,
            "solutions": row.figures.solutions,
        }
        | {name: getattr(row.figures, name) for name in COUNTS}
        for row in rows
    )
    estimates = [
        pandas.DataFrame(
            [asdict(cell) if cell else {} for cell in column.cells], columns=["value", "low", "high"], dtype=float
        ).set_axis([column.name, f"{column.name}_low", f"{column.name}_high"], axis="columns")
        for column in columns_of(rows)
    ]
    return names.astype({"level": "Int64", "problems": "Int64"}).join(estimates)


def labels(rows: Sequence[Row]) -> "DataFrame":
    """The columns that say what each row is, as text. One that would tell no rows apart is left out."""
    table = numbers(rows)
    same_results = table["results"].nunique() == 1 or table["results"].equals(table["run"])
    is_shown = {
        "results": not same_results,
        "run": same_results or table["run"].nunique() > 1,
        "level": table["level"].notna().any(),
        "measured_on": table["measured_on"].nunique() > 1,
        "problems": True,
    }
    text = table.assign(
        level=[level_of(row) or DASH for row in rows], problems=table["problems"].astype("string").fillna(DASH)
    )
    return text[[name for name, shown in is_shown.items() if shown]].rename(columns={"measured_on": "measured on"})


def figures(rows: Sequence[Row], cell: Callable[[str, tuple[str, ...]], str]) -> "DataFrame":
    """The counts and figures as text, by title. `cell` joins a value and its interval's ends, which may be none."""
    import pandas

    counts = {
        name: [str(getattr(row.figures, name)) if row.figures.solutions else DASH for row in rows] for name in COUNTS
    }
    return pandas.DataFrame(
        counts | {column.title: [cell(*_rounded(column, one)) for one in column.cells] for column in columns_of(rows)}
    )


def caption(rows: Sequence[Row], remarks: Sequence[str]) -> str:
    venues = {row.venue for row in rows}
    return " ".join([*([f"Measured on {venues.pop()}."] if len(venues) == 1 else []), LEGEND, *remarks])


def _rounded(column: Column, estimate: Estimate | None) -> tuple[str, tuple[str, ...]]:
    if estimate is None:
        return DASH, ()
    ends = [end for end in (estimate.low, estimate.high) if end is not None]
    if column.is_rate:
        return f"{estimate.value:.3f}", tuple(f"{end:.2f}" for end in ends)
    return wording.ratio(estimate.value), tuple(map(wording.significant, ends))
