"""A sweep's grid and plot, from made-up records."""

import math
from dataclasses import replace

import pytest

from harness.record import Verdict
from harness.report import drawing
from harness.report.screen import Screen
from harness.report.sweep import grid, plot
from harness.results.sweep import Sweep
from harness.settings import Settings

from made_records import HOSTILE, record, svg_texts

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def cell(name, length, *speedups, batch=8, **fields):
    return record(name, *speedups, settings=Settings(sizes=(batch, length), only_sizes=True), **fields)


def texts(*cells):
    return svg_texts(drawing.as_svg(plot.draw(Sweep(cells))))


def points(axes, label):
    """A gap in the line is None."""
    (line,) = (line for line in axes.get_lines() if line.get_label() == label)
    return [(x, None if math.isnan(y) else y) for x, y in line.get_xydata()]


SWEEP = Sweep(
    (
        *(cell("a", 100, 8), cell("a", 1000, 0.8, 2), cell("a", 10, 0.08)),
        *(cell(HOSTILE, 10, 2, verdict=Verdict.FRAGILE), cell(HOSTILE, 100, 3, verdict=Verdict.INCORRECT)),
        cell(HOSTILE, 1000, 2),
    )
)


def test_both_axes_are_logarithmic_and_the_floor_is_on_the_same_scale():
    *_, train, evaluation = plot.draw(SWEEP).axes
    assert points(train, "a") == [(10, 10_000), (100, 100), (1000, 1000)] and points(evaluation, "a")[2] == (1000, 400)
    assert points(train, "floor") == [(10, 100), (100, 100), (1000, 100)]
    assert (train.get_xscale(), train.get_yscale()) == ("log", "log") and train.get_ylim() == evaluation.get_ylim()
    assert train.get_xlabel() == "N, in --sizes 8,N"


def test_a_rejected_cell_has_a_cross_and_no_time_and_a_fragile_one_is_hollow():
    crosses, _, train, _ = plot.draw(SWEEP).axes
    assert points(crosses, HOSTILE) == [(100, 0)] and crosses.get_xlim() == train.get_xlim()
    assert points(train, HOSTILE) == [(10, 400), (100, None), (1000, 400)]
    (hollow,) = (line for line in train.get_lines() if line.get_markerfacecolor() == "white")
    assert hollow.get_xydata().tolist() == [[10, 400]]


def test_a_precision_in_which_everything_fails_keeps_its_panels():
    failed = record("a", None, verdict=Verdict.INCORRECT, settings=Settings(sizes=(8, 10), precision="bf16"))
    assert {"train mode", "bf16, train mode", "fails"} <= set(texts(cell("a", 10, 2), failed))


def test_a_cpu_time_is_called_one():
    shown = " ".join(texts(cell("a", 10, 2, device="cpu", card="Chip")))
    assert "CPU time of a call on CPU (Chip)" in shown and "GPU" not in shown


def test_sizes_that_vary_apart_stand_by_their_product():
    panel = plot.draw(Sweep((cell("a", 1000, 2, batch=1), cell("a", 10, 2, batch=2)))).axes[0]
    ticks = [(label.get_position()[0], label.get_text()) for label in panel.get_xticklabels()]
    assert ticks == [(20, "2,10"), (1000, "1,1000")] and "by their product" in panel.get_xlabel()


def test_the_legend_has_each_name_as_it_is_and_says_which_has_no_line():
    names = ["_private", r"$\nosuch{x}$ & <b>", "\u5377\u79ef"]
    shown = texts(*(cell(name, 10, 2) for name in names), cell("b", 10, None, verdict=Verdict.NEEDS_GPU))
    assert {*names, "b (never timed)"} <= set(shown)


def test_without_a_time_there_is_no_plot():
    assert plot.draw(Sweep((cell("a", 10, None, verdict=Verdict.CRASHED),))) is None


def test_the_grid_says_where_each_loses_and_fails(capsys):
    grid.show(Screen(), SWEEP, lambda found: f"explain {found.settings.sizes}")
    out = capsys.readouterr().out
    words = " ".join(out.split())
    assert "8,100 32x256x4096 correct 8.00x incorrect 8,1000" in words
    assert "a loses to eager in train mode at 8,10 and at 8,1000. a loses to eager in eval mode at 8,10." in words
    assert "incorrect at 8,100. explain (8, 100)" in words and "\x1b" not in out


def test_solutions_that_do_not_fit_go_into_a_further_table(capsys):
    names = [f"solution_{number}" for number in range(30)]
    grid.show(Screen(), Sweep(tuple(replace(cell("a", 10, 2), solution=name) for name in names)), str)
    out = capsys.readouterr().out
    assert out.count("correct 2.00x") == 30 and set(names) <= set(out.split())
