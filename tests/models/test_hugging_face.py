"""Real architectures with random weights, from capture to verify."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import harness
from harness.job import Job
from harness.settings import Settings
from harness.sources.reading import read_source

from small_models import DEVICE, layer_solution
from texts import ROOT

pytestmark = pytest.mark.slow

MLP = "x): return self.layer.down_proj(nn.functional.{}(self.layer.gate_proj(x)) * self.layer.up_proj(x))"
ATTENTION = (
    "**given): return self.layer(**{{k: __import__('copy').deepcopy(v) if {} else v for k, v in given.items()}})"
)
FOLD = "self.conv = nn.utils.fuse_conv_bn_eval(layer.convolution, layer.normalization)"


def llama():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 100}
    config = transformers.LlamaConfig(num_attention_heads=4, num_key_value_heads=2, **sizes)
    model, ids = transformers.LlamaForCausalLM(config).to(DEVICE).eval(), torch.arange(3, 23, device=DEVICE)[None]
    return model, lambda: model.generate(ids, min_new_tokens=2, max_new_tokens=2, pad_token_id=0)


def resnet():
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], layer_type="basic")
    model, images = transformers.ResNetModel(config).to(DEVICE), torch.randn(2, 3, 32, 32, device=DEVICE) + 1
    model(images)  # so that its statistics are not the defaults
    return model.eval(), lambda: model(images)


@pytest.mark.parametrize(
    ("make", "name", "right", "wrong"),
    [
        (llama, "LlamaMLP", layer_solution(MLP.format("silu")), layer_solution(MLP.format("gelu"))),
        (llama, "LlamaAttention", layer_solution(ATTENTION.format(False)), layer_solution(ATTENTION.format(True))),
        (
            resnet,
            "ResNetConvLayer",
            layer_solution("x): return self.layer.activation(self.conv(x))", FOLD),
            layer_solution("x): return self.layer.activation(self.layer.convolution(x))"),
        ),
    ],
    ids=["mlp", "attention that forgets its cache", "convolution with batch norm"],
)
def test_a_right_solution_passes_and_a_wrong_one_is_caught_both_ways(evaluator, make, name, right, wrong):
    model, run = make()
    problem = read_source(harness.capture(model, run)[name].save("problems/p.py"))
    for text, verdict in ((right, "correct"), (wrong, "incorrect")):
        (path := Path(f"{verdict}.py")).write_text(text)
        ((_, record),) = evaluator.run([Job(problem, read_source(path), Settings(check_only=True))])
        with harness.apply(model, {name: path}) as applied:
            outcome = applied.verify(run, time_budget_s=0.001)
        assert (record.verdict, record.audit, outcome.verdict) == (verdict, (), verdict), (record.reason, outcome)


def test_the_worked_example():
    pytest.importorskip("triton")
    llama()[0].save_pretrained("model")
    variables = os.environ | {"PYTHONPATH": str(ROOT), "TRITON_INTERPRET": str(int(DEVICE == "cpu"))}
    script = ROOT / "examples" / "llama_rms_norm" / "speed_up.py"
    command = [sys.executable, script, "--model", "model", "--prompt", "4", "--tokens", "2", "--seconds", "0.1"]
    printed = subprocess.check_output(command, env=variables, text=True)
    assert "rms_norm: correct" in printed and f"<Outcome correct on {DEVICE}" in printed
