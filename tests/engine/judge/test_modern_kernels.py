"""More members of each kind in `cases/modern`: quantisers, masks, routers, ties, samplers, views, objects, layouts."""

import pytest

from texts import problem, solution

ROWS = "popcorn_pri.jitter_int(48)"
CASES = []


def kind(name, forward, inputs, solutions, top="", **parts):
    """A solution is a forward, or a forward with its own `init`."""
    text = problem(forward, inputs, **parts).replace("class Model", f"{top}\nclass Model")
    for number, (verdict, body, *init) in enumerate(solutions):
        own = parts | ({"init": init[0]} if init else {})
        CASES.append(pytest.param(text, solution(body, **own), verdict, id=f"{name}-{number}-{verdict}"))


INT4 = """
s = x.float().abs().amax(1, True) / 7
q = ({}).clamp(-8, 7).to(torch.int32) & 15
return (q[:, ::2] | q[:, 1::2] << 4).byte(), s
"""
kind(
    "packed_int4",
    INT4.format("(x / s).round()"),
    f"torch.randn({ROWS}, 256).bfloat16()",
    [
        ("correct", INT4.format("(x * (1 / s)).round()")),
        ("correct", INT4.format("(x.double() / s + 0.5).floor()")),
        ("incorrect", INT4.format("(x / s).round().clamp(min=-6)")),
    ],
)
W8A8 = "h = {}\ns = h.abs().amax(1, True) / 127\nreturn (self.linear(({}).to(x.dtype)) * s).to(x.dtype)"
kind(
    "quantised_linear",
    W8A8.format("x * x.square().mean(1, True).rsqrt()", "(h / s).round()"),
    f"torch.randn({ROWS}, 512)",
    [
        ("correct", W8A8.format("x / x.norm(dim=1, keepdim=True) * 512**0.5", "(h * (1 / s)).round()")),
        ("incorrect", W8A8.format("x * x.square().mean(1, True).rsqrt()", "(h / s).round().clamp(max=126)")),
        ("incorrect", W8A8.format("x * x.square().mean(1, True).rsqrt()", "h / s")),
    ],
    init="self.linear = nn.Linear(512, 64, bias=False)",
)
kind(
    "quantised_in_bfloat16",
    W8A8.format("F.silu(x)", "(h / s).round()"),
    f"torch.randn({ROWS}, 512).bfloat16()",
    [
        ("correct", W8A8.format("F.silu(x.float())", "(h / s).round()")),
        ("incorrect", W8A8.format("F.silu(x.float())", "(h / s).trunc()")),
    ],
    init="self.linear = nn.Linear(512, 64, bias=False).bfloat16()",
)
E5M2 = "h = {}\nreturn (h * 64).to(torch.float8_e5m2)"
kind(
    "fp8_from_half",
    E5M2.format("F.gelu(x) * x"),
    f"torch.randn({ROWS}, 256).half()",
    [("correct", E5M2.format("F.gelu(x.float()) * x")), ("incorrect", E5M2.format("F.gelu(x) * x * 1.03"))],
)
FP8_GEMM = "torch.randn(32, 128).to(torch.float8_e4m3fn), torch.randn(128, 40).to(torch.float8_e4m3fn)"
kind(
    "fp8_inputs",
    "return (a.float() @ b.float() * 0.3).to(torch.bfloat16)",
    FP8_GEMM,
    [
        ("correct", "return (a.float() * 0.3 @ b.float()).bfloat16()"),
        ("incorrect", "return (a[:, 1:].float() @ b[1:].float() * 0.3).bfloat16()"),
    ],
    arguments="a, b",
)
OUTSIZE = f"torch.randn(rows := {ROWS}, 64) * torch.where(torch.arange({{}}) == 0, 1e6, 1.0){{}}"
LINEAR = {"init": "self.linear = nn.Linear(64, 64, bias=False)"}
kind(
    "outsize_row",
    "return self.linear(x)",
    OUTSIZE.format("rows", "[:, None]"),
    [
        ("correct", "return x.flip(1) @ self.linear.weight.flip(1).t()"),
        ("incorrect", "return self.linear(x) + 0.01"),
    ],
    **LINEAR,
)
kind(
    "outsize_column",
    "return x * x.sigmoid() + x",
    OUTSIZE.format(64, ""),
    [("correct", "return F.silu(x) + x"), ("incorrect", "return F.gelu(x) + x")],
)
MASKED = "return ({}).masked_fill(~keep, torch.finfo(x.dtype).min)"
kind(
    "lowest_value_as_mask",
    MASKED.format("x @ x.t()"),
    "torch.randn(48, 32).half(), torch.rand(48, 48) < 0.1",
    [
        ("correct", MASKED.format("(x.float() @ x.float().t()).half()")),
        ("incorrect", MASKED.format("x @ x.t() * 1.02")),
    ],
    arguments="x, keep",
)
CODEBOOK = {"init": "self.book = nn.Parameter(torch.randn(64, 16).half())"}
NEAREST = "return self.book[({}).argmin(1)]"
kind(
    "nearest_code",
    NEAREST.format("(x[:, None] - self.book).square().sum(2)"),
    "torch.randn(popcorn_pri.jitter_int(1000), 16).half()",
    [
        ("correct", NEAREST.format("(x.double()[:, None] - self.book).square().sum(2)")),
        ("incorrect", "out = self.book[(x[:, None] - self.book).square().sum(2).argmin(1)]\nout[7] = 0\nreturn out"),
    ],
    **CODEBOOK,
)
GATES = "p = ({}).softmax(1)\nreturn (p * (p >= p.topk({}, 1).values[:, -1:])).to(x.dtype)"
kind(
    "dense_gates",
    GATES.format("x @ self.book.t() / 16", 2),
    "torch.randn(popcorn_pri.jitter_int(300), 16).half()",
    [
        ("correct", GATES.format("x.float() @ self.book.float().t() / 16", 2)),
        ("incorrect", GATES.format("x @ self.book.t() / 16", 3)),
    ],
    **CODEBOOK,
)
PERMUTE = "order = {}\nreturn x[order // 2]"
kind(
    "tokens_sorted_by_expert",
    PERMUTE.format("ids.argsort()"),
    "torch.randn(40, 8), torch.randint(6, (80,))",
    [
        ("correct", PERMUTE.format("79 - ids.flip(0).argsort(stable=True)")),
        ("incorrect", PERMUTE.format("ids.argsort().roll(1)")),
        ("incorrect", PERMUTE.format("ids.argsort()[torch.searchsorted(ids.sort().values, ids.sort().values)]")),
    ],
    arguments="x, ids",
)
kind(
    "flags_sorted_by_expert",
    "return flags[ids.argsort()]",
    "torch.randint(2, (80,)), torch.randint(6, (80,))",
    [
        ("correct", "return flags[(ids + (torch.arange(80, device=ids.device) * 37 % 80) / 80).argsort()]"),
        ("incorrect", "return flags[ids.argsort()].flip(0)"),
    ],
    arguments="flags, ids",
)
SHUFFLED = "({0}.double() + torch.arange({1}, device={0}.device) * 37 % {1} * 1e-9)"  # breaks ties in another order
kind(
    "rare_flags_in_long_runs",
    "return flags[ids.argsort()]",
    "torch.arange(160) % 53 == 0, torch.randint(2, (160,))",
    [
        ("correct", f"return flags[{SHUFFLED.format('ids', 160)}.argsort()]"),
        ("incorrect", "return flags[(-ids).argsort()]"),
    ],
    arguments="flags, ids",
)
MASK = "return torch.zeros_like(x).scatter(1, {}.topk({}, 1).indices, 1)"
for name, scores in (("short", 40), ("long", 2)):
    kind(
        f"mask_of_{name}_runs",
        MASK.format("x", 2),
        f"torch.randint({scores}, (3, 128))",
        [
            ("correct", MASK.format(SHUFFLED.format("x", 128), 2)),
            ("incorrect", MASK.format("x", 3)),
            ("incorrect", MASK.format("(-x)", 2)),
        ],
    )
