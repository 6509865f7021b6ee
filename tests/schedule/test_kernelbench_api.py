import json
import pickle
from functools import partial

import pytest
import torch

from harness.errors import UsageError
from harness.record import Failure, Record, Verdict
from harness.results.kernelbench.result import result_of
from harness.schedule import kernelbench_api

from made_records import record

PROBLEM = """
import torch
class Model(torch.nn.Module):
    def forward(self, x, index):
        return torch.relu(x)[index]
def get_inputs():
    return [torch.randn(1000, 16), torch.randint(1000, (64,))]
def get_init_inputs():
    return []
"""
SOLUTION = "class ModelNew(torch.nn.Module):\n    def forward(self, x, index):\n        return {}\n"


@pytest.fixture(scope="module", autouse=True)
def _closed_afterwards():
    yield
    kernelbench_api._shared.close()


@pytest.fixture(autouse=True)
def _short_timings(monkeypatch):
    monkeypatch.setattr(kernelbench_api, "Settings", partial(kernelbench_api.Settings, time_budget_s=0.01))


def evaluate(body, **options):
    return kernelbench_api.eval_kernel_against_ref(
        PROBLEM, SOLUTION.format(body), device="cpu", precision=torch.bfloat16, **options
    )


def test_results_have_kernelbenchs_fields_and_share_one_evaluator():
    right = evaluate("x[index].clamp(min=0).bfloat16()", measure_performance=True, excessive_speedup_threshold=1e-6)
    evaluator = kernelbench_api._shared._evaluator
    wrong, broken = evaluate("x[index]", measure_performance=True), evaluate("(")
    assert (right.compiled, right.correctness, right.metadata["excessive_speedup"]) == (True, True, True)
    assert right.runtime_stats["min"] <= right.runtime == right.runtime_stats["mean"] <= right.runtime_stats["max"]
    assert json.loads(json.dumps(right.model_dump()))["ref_runtime"] > 0
    assert (wrong.compiled, wrong.correctness, wrong.runtime) == (True, False, -1)
    assert "output" in wrong.metadata["correctness_issue"]
    assert not broken.compiled and broken.metadata["compilation_error"]
    assert kernelbench_api._shared._evaluator is evaluator


def test_scripts_find_what_they_read():
    right = evaluate("x[index].clamp(min=0)", num_correct_trials=5, seed_num=7)
    assert right.dict() == json.loads(right.json()) == pickle.loads(pickle.dumps(right)).model_dump()
    assert right.metadata["correctness_trials"] == "(5 / 5)" and "max_difference" not in right.metadata
    wrong = evaluate("x[index].clamp(min=0).where(torch.arange(16) > 3, x[index].clamp(min=0) + 8)").metadata
    assert wrong["correctness_trials"] == "(0 / 1)"
    assert [float(*wrong[f"{kind}_difference"]) for kind in ("max", "avg")] == pytest.approx([8, 2], rel=0.01)
    assert evaluate("x[index] * torch.nan").metadata["max_difference"] == ["nan"]


def test_compiled_means_that_the_file_was_imported():
    at_import, in_forward = evaluate("x\nraise ValueError"), evaluate("1 / 0")
    assert not at_import.compiled and "ValueError" in at_import.metadata["compilation_error"]
    assert in_forward.compiled and "ZeroDivisionError" in in_forward.metadata["runtime_error"]
    failure = Failure("declared trial 1", "a Triton kernel does not compile")
    late = result_of(Record(problem="p", solution="s", verdict=Verdict.COMPILE_ERROR, failures=(failure,)))
    assert late.compiled and "runtime_error" in late.metadata


@pytest.mark.parametrize("options", [{"device": "tpu"}, {"device": -1}, {"precision": torch.int8}])
def test_wrong_arguments_are_named(options):
    with pytest.raises(UsageError, match=f"Unknown {next(iter(options))}"):
        kernelbench_api.eval_kernel_against_ref(PROBLEM, "", **options)


def test_rank_chooses_the_clock(monkeypatch):
    def judged(settings, *_):
        return record(train=2, gpu=8, settings=settings)

    monkeypatch.setattr(kernelbench_api._shared, "evaluate", judged)
    results = [evaluate("x", measure_performance=True, **how) for how in ({}, {"rank": "gpu"})]
    assert [result.runtime for result in results] == pytest.approx([0.4, 0.1])
    assert [result.runtime_stats["clock"] for result in results] == ["wall", "gpu"]
