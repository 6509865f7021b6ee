"""Inputs for the routing steps of a mixture of experts."""

import torch
from torch import Tensor

from harness.popcorn_pri.dimensions import trial_dim, varied


def moe_dispatch_inputs(
    num_tokens_default: int, hidden_dim_default: int, num_experts_default: int, *, mode: str | None = None
) -> list[Tensor]:
    """Activations, each token's expert, its place among that expert's tokens, and where each expert's rows begin."""
    tokens, width = _tokens_and_width(num_tokens_default, hidden_dim_default, mode)
    experts = max(2, min(trial_dim(num_experts_default, "num_experts", mode=mode, minimum=2), tokens))
    expert_of = torch.randint(experts, (tokens,))
    in_order, order = expert_of.sort(stable=True)
    offsets = torch.searchsorted(in_order, torch.arange(experts + 1))
    slot_of = order.argsort() - offsets[expert_of]
    return [torch.randn(tokens, width, dtype=torch.float32), expert_of.int(), slot_of.int(), offsets.int()]


def moe_combine_inputs(
    num_tokens_default: int, hidden_dim_default: int, fanout_default: int, *, mode: str | None = None
) -> list[Tensor | int]:
    """The experts' outputs, the token that each row goes to, each row's gate, and the number of tokens."""
    tokens, width = _tokens_and_width(num_tokens_default, hidden_dim_default, mode)
    fanout = trial_dim(fanout_default, "fanout", mode=mode)
    rows = tokens * fanout
    gates = torch.randn(tokens, fanout, dtype=torch.float32).softmax(-1).flatten()
    token_of = torch.randint(tokens, (rows,), dtype=torch.int32)
    return [torch.randn(rows, width, dtype=torch.float32), token_of, gates, tokens]


def _tokens_and_width(tokens: int, width: int, mode: str | None) -> tuple[int, int]:
    return varied(tokens, "num_tokens", mode, align=64), varied(width, "hidden_dim", mode, align=16)
