"""The bar chart of a results folder."""

import os
import subprocess
import sys

import pytest

from harness import Settings, UsageError, Verdict
from harness.report import chart, drawing
from harness.report.wording import one_line
from harness.results.store import Store

from made_records import HOSTILE, record, svg_texts
from texts import ROOT


def test_the_chart_draws_one_card_to_scale():
    figure = chart.draw([record(HOSTILE, 4), record("$b$", 1), record(device="cpu", card="CPU")])
    (axes,) = figure.axes
    assert [(bar.get_x(), bar.get_width()) for bar in axes.patches] == [(0, pytest.approx(4)), (0, pytest.approx(1))]
    marks = {line.get_label(): list(line.get_xdata()) for line in axes.get_lines()}
    assert marks == {"eager": [1, 1], "torch.compile": pytest.approx([2, 2]), "GPU speedup": pytest.approx([4, 1])}
    assert {one_line(HOSTILE, 34), "$b$", "4.00x"} <= set(svg_texts(drawing.as_svg(figure)))
    with pytest.raises(UsageError, match="no timed result"):
        chart.draw([record(verdict=Verdict.INCORRECT)])


def test_the_same_results_give_the_same_file_whatever_the_users_matplotlib_settings(tmp_path):
    Store(tmp_path).add(one := record("a_b", 3))
    (tmp_path / "matplotlibrc").write_text("text.usetex: True\nfont.size: 30\nsavefig.bbox: tight\n")
    settings = {"MATPLOTLIBRC": str(tmp_path / "matplotlibrc"), "MPLBACKEND": "not_installed"}
    command = [sys.executable, "-m", "harness.report.chart", tmp_path, tmp_path / "chart.svg"]
    subprocess.run(command, cwd=ROOT, env=os.environ | settings, check=True)
    assert (tmp_path / "chart.svg").read_text() == drawing.as_svg(chart.draw([one]))


@pytest.mark.parametrize(
    ("rank", "bar", "other"), [("wall", 2, {"GPU speedup": [8]}), ("gpu", 8, {"wall speedup": [2]})]
)
def test_each_mark_is_by_one_clock(rank, bar, other):
    (axes,) = chart.draw([record("a", 2, gpu=8, settings=Settings(rank=rank))]).axes
    marks = {line.get_label(): [round(x, 6) for x in line.get_xdata()] for line in axes.get_lines()}
    assert axes.patches[0].get_width() == pytest.approx(bar)
    assert marks == {"eager": [1, 1], "torch.compile": [2]} | other
