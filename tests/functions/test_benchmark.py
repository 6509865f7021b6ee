"""`harness.benchmark`, by a clock that moves only as the functions say."""

import os
import time

import pytest
import torch

import harness
from harness.schedule import shared

COLUMNS = "solution rows verdict time_us reference_us speedup speedup_low speedup_high gb_per_s tflop_per_s"


def product(time_us, wrong_at=0):
    def multiply(a, b):
        time.spend_us(time_us)
        return a @ b + (len(a) == wrong_at)

    return multiply


def inputs(rows):
    return [torch.randn(rows, 32), torch.randn(32, 16)]


def test_each_solution_has_a_checked_row_for_each_workload(scripted, monkeypatch):
    monkeypatch.setattr(shared, "_evaluators", {(os.getpid(), "", "auto"): scripted})
    solutions = {"fast": product(200), "patchy": product(400, wrong_at=4)}
    table = harness.benchmark(product(800), solutions, inputs, {"rows": [4, 8]}, time_budget_s=0.01, sandbox="off")
    assert list(table.columns) == COLUMNS.split()
    assert table[["solution", "rows", "verdict"]].values.tolist() == [
        ["fast", 4, "correct"],
        ["patchy", 4, "incorrect"],
        ["fast", 8, "correct"],
        ["patchy", 8, "correct"],
    ]
    assert table.iloc[1, 3:].isna().all() and "rows=4" in table.attrs["reasons"][1]
    moved_bytes, flops = 4 * (8 * 32 + 32 * 16 + 8 * 16), 2 * 8 * 32 * 16
    assert list(table.iloc[3, 3:]) == pytest.approx([400, 800, 2, 2, 2, moved_bytes / 400e3, flops / 400e6])


@pytest.mark.parametrize(
    ("solutions", "keywords", "message"),
    [
        ([torch.mm], {}, "solutions by name"),
        ({"a": torch.mm}, {"over": {"speedup": [1]}}, "a column 'speedup'"),
        ({"a": torch.mm}, {"mode": "both"}, "one time"),
    ],
)
def test_a_wrong_call_says_what_to_give(solutions, keywords, message):
    with pytest.raises(harness.UsageError, match=message):
        harness.benchmark(torch.mm, solutions, lambda **_: [], **keywords)
