"""`harness.capture`, and the problems that it saves."""

import runpy
import threading
from dataclasses import replace
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

import harness
from harness import UsageError
from harness.job import Job
from harness.models.data import metadata_of
from harness.models.fresh import Distribution
from harness.sources.reading import read_source, source_from_text
from harness.sources.starter.compose import starter
from harness.system import confinement

from small_models import DEVICE, FOLDED, FUSED_NORM, STALE, decoder, layer_solution
from texts import run_eval


def saved(model, run, name):
    return runpy.run_path(harness.capture(model, run)[name].save("problems/p.py"))


def judged(evaluator, text, **settings):
    settings = replace(evaluator.settings, **{"check_only": True} | settings)
    job = Job(read_source(Path("problems/p.py")), source_from_text("mine", text), settings)
    return next(evaluator.run([job]))[1]


def test_the_table_has_each_class_and_the_model_is_left_as_it_was():
    model, runs = decoder(torch.bfloat16), []
    layers = harness.capture(model, lambda: runs.append(model.generate()))
    norm = layers["Norm"]
    assert (len(runs), next(iter(layers)), len(norm.paths), norm.calls) == (1, "Decoder", 3, 9)
    assert (norm.shapes, norm.dtypes) == ([(1, 1, 32), (1, 20, 32)], ["bfloat16"])
    assert layers["Linear"].share < layers["Attention"].share < layers["Decoder"].share - norm.share
    assert norm.most_gain == pytest.approx(1 / (1 - norm.share)) and layers["norms.1"].calls == 3
    (row,) = [line.split() for line in repr(layers).splitlines() if line.startswith("Norm")]
    assert row == ["Norm", "3", "9", f"{norm.share:.1%}", f"{norm.most_gain:.2f}x", "bfloat16", "1x1x32,", "1x20x32"]
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
    with pytest.raises(UsageError, match="Try one of: Norm"):
        layers["Norms"]


def test_a_problem_has_the_real_layer_and_the_arguments_from_before_the_call():
    model = decoder(torch.bfloat16)
    problem = saved(model, lambda: model.generate(steps=1), "Attention")
    assert problem["WORKLOAD_CALLS"] == {"1x20x32": 3, "1x1x32": 3}
    (layer,), first, second = problem["get_init_inputs"](1), problem["get_inputs"](1), problem["get_inputs"](1)
    assert torch.equal(layer.key.weight, model.attentions[0].key.weight.cpu()) and not layer.training
    assert [tuple(keys.shape) for keys in first["cache"].keys] == [(1, 20, 32), (0,), (0,)]
    assert first["hidden"].dtype == torch.bfloat16 and not torch.equal(first["hidden"], second["hidden"])
    assert not torch.equal(first["cache"].keys[0], second["cache"].keys[0]) and torch.equal(first["cos"], second["cos"])
    assert torch.equal(problem["get_inputs"](0)["mask"].isinf(), torch.ones(20, 20).triu(1).bool())


def test_strides_overlaps_and_indices_are_kept():
    class Pick(nn.Module):
        def forward(self, left, right, rows):
            return left[rows] + right[rows]

    model, both = Pick(), torch.randn(16, 8).T
    problem = saved(model, lambda: model(*both.chunk(2, 1), torch.tensor([7, 0])), "Pick")
    left, right, rows = problem["get_inputs"]()
    assert (left.stride(), right.data_ptr() - left.data_ptr(), rows.tolist()) == ((1, 8), 4 * 64, [7, 0])


@pytest.mark.parametrize(("steps", "workloads"), [(5, 6), (60, 4)])
def test_few_shapes_stay_apart_and_many_near_ones_become_a_few(steps, workloads):
    model = decoder()
    calls = saved(model, lambda: model.generate(steps=steps), "Attention")["WORKLOAD_CALLS"]
    assert (len(calls), sum(calls.values()), calls["1x20x32"]) == (workloads, 3 * (1 + steps), 3)


def test_fresh_values_keep_each_channels_distribution_and_the_zeros():
    captured = (torch.randn(4, 3, 16, 16) * torch.tensor([1.0, 100, 0.01])[:, None, None]).relu()
    Distribution(captured).fill(drawn := captured.clone())
    assert torch.equal(drawn == 0, captured == 0) and (drawn == captured)[captured > 0].float().mean() < 0.01
    for figure in (torch.mean, torch.std):
        assert torch.allclose(figure(drawn, (0, 2, 3)), figure(captured, (0, 2, 3)), rtol=0.15, atol=0)


