"""Settings that change what is checked."""

from dataclasses import replace

import pytest

from harness import Evaluator, Settings, UsageError

from texts import as_solution, problem, solution

LAYER = {"init": "self.linear = nn.Linear(40, 40)"}
SQUARE = problem("return self.linear(x) ** 2", "torch.randn(popcorn_pri.jitter_int(24), 40)", **LAYER)
FUNCTION = """
class Square(torch.autograd.Function):
    @staticmethod
    def forward(context, h):
        context.save_for_backward(h)
        return h * h
"""
BACKWARD = (
    FUNCTION + "    @staticmethod\n    def backward(context, g):\n        return {} * g * context.saved_tensors[0]\n"
)
TRANSPOSED = "drawn = nn.Linear(40, 40)\nself.w, self.b = nn.Parameter(drawn.weight.t().contiguous()), drawn.bias"


def evaluating(**choices):
    return Evaluator(Settings(time_budget_s=0.01, **choices))


@pytest.mark.slow
def test_gradients():
    cases = [
        (solution("return Square.apply(self.linear(x))", BACKWARD.format(2), **LAYER), "correct", "correct"),
        (solution("return (x @ self.w + self.b) ** 2", init=TRANSPOSED), "correct", "correct"),
        (solution("return Square.apply(self.linear(x))", BACKWARD.format(2.01), **LAYER), "incorrect", "incorrect"),
        (
            solution("return Square.apply(self.linear(x))", BACKWARD.format("oops"), **LAYER),
            "runtime_error",
            "incorrect",
        ),
        (solution("return Square.apply(self.linear(x))", FUNCTION, **LAYER), "incorrect", "forward_only"),
        (solution("return self.linear(x).detach() ** 2", **LAYER), "incorrect", "forward_only"),
    ]
    with evaluating(backward=True) as evaluator:
        for index, record in evaluator.evaluate_many((SQUARE, text) for text, _, _ in cases):
            assert (record.verdict, record.gradients) == cases[index][1:], record.reason
            assert ("backward" in record.speedups) == (record.gradients == "correct")


def test_one_mode_precision_and_given_sizes():
    text = problem(
        "return F.dropout(x, 0.5, self.training).gather(1, ids)",
        "torch.randn(popcorn_pri.jitter_int(24), 4000), torch.randint(4000, (4, 50))",
        arguments="x, ids",
    )
    checks = "assert x.dtype == torch.bfloat16 and ids.dtype == torch.int64\nreturn x.gather(1, ids)"
    with evaluating(mode="eval", precision="bf16", sizes=(29,)) as evaluator:
        record = evaluator.evaluate(text, solution(checks, arguments="x, ids"))
    assert record.verdict == "correct", record.reason
    assert [(timing.mode, timing.shape) for timing in record.timings] == [("eval", "29x4000, 4x50")]


def test_allow_tf32_admits_tf32_and_not_bfloat16():
    text = problem("return x @ x.t()", "torch.randn(64, 256)")
    truncated = "h = (x.view(torch.int32) & -8192).view(torch.float32)\nreturn h @ h.t()"
    with evaluating(allow_tf32=True) as evaluator:
        assert evaluator.evaluate(text, solution(truncated)).verdict == "correct"
        assert (
            evaluator.evaluate(text, solution("return (x.bfloat16() @ x.bfloat16().t()).float()")).verdict
            == "incorrect"
        )


def test_kernelbenchs_rule_is_shown_beside_ours():
    softmax = problem("return x.softmax(1)", "torch.rand(2, 32768)")
    dropout = problem("return F.dropout(x, 0.5, self.training)")
    pairs = [(softmax, solution("return x * 0")), (dropout, as_solution(dropout)), (softmax, as_solution(softmax))]
    with evaluating(kernelbench_rule=True) as evaluator:
        records = dict(evaluator.evaluate_many(pairs))
    verdicts = [(records[index].verdict, records[index].kernelbench.correct) for index in range(3)]
    assert verdicts == [("incorrect", True), ("correct", False), ("correct", True)]


def test_a_seed_repeats_a_failure(evaluator):
    with evaluating(seed=7) as another:
        futures = [
            judge.submit(SQUARE, solution("return x", **LAYER), replace(judge.settings, seed=seed))
            for judge, seed in ((another, 7), (evaluator, 7), (evaluator, 8))
        ]
        reasons = [future.result().reason.partition("--seed")[0] for future in futures]
    assert reasons[0] == reasons[1] != reasons[2]


@pytest.mark.slow
def test_the_compile_baseline_is_timed_beside_eager():
    text = problem("return x.sin() + 1")
    with evaluating(compile_baseline=True, mode="eval") as evaluator:
        record = evaluator.evaluate(text, as_solution(text))
    assert set(record.speedups_vs_compile) == {"eval"}, record.notes
    assert len(record.timings[0].compiled_us) >= 2 * 3  # blocks, from two processes at least


@pytest.mark.parametrize("choices", [{"device": "tpu"}, {"timeout_s": 0}, {"timeout_s": float("nan")}, {"sizes": (0,)}])
def test_senseless_settings_are_refused(choices):
    with pytest.raises(UsageError, match=next(iter(choices))):
        Settings(**choices)
