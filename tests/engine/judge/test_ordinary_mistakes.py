"""Mistakes that a problem's own inputs hide, and right kernels that look like mistakes."""

import pytest

from harness import Evaluator, Settings

from texts import as_solution, problem, solution

TWO = {"arguments": "x, y"}


@pytest.fixture(scope="module")
def judge():
    with Evaluator(Settings(check_only=True, timeout_s=60)) as evaluator:
        yield evaluator.evaluate


@pytest.fixture(scope="module")
def judge_gradients():
    with Evaluator(Settings(check_only=True, timeout_s=60, backward=True)) as evaluator:
        yield evaluator.evaluate


def assert_correct(record):
    assert (record.verdict, record.reason) == ("correct", "")


@pytest.mark.parametrize("draw", ["torch.rand(24, 40)", "torch.rand(24, 40).half()", "torch.rand(40, 24).T"])
def test_an_input_from_rand_is_also_drawn_with_signs(judge, draw):
    record = judge(problem("return x.abs().amax(1)", draw), solution("return x.amax(1)"))
    assert record.verdict == "incorrect"
    assert "torch.randn for torch.rand" in record.reason


@pytest.mark.parametrize(
    "draw", ["torch.rand(24, 40) + 0.5", "torch.rand(24, 40).mul_(2)", "torch.randn(24, 40).abs()"]
)
def test_an_input_that_the_problem_makes_positive_keeps_its_sign(judge, draw):
    assert judge(problem("return x.abs().amax(1)", draw), solution("return x.amax(1)")).verdict == "fragile"


def test_the_audit_does_not_blame_a_problem_for_what_signs_catch(judge):
    record = judge(problem("return x.relu()", "torch.rand(24, 40)"), solution("return x"))
    assert (record.verdict, record.audit) == ("incorrect", ())


def test_each_input_is_tried_alone_where_the_reference_needs_one_positive(judge):
    text = problem("return x.sqrt() * F.leaky_relu(y)", "torch.rand(24, 40), torch.rand(24, 40)", **TWO)
    record = judge(text, solution("return x.sqrt() * y", **TWO))
    assert record.verdict == "incorrect"
    assert "call 2 of torch.rand" in record.reason
    assert_correct(judge(text, solution("return x.abs().sqrt() * torch.maximum(y, y / 100)", **TWO)))


def test_a_reference_that_refuses_signs_is_judged_without_them(judge):
    text = problem(
        "return F.binary_cross_entropy(x, y, reduction='none')", "torch.rand(9, 40), torch.rand(9, 40)", **TWO
    )
    assert judge(text, as_solution(text)).verdict == "correct"


def test_signs_that_make_a_sum_cancel_reject_no_other_order(judge):
    text = problem("return x / x.sum(1, keepdim=True)", "torch.rand(256, 512)")
    assert judge(text, solution("return x / x.flip(1).view(-1, 32, 16).sum(1).sum(1, keepdim=True)")).verdict.accepted


def test_lower_precision_that_positive_inputs_average_away(judge):
    text = problem("return F.linear(x, y)", "torch.rand(48, 4096), torch.rand(32, 4096)", **TWO)
    record = judge(text, solution("return F.linear(x.half().float(), y.half().float())", **TWO))
    assert record.verdict == "incorrect"
    assert "--allow-tf32" in record.reason


@pytest.mark.parametrize("dimension", [0, 1])
def test_nan_on_a_line_of_zeros(judge, dimension):
    text = problem(f"return F.normalize(x, dim={dimension})", "torch.randn(24, 40) * 3")
    record = judge(text, solution(f"return x / x.norm(dim={dimension}, keepdim=True)"))
    assert record.verdict == "fragile"
    assert "zeroed" in record.reason


def test_zeroing_keeps_the_structure_of_a_computed_input(judge):
    text = problem("return x * y", "torch.randn(24, 40), torch.randn(24, 20).cos().repeat(1, 2)", **TWO)
    assert_correct(judge(text, solution("return x * y[:, :20].repeat(1, 2)", **TWO)))


