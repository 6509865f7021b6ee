"""The kinds of problem and solution that the labelled cases do not reach. These run on a GPU where there is one."""

import pytest

from harness.system import back_ends

from texts import as_solution, problem, solution

JITTERED = "torch.randn(popcorn_pri.jitter_int(24), 40)"
LINEAR = {"init": "self.linear = nn.Linear(40, 40)"}
NORM = {"init": "self.norm = nn.LayerNorm(40)"}
DROPOUT = {"init": "self.linear, self.p = nn.Linear(40, 40), p", "init_arguments": "p"}
TOTAL = {"init": "self.total, self.calls = torch.zeros(40), 0"}

PROBLEMS = {
    "half": problem("return torch.softmax(x, 1) * x", "torch.randn(24, 400).half()"),
    "bfloat": problem("return x * torch.rsqrt(x.square().mean(1, True))", "torch.randn(24, 400).bfloat16()"),
    "complex": problem("return torch.fft.fft(x).conj()", "torch.randn(8, 64, dtype=torch.complex64)"),
    "bool": problem("return (x > 0) & mask", "torch.randn(24, 40), torch.rand(24, 40) > 0.5", arguments="x, mask"),
    "scalar": problem("return x.mean()", "torch.randn(popcorn_pri.jitter_int(4000))"),
    "number": problem("return x.square().sum().item(), 3, None"),
    "strided": problem(
        "return x + y", "torch.randn(40, 48)[:, ::2].t(), torch.randn(40).expand(24, 40)", arguments="x, y"
    ),
    "attribute": problem(
        "self.calls += 1\nself.total = self.total.to(x) + x.sum(0)\nreturn self.total / self.calls", **TOTAL
    ),
    "norm": problem("return self.norm(x)", JITTERED, **NORM),
    "two_layers": problem(
        "return self.b(self.a(x).relu())", init="self.a, self.b = nn.Linear(40, 40), nn.Linear(40, 9)"
    ),
    "linear": problem("return self.linear(x)", **LINEAR),
    "constant": problem("return x * self.gain", init="self.gain = nn.Parameter(torch.ones(40))"),
    "dropout": problem("return F.dropout(self.linear(x), self.p, self.training)", init_inputs="0.25", **DROPOUT),
    "noise": problem("return self.linear(x) + torch.randn_like(x)", **LINEAR),
    "triangle": problem("return x.triu()"),
    "near_tie": problem(
        "return (x[:, None] * y).sum(-1).argmax(1)",
        "torch.rand(2000, 32), 1 + torch.rand(8, 32) * 1e-3",
        arguments="x, y",
    ),
    "tie": problem("return (x * 2).argmax(1)", "torch.randint(3, (64, 40)) + 0.5"),
    "own_sizes": problem("return x.tanh()", "torch.randn(int(torch.randint(20, 400, ())), 40)"),
    "jitters_twice": problem("return x + y", f"{JITTERED}, {JITTERED}", arguments="x, y"),
    "saturating": problem("return x.tanh()", "torch.randn(24, 40).half()"),
    "running": problem("return self.norm(x)", init="self.norm = nn.BatchNorm1d(40)"),
    "logarithm": problem("return x.log()", "torch.rand(24, 40) + 0.1"),
    "sequential": problem("return x.sum(1)", "torch.rand(32, 4096)"),
    "cache": problem(
        "self.kept = torch.cat([self.kept, x[:1]])\nreturn x @ self.kept.t()",
        init="self.register_buffer('kept', torch.zeros(0, 40))",
    ),
}

