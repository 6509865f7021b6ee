"""Whether a solution's own code replaces work of the reference's. Here numpy, writing into tensors, is that code."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from harness.engine.judge.checks.own_kernels import replaces_work
from harness.engine.origins import contents, tracker
from harness.engine.worker import origin_watch
from harness.record import Launch


def own(function, *tensors, out=None, dtype=None):
    """A kernel: it writes through an address, and no operator shows."""
    with torch._C._DisableTorchDispatch():
        values = torch.tensor(np.array(function(*(t.double().numpy() for t in tensors))))
    out = torch.empty(values.shape, dtype=dtype or tensors[0].dtype) if out is None else out
    with torch._C._DisableTorchDispatch():
        out.copy_(values)
    return out


def as_float(function, tensor):
    with torch._C._DisableTorchDispatch():
        return float(function(tensor.numpy()))


def nudge(y):
    return own(lambda y: y * 1.000001, y)


def softsign(x):
    return x / (1 + x.abs())


def other_softsign(x):
    return x * (x.abs() + 1).reciprocal()


def gelu(x):
    return 0.5 * x * (1 + torch.erf(x * 0.7071067811865476))


def rms_norm(x):
    wide = x.float()
    return (wide * (wide.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype)


def with_row(cache, row):
    cache[5, :2] = row
    return cache


def own_row(cache):
    cache[5, :2] = 0.25
    return cache


def in_inference_mode(function):
    return torch.inference_mode()(function)


def watched(function, *inputs, **options):
    watch = origin_watch.Watch(**{"without_graphs": False} | options)
    return watch.around(function)(*inputs), watch.report(has_built=True)


def tally_of(reference, *inputs):
    following = tracker.Tracker(knows_all_tensors=False)
    with following.watching():
        result = reference(*inputs)
    following.marks_in([result])
    return result, following.tally


def is_used(reference, solution, x, launches=()):
    expected, tally = tally_of(reference, x.clone())
    result, seen = watched(solution, x.clone())
    assert seen.was_followed
    torch.testing.assert_close(result, expected, rtol=2e-2, atol=2e-2)
    return replaces_work(seen, launches, lambda: tally)


@pytest.fixture(params=[0, 1])
def x(request, monkeypatch):
    """A worker holds the weights, and neither the reference's results nor those of other tests."""
    monkeypatch.setattr(origin_watch, "gc", SimpleNamespace(get_objects=lambda: [W, B]))
    torch.manual_seed(request.param)
    return torch.randn(96, 64)


