"""A results folder as an SVG bar chart: `python -m harness.report.chart RESULTS CHART.svg`."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from harness.errors import HarnessError, UsageError
from harness.record import Record, Verdict
from harness.report import drawing, figures, wording
from harness.results.ranking import Board, Entry, boards
from harness.results.store import Store
from harness.system.paths import write_atomically

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_ROW_IN, _AXIS_AND_LEGEND_IN = 0.25, 0.7
_LABEL_CHARACTERS = 34
_BEST, _OTHER = "#2563d9", "#9dbbf2"

_Line = tuple[str, bool, Entry | None]  # its label, whether that names a problem, and its bar


def draw(records: Sequence[Record], *, top: int = 5) -> "Figure":
    """The `top` solutions of each current problem, on the card with the newest result: a GPU, if there is one."""
    timed = [board for board in boards(records) if board.entries[0].score and not board.outdated]
    if not timed:
        raise UsageError("There is no timed result to draw. Give the folder that holds results.csv, after a run.")
    newest = max(timed, key=lambda b: (b.device == "cuda", max(entry.record.created for entry in b.entries)))
    venue = _venue(newest)
    lines = _lines([board for board in timed if _venue(board) == venue], top)
    with drawing.styled():
        figure = drawing.new_figure(
            f"Speedup over eager PyTorch on {venue}",
            f"{wording.time_title(newest.device, newest.settings)}, by geometric mean over the timed modes and shapes",
            len(lines) * _ROW_IN + _AXIS_AND_LEGEND_IN,
        )
        axes = figure.subplots()
        _draw_bars(axes, {y: entry for y, (_, _, entry) in enumerate(lines) if entry})
        axes.set_yticks(range(len(lines)), [wording.one_line(name, _LABEL_CHARACTERS) for name, _, _ in lines])
        for label, (_, is_problem, _) in zip(axes.get_yticklabels(), lines, strict=True):
            label.set(fontweight="bold" if is_problem else "normal", color="black" if is_problem else drawing.MUTED)
        axes.set_ylim(len(lines) - 0.4, -0.6)
        axes.xaxis.set_major_formatter("{x:g}x")
        axes.grid(axis="x")
        figure.legend(loc="outside lower right", ncols=3)
    return figure


def _lines(timed: Sequence[Board[Record]], top: int) -> list[_Line]:
    """A problem's name heads its solutions. A lone solution shares its problem's line."""
    groups = [(board.problem, [entry for entry in board.entries[:top] if entry.score]) for board in timed]
    lines: list[_Line] = []
    for problem, entries in sorted(groups, key=lambda group: (-len(group[1]), -_speedup(group[1][0]))):
        if len(entries) == 1:
            lines.append((problem, True, entries[0]))
        else:
            records = [entry.record for entry in entries]
            lines += [(problem, True, None), *((wording.solution_name(e.record, records), False, e) for e in entries)]
    return lines


def _draw_bars(axes: "Axes", entries: dict[int, Entry]) -> None:
    speedups = {y: _speedup(entry) for y, entry in entries.items()}
    compiled = {y: value for y, entry in entries.items() if (value := figures.compile_speedup(entry.record))}
    others = {y: other.value for y, entry in entries.items() if (other := figures.other_score(entry.record))}
    colours = [_BEST if entry.rank == 1 else _OTHER for entry in entries.values()]
    axes.barh(list(speedups), list(speedups.values()), height=0.6, color=colours)
    axes.axvline(1, color=drawing.EAGER, linewidth=1.2, label="eager")
    if compiled:
        mark = {"markersize": 15, "markeredgewidth": 2.2, "color": drawing.COMPILE}
        axes.plot(list(compiled.values()), list(compiled), "|", label="torch.compile", **mark)  # type: ignore[arg-type]
    if others:
        title = wording.other_title(next(iter(entries.values())).record.settings)
        axes.plot(list(others.values()), list(others), "D", label=title, markersize=4, color="black")
    for y, entry in entries.items():
        label = wording.ratio(speedups[y]) + " (fragile)" * (entry.record.verdict == Verdict.FRAGILE)
        end = max(speedups[y], compiled.get(y, 1), others.get(y, 1), 1)
        axes.annotate(label, (end, y), (5, 0), textcoords="offset points", verticalalignment="center")


def _venue(board: Board[Record]) -> str:
    return wording.venue(board.conditions)


def _speedup(entry: Entry[Record]) -> float:
    return entry.score.value if entry.score else 0


def main() -> None:
    parser = argparse.ArgumentParser("python -m harness.report.chart", description="Draw a results folder as bars.")
    parser.add_argument("results", type=Path, help="a results folder")
    parser.add_argument("chart", type=Path, help="the SVG file to write")
    parser.add_argument("--top", type=int, default=5, help="solutions to show for each problem (default: 5)")
    args = parser.parse_args()
    if args.top < 1:
        parser.error("--top must be at least 1")
    try:
        write_atomically(args.chart, drawing.as_svg(draw(Store(args.results).read().records, top=args.top)))
    except (UsageError, HarnessError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