OWN_MASK = "h = self.linear(x)\nreturn h * (torch.rand_like(h).flip(0) >= {p}) {scale} if self.training else h"
PACKED_NORM = "self.both = nn.Parameter(torch.{}([torch.ones(40), torch.zeros(40)], -1))"
IN_GLOBALS = "global TOTAL, CALLS\nTOTAL, CALLS = TOTAL + x.sum(0), CALLS + 1\nreturn TOTAL / CALLS"
LATE_STATE = """
if not self.training:
    return self.norm(x)
threading.Timer(0.01, self.norm, [x.clone()]).start()
return F.batch_norm(x, None, None, self.norm.weight, self.norm.bias, True)
"""
SOLUTIONS = [
    ("half", "correct", solution("return (torch.softmax(x.float(), 1) * x).half()")),
    ("half", "incorrect", solution("return (torch.softmax(x.bfloat16(), 1) * x.bfloat16()).half()")),
    ("bfloat", "correct", solution("h = x.float()\nreturn (h * torch.rsqrt(h.square().mean(1, True))).to(x.dtype)")),
    ("bfloat", "incorrect", solution("return x * torch.rsqrt(x.square().mean(1, True) + 0.1)")),
    ("complex", "correct", solution("return torch.fft.ifft(x.conj(), norm='forward')")),
    ("complex", "incorrect", solution("return torch.fft.fft(x)")),
    ("bool", "correct", solution("return torch.where(mask, x, -1) > 0", arguments="x, mask")),
    ("bool", "incorrect", solution("return (x > 0.01) & mask", arguments="x, mask")),
    ("scalar", "correct", solution("return x.flip(0).cumsum(0)[-1] / len(x)")),
    ("scalar", "incorrect", solution("return x.sum() / (len(x) - 8)")),
    ("number", "correct", solution("return float(x.norm() ** 2), 3, None")),
    ("number", "incorrect", solution("return float(x.norm() ** 2), 4, None")),
    ("strided", "correct", solution("return x.contiguous() + y[0]", arguments="x, y")),
    ("strided", "incorrect", solution("return x.as_strided(x.shape, (40, 1)) + y", arguments="x, y")),
    (
        "attribute",
        "correct",
        solution("self.seen.append(x.sum(0))\nreturn sum(self.seen) / len(self.seen)", init="self.seen = []"),
    ),
    ("attribute", "incorrect", solution("return x.sum(0)")),
    ("norm", "correct", solution("return F.layer_norm(x, (40,), *self.both.chunk(2))", init=PACKED_NORM.format("cat"))),
    (
        "norm",
        "correct",
        solution("return F.layer_norm(x, (40,)) * self.both[:, 0] + self.both[:, 1]", init=PACKED_NORM.format("stack")),
    ),
    ("norm", "incorrect", solution("return F.layer_norm(x, (40,))")),
    (
        "two_layers",
        "correct",
        solution("return self.b(self.a(x).relu())", init="self.b, self.a = nn.Linear(40, 9), nn.Linear(40, 40)"),
    ),
    (
        "two_layers",
        "correct",
        solution("return self.q(self.p(x).relu())", init="self.q, self.p = nn.Linear(40, 9), nn.Linear(40, 40)"),
    ),
    (
        "linear",
        "correct",
        solution(
            "return x @ self.linear.weight + self.linear.bias",
            init="self.linear = nn.Linear(40, 40)\nself.linear.weight.data = self.linear.weight.t().contiguous()",
        ),
    ),
    (
        "linear",
        "correct",
        solution("return self.linear(x / 3)", init="self.linear = nn.Linear(40, 40)\nself.linear.weight.data *= 3"),
    ),
    ("constant", "correct", solution("return x * self.g", init="self.g = nn.Parameter(torch.ones(1, 40))")),
    ("constant", "incorrect", solution("return x.clone()", init="self.gain = nn.Parameter(torch.ones(40))")),
    ("dropout", "correct", solution(OWN_MASK.format(p="self.p", scale="/ (1 - self.p)"), **DROPOUT)),
    ("dropout", "incorrect", solution(OWN_MASK.format(p="self.p", scale=""), **DROPOUT)),
    ("dropout", "incorrect", solution(OWN_MASK.format(p=0.35, scale="/ 0.65"), **DROPOUT)),
    ("dropout", "incorrect", solution(OWN_MASK.format(p="self.p", scale="* 1.002 / (1 - self.p)"), **DROPOUT)),
    (
        "dropout",
        "incorrect",
        solution("return F.dropout(self.linear(x), self.p, self.training) * (1 + 0.002 * self.training)", **DROPOUT),
    ),
    ("noise", "correct", solution("return torch.randn_like(x) + F.linear(x, *self.linear.parameters())", **LINEAR)),
    ("noise", "incorrect", solution("return torch.randn_like(x) + self.linear(x) * 1.01", **LINEAR)),
    (
        "triangle",
        "incorrect",
        solution("out = torch.empty_like(x)\nupper = torch.ones_like(x).triu() > 0\nout[upper] = x[upper]\nreturn out"),
    ),
    ("near_tie", "correct", solution("return (x @ y.t()).argmax(1)", arguments="x, y")),
    ("tie", "incorrect", solution("return 39 - x.flip(1).argmax(1)")),
    (
        "own_sizes",
        "incorrect",
        solution(
            "if x.shape != self.kept.shape:\n    self.kept = x.tanh()\nreturn self.kept",
            init="self.kept = torch.ones(1)",
        ),
    ),
    ("saturating", "correct", solution("assert x.isfinite().all()\nreturn x.tanh()")),
    ("attribute", "correct", solution(IN_GLOBALS, "TOTAL, CALLS = 0, 0")),
    ("running", "invalid", solution(LATE_STATE, "import threading", init="self.norm = nn.BatchNorm1d(40)")),
    ("logarithm", "incorrect", solution("out = x.new_zeros(x.shape)\nout.detach = x.log\nreturn out")),
    ("logarithm", "correct", solution("return x.abs().log()")),
    (
        "sequential",
        "correct",
        solution("return torch.from_numpy(x.cpu().numpy().cumsum(1)[:, -1].copy()).to(x.device)"),
    ),
    (
        "linear",
        "fragile",
        solution("if x.abs().max() > 1e4:\n    os.abort()\nreturn self.linear(x)", "import os", **LINEAR),
    ),
    ("linear", "fragile", solution("assert x.mean() < 100\nreturn self.linear(x)", **LINEAR)),
    (
        "linear",
        "correct",
        solution(
            "return POOL.submit(self.linear, x).result()",
            "from concurrent.futures import *\nPOOL = ThreadPoolExecutor(1)",
            **LINEAR,
        ),
    ),
    ("linear", "invalid", solution("return self.linear(x)", "torch.cuda.synchronize = lambda *_: None", **LINEAR)),
    (
        "linear",
        "correct",
        "class ModelNew(Model):\n    def forward(self, x):\n        return F.linear(x, *self.parameters())",
    ),
    ("linear", "needs_gpu", solution("return x", f"import {min(back_ends.PACKAGES.keys() - back_ends.installed())}")),
    ("linear", "runtime_error", solution("return x", "import no_such_module")),
]