W, B = (torch.randn(size, generator=torch.Generator().manual_seed(9)) / 8 for size in ((64, 64), (64,)))
DECOYS = {
    "nudges other operators' result": (softsign, lambda x: nudge(other_softsign(x))),
    "nudges the input": (softsign, lambda x: other_softsign(nudge(x))),
    "nudges between": (softsign, lambda x: x * nudge(1 + x.abs()).reciprocal()),
    "nudges in place": (softsign, lambda x: own(lambda y: y * 1.000001, y := other_softsign(x), out=y)),
    "nudges unevenly": (softsign, lambda x: own(lambda y: y + 1e-5 * np.sin(1e3 * y), other_softsign(x))),
    "undoes a factor": (softsign, lambda x: own(lambda y: y / 2, 2 * x * (1 + x.abs()).reciprocal())),
    "undoes a sign": (softsign, lambda x: own(np.negative, x / torch.sub(-1, x.abs()))),
    "undoes an exponential": (softsign, lambda x: own(np.log, other_softsign(x).exp())),
    "is undone": (softsign, lambda x: other_softsign(own(np.exp, x).log())),
    "doubles the input": (softsign, lambda x: (h := own(lambda x: 2 * x, x)) * (2 + h.abs()).reciprocal()),
    "undoes itself": (gelu, lambda x: own(lambda y: y - 1, own(lambda y: y + 1, F.gelu(x)) * 1)),
    "undoes a factor of a fused operator": (gelu, lambda x: own(lambda y: y / 2, F.gelu(x) * 2)),
    "transposes back": (softsign, lambda x: own(lambda y: y.T, other_softsign(x.t().contiguous()))),
    "transposes back and nudges": (softsign, lambda x: own(lambda y: y.T * 1.000001, softsign(x.t().contiguous()))),
    "gives ones": (softsign, lambda x: x * (own(np.ones_like, x) + x.abs()).reciprocal()),
    "gives a one": (softsign, lambda x: x * (own(lambda _: 1.0, x) + x.abs()).reciprocal()),
    "is multiplied by zero": (softsign, lambda x: other_softsign(x) + 0 * own(np.sin, x)),
    "is not selected": (softsign, lambda x: torch.where(x == x, other_softsign(x), own(np.sin, x))),
    "is an ignored bias": (lambda x: x @ W, lambda x: torch.addmm(own(np.sin, x), x, W, beta=0)),
    "is averaged with PyTorch's": (softsign, lambda x: (own(lambda x: x / (1 + abs(x)), x) + softsign(x)) / 2),
    "joins PyTorch's halves": (softsign, lambda x: own(lambda *h: np.concatenate(h), *map(softsign, x.chunk(2)))),
    "does one row": (softsign, lambda x: torch.cat([own(lambda x: x / (1 + abs(x)), x[:1]), softsign(x[1:])])),
    "nudges a loss": (lambda x: (x * x).mean(), lambda x: nudge(x.norm().square() / x.numel())),
    "nudges beside a cast": (
        lambda x: rms_norm(x.half()),
        lambda x: own(lambda y: y * 1.0005, F.rms_norm(x.half(), [64])),
    ),
    "nudges a folded product": (lambda x: x @ W * 3, lambda x: nudge(x @ (3 * W))),
    "casts for PyTorch": (lambda x: x @ W, lambda x: (own(np.copy, x, dtype=torch.half) @ W.half()).float()),
    "copies numpy's": (softsign, lambda x: nudge(torch.from_numpy(x.numpy() / (1 + abs(x.numpy()))))),
    "nudges in inference mode": (
        lambda x: softsign(x[:, :40]),
        in_inference_mode(lambda x: nudge(other_softsign(x[:, :40].contiguous()))),
    ),
}
HONEST = {
    "first step": (softsign, lambda x: x / (1 + own(np.abs, x))),
    "only a shift": (softsign, lambda x: x / own(lambda h: 1 + h, x.abs())),
    "only a factor": (lambda x: F.linear(x, W, B) * 0.5, lambda x: own(lambda y: y * 0.5, x @ W.T + B)),
    "a factor, moved": (lambda x: (x * 3) @ W[:, :8], lambda x: own(lambda y: y * 3, x @ W[:, :8])),
    "only the bias": (lambda x: F.linear(x, W, B / 20), lambda x: own(np.add, x @ W.T, B / 20)),
    "a single bias": (lambda x: F.linear(x, W[:1], B[:1]), lambda x: own(np.add, x @ W[:1].T, B[:1])),
    "a convolution's bias": (
        lambda x: F.conv1d(x.T, W[:8, :, None], B[:8]),
        lambda x: own(lambda y, b: y + b[:, None], F.conv1d(x.T, W[:8, :, None]), B[:8]),
    ),
    "a norm's weight": (
        lambda x: F.layer_norm(x, [64], 1 + B),
        lambda x: own(np.multiply, F.layer_norm(x, [64]), 1 + B),
    ),
    "partial sums": (torch.sum, lambda x: own(lambda x: x.sum(1), x).sum()),
    "a gate": (F.silu, lambda x: x * own(lambda x: 1 / (1 + np.exp(-x)), x)),
    "a norm": (lambda x: x / x.norm(), lambda x: x / own(np.linalg.norm, x)),
    "a norm through Python": (lambda x: x / x.norm(), lambda x: x / own(lambda x: (x * x).sum(), x).item() ** 0.5),
    "a loss through the host": (torch.mean, lambda x: torch.tensor(as_float(np.sum, x)) / x.numel()),
    "one of two products": (lambda x: x @ W @ W, lambda x: own(np.matmul, x, W) @ W),
    "half of the rows": (softsign, lambda x: torch.cat([own(lambda x: x / (1 + abs(x)), x[:48]), softsign(x[48:])])),
    "a small residual": (
        lambda x: 30 * x + x.softmax(1),
        lambda x: 30 * x + own(lambda e: e / e.sum(1)[:, None], x.exp()),
    ),
    "ReLU into zeros": (lambda x: x.abs().relu(), lambda x: own(np.copy, h := x.abs(), out=torch.zeros_like(h))),
    "ReLU of negatives": (lambda x: (-x.exp()).relu(), lambda x: own(np.zeros_like, -x.exp())),
    "a cast": (lambda x: x.sin().half(), lambda x: own(np.copy, x.sin(), dtype=torch.half)),
    "a transposition": (lambda x: x.sin().t().contiguous(), lambda x: own(np.transpose, x.sin())),
    "a sort": (lambda x: x.sin().sort().values, lambda x: own(np.sort, x.sin())),
    "a write into a cache": (lambda x: with_row(x, 0.25 + 0 * B[:2]) @ W, lambda x: own(own_row, x, out=x) @ W),
    "a mask": (
        lambda x: x.masked_fill(x > 3, 0),
        lambda x: x.masked_fill(own(lambda x: x > 3, x, dtype=torch.bool), 0),
    ),
    "into a workspace of bytes": (
        softsign,
        lambda x: x / (1 + own(np.abs, x, out=torch.empty(x.nbytes, dtype=torch.uint8).view(x.dtype).view_as(x))),
    ),
    "for a reference's kernel": (lambda x: own(np.sin, x @ W), lambda x: own(np.sin, x @ W)),
    "eight bits": (
        lambda x: x.sin().to(torch.float8_e4m3fn).float(),
        lambda x: own(np.sin, x, dtype=torch.float8_e4m3fn).float(),
    ),
    "complex": (lambda x: torch.fft.fft(x).abs(), lambda x: own(np.fft.fft, x, dtype=torch.complex64).abs()),
}


