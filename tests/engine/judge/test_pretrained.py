"""Models that are built in eval mode, as those of KernelBench's level 4 are."""

from dataclasses import replace

import pytest
import torch
from torch import nn

from harness import Verdict
from harness.engine.model import modes

from texts import as_solution, problem, solution

FROZEN = "self.body = nn.Sequential(nn.Linear(40, 8), nn.Dropout(0.5)).eval()\nself.norm = nn.BatchNorm1d(8)"
LEVEL_4 = """
import torch
from transformers import AutoConfig, AutoModelForCausalLM

class Model(torch.nn.Module):
    def __init__(self, name, config):
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(name, config=config)

    def forward(self, x):
        return self.model(x).logits

config = AutoConfig.from_pretrained({name!r})

def get_inputs():
    return [torch.randint(0, config.vocab_size, (2, 8))]

def get_init_inputs():
    return [{name!r}, config]
"""


@pytest.mark.parametrize(
    ("init", "verdict"),
    [
        (
            "self.linear = nn.Linear(40, 8)\nself.body = lambda x: self.linear(x)\nself.norm = nn.BatchNorm1d(8)",
            "correct",
        ),
        (FROZEN.replace(".eval()", ""), "correct"),  # a module of the same name follows the reference's
        (FROZEN + ".eval()", "incorrect"),  # the rest is still judged in train mode
    ],
)
def test_what_the_reference_builds_in_eval_mode_stays_there(evaluator, init, verdict):
    forward = "return self.norm(self.body(x))"
    record = evaluator.evaluate(problem(forward, init=FROZEN), solution(forward, init=init))
    assert record.verdict == verdict, record.reason
    assert any("builds body in eval mode" in note for note in record.notes)


def test_a_module_that_is_added_later_follows_its_parent():
    model = nn.Sequential(nn.Sequential(nn.Dropout(), nn.Dropout()), nn.Dropout()).eval()
    model[0][1].train()
    built = modes.as_built(model)
    model[0].append(nn.Dropout())
    modes.switch(model, False, built)
    assert modes.has_left(model, True, built)
    modes.switch(model, True, built)
    assert [name for name, module in model.named_modules() if module.training] == ["0.1"]
    assert not modes.has_left(model, True, built)


@pytest.mark.slow
def test_a_hugging_face_model_is_judged_without_dropout(evaluator, tmp_path):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=50, n_positions=16, n_embd=16, n_layer=1, n_head=2)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    text = LEVEL_4.format(name=str(tmp_path))
    without_dropout = text.replace("self.model(x)", "self.model.eval()(x)")
    settings = replace(evaluator.settings, kernelbench_rule=True, allow_read=[tmp_path])
    record = evaluator.submit(text, as_solution(without_dropout), settings).result()
    assert record.verdict == Verdict.CORRECT and record.kernelbench.correct, record.reason


@pytest.mark.slow
def test_a_model_that_cannot_be_fetched_is_the_problems_fault(evaluator):
    pytest.importorskip("transformers")
    text = "import os\nos.environ['HF_HUB_OFFLINE'] = '1'\n" + LEVEL_4.format(name="nobody/nothing")
    record = evaluator.evaluate(text, as_solution(text))
    assert record.verdict == Verdict.PROBLEM_ERROR and "cannot be fetched from Hugging Face" in record.reason
