"""Inputs follow from the trial's seed, whatever a problem does about seeds itself."""

import random

import numpy as np
import pytest
import torch

from harness import Settings
from harness.engine.problem.inputs import Inputs
from harness.engine.problem.model_file import ModelFile
from harness.job import Source
from harness.results.constant_answers import has_constant_answer
from harness.trial import Shape, Trial

from texts import HEADER, model, problem, solution

X = "torch.randn(8, 9)"


def text_of(top, body, forward="return x.sin()", init_inputs=""):
    lines = "".join(f"    {line}\n" for line in body.split("; "))
    return (
        f"{HEADER}import functools, random\nimport numpy as np\n{model('Model', forward)}{top}\n"
        f"def get_inputs():\n{lines}def get_init_inputs():\n    return [{init_inputs}]\n"
    )


def drawing(*parts, **more):
    inputs = Inputs(ModelFile(Source("p", text_of(*parts, **more)), "p.py"), "", Settings(device="cpu"))
    return lambda seed, **changes: inputs.draw(Trial("", "eval", Shape("nominal", 0), seed, **changes)).values


SEEDED = {
    "torch": ("", f"torch.manual_seed(0); return [{X}]"),
    "torch, for one of two": ("", f"x = {X}; torch.manual_seed(0); return [x, {X}]"),
    "torch, in place": ("", "torch.manual_seed(0); return [nn.init.orthogonal_(torch.empty(8, 9))]"),
    "torch, in a fork": ("", f"with torch.random.fork_rng(devices=[]): return [(torch.manual_seed(3), {X})[1]]"),
    "torch's generator": ("", "return [torch.randn(8, 9, generator=torch.Generator().manual_seed(0))]"),
    "torch's generator, kept": ("G = torch.Generator().manual_seed(0)", "return [torch.randn(8, 9, generator=G)]"),
    "numpy": ("", "np.random.seed(0); return [torch.tensor(np.random.randn(72))]"),
    "numpy's generator": ("", "return [torch.tensor(np.random.default_rng(seed=0).random(72))]"),
    "numpy's generator, by its name": (
        "from numpy.random import default_rng as rng",
        "return [torch.tensor(rng(0).random(72))]",
    ),
    "numpy's generator, unseeded": ("", "return [torch.tensor(np.random.default_rng().random(72))]"),
    "numpy's generator, kept": ("G = np.random.default_rng(0)", "return [torch.tensor(G.random(72))]"),
    "numpy's bits": ("", "return [torch.tensor(np.random.Generator(np.random.PCG64(1)).random(72))]"),
    "numpy's RandomState": (
        "",
        "g = np.random.RandomState(0); assert isinstance(g, np.random.RandomState); return [torch.tensor(g.rand(72))]",
    ),
    "random": ("", "random.seed(0); return [torch.tensor([random.random() for _ in range(72)])]"),
    "random's generator": ("", "return [torch.tensor(random.Random(0).sample(range(999), 72))]"),
    "random's generator, kept": ("G = random.Random(0)", "return [torch.tensor(G.sample(range(999), 72))]"),
    "sizes from its seed": ("", "torch.manual_seed(0); return [torch.randn(int(torch.randint(50, 5000, ())))]"),
    "at import": (f"X = {X}", "return [X]"),
    "at import, seeded": (f"torch.manual_seed(0)\nX = {X}\nY = X @ X.T", "return [X.clone(), Y]"),
    "at import, by a call": ("X = torch.zeros(8, 9)\nnn.init.normal_(X)", "return [X]"),
    "cached": (f"@functools.cache\ndef made():\n    return {X}", "return [made()]"),
}


@pytest.mark.parametrize("name", SEEDED)
def test_each_seed_gives_other_values_and_always_the_same(name):
    seeders = random.seed, random.Random.seed, np.random.default_rng
    draw = drawing(*SEEDED[name])
    first, second, again = draw(10), draw(11), draw(10)
    assert all(a.shape == b.shape and not torch.equal(a, b) for a, b in zip(first, second, strict=True))
    assert all(map(torch.equal, first, again))
    assert seeders == (random.seed, random.Random.seed, np.random.default_rng)


def test_what_holds_among_the_inputs_still_holds():
    a, b = drawing("", f"torch.manual_seed(5); a = {X}; torch.manual_seed(5); return [a, {X}]")(10)
    x, gram = drawing(*SEEDED["at import, seeded"])(10)
    assert torch.equal(a, b) and torch.equal(x @ x.T, gram)


def test_sizes_from_its_own_seed_are_the_authors():
    size = torch.randint(50, 5000, (), generator=torch.Generator().manual_seed(0))
    assert len(drawing(*SEEDED["sizes from its seed"])(10)[0]) == size


def test_a_tensor_from_import_stays_if_the_model_uses_more_than_its_shape():
    top = f"X = {X}\nW = {X}\nROWS = len(X)"
    draw = drawing(top, "return [X, W]", forward="return x * W / ROWS", init_inputs="X.shape[1]")
    assert [torch.equal(a, b) for a, b in zip(draw(10), draw(11), strict=True)] == [False, True]


def test_a_uniform_input_from_import_is_drawn_with_signs_too():
    assert drawing("X = torch.rand(8, 9)", "return [X]")(10, signed=(0,))[0].min() < 0


def test_a_seed_on_which_it_raises_gives_its_own_values():
    draw = drawing("", f"torch.manual_seed(0); x = {X}; assert x[0, 0] < 2; return [x]")
    assert 150 < len({float(draw(seed)[0][0, 0]) for seed in range(200)}) < 200


def test_a_problem_that_does_not_seed_itself_is_drawn_under_no_mode():
    draw = drawing("", f"return [{X}, torch.ones(3), torch.randint(2, ()), torch._C._len_torch_dispatch_stack()]")
    assert draw(10)[-1] == 0


def test_the_last_output_again_is_wrong_for_a_problem_that_seeds_itself(evaluator):
    text = text_of(*SEEDED["torch"])
    stale = solution(
        "self.last = x.sin() if self.last is None else self.last\nreturn self.last", init="self.last = None"
    )
    right, wrong = (evaluator.evaluate(text, one) for one in (solution("return x.sin()"), stale))
    assert (right.verdict, right.audit, wrong.verdict) == ("correct", (), "incorrect")


@pytest.mark.parametrize("forward", ["return x.sin()", "self.calls += 1\nreturn x.sin() * self.calls"])
def test_inputs_that_cannot_be_made_fresh_earn_nothing_for_speed(evaluator, forward):
    parts = {"init": "self.register_buffer('calls', torch.zeros(()))"}
    record = evaluator.evaluate(problem(forward, "torch.linspace(0, 9, 72)", **parts), solution(forward, **parts))
    assert record.verdict == "correct" and has_constant_answer(record)