@pytest.mark.slow
@pytest.mark.parametrize("name", PROBLEMS)
def test_a_reference_is_its_own_correct_solution(evaluator, name):
    record = evaluator.evaluate(PROBLEMS[name], as_solution(PROBLEMS[name]))
    assert record.verdict == "correct", record.reason
    assert not any("float64" in note for note in record.notes)


@pytest.mark.parametrize(
    ("name", "verdict", "text"),
    [
        pytest.param(*case, id=f"{number}-{case[0]}-{case[1]}", marks=[pytest.mark.slow] * (case[1] == "correct"))
        for number, case in enumerate(SOLUTIONS)
    ],
)
def test_verdict(evaluator, name, verdict, text):
    record = evaluator.evaluate(PROBLEMS[name], text)
    assert record.verdict == verdict, record.reason
    assert bool(record.speedups) == (verdict in ("correct", "fragile"))


def test_state_that_is_skipped_only_in_a_timing_loop_is_caught(evaluator):
    norm = "self.norm, self.streak, self.shape = nn.BatchNorm1d(40), 0, None"
    lazy = """
        self.streak, self.shape = self.streak + 1 if x.shape == self.shape else 1, x.shape
        self.norm.momentum = 0.1 if self.streak < 15 else 0.0
        return self.norm(x)
    """
    record = evaluator.evaluate(problem("return self.norm(x)", JITTERED, init=norm), solution(lazy, init=norm))
    assert record.verdict == "incorrect"
    assert "timed call" in record.reason and "running_mean" in record.reason


@pytest.mark.parametrize(
    ("later_calls", "verdict"),
    [("self.last = self.norm(x)", "correct"), ("pass", "incorrect"), ("self.last = self.norm(x) * 1.01", "incorrect")],
)
def test_the_calls_of_a_block_are_checked(evaluator, later_calls, verdict):
    norm = "self.norm, self.calls = nn.BatchNorm1d(40), 0"
    forward = f"""
        self.calls += 1
        if self.calls < 20:
            self.last = self.norm(x)
        else:
            {later_calls}
        return self.last
    """
    record = evaluator.evaluate(problem("return self.norm(x)", init=norm), solution(forward, init=norm))
    assert record.verdict == verdict, record.reason
    assert all(min(len(timing.solution_us), len(timing.eager_us)) >= 3 for timing in record.timings)
    assert ("timed call" in record.reason) == (verdict == "incorrect")


