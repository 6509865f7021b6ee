"""`harness.apply` and `verify`."""

import copy
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils import cpp_extension

import harness
from harness import UsageError
from harness.models import verifying

from small_models import DEVICE, FOLDED, FUSED_NORM, STALE, Cache, decoder, layer_solution
from texts import problem

IDS = torch.arange(20, device=DEVICE)[None]


def file(text, name="mine.py"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(text)
    return name


def verified(model, name, text, run):
    with harness.apply(model, {name: file(text)}) as applied:
        return applied.verify(run, time_budget_s=0.001)


def test_solutions_are_put_into_one_instance_counted_and_taken_out_whole():
    model, seen = decoder(), []
    other, before = copy.deepcopy(model), (list(model.state_dict()), list(sys.path), cpp_extension.load_inline)
    model.norms[0].register_forward_hook(lambda *_: seen.append(1))
    with (
        pytest.raises(ZeroDivisionError),
        harness.apply(model, {"Norm": file(layer_solution("x): return 2 * self.layer(x)"))}) as applied,
    ):
        assert not torch.equal(model(IDS, Cache(3)), other(IDS, Cache(3)))
        assert (applied.calls, seen, list(model.state_dict())) == ({"Norm": 3}, [1], before[0])
        raise ZeroDivisionError
    assert torch.equal(model(IDS, Cache(3)), other(IDS, Cache(3))) and applied.calls == {"Norm": 3}
    assert (list(model.state_dict()), sys.path, cpp_extension.load_inline) == before
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize(
    "init",
    ["layer[0].weight.data.mul_(2)", "layer[0].weight.data = layer[0].weight.data * 2", "layer[1] = nn.Identity()"],
)
def test_a_constructor_that_changes_its_layer_changes_a_copy(init):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.ReLU()), torch.randn(8, 4)
    before = model(x)
    with harness.apply(model, {"Sequential": file(layer_solution("x): return self.layer(x)", init))}):
        assert not torch.equal(model(x), before)
    assert torch.equal(model(x), before)


def test_a_solution_follows_the_mode_and_trains_the_models_own_weights():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).eval()
    with harness.apply(model, {"": file(layer_solution("x): return self.layer(x) * self.training"))}):
        assert not model(torch.randn(8, 4)).any()
        model.train()[1].eval()
        model(torch.randn(8, 4)).sum().backward()
    assert model[0].weight.grad.any() and not model[1].training


@pytest.mark.slow
def test_a_build_comes_from_the_cache_that_the_judge_has_filled(evaluator):
    text = """from torch.utils.cpp_extension import load_inline
built = load_inline("applied", "at::Tensor twice(at::Tensor x) { return x * 2; }", functions=["twice"])
""" + layer_solution("x): return built.twice(x)")
    (build,) = evaluator.evaluate(problem("return x * 2"), text.replace("layer", "")).builds
    with harness.apply(model := nn.Identity(), {"Identity": file(text)}):
        assert model(torch.ones(1)) == 2
    assert build.key in Path("/proc/self/maps").read_text()


def test_each_solution_has_the_modules_beside_it():
    model = nn.Sequential(nn.ReLU(), nn.Identity())
    text = "from _size import N\n" + layer_solution("x): return x * N")
    for folder, number in (("a", 2), ("b", 3)):
        file(f"N = {number}", f"{folder}/_size.py")
    with harness.apply(model, {"ReLU": file(text, "a/s.py"), "1": file(text, "b/s.py")}):
        assert model(torch.ones(1)) == 6


@pytest.mark.parametrize(
    ("solutions", "words"),
    [
        ({"Norm": "mine.py", "RMSNorm": "mine.py"}, "'RMSNorm' is neither.*Try one of: Norm"),
        ({"Norm": "mine.py", "norms.0": "mine.py"}, "two solutions"),
        ({"Norm": "mine.py", "Linear": "missing.py"}, "missing.py is no file"),
        ({"Norm": "empty.py"}, "defines no ModelNew"),
        ({}, "by layer"),
    ],
)
def test_a_wrong_call_changes_nothing(solutions, words):
    model, _, _ = decoder(), file(FUSED_NORM), file("", "empty.py")
    with pytest.raises(UsageError, match=words):
        harness.apply(model, solutions)
    assert not any("forward" in vars(module) for module in model.modules())


