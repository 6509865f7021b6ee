"""Each suite's own comparison."""

import pytest
import torch

from harness.engine.compare.suite_rules import FlashInferRule, KernelBenchHardRule, SolExecBenchRule
from harness.record import Errors
from harness.sources.suites.definition import Tolerance

ONES = torch.ones(200)


def with_first(count, value):
    return torch.cat([torch.full((count,), float(value)), ONES[count:]])


@pytest.mark.parametrize(
    ("rule", "wanted", "actual", "words"),
    [
        (SolExecBenchRule(Tolerance()), ONES, with_first(2, 9), ""),
        (SolExecBenchRule(Tolerance()), ONES, with_first(3, 9), "3 of 200 elements miss"),
        (SolExecBenchRule(Tolerance()), ONES, ONES * 1.015, ""),  # its two bounds add up
        (SolExecBenchRule(Tolerance(max_error_cap=5)), ONES, with_first(1, 9), "above the cap"),
        (SolExecBenchRule(Tolerance()), ONES * 1e-4, ONES * 0, "all zeros"),
        (SolExecBenchRule(Tolerance()), with_first(1, "-inf"), with_first(1, "-inf"), "NaN or infinity"),
        (SolExecBenchRule(Tolerance(allow_negative_inf=True)), with_first(1, "-inf"), with_first(1, "-inf"), ""),
        (FlashInferRule(), ONES, ONES * 1.015, "200 of 200"),
        (FlashInferRule(), ONES * 1e-4, ONES * 0, ""),
        (FlashInferRule(), ONES * 100, ONES * 100.9, ""),
        (FlashInferRule(0.95), ONES, with_first(9, 9), ""),
        (FlashInferRule(0.95), ONES, with_first(1, "nan"), "NaN"),
        (KernelBenchHardRule(), ONES, ONES * 1.01, "atol 0.0001"),
        (KernelBenchHardRule({"float32": [0.0, 0.02]}), ONES, ONES * 1.01, ""),
        (KernelBenchHardRule(), ONES.long() << 40, (ONES.long() << 40) + 1, "200 of 200"),
    ],
)
def test_a_rule_passes_what_its_suite_does(rule, wanted, actual, words):
    fault = rule.fault(wanted, actual)
    assert words in fault and bool(fault) == bool(words)


@pytest.mark.parametrize(("index", "words"), [(2, ""), (0, "indices: 1 of 1"), (3, "out of range")])
def test_top_k_indices_are_judged_by_the_values_that_they_select(index, words):
    scores, wanted = torch.tensor([[1.0, 5.0, 5.0]]), {"values": torch.tensor([[5.0]]), "indices": torch.tensor([[1]])}
    actual = wanted | {"indices": torch.tensor([[index]], dtype=torch.int32)}
    fault = KernelBenchHardRule(is_top_k=True).values_fault(wanted, actual, [scores])
    assert words in fault and bool(fault) == bool(words)


def test_a_traces_errors_are_the_largest_finite_ones():
    wanted, actual = torch.tensor([0.0, 4.0, 1.0]), torch.tensor([0.25, 5.0, torch.nan])
    assert SolExecBenchRule(Tolerance(max_atol=0.5)).errors({"y": wanted}, {"y": actual}) == Errors(1, 0.5, True)
