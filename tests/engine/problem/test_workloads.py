"""Named workloads and keyword arguments."""

from dataclasses import replace

import pytest

from texts import HEADER, model, solution

PARTS = {
    "init": "self.weight = nn.Parameter(torch.randn(width))",
    "init_arguments": "width",
    "arguments": "*, hidden, eps",
}
FORWARD = "import time\ntime.spend_us({})\nreturn hidden * self.weight + eps"
TEXT = f"""{HEADER}{model("Model", FORWARD.format(800), **PARTS)}
WORKLOADS = {{"decode": {{"tokens": 1}}, "prefill": {{"tokens": 32, "width": 16}}}}
def get_inputs(tokens, width=8):
    return {{"hidden": torch.randn(tokens, width), "eps": 1e-2}}
def get_init_inputs(width=8):
    return [width]
"""


def test_each_workload_is_timed_and_the_speedup_is_their_geometric_mean(scripted):
    record = scripted.evaluate(TEXT, solution(FORWARD.format("100 if len(hidden) == 1 else 400"), **PARTS))
    found = [(t.workload, t.shape, t.speedup.value) for t in record.timings if t.mode == "eval"]
    assert found == [("decode", "1x8", 8), ("prefill", "32x16", 2)], record.reason
    assert record.speedups["eval"].value == pytest.approx(4) and record.times["eval"].value_us == pytest.approx(200)


def test_a_workload_weighs_as_much_as_it_is_called(scripted):
    text = solution(FORWARD.format("100 if len(hidden) == 1 else 800"), **PARTS)
    record = scripted.evaluate(TEXT + 'WORKLOAD_CALLS = {"decode": 2}', text)
    assert record.speedups["eval"].value == pytest.approx(4) and record.times["eval"].value_us == pytest.approx(200)


@pytest.mark.parametrize(
    ("fault", "verdict", "workload"),
    [("len(hidden) > 1", "incorrect", "prefill"), ("len(hidden) == 1 and hidden.mean() > 500", "fragile", "decode")],
)
def test_a_failure_names_its_workload(scripted, fault, verdict, workload):
    text = solution(f"return hidden * self.weight * (2 if {fault} else 1) + eps", **PARTS)
    record = scripted.submit(TEXT, text, replace(scripted.settings, check_only=True)).result()
    assert record.verdict == verdict and f"workload {workload}" in record.reason
    assert {failure.calls[-1].workload for failure in record.failures} == {workload}


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"tokens": 1}', '"token": 1}', "gives `token`"),
        ("WORKLOADS = ", "WORKLOADS = [1] or ", "WORKLOADS must"),
        ("WORKLOADS = ", "WORKLOAD_CALLS = {'train': 1}\nWORKLOADS = ", "WORKLOAD_CALLS must"),
    ],
)
def test_malformed_workloads_are_the_problems_fault(scripted, old, new, words):
    record = scripted.evaluate(TEXT.replace(old, new), "ModelNew = Model")
    assert record.verdict == "problem_error" and words in record.reason
