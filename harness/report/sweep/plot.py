"""A sweep's plot: time against size on logarithmic axes, with a panel for each mode and precision."""

import math
from collections.abc import Sequence
from statistics import median
from typing import TYPE_CHECKING, Any

from harness.record import Record, Verdict
from harness.report import drawing, figures, wording
from harness.results.sweep import Sizes, Sweep, common_conditions

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_PANEL_IN, _PANEL_LABELS_IN, _FAILURE_ROW_IN, _LEGEND_ROW_IN = 2.7, 0.8, 0.14, 0.2
_LETTERS_ACROSS = 100  # about as many as fit side by side, after the margins
_COLOURS = ("#2563d9", "#0f9d6b", "#c2337f", "#7a4fd6", "#0aa2c0", "#a67c00", "#8a4b2d", "#6b8e23")
_MARKERS = "osD^v"  # one for each round of the colours
_BASELINES: dict[str, dict[str, Any]] = {
    "eager": {"color": drawing.EAGER, "linestyle": "--"},
    "torch.compile": {"color": drawing.COMPILE, "linestyle": "--"},
    "floor": {"color": "#8a94a3", "linestyle": ":"},
}

_Times = dict[Sizes, float]  # microseconds at each shape that was judged; NaN, which breaks the line, if not timed