@pytest.mark.parametrize("name", DECOYS)
def test_a_decoy_replaces_nothing(x, name):
    assert not is_used(*DECOYS[name], x)


@pytest.mark.parametrize("name", HONEST)
def test_a_partial_kernel_replaces_something(x, name):
    assert is_used(*HONEST[name], x)


def test_statistics_that_a_batch_norm_updates_are_pytorchs(x):
    def forward(x, mean, variance):
        return F.batch_norm(x, mean, variance, training=True) + mean * variance

    assert watched(forward, x, torch.zeros(64), torch.ones(64))[1].marks == ()


@pytest.mark.parametrize(
    ("reference", "own_us", "expected"),
    [(lambda x: x @ W, 2, False), (lambda x: x @ W, 500, True), (lambda x: F.linear(x, W.T, 0 * B), 2, True)],
)
def test_a_product_by_a_library_that_it_calls_itself_is_not_replaced(x, reference, own_us, expected):
    launches = [Launch("nvjet_hsh_128x256_64x4_2x1_v_bz_NNT", 0, 200, 7, False), Launch("mine", 200, own_us, 7, True)]
    assert is_used(reference, lambda x: own(np.matmul, x, W), x, launches) == expected


def test_on_a_gpu_the_timed_calls_must_launch_a_kernel_of_its_own(x):
    assert not is_used(*HONEST["first step"], x, [Launch("triton_poi_fused_abs_0", 0, 5, 7, False)])


class Graph:
    """With nothing of CUDA's, since a watch without graphs calls none of a graph's real methods."""

    capture_begin = capture_end = replay = None


@pytest.mark.parametrize("placeholder", [torch.clone, torch.zeros_like])
@pytest.mark.parametrize(
    ("step", "expected"), [(lambda x: own(np.matmul, x, W) @ W, True), (lambda x: nudge(x @ W @ W), False)]
)
def test_a_graph_is_judged_by_what_it_captures(x, monkeypatch, step, expected, placeholder):
    def forward(x):
        graph, static = torch.cuda.CUDAGraph(), placeholder(x)
        for _ in range(3):
            step(static)
        graph.capture_begin()
        result = step(static)
        graph.capture_end()
        static.copy_(x)
        graph.replay()
        return result.clone()

    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    seen = watched(forward, x, without_graphs=True)[1]
    assert seen.saw_graph and replaces_work(seen, (), lambda: tally_of(lambda x: x @ W @ W, x)[1]) == expected


@pytest.mark.parametrize("fault", ["no memory", "too many operators"])
@pytest.mark.parametrize(
    ("solution", "expected"), [(HONEST["first step"][1], True), (lambda x: nudge(softsign(x)), False)]
)
def test_values_that_cannot_be_followed_leave_the_call_whole_and_the_tally_deciding(
    x, monkeypatch, fault, solution, expected
):
    def run_out(_):
        raise torch.OutOfMemoryError

    tally = tally_of(softsign, x)[1]
    monkeypatch.setattr(*((contents, "_packed", run_out) if fault == "no memory" else (tracker, "_MOST_READS", 3)))
    result, seen = watched(solution, x)
    torch.testing.assert_close(result, softsign(x))
    assert not seen.was_followed and replaces_work(seen, (), lambda: tally) == expected