def test_a_solution_that_is_never_called_is_not_passed_over():
    model = decoder()
    with (
        pytest.warns(UserWarning, match="Norm was never called"),
        harness.apply(model, {"Norm": file(FUSED_NORM)}) as applied,
        pytest.raises(UsageError, match="never called the solution for Norm"),
    ):
        applied.verify(lambda: model.embed(IDS))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_right_kernel_passes_where_allclose_fails_it(dtype):
    model = decoder(dtype)
    before = model(IDS, Cache(3))
    with harness.apply(model, {"Norm": file(FUSED_NORM)}) as applied:
        assert dtype == torch.float32 or not torch.allclose(model(IDS, Cache(3)), before, 1e-2, 1e-2)
        outcome = applied.verify(model.generate, time_budget_s=0.001)
    assert (outcome.verdict, outcome.notes) == ("correct", ()), outcome
    assert torch.equal(model(IDS, Cache(3)), before)


@pytest.mark.parametrize(
    ("name", "text", "verdict", "words"),
    [
        ("Norm", layer_solution("x): return self.layer(x) * 1.01"), "incorrect", "call 1 of the model: output is off"),
        ("Norm", layer_solution("x): return self.layer(x) * (1 + (x.shape[1] == 1))"), "incorrect", "call 2"),
        ("Norm", layer_solution("x): return x.missing"), "runtime_error", "AttributeError"),
        ("Norm", STALE, "incorrect", ""),
        (
            "attentions.2",
            layer_solution(
                "x, cache, **given): return self.layer(x, cache=__import__('copy').deepcopy(cache), **given)"
            ),
            "incorrect",
            "keys[2]",
        ),
    ],
)
def test_a_wrong_solution_is_caught_and_not_timed(name, text, verdict, words):
    model = decoder()
    outcome = verified(model, name, text, model.generate)
    assert (outcome.verdict, outcome.speedup) == (verdict, None) and words in outcome.reason


def test_a_stale_output_is_caught_in_a_run_of_one_call():
    model = decoder()
    assert "on other inputs" in verified(model, "Norm", STALE, lambda: model(IDS, Cache(3))).reason


def test_a_folded_convolution_passes():
    model = nn.Sequential(nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)), nn.ReLU()).to(DEVICE)
    model(x := torch.randn(2, 3, 8, 8, device=DEVICE) + 1)
    assert verified(model.eval(), "0", FOLDED, lambda: model(x)).verdict == "correct"


@pytest.mark.parametrize(
    ("forward", "words"),
    [
        ("self.layer(x)", ""),
        ("self.layer(x.detach()) + x - x.detach()", "gradient of 0.weight"),
        ("nn.functional.batch_norm(x, None, None, self.layer.weight, self.layer.bias, True)", "running_mean"),
    ],
)
def test_training_is_verified_with_its_gradients_and_buffers_which_are_put_back(forward, words):
    model = nn.Sequential(nn.Linear(8, 8, bias=False), nn.Dropout(), nn.BatchNorm1d(8)).to(DEVICE)
    x = torch.randn(32, 8, device=DEVICE)
    outcome = verified(model, "BatchNorm1d", layer_solution(f"x): return {forward}"), lambda: model(x).sum().backward())
    assert (outcome.verdict, outcome.notes) == ("incorrect" if words else "correct", ()) and words in outcome.reason
    assert model[2].num_batches_tracked == 0


def test_the_speedup_is_from_rounds_that_alternate(monkeypatch):
    now, order = [0.0], []

    class Slow(nn.Module):
        def __init__(self, layer=None):
            super().__init__()
            self.time_s = 0.04 if layer else 0.1

        def forward(self, x):
            now[0] += self.time_s
            order.append(self.time_s)
            return x + 1

    monkeypatch.setattr(verifying.time, "perf_counter", lambda: now[0])
    with harness.apply(model := Slow(), {"Slow": Slow}) as applied:
        outcome = applied.verify(lambda: model(torch.randn(32)), time_budget_s=1e-9)
    assert vars(outcome.speedup) == pytest.approx({"value": 2.5, "low": 2.5, "high": 2.5})
    assert order[-6:] == [0.04, 0.1, 0.1, 0.04, 0.04, 0.1] and "2.500x" in repr(outcome)
