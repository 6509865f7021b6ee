"""Where and how a trial's inputs are drawn."""

from types import SimpleNamespace

import torch

from harness.engine.model.arguments import Arguments
from harness.engine.problem.inputs import Inputs
from harness.trial import Shape, Trial


def test_one_error_on_the_device_moves_only_that_draw_to_the_cpu():
    """The meta device stands in for a GPU."""
    places = []

    def draw(workload):
        places.append(torch.empty(0).device.type)
        if len(places) == 2:
            raise RuntimeError("only this once")
        return [torch.randn(3)]

    settings = SimpleNamespace(device="meta", precision=None, sizes=(), only_sizes=False)
    inputs = Inputs(SimpleNamespace(draw=draw), "", settings)
    inputs._draw = draw  # whether its values are fresh cannot be probed there
    for seed in range(2):
        assert isinstance(inputs.draw(Trial("", "eval", Shape("nominal", 0), seed)), Arguments)
    assert places == ["meta", "meta", "cpu", "meta"]