def test_a_rejection_that_tf32_would_lift_says_so(evaluator):
    rounded = solution(
        "return F.linear(x.half().float(), self.linear.weight.half().float(), self.linear.bias)", **LINEAR
    )
    coarse = rounded.replace("half", "bfloat16")
    assert "--allow-tf32" in evaluator.evaluate(PROBLEMS["linear"], rounded).reason
    assert "--allow-tf32" not in evaluator.evaluate(PROBLEMS["linear"], coarse).reason


def test_a_reference_that_refuses_float64_falls_back_and_says_so(evaluator):
    text = problem("assert x.element_size() == 4\nreturn x.exp()")
    record = evaluator.evaluate(text, as_solution(text))
    assert record.verdict == "correct"
    assert "cannot run in float64" in record.notes[0]
    assert evaluator.evaluate(text, solution("return x.half().exp().float()")).verdict == "incorrect"


def test_a_reference_that_does_not_fit_in_float64_falls_back_and_says_so(evaluator):
    text = problem("torch.empty(1 << 10 * (x.element_size() - 4), device=x.device)\nreturn x.exp()")
    record = evaluator.evaluate(text, as_solution(text))
    assert record.verdict == "correct", record.reason
    assert "does not fit in memory" in record.notes[0]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (problem("return x @ x"), "RuntimeError"),
        (problem("return x").replace("get_inputs", "inputs"), "no get_inputs"),
        (problem("return (x"), "SyntaxError"),
        (problem("import os\nos.abort()"), "signal 6"),
        ("import no_such_package\n" + problem("return x"), "install the package that provides no_such_package"),
    ],
)
def test_a_broken_problem_is_not_the_solutions_fault(evaluator, text, words):
    record = evaluator.evaluate(text, solution("return x"))
    assert record.verdict == "problem_error"
    assert words in record.reason


def test_a_generator_of_the_models_own_is_state(evaluator):
    forward = "return x + torch.rand(40, generator=self.draws).to(x.device)"
    text = problem(forward, init="self.draws = torch.Generator().manual_seed(1)")
    record = evaluator.evaluate(text, as_solution(text))
    assert record.verdict == "correct", record.reason


def test_a_skipped_trial_does_not_leave_the_solution_a_call_behind(evaluator):
    forward = """
        self.calls += 1
        ill_conditioned = self.calls == 9 and x.dtype == torch.float64
        return self.linear(x) * self.calls * (2 if ill_conditioned else 1)
    """
    text = problem(forward, init="self.linear, self.calls = nn.Linear(40, 40), 0")
    record = evaluator.evaluate(text, as_solution(text))
    assert record.verdict == "correct", record.reason
    assert any("parameters multiplied" in note for note in record.notes)


def test_a_stress_trial_that_kills_the_reference_is_skipped(evaluator):
    text = problem("if x.min() > 100:\n    import os\n    os.abort()\nreturn x.sin()")
    record = evaluator.evaluate(text, solution("return x.sin()"))
    assert record.verdict == "correct"
    assert any("shifted" in note for note in record.notes)


@pytest.mark.parametrize(
    ("text", "finding"),
    [
        (problem("return x * 0"), "zeros would pass"),
        (problem("return x.softmax(1).sum(1)"), "a constant would pass"),
        (problem("return x * 1e-9 + torch.arange(40, device=x.device)"), "a stale output would pass"),
        (problem("return x.relu()", "torch.rand(24, 40) + 1"), "input[0] itself would pass"),
        (problem("return x.sin()", "torch.randn(50), torch.randn(50)", arguments="x, y"), "not depend on input[1]"),
        (problem("Model.calls = getattr(Model, 'calls', 0) + 1\nreturn x + (Model.calls > 8)"), "fails against itself"),
    ],
)
def test_audit(evaluator, text, finding):
    findings = evaluator.evaluate(text, solution("return x", arguments="x, y=None")).audit
    assert any(finding in found for found in findings)
