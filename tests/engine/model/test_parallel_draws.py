import threading
from unittest.mock import patch

import pytest
import torch
from torch import nn

from harness import Settings
from harness.engine.model import parallel_draws, twister
from harness.engine.model.construct import construct

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


@pytest.fixture
def jumps(monkeypatch):
    """Small tensors are split, and each jump is listed."""
    made, jump = [], twister.jump
    monkeypatch.setattr(parallel_draws, "PART", twister.BLOCK)
    monkeypatch.setattr(parallel_draws, "usable_cores", lambda: 3)
    monkeypatch.setattr(twister, "jump", lambda *args: made.append(jump(*args)))
    return made


def both_ways(draw, seed=5):
    """What `draw` gives on one core and in parts, each with the generator's state afterwards."""
    torch.manual_seed(seed)
    with patch.object(parallel_draws, "usable_cores", lambda: 1), parallel_draws.on_all_cores():
        whole = *draw(), torch.get_rng_state()
    torch.manual_seed(seed)
    with parallel_draws.on_all_cores():
        return whole, (*draw(), torch.get_rng_state())


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("count", [1248, 1249, 1871, 624 * 16, 20_007])
def test_the_values_and_the_generator_are_those_of_one_core(jumps, dtype, count):
    def draw():
        own = torch.Generator().manual_seed(count)
        return (
            nn.Embedding(count, 1, dtype=dtype).weight,
            torch.randn(3),  # which leaves half a pair of normal numbers behind
            torch.empty(1, count, dtype=dtype).uniform_(generator=own),
            torch.empty(count, dtype=dtype).normal_(3, std=0.02),
            nn.init.kaiming_uniform_(nn.Parameter(torch.empty(count, 2, dtype=dtype))),
            nn.init.trunc_normal_(torch.empty(count, dtype=dtype)),
            torch.randn(3),
            own.get_state(),
        )

    assert all(map(torch.equal, *both_ways(draw))) and len(jumps) >= 4


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(), (0,), (15,), (10, 10), (20_007,), (20_007, 3)])
def test_normal_values_are_torchs_own_and_16_bit_ones_are_rounded_from_float32(jumps, dtype, shape):
    torch.manual_seed(3)
    expected = torch.empty(shape, dtype=torch.promote_types(dtype, torch.float32)).normal_(1, 0.02).to(dtype)
    following = torch.rand(3)
    torch.manual_seed(3)
    with parallel_draws.on_all_cores():
        weight = nn.init.normal_(nn.Parameter(torch.empty(shape, dtype=dtype)), 1, 0.02)
    assert torch.equal(weight, expected) and torch.equal(torch.rand(3), following) and weight.is_leaf


@pytest.mark.parametrize("blocks", [1, 2, 32, 33, 34, 1000, parallel_draws.PART // twister.BLOCK])
@pytest.mark.parametrize("drawn_before", [0, 1, 624, 700])
def test_a_jump_ends_where_drawing_does(blocks, drawn_before):
    drawing, jumping = (torch.Generator().manual_seed(blocks) for _ in range(2))
    torch.rand(drawn_before + blocks * twister.BLOCK, generator=drawing)
    torch.rand(drawn_before, generator=jumping)
    twister.jump(jumping, blocks)
    assert torch.equal(*(torch.rand(2000, generator=one) for one in (drawing, jumping)))


def test_a_larger_tensor_takes_no_more_jumps(jumps):
    for count in (100, 101, 1000):
        jumps.clear()
        assert all(map(torch.equal, *both_ways(lambda: [torch.empty(count, twister.BLOCK).uniform_()])))  # noqa: B023
        assert 3 <= len(jumps) <= 16


def test_what_cannot_be_split_is_left_to_torch(jumps):
    def draw():
        with torch.inference_mode():
            for_inference = torch.empty(9000).normal_()
        return (
            torch.empty(90, 100).t().normal_(),
            torch.empty(9000, dtype=torch.complex64).normal_(),
            for_inference,
        )

    assert all(map(torch.equal, *both_ways(draw))) and not jumps
    with parallel_draws.on_all_cores():
        assert torch.empty(9000, device="meta").normal_().is_meta


def test_torchs_errors_are_raised(jumps):
    with parallel_draws.on_all_cores(), pytest.raises(RuntimeError, match="std"):
        torch.empty(9000).normal_(0, -1)


def test_a_torch_that_uses_its_generator_otherwise_is_noticed():
    def wasteful(tensor, generator):
        return tensor.uniform_(generator=generator).uniform_(generator=generator)

    assert not parallel_draws.splits_exactly(wasteful, torch.float32)


def test_a_fused_weight_equals_its_parts_and_nothing_is_left_behind(jumps):
    def built(*widths):
        def layers():
            return nn.Sequential(*(nn.Linear(30, width, bias=False) for width in widths))

        return torch.cat(list(construct(layers, [], 7, Settings(device="cpu")).model.parameters()))

    before = torch.Tensor.uniform_, threading.active_count()
    assert torch.equal(built(40, 40, 40), built(120)) and jumps
    assert before == (torch.Tensor.uniform_, threading.active_count())
