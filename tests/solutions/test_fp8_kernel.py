"""The solution of rms_norm_fp8_quant against its reference, at widths that the problem itself never draws."""

import runpy
import textwrap

import pytest
import torch

from texts import ROOT

IN_PYTORCH = """
import torch

class ModelNew(Model):
    def forward(self, x):
        weighted, rstd = x.float() * self.norm.weight, (x.float().square().mean(-1, keepdim=True) + 1e-5).rsqrt()
        scales = (weighted.abs().amax(-1, keepdim=True) * rstd / 448).clamp(min=1e-12)
        return (weighted * (rstd / scales){}).clamp(-448, 448).to(torch.float8_e4m3fn), scales
"""


@pytest.fixture(scope="module")
def problem():
    return runpy.run_path(str(ROOT / "problems" / "rms_norm_fp8_quant.py"))


@pytest.mark.slow
@pytest.mark.parametrize(("rounding", "verdict"), [("", "correct"), (" * 0.97", "incorrect")])
def test_the_problem_is_judged_at_a_size_where_eager_is_tried_first(evaluator, rounding, verdict):
    text = (ROOT / "problems" / "rms_norm_fp8_quant.py").read_text().replace("tokens = 8192", "tokens = 16")
    heavy = "from harness.engine import memory_plan\nmemory_plan.HEAVY_BYTES = 0\n"
    text = text.replace("    count = popcorn_pri", textwrap.indent(heavy, "    ") + "    count = popcorn_pri")
    record = evaluator.evaluate(text, IN_PYTORCH.format(rounding))
    assert (record.verdict, record.audit) == (verdict, ()), record.reason


@pytest.mark.gpu
@pytest.mark.parametrize("hidden", [8, 264, 1000, 5120, 16384])
@torch.no_grad()
def test_awkward_widths(problem, hidden):
    reference, model = problem["Model"](hidden).cuda(), problem["ModelNew"](hidden).cuda()
    reference.norm.weight.normal_()
    model.load_state_dict(reference.state_dict())
    x = torch.randn(3, 700, hidden, device="cuda").bfloat16()
    x[0, 0] = 0
    (codes, scales), (expected_codes, expected_scales) = model(x), reference(x)
    torch.testing.assert_close(scales, expected_scales, rtol=1e-5, atol=0)
    steps = (codes.view(torch.uint8).int() - expected_codes.view(torch.uint8).int()).abs()
    assert steps.max() <= 1 and steps.float().mean() < 1e-3
