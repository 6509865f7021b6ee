"""What the shipped solutions skip to save the host's time must not change their results."""

import copy
import functools
import runpy

import pytest
import torch

from texts import ROOT

FILES = sorted([*ROOT.glob("problems/*.py"), *ROOT.glob("solutions/*/*.py")])

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.parametrize("file", FILES, ids=lambda file: f"{file.parent.name}/{file.stem}"),
    pytest.mark.parametrize("training", [False, True], ids=["eval", "train"]),
]
load = functools.cache(lambda file: runpy.run_path(str(file)))


def build(file, training):
    """Two equal models and their inputs. The first model has been called, on the default stream."""
    problem = load(file if file.parent.name == "problems" else ROOT / "problems" / f"{file.parent.name}.py")
    with torch.device("cuda"):
        model, inputs = load(file)["ModelNew"](*problem["get_init_inputs"]()), problem["get_inputs"]()
    twin = copy.deepcopy(model.train(training))
    model(*inputs)
    twin.load_state_dict(model.state_dict())
    return model, twin, inputs


def assert_same(actual, expected):
    actual, expected = (result if isinstance(result, tuple) else (result,) for result in (actual, expected))
    for ours, theirs in zip(actual, expected, strict=True):
        torch.testing.assert_close(ours.float(), theirs.float(), rtol=1e-3, atol=1e-3, check_device=False)


@torch.no_grad()
def test_a_graph_captured_on_another_stream(file, training):
    model, twin, inputs = build(file, training)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = model(*inputs)
    inputs[0].normal_()
    graph.replay()
    assert_same(captured, twin(*inputs))


@torch.no_grad()
def test_replaced_weights(file, training):
    model, twin, inputs = build(file, training)
    for parameter in twin.parameters():
        parameter.mul_(0.5)
    model.load_state_dict(copy.deepcopy(twin.state_dict()), assign=True)
    assert_same(model(*inputs), twin(*inputs))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@torch.no_grad()
def test_a_gpu_that_is_not_the_current_one(file, training):
    model, twin, inputs = build(file, training)
    assert_same(model.to("cuda:1")(*(tensor.to("cuda:1") for tensor in inputs)), twin(*inputs))
    assert torch.cuda.current_device() == 0