def draw(sweep: Sweep) -> "Figure | None":
    """None if nothing was timed."""
    modes = [mode for mode in figures.MODES if any(_baseline_times(sweep, p, mode) for p in sweep.precisions)]
    if not modes:
        return None
    failures = {precision: _failures(sweep, precision) for precision in sweep.precisions}
    heights_in = [h for failed in failures.values() for h in (len(failed) * _FAILURE_ROW_IN, _PANEL_IN) if h]
    legend = _legend_entries(sweep, modes)
    legend_columns = max(1, _LETTERS_ACROSS // (max(len(label) for label, _ in legend) + 5))
    legend_in = math.ceil(len(legend) / legend_columns) * _LEGEND_ROW_IN
    with drawing.styled():
        from matplotlib.lines import Line2D

        figure = drawing.new_figure(*_titles(sweep), sum(heights_in) + len(failures) * _PANEL_LABELS_IN + legend_in)
        rows = iter(figure.subplots(len(heights_in), len(modes), squeeze=False, height_ratios=heights_in))
        panels = []
        for precision, failed in failures.items():
            top_row = next(rows)
            for mode, top, panel in zip(modes, top_row, next(rows) if failed else top_row, strict=True):
                title = "forward plus backward" if mode == "backward" else f"{mode} mode"
                top.set_title(", ".join(filter(None, (precision, title))))
                _draw_times(panel, sweep, precision, mode)
                _label_sizes(panel, sweep, _LETTERS_ACROSS / len(modes) - 8)
                panels.append(panel)
                if failed:
                    _draw_failures(top, sweep, failed, panel.get_xlim())
        _label_times(panels)
        handles = [Line2D([], [], **style) for _, style in legend]
        figure.legend(handles, [label for label, _ in legend], loc="outside lower center", ncols=legend_columns)
    return figure


def _titles(sweep: Sweep) -> tuple[str, str]:
    first = sweep.records[0]
    venue = wording.venue(common_conditions(first))
    title = f"{wording.one_line(sweep.problem, 60)}: time against size"
    return title, f"{wording.time_title(first.device, first.settings)} on {venue}. Lower is faster."


def _times(sweep: Sweep, solutions: Sequence[str], precision: str | None, mode: str, field: str) -> _Times:
    points = {}
    for sizes in sweep.shapes:
        if records := list(filter(None, (sweep.cell(name, sizes, precision) for name in solutions))):
            found = list(filter(None, (figures.nominal_mean_us(record, mode, field) for record in records)))
            points[sizes] = median(found) if found else math.nan
    return points


def _baseline_times(sweep: Sweep, precision: str | None, mode: str) -> dict[str, _Times]:
    """Of the baselines that were timed. Each run times them anew, so a line is the median over the cells' records."""
    fields = ("eager_us", "compile_us", "floor_us")
    lines = (_times(sweep, sweep.solutions, precision, mode, field) for field in fields)
    return {name: line for name, line in zip(_BASELINES, lines, strict=True) if any(us > 0 for us in line.values())}


def _failures(sweep: Sweep, precision: str | None) -> dict[str, list[Record]]:
    """The rejected cells, by solution."""
    found: dict[str, list[Record]] = {}
    for record in sweep.in_order():
        if record.settings.precision == precision and record.verdict.scored and not record.verdict.accepted:
            found.setdefault(record.solution, []).append(record)
    return found


def _style(sweep: Sweep, solution: str) -> dict[str, Any]:
    rounds, colour = divmod(sweep.solutions.index(solution), len(_COLOURS))
    return {"color": _COLOURS[colour], "marker": _MARKERS[rounds % len(_MARKERS)], "markersize": 4.5}


def _x(sweep: Sweep, sizes: Sizes) -> int:
    return math.prod(sizes[at] for at in sweep.varied)


def _draw_times(panel: "Axes", sweep: Sweep, precision: str | None, mode: str) -> None:
    def plot(times: _Times, **style: Any) -> None:
        panel.loglog([_x(sweep, sizes) for sizes in times], list(times.values()), **style)

    for name, times in _baseline_times(sweep, precision, mode).items():
        plot(times, label=name, marker="_", markersize=8, **_BASELINES[name])  # a single point has no line
    for name in sweep.solutions:
        times, style = _times(sweep, [name], precision, mode, "time_us"), _style(sweep, name)
        plot(times, label=name, **style)
        cells = ((sizes, sweep.cell(name, sizes, precision)) for sizes in times)
        if fragile := {sizes: times[sizes] for sizes, cell in cells if cell and cell.verdict == Verdict.FRAGILE}:
            plot(fragile, linestyle="", markerfacecolor="white", **style)
    panel.grid()


def _draw_failures(strip: "Axes", sweep: Sweep, failed: dict[str, list[Record]], limits: tuple[float, float]) -> None:
    """A rejected cell has no time, so its cross stands in a strip above the panel."""
    for row, (name, records) in enumerate(failed.items()):
        places = [_x(sweep, sweep.sizes_of(record)) for record in records]
        colour = _style(sweep, name)["color"]
        strip.semilogx(places, [row] * len(places), "x", color=colour, markeredgewidth=1.5, label=name)
    strip.set(xlim=limits, ylim=(len(failed) - 0.5, -0.5), xticks=[])
    strip.set_yticks([0], ["fails"])
    strip.minorticks_off()


def _label_sizes(panel: "Axes", sweep: Sweep, letters_across: float) -> None:
    """A tick for each shape. A label that would run into the one before it is left out."""
    places = [_x(sweep, sizes) for sizes in sweep.shapes]
    low, high = min(places), max(places)
    margin = max(1.02, (high / low) ** 0.07)
    letter = math.log(high / low * margin**2) / letters_across
    is_one_size = all(len({sizes[at] for at in sweep.varied}) <= 1 for sizes in sweep.shapes)
    labels, free_from = dict.fromkeys(places, ""), -math.inf
    for place, sizes in zip(places, sweep.shapes, strict=True):
        label = ",".join(map(str, [sizes[at] for at in sweep.varied[: 1 if is_one_size else None]] or sizes))
        if math.log(place) - len(label) * letter / 2 >= free_from:
            labels[place], free_from = label, math.log(place) + (len(label) / 2 + 0.5) * letter
    panel.set_xticks(list(labels), list(labels.values()))
    panel.set_xlim(low / margin, high * margin)
    pattern = ",".join("N" if at in sweep.varied else str(size) for at, size in enumerate(sweep.shapes[0]))
    caption = f"N, in --sizes {pattern}" if is_one_size else f"--sizes {pattern}, by their product"
    panel.set_xlabel(caption if sweep.varied else "one shape")


def _label_times(panels: Sequence["Axes"]) -> None:
    """Puts every panel on the same scale."""
    import numpy
    from matplotlib.ticker import LogLocator

    def tick(time_us: float, _: float) -> str:
        unit, scale = ("s", 1e6) if time_us >= 1e6 else ("ms", 1e3) if time_us >= 1e3 else ("\u00b5s", 1)
        return f"{time_us / scale:g} {unit}"

    times = numpy.concatenate([line.get_ydata() for panel in panels for line in panel.get_lines()])
    low, high = numpy.nanmin(times) / 1.25, numpy.nanmax(times) * 1.25
    for panel in panels:
        panel.set_ylim(low, high)
        panel.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high / low < 1e4 else (1,)))
        panel.yaxis.set_major_formatter(tick)
        panel.minorticks_off()


def _legend_entries(sweep: Sweep, modes: Sequence[str]) -> list[tuple[str, dict[str, Any]]]:
    timed = {record.solution for record in sweep.records if figures.timings(record)}
    drawn = {name for p in sweep.precisions for mode in modes for name in _baseline_times(sweep, p, mode)}
    entries = [
        *((wording.one_line(n, 60) + " (never timed)" * (n not in timed), _style(sweep, n)) for n in sweep.solutions),
        *((name, style) for name, style in _BASELINES.items() if name in drawn),
    ]
    if any(record.verdict == Verdict.FRAGILE for record in sweep.records):
        hollow = {"color": drawing.EAGER, "marker": "o", "markersize": 4.5, "markerfacecolor": "white", "linestyle": ""}
        entries.append(("fragile", hollow))
    return entries
