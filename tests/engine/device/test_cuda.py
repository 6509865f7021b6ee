"""What only a GPU can do wrong, and what only a GPU can show."""

import re
from dataclasses import replace

import pytest

from harness import Evaluator, Settings

from texts import ROOT, as_solution, problem, solution

pytestmark = pytest.mark.gpu

RELU = problem("return x.relu()", "torch.randn(popcorn_pri.jitter_int(300_001))")
FAULTY = (ROOT / "tests" / "cases" / "faulty_relu.py").read_text()
HEADLINE = (ROOT / "problems" / "bn_relu_dilated_conv1d.py").read_text()
LAYERS = {
    "init": "self.norm, self.conv = nn.BatchNorm1d(c), nn.Conv1d(c, c, k, padding=d, dilation=d)",
    "init_arguments": "c, k, d",
}
CONVOLVE = """
h, weight = ({0} for t in (self.norm(x).relu(), self.conv.weight))
return (x + F.conv1d(h.double(), weight.double(), self.conv.bias.double(), padding=128, dilation=128)).float()
"""


def faulty(fault):
    return FAULTY.replace('FAULT = "none"', f'FAULT = "{fault}"')


def line_of(words):
    return next(number for number, line in enumerate(FAULTY.splitlines(), 1) if words in line)


@pytest.mark.parametrize(
    ("fault", "verdict", "words"),
    [
        ("bad_launch", "runtime_error", "did not start.*invalid"),
        ("zeros_unwritten", "incorrect", "NaN"),
        ("overrun", "incorrect", "wrote past the end"),
        ("race", "incorrect", "output"),
        ("wild_pointer", "runtime_error", "illegal memory access"),
    ],
)
def test_a_fault_costs_one_row(evaluator, fault, verdict, words):
    record = evaluator.evaluate(RELU, faulty(fault))
    assert record.verdict == verdict and re.search(words, record.reason), record.reason
    assert evaluator.evaluate(RELU, FAULTY).verdict == "correct"


def test_a_kernel_that_never_ends_leaves_a_healthy_gpu():
    with Evaluator(Settings(timeout_s=3, time_budget_s=0.01)) as evaluator:
        assert evaluator.evaluate(RELU, faulty("endless")).verdict == "timeout"
        assert evaluator.evaluate(RELU, FAULTY).verdict == "correct"


def test_l2_pinning_is_named(evaluator):
    record = evaluator.evaluate(RELU, faulty("pinning"))
    assert "l2_pinning" in [caution.kind for caution in record.cautions], record.reason


def test_even_short_work_on_an_unjoined_stream_is_invalid(evaluator):
    forward = """
        self.side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.side):
            torch.cuda._sleep(20_000)
            return x.relu()
    """
    assert evaluator.evaluate(RELU, solution(forward, init="self.side = torch.cuda.Stream()")).verdict == "invalid"


def test_many_small_operators_are_limited_by_the_host(evaluator):
    text = problem("for _ in range(150):\n    x = (x * 0.5).relu()\nreturn x")
    record = evaluator.evaluate(text, as_solution(text))
    assert "host_bound" in [caution.kind for caution in record.cautions] and record.gpu_speedups


def test_the_profile_tells_own_kernels_from_a_wrapper(evaluator):
    own, wrapper = (evaluator.evaluate(RELU, text) for text in (FAULTY, solution("return x.clamp_min(0)")))
    assert (own.own_kernel_share, wrapper.own_kernel_share) == (1.0, 0.0)
    assert own.timings[0].gpu_us > 0 and own.timings[0].floor_us > 0
    assert 300_001 * 4 <= own.profiles[0].peak_bytes < 300_001 * 8


def test_the_sanitizer_names_the_line(evaluator):
    cases = [("overread", "incorrect", "past the end"), ("mild_race", "incorrect", "racing"), ("none", "correct", None)]
    with Evaluator(replace(evaluator.settings, sanitize=True, mode="eval")) as sanitizing:
        for index, record in sanitizing.evaluate_many((RELU, faulty(case[0])) for case in cases):
            _, verdict, comment = cases[index]
            assert record.verdict == verdict, record.reason + record.log
            assert comment is None or f"solution.py:{line_of(comment)}" in record.reason, record.reason


def test_a_reference_that_asserts_under_stress_is_only_skipped_there(evaluator):
    inputs = "torch.rand(64, 64), torch.rand(64, 64)"
    text = problem("return F.binary_cross_entropy(x, y, reduction='none')", inputs, arguments="x, y")
    record = evaluator.evaluate(text, text + "\nModelNew = Model")
    assert record.verdict == "correct", record.reason
    assert any("negated" in note for note in record.notes)


@pytest.mark.parametrize(
    ("operands", "verdict"),
    [("t", "correct"), ("(t.view(torch.int32) & -8192).view(torch.float32)", "correct"), ("t.bfloat16()", "incorrect")],
    ids=["float64", "tf32", "bf16"],
)
def test_the_headline_tolerance(evaluator, operands, verdict):
    record = evaluator.evaluate(HEADLINE, solution(CONVOLVE.format(operands), **LAYERS))
    assert record.verdict == verdict, record.reason
