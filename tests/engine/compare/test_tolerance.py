"""Seeded properties of the whole tolerance, from a reference's text to a mismatch."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from harness import Settings
from harness.engine.compare import distribution
from harness.engine.compare.bands import find_bands
from harness.engine.compare.values import compare_values
from harness.engine.problem.inputs import Inputs
from harness.engine.problem.model_file import ModelFile
from harness.engine.reference.oracle import Oracle
from harness.job import Source

from texts import problem

OUTSIZE = {
    "none": ("", "y"),
    "row": ("x[3] *= 1e3", "y"),
    "mask": ("", "y.masked_fill(torch.ones_like(y).triu(1) > 0, torch.finfo(y.dtype).min)"),
    "sentinel": ("", "F.pad(y, (1, 0), value=6e4)"),
}


@pytest.fixture(autouse=True, scope="module")
def gradients_stay_on():
    with torch.enable_grad():  # a call of the reference turns them off
        yield


def oracle_of(text, seed):
    inputs = Inputs(ModelFile(Source("p", text), "p.py"), "", Settings(device="cpu", mode="eval"))
    return Oracle(inputs, seed, torch.float64, allow_tf32=False)


@given(
    st.sampled_from(["x @ x.t()", "(x - x.mean(1, keepdim=True)).mean(1)", "x.softmax(1)", "x.exp().cumsum(1)"]),
    st.sampled_from(["float32", "bfloat16", "float16"]),
    st.sampled_from(list(OUTSIZE)),
    st.floats(-8, 0),
    st.integers(0, 2**31),
)
def test_what_meets_the_estimate_meets_the_true_answer(result, dtype, outsize, power, seed):
    before, after = OUTSIZE[outsize]
    forward = f"x = x.clone()\n{before}\ny = torch.atleast_2d({result})\nreturn {after}"
    oracle = oracle_of(problem(forward, f"torch.randn(24, 40).to(torch.{dtype})"), seed)
    estimated, true = (find(oracle.declared[:1]).expected["output"] for find in (oracle.estimate, oracle.answer))
    eager, largest = estimated.truth, estimated.allowance.largest
    near = [eager * (1 + 7.3e-5), eager + 0.99 * estimated.allowance.rms, eager + 10**power * torch.randn_like(eager)]
    near.append(eager.clone().index_put_((torch.tensor(0),) * 2, eager[0, 0] - 0.99 * largest))
    assert compare_values(eager, estimated) is None
    assert all(compare_values(one, estimated) or not compare_values(one, true) for one in (eager, *near))


@pytest.mark.slow
@settings(max_examples=120)
@given(
    st.sampled_from(["float32", "bfloat16", "float16"]),
    st.floats(0, 1),
    st.sampled_from(list(OUTSIZE)),
    st.sampled_from([8, 100, 1000]),
    st.integers(0, 2**31),
)
def test_another_summation_order_passes_and_a_planted_fault_fails(dtype, size, outsize, depth, seed):
    low, high = (-2, 0.5) if dtype == "float16" else (-15, 15) if outsize == "none" else (-2, 1)
    scale, (before, after) = 10 ** (low + size * (high - low)), OUTSIZE[outsize]
    drawn = (f"torch.randn(24, {depth}) * {scale}", f"torch.randn({depth}, 40) / {depth**0.5}")
    inputs = ", ".join(f"({tensor}).to(torch.{dtype})" for tensor in drawn)
    text = problem(f"x = x.clone()\n{before}\ny = x @ w\nreturn {after}", inputs, arguments="x, w")
    oracle = oracle_of(text, seed)
    answer = oracle.answer(oracle.declared[:1])

    def mismatch(fault):
        names = {"torch": torch, "F": torch.nn.functional, "x": answer.inputs.values[0].clone()}
        exec(before, names)
        x, w = names["x"], answer.inputs.values[1]
        y = sum(x[:, k, None].float() * w[k].float() for k in torch.randperm(depth))
        fault(y)
        return compare_values(eval(after, names | {"y": y.to(x.dtype)}), answer.expected["output"])

    gross = 3e-3 if dtype == "float32" else 200 * torch.finfo(getattr(torch, dtype)).eps
    assert mismatch(lambda y: None) is None
    assert mismatch(lambda y: y[20, 5].add_(gross * scale)) is not None
    assert mismatch(lambda y: y[4:].mul_(1 + gross / 10)) is not None


@pytest.mark.parametrize("rows", [1, 6, pytest.param(200, marks=pytest.mark.slow)])
def test_equal_distributions_pass_as_often_as_promised_and_others_fail(rows):
    generator, calls = torch.Generator().manual_seed(rows), distribution.calls_for(rows)

    def draws(logits, count):
        return torch.multinomial(logits.softmax(1), count, True, generator=generator).t()[:, None].double()

    rejected = caught = 0
    for _ in range(40):
        logits = torch.randn(rows, 12, generator=generator)
        reference = draws(logits, 2 * calls)
        rejected += distribution.compare_draws(draws(logits, calls), reference, chance=0.05) is not None
        caught += distribution.compare_draws(draws(logits * 2, calls), reference, chance=1e-5) is not None
    assert rejected <= 2 and caught >= 38


def test_strikes_convict_a_right_sampler_within_the_promised_chance():
    """The exact chance over 300 checked calls, if each is a strike as often as it can be."""
    alive, convicted, p = {0: 1.0}, 0.0, 3 / (distribution.FURTHER_DRAWS + 1)
    for calls in range(1, 301):
        alive = {k: alive.get(k, 0) * (1 - p) + alive.get(k - 1, 0) * p for k in range(max(alive) + 2)}
        convicted += math.fsum(alive.pop(k) for k in list(alive) if distribution.Strikes(calls, k).are_too_many)
    assert 0 < convicted + distribution.CHANCE_OF_DISTRIBUTION_TESTS < 1e-4
    assert distribution.Strikes(8, 8).are_too_many


def test_sentinels_are_set_apart_in_every_chunk_of_a_large_strided_tensor():
    truth = (torch.rand(700, 1500, generator=torch.Generator().manual_seed(0)) + 1).T
    truth[::7, ::5] = -1e9
    assert torch.equal(find_bands(truth, 1e9) > 0, truth < 0)
