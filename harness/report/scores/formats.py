"""The score table as Markdown, LaTeX and CSV."""

import re
from collections.abc import Callable, Sequence

from harness.report import markdown, spreadsheet
from harness.report.scores import table
from harness.report.scores.rows import Row

# pandas' own escape leaves `|<>`, which LaTeX prints as other signs, and `[*`, which the `\\` before a row would take.
_LATEX = str.maketrans(
    {mark: f"\\{mark}" for mark in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}"}
)
_HLINES = [{"selector": rule, "props": ":hline;"} for rule in ("toprule", "midrule", "bottomrule")]  # not booktabs


def as_markdown(rows: Sequence[Row], remarks: Sequence[str]) -> str:
    labels = table.labels(rows).map(markdown.escaped)
    cells = labels.join(table.figures(rows, lambda value, ends: f"{value} ({', '.join(ends)})" if ends else value))
    text = cells.to_markdown(index=False, disable_numparse=True, colalign=_alignments(cells.columns))
    return f"{text}\n\n{markdown.escaped(table.caption(rows, remarks))}\n"


def as_latex(rows: Sequence[Row], remarks: Sequence[str]) -> str:
    """A `tabular` that needs no package, to be `\\input` into a table of one's own. A rule separates the levels."""

    def cell(value: str, ends: tuple[str, ...]) -> str:
        value = value.replace("x", r"$\times$")
        return rf"{value} {{\scriptsize({', '.join(ends)})}}" if ends else value

    labels = table.labels(rows).map(lambda text: text.translate(_LATEX))
    cells = labels.join(table.figures(rows, cell)).replace(table.DASH, "--")
    if "level" in cells:
        starts_level = ~cells["level"].duplicated() & (cells.index > 0)
        cells.loc[starts_level, cells.columns[0]] = "\\hline\n" + cells.iloc[:, 0]
    styler = cells.rename(columns=lambda title: re.sub(r"^fast_(.*)", r"fast$_{\1}$", title)).style.hide()
    column_format = "".join(side[0] for side in _alignments(cells.columns))
    text = styler.set_table_styles(_HLINES).to_latex(column_format=column_format, hrules=False)
    return f"% {table.caption(rows, remarks)}\n{text}"


def as_csv(rows: Sequence[Row], remarks: Sequence[str]) -> str:
    """A figure that was not measured is empty, so that its column holds numbers only."""
    cells = table.numbers(rows)
    names = cells.select_dtypes(exclude="number").columns
    cells[names] = cells[names].map(spreadsheet.cell_text)
    return cells.to_csv(index=False, float_format=spreadsheet.cell_text, lineterminator="\n")


def _alignments(titles: Sequence[str]) -> list[str]:
    first_number = list(titles).index("problems")
    return ["left"] * first_number + ["right"] * (len(titles) - first_number)


FORMATS: dict[str, Callable[[Sequence[Row], Sequence[str]], str]] = {
    "markdown": as_markdown,
    "latex": as_latex,
    "csv": as_csv,
}