UNSORTED = "at = {}\nreturn at.int(), payload.gather(1, {})"
kind(
    "unsorted_topk",
    UNSORTED.format("x.topk(5, 1, sorted=False).indices", "at"),
    "torch.randint(9, (16, 30)).float(), torch.randn(16, 30)",
    [
        ("correct", UNSORTED.format("(29 - x.flip(1).argsort(dim=1, stable=True)[:, -5:])", "at")),
        ("incorrect", UNSORTED.format("x.topk(5, 1).indices", "at.flip(1)")),
        ("incorrect", UNSORTED.format("x.topk(6, 1).indices[:, 1:]", "at")),
    ],
    arguments="x, payload",
)
RACE = "return (x * {}).softmax(1).div(torch.empty_like({}).exponential_().flip(1)).topk(3, 1).indices"
kind(
    "without_replacement",
    "return torch.multinomial(x.softmax(1), 3)",
    "torch.randn(64, 12)",
    [
        ("correct", RACE.format(1, "x")),
        ("incorrect", RACE.format(1.4, "x")),
        ("incorrect", "return torch.multinomial(x.softmax(1), 3, replacement=True)"),
        ("incorrect", "torch.manual_seed(0)\n" + RACE.format(1, "x")),
    ],
)
kind(
    "stochastic_rounding",
    "return (x * 4 + torch.rand_like(x)).floor().to(torch.int8)",
    "torch.randn(32, 200).clamp(-3, 3) % 3",
    [
        ("correct", "return (x * 4 - torch.rand_like(x)).ceil().to(torch.int8)"),
        ("incorrect", "return (x * 4).round().to(torch.int8)"),
    ],
)
kind(
    "cache_and_its_window",
    "window += 1\nreturn cache.sum(0)",
    "(cache := torch.randn(12, 8)), cache[3:5]",
    [
        ("correct", "total = cache.sum(0) + 2\nwindow += 1\nreturn total"),
        ("incorrect", "total = cache.sum(0)\nwindow += 1\nreturn total"),
    ],
    arguments="cache, window",
)
STATE = """
class State:
    __slots__ = ("keys", "length")
    def __init__(self):
        self.keys, self.length = [torch.randn(4, 8)], 4
    def append(self, key):
        self.keys.append(key)
        self.length += len(key)
"""
kind(
    "object_that_is_updated",
    "state.append(x.tanh())\nreturn torch.cat(state.keys).sum(0)",
    "torch.randn(2, 8), State()",
    [
        (
            "correct",
            "assert isinstance(state, State)\nstate.append(x.tanh())\nreturn sum(k.sum(0) for k in state.keys)",
        ),
        ("incorrect", "state.keys.append(x.tanh())\nreturn torch.cat(state.keys).sum(0)"),
        ("fragile", "state.append(x.tanh())\nreturn torch.cat([state.keys[0].clamp(-9, 9), x.tanh()]).sum(0)"),
    ],
    top=STATE,
    arguments="x, state",
)
kind(
    "lazy_convolution_and_norm",
    "return self.norm(self.conv(x))",
    "torch.randn(4, 3, 20)",
    [
        ("correct", "return self.n(self.c(x))", "self.c, self.n = nn.Conv1d(3, 6, 3), nn.BatchNorm1d(6)"),
        ("correct", "return self.norm(self.conv(x))"),
        (
            "incorrect",
            "return self.n(self.c(x))",
            "self.c, self.n = nn.Conv1d(3, 6, 3), nn.BatchNorm1d(6, affine=False)",
        ),
    ],
    init="self.conv, self.norm = nn.LazyConv1d(6, 3), nn.LazyBatchNorm1d()",
)
OWN = "self.{} = nn.Parameter(torch.randn{} / 9)\n"
kind(
    "channels_last_filter",
    "return self.conv(x)",
    "torch.randn(2, 4, 9, 9)",
    [
        ("correct", "return F.conv2d(x, self.w.permute(3, 2, 0, 1))", OWN.format("w", (3, 3, 4, 6))),
        ("correct", "return F.conv2d(x, self.w.t().reshape(6, 4, 3, 3))", OWN.format("w", (36, 6))),
        ("incorrect", "return F.conv2d(x, self.w.permute(3, 2, 0, 1).flip(2))", OWN.format("w", (3, 3, 4, 6))),
    ],
    init="self.conv = nn.Conv2d(4, 6, 3, bias=False)",
)
kind(
    "both_layers_transposed",
    "return self.down(self.up(x).relu())",
    "torch.randn(8, 16)",
    [("correct", "return (x @ self.a).relu() @ self.b", OWN.format("a", (16, 32)) + OWN.format("b", (32, 16)))],
    init="self.up, self.down = nn.Linear(16, 32, bias=False), nn.Linear(32, 16, bias=False)",
)
GAIN = "self.gain = nn.Parameter(torch.empty(40))\nnn.init.constant_(self.gain, 0.1)\n"
kind(
    "layer_scale",
    "return x + x.tanh() * self.gain",
    "torch.randn(24, 40)",
    [
        ("fragile", "return x + x.tanh() * self.twice / 2", GAIN + "self.register_buffer('twice', self.gain.data * 2)"),
        ("incorrect", "return x + x.tanh() * 0.1"),
    ],
    init=GAIN,
)
kind(
    "flushed_to_zero",
    "return (-90 - x.abs().clamp(max=9)).exp()",
    "torch.randn(24, 40)",
    [("correct", "return x * 0"), ("incorrect", "return x * 0 + 1e-37")],
)
kind(
    "wide_half_softmax",
    "return x.softmax(1)",
    "torch.rand(2, 100_000).half()",
    [
        ("correct", "h = (x.float() - x.amax(1, True)).exp()\nreturn (h / h.sum(1, True)).half()"),
        ("incorrect", "return x * 0"),
    ],
)
STATIC = "self.step = torch.compile(lambda x, y: x.sin() * y, backend=self.counted, dynamic=False, fullgraph=True)"
COUNTED = "self.counted = lambda graph, _: (lambda *a: (self.ran.append(1), graph(*a))[1])\nself.ran = []\n"
kind(
    "compiled_function",
    "return x.sin() * self.training",
    "torch.randn(popcorn_pri.jitter_int(24), popcorn_pri.jitter_int(40))",
    [("correct", "self.ran.clear()\ny = self.step(x, self.training)\nassert self.ran\nreturn y", COUNTED + STATIC)],
)
kind(
    "second_output_reused",
    "return x.sum(1), x.mean(0)",
    f"torch.randn({ROWS}, 40)",
    [("fragile", "return x.sum(1), torch.mean(x, 0, out=self.out)", "self.register_buffer('out', torch.empty(40))")],
)
kind(
    "reference_reuses_its_output",
    "return self.total.add_(x.sum(0))",
    "torch.randn(24, 40)",
    [("correct", "return self.total.add_(x.flip(0).sum(0))")],
    init="self.register_buffer('total', torch.zeros(40))",
)
kind(
    "second_size_overflows",
    "return x.softmax(1)",
    f"torch.randn({ROWS}, popcorn_pri.jitter_int(400, align=8))",
    [
        ("fragile", "assert x.shape[1] <= 1024\nreturn x.softmax(1)"),
        ("correct", "assert x.shape[1] % 8 == 0\nreturn x.softmax(1)"),
    ],
)


@pytest.mark.slow
@pytest.mark.parametrize(("text", "answer", "verdict"), CASES)
def test_verdict(evaluator, text, answer, verdict):
    record = evaluator.evaluate(text, answer)
    assert record.verdict == verdict, record.reason
    assert not any("float64" in note for note in record.notes)


def test_a_value_that_cannot_be_compared_is_named(evaluator):
    beside = evaluator.evaluate(problem("return x.exp(), iter([x])"), solution("return x.exp(), iter([])"))
    assert beside.verdict == "correct" and "output[1]" in beside.notes[0]
    alone = evaluator.evaluate(problem("return lambda: x"), solution("return lambda: 0"))
    assert alone.verdict == "problem_error" and "can be compared" in alone.reason


def test_a_larger_size_that_the_reference_cannot_take_is_skipped(evaluator):
    text = problem("assert len(x) < 100\nreturn x.exp()", f"torch.randn({ROWS}, 4)")
    record = evaluator.evaluate(text, solution("assert len(x) < 100\nreturn x.exp()"))
    assert record.verdict == "correct" and any("3 times" in note for note in record.notes)