def test_solutions_are_judged_on_fresh_inputs(evaluator):
    model = decoder(torch.bfloat16)
    harness.capture(model, model.generate)["Norm"].save("problems/p.py")
    record = judged(evaluator, FUSED_NORM)
    assert (record.verdict, record.audit) == ("correct", ()), record.reason
    assert judged(evaluator, STALE).verdict == "incorrect"
    if not confinement.missing():
        assert judged(evaluator, FUSED_NORM, sandbox="strict").verdict == "correct"


def test_what_a_solution_leaves_in_the_cache_is_judged(evaluator):
    model = decoder()
    problem = harness.capture(model, lambda: model.generate(steps=1))["Attention"].save("problems/p.py")
    record = judged(evaluator, starter(read_source(problem), "triton"))
    assert (record.verdict, record.audit) == ("correct", ()), record.reason
    forgets = layer_solution("cache, **given): return self.layer(cache=__import__('copy').deepcopy(cache), **given)")
    assert "input['cache'].keys[0]" in judged(evaluator, forgets).reason


def test_a_layer_in_eval_mode_may_be_folded_but_its_default_weights_hide_nothing(evaluator):
    model = nn.Sequential(nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4)).to(DEVICE).eval()
    harness.capture(model, lambda: model(torch.randn(2, 3, 8, 8, device=DEVICE)))["Sequential"].save("problems/p.py")
    assert judged(evaluator, FOLDED).verdict == "correct"
    assert judged(evaluator, layer_solution("x): return self.layer[0](x) / (1 + 1e-5) ** 0.5")).verdict == "incorrect"


def test_autocast_is_captured(evaluator):
    model = nn.Sequential(nn.Linear(16, 16)).to(DEVICE)
    with torch.autocast(DEVICE, torch.bfloat16):
        harness.capture(model, lambda: model(torch.randn(8, 16, device=DEVICE)))["Linear"].save("problems/p.py")
    text = layer_solution("x): return nn.functional.linear(x, self.layer.weight, self.layer.bias){}").replace
    assert judged(evaluator, text("){}", ")")).verdict == "correct"
    assert "expected a bfloat16 tensor" in judged(evaluator, text("){}", ").float()")).reason


@pytest.mark.slow
def test_a_server_is_sent_the_data(real_server):
    model = nn.Sequential(nn.Linear(1536, 1536)).eval()  # larger than a source may be
    harness.capture(model, lambda: model(torch.randn(2, 1536)))["Linear"].save("problems/p.py")
    Path("solutions/p").mkdir(parents=True)
    Path("solutions/p/same.py").write_text("ModelNew = Model")
    done = run_eval("--server", real_server.url, "--check-only", "--strict")
    assert done.returncode == 0, done.stdout + done.stderr


def test_only_an_unedited_capture_is_written_over():
    model = decoder()
    norm = harness.capture(model, model.generate)["Norm"]
    path = norm.save("p.py") and norm.save("p.py")
    path.write_text(edited := path.read_text() + "ModelNew = Model\n")
    safetensors.torch.save_file({"weight": torch.ones(1)}, "model.safetensors")
    for name, words in (("p.py", "not as a capture wrote it"), ("model.py", "no capture's data"), ("p", "ends in .py")):
        with pytest.raises(UsageError, match=words):
            norm.save(name)
    assert path.read_text() == edited and list(safetensors.torch.load_file("model.safetensors")) == ["weight"]


@pytest.mark.parametrize(
    ("changed", "words"),
    [({"format_version": "2"}, "has format 2"), ({"version": "0"}, "another capture"), (0, "beside")],
)
def test_data_that_does_not_fit_is_named(changed, words):
    model, file = decoder(), Path("problems/p.safetensors")
    problem = saved(model, model.generate, "Norm")
    tensors, metadata = safetensors.torch.load(file.read_bytes()), metadata_of(file)
    file.unlink()
    if changed:
        safetensors.torch.save_file(tensors, file, metadata | changed)
    with pytest.raises(Exception, match=words):
        problem["get_inputs"]()


def test_a_layer_that_cannot_be_copied_spoils_no_other():
    model = decoder()
    model.norms[0].lock = threading.Lock()
    layers = harness.capture(model, model.generate)
    assert layers["Linear"].save("linear.py").exists()
    with pytest.raises(UsageError, match=r"Norm or its arguments cannot be copied.*lock"):
        layers["Norm"].save("norm.py")


@pytest.mark.parametrize(("run", "words"), [(None, "must be a function"), (lambda: None, "called no layer")])
def test_a_run_must_call_the_model(run, words):
    with pytest.raises(UsageError, match=words):
        harness.capture(nn.ReLU(), run)