def test_elements_that_the_reference_leaves_unwritten_are_not_compared(judge):
    text = problem("out = torch.empty(24, 64, device=x.device)\nout[:, :40] = x.tanh()\nreturn out")
    assert_correct(judge(text, as_solution(text)))
    assert_correct(judge(text, solution("return F.pad(x.tanh(), (0, 24), value=7.0)")))
    assert judge(text, solution("return F.pad(x.tanh()[:, :39], (0, 25))")).verdict == "incorrect"


def test_an_input_from_empty_is_a_place_for_the_result(judge):
    text = problem("y.copy_(x.exp())\nreturn y", "torch.randn(24, 40), torch.empty(24, 40)", **TWO)
    assert_correct(judge(text, as_solution(text)))
    assert judge(text, solution("return y.add_(x.exp())", **TWO)).verdict == "incorrect"


def test_operands_may_be_rounded_to_the_inputs_type_and_no_further(judge):
    forward = "scores = (x.float() @ y.float().T / 8).sigmoid()\nreturn {} @ y.float()"
    inputs = "torch.randn(48, 64).bfloat16(), torch.randn(96, 64).bfloat16()"
    text = problem(forward.format("scores"), inputs, **TWO)
    assert_correct(judge(text, solution(forward.format("scores.bfloat16().float()"), **TWO)))
    assert judge(text, solution(forward.format("scores.to(torch.float8_e4m3fn).float()"), **TWO)).verdict == "incorrect"


QR = problem("return torch.linalg.qr(x)", "torch.randn(40, 12)") + (
    "def canonical(output, inputs):\n    q, r = output\n"
    "    return q.T @ q - torch.eye(12, device=q.device) + 1, q @ r, r.tril(-1)\n"
)


def test_canonical_accepts_another_answer_and_no_wrong_one(judge):
    assert_correct(judge(QR, solution("q, r = torch.linalg.qr(x)\nreturn torch.return_types.linalg_qr((-q, -r))")))
    assert judge(QR, solution("q, r = torch.linalg.qr(x)\nreturn q * 2, r / 2")).verdict == "incorrect"
    record = judge(QR, solution("q, r = torch.linalg.qr(x)\nreturn q.double(), r"))
    assert record.verdict == "incorrect"
    assert "float64" in record.reason


def test_an_output_that_canonical_refuses_is_the_solutions_fault(judge):
    text = problem("return x.topk(3).indices") + (
        "def canonical(output, inputs):\n    return inputs[0].gather(1, output).sort().values\n"
    )
    assert_correct(judge(text, solution("return x.topk(3).indices.flip(1)")))
    record = judge(text, solution("return x.topk(3).indices + 40"))
    assert record.verdict == "incorrect"
    assert "canonical" in record.reason


def test_a_stress_trial_in_which_the_reference_blows_up_is_skipped(judge):
    text = problem("return (y.cumsum(1).exp() * x).cumsum(1)", "torch.randn(8, 64), -torch.rand(8, 64)", **TWO)
    record = judge(text, solution("return (y.cumsum(1).clamp(max=0).exp() * x).cumsum(1)", **TWO))
    assert not any("negated" in failure.trial for failure in record.failures)
    assert any("Not tested with inputs negated" in note for note in record.notes)


@pytest.mark.slow
def test_flex_attention_in_a_reference(judge):
    forward = "from torch.nn.attention.flex_attention import flex_attention\n"
    forward += "return flex_attention(x, x, y, score_mod=lambda score, b, h, q, k: score.tanh())"
    text = problem(forward, "torch.randn(1, 2, 32, 16), torch.randn(1, 2, 32, 16)", **TWO)
    assert judge(text, solution("return (x @ x.mT / 4).tanh().softmax(-1) @ y", **TWO)).verdict.accepted
    assert judge(text, solution("return (x @ x.mT / 4).softmax(-1) @ y", **TWO)).verdict == "incorrect"


