"""The values that a definition's inputs get by their names."""

import pytest
import torch

from harness.engine.problem.random_inputs import by_dtype, by_name
from harness.sources.suites.definition import Operand


@pytest.mark.parametrize(
    ("name", "description", "holds"),
    [
        ("q_norm1_weight", "", lambda t: (t == 1).all()),
        ("layernorm_bias", "", lambda t: (t == 0).all()),
        ("attention_mask", "", lambda t: t[0, 1] == torch.finfo().min and t[1, 0] == t[1, 1] == 0),
        ("pad_mask", "Binary", lambda t: set(t.unique().tolist()) == {0, 1}),
        ("rope_sin", "", lambda t: t.abs().max() <= 1),
        ("running_var", "", lambda t: t.min() >= 0.1),
        ("A_log", "", lambda t: t.min() >= -5 and t.max() <= -1),
        ("A_cumsum", "", lambda t: (t.diff() <= 0).all()),
        ("p", "The softmax's output", lambda t: torch.allclose(t.sum(-1), torch.ones(64))),
        ("up_proj2", "", lambda t: 0.11 < t.std() < 0.14),
        ("weighted", "", lambda t: 0.9 < t.std() < 1.1),
    ],
)
def test_a_name_chooses_the_values(name, description, holds):
    torch.manual_seed(0)
    assert holds(by_name(name, Operand((), "float32", description), (64, 64), torch.float32))


def test_narrow_types_keep_to_their_ranges():
    assert by_dtype((4096,), torch.float8_e4m3fn).float().abs().max() == 2
    assert by_dtype((4, 8), torch.float4_e2m1fn_x2).shape == (4, 4)
    assert by_dtype((1 << 16,), torch.int8).aminmax() == (-128, 127)
    assert by_dtype((1 << 17,), torch.int32).aminmax() == (-1024, 1023)