def test_a_problem_that_sets_the_newer_precision_flags_has_a_truth(judge):
    text = problem("return x @ x.T") + "torch.backends.cuda.matmul.fp32_precision = 'ieee'\n"
    record = judge(text, solution("return (x.double() @ x.double().T).float()"))
    assert_correct(record)
    assert not any("float64" in note for note in record.notes)


def test_an_fp4_input_of_the_outputs_shape(judge):
    draw = "torch.randint(256, (24, 40), dtype=torch.uint8).view(torch.float4_e2m1fn_x2), torch.randn(24, 40)"
    text = problem("return (x.view(torch.uint8) & 7) * y", draw, **TWO)
    assert_correct(judge(text, as_solution(text)))
    assert judge(text, solution("return (x.view(torch.uint8) & 3) * y", **TWO)).verdict == "incorrect"


def test_the_finite_part_of_a_result_that_overflows_is_held_to_its_own_scale(judge):
    text = problem("return x.cumprod(0)", "torch.rand(200, 32) + 1.5")
    record = judge(text, solution("out = x.cumprod(0)\nout[0] = 0\nreturn out"))
    assert record.verdict == "incorrect"
    assert any("overflows" in finding for finding in record.audit)
    assert judge(text, solution("return x.double().cumprod(0).float()")).verdict.accepted


def test_weights_may_be_folded_once_in_eval_mode():
    layers = "self.first, self.second = nn.Linear(40, 16, bias=False), nn.Linear(16, 8, bias=False)"
    text = problem("return self.second(self.first(x))", init=layers)
    forward = (
        "if self.folded is None:\n    self.folded = self.second.weight @ self.first.weight\nreturn x @ self.folded.T"
    )
    folding = solution(forward, init=f"{layers}\nself.folded = None")
    with Evaluator(Settings(check_only=True, mode="eval")) as evaluator:
        assert_correct(evaluator.evaluate(text, folding))


RELU = """
class Relu(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x.relu()
    @staticmethod
    def backward(context, g):
        (x,) = context.saved_tensors
        return {backward}
"""


@pytest.mark.parametrize(
    ("backward", "words"),
    [
        ("g * (x > 0)", ""),
        ("g.clone()", "torch.randn for torch.rand"),
        ("g.view(-1).view_as(x) * (x > 0)", "strided incoming gradient"),
        ("(g if g.stride(0) else g / 2) * (x > 0)", "expanded"),
        ("(g * (x > 0), g.is_contiguous() and g.data.zero_())[0]", "overwrites the incoming gradient"),
    ],
)
def test_a_backward_takes_any_incoming_gradient_and_leaves_it_alone(judge_gradients, backward, words):
    text = solution("return Relu.apply(x)", RELU.format(backward=backward))
    record = judge_gradients(problem("return x.relu()", "torch.rand(24, 40)"), text)
    assert (record.verdict, record.gradients) == (("incorrect",) * 2 if words else ("correct",) * 2), record.reason
    assert words in record.reason


def test_a_gradient_that_cancels_under_a_constant_one_is_no_fault(judge_gradients):
    record = judge_gradients(problem("return x.softmax(1)"), solution("return (x - x.logsumexp(1, True)).exp()"))
    assert record.gradients == "correct", record.reason


def test_a_missing_gradient_is_incorrect(judge_gradients):
    text = problem("return x * y", "torch.randn(24, 40), torch.randn(24, 40)", **TWO)
    some, none = (judge_gradients(text, solution(f"return {f}", **TWO)) for f in ("x * y.detach()", "(x * y).detach()"))
    assert (some.verdict, some.gradients) == ("incorrect", "incorrect")
    assert "gradient of input[1] is missing" in some.reason
    assert (none.verdict, none.gradients) == ("incorrect", "forward_only")
