import ast
from collections import Counter

import pytest

from benchmarks.mutations import KINDS, changes_in, choose

from texts import ROOT

SUM = """
    __shared__ float part[32];
    float sum = 0.0f;
    for (int i = 0; i < n; ++i) sum += x[i + 1] * 2.0f;
    part[threadIdx.x] = sum;
    __syncthreads();
    out[0] = part[1] - sum;
"""


def cuda(body, prefix="", quotes='"""', braces=("{", "}")):
    head = "__global__ void __launch_bounds__(256) k(const float* __restrict__ x, float* out, int n)"
    return f"SOURCE = {prefix}{quotes}{head} {braces[0]}{body}{braces[1]}{quotes}\nbuild(SOURCE, 'k')\n"


def triton(*lines):
    return (
        "@triton.jit\ndef k(x, out, n):\n" + "".join(f"    {line}\n" for line in lines) + "k[(1,)](x, out, n + 1.0)\n"
    )


def mutated_lines(text):
    return {(change.kind, change.before_and_after(text)[1]) for change in changes_in(text)}


@pytest.mark.parametrize(
    ("line", "wanted"),
    [
        (
            "for (int i = 0; i < n; ++i) {}",
            {
                ("bound", "for (int i = 1; i < n; ++i) {}"),
                ("bound", "for (int i = 0; i + 1 < n; ++i) {}"),
                ("bound", "for (int i = 0; i <= n; ++i) {}"),
            },
        ),
        (
            "for (int t = 0; t < n; t += TILE) {}",
            {
                ("bound", "for (int t = 1; t < n; t += TILE) {}"),
                ("bound", "for (int t = 0; t + TILE < n; t += TILE) {}"),
                ("bound", "for (int t = 0; t <= n; t += TILE) {}"),
            },
        ),
        (
            "for (int s = n >> 1; s > 0; s >>= 1) {}",  # with >= it would never end
            {
                ("bound", "for (int s = (n >> 1) + 1; s > 0; s >>= 1) {}"),
                ("bound", "for (int s = n >> 1; s > 1; s >>= 1) {}"),
            },
        ),
        (
            "if (i >= n || (j >= 0 && x[i] < 3)) return;",
            {
                ("bound", "if (i + 1 >= n || (j >= 0 && x[i] < 3)) return;"),
                ("bound", "if (i >= n || (j > 0 && x[i] < 3)) return;"),
            },
        ),
        (
            "float v = a - b * f(c, d) + 1e-5f;",
            {
                ("sign", "float v = a + b * f(c, d) + 1e-5f;"),
                ("sign", "float v = a - b * f(c, d) - 1e-5f;"),
                ("term", "float v = a + 1e-5f;"),
                ("term", "float v = a - b + 1e-5f;"),
                ("term", "float v = a - b * f(c, d);"),
            },
        ),
        (
            "float v = fmaxf(-a, 0.5f);",
            {
                ("sign", "float v = fminf(-a, 0.5f);"),
                ("sign", "float v = fmaxf(a, 0.5f);"),
                ("term", "float v = (-a);"),
                ("constant", "float v = fmaxf(-a, 0.55f);"),
            },
        ),
        (
            "out[i + 1] += v;",
            {
                ("sign", "out[i + 1] -= v;"),
                ("sign", "out[i + 1] += fabsf(v);"),
                ("term", "out[i + 1] = v;"),
                ("term", "out[i + 1] += 0;"),
                ("precision", "out[i + 1] += __uint_as_float((__float_as_uint(v) + 0x1000u) & 0xffffe000u);"),
                ("precision", "out[i + 1] += __uint_as_float((__float_as_uint(v) + 0x8000u) & 0xffff0000u);"),
            },
        ),
        ("float m = -INFINITY;", {("constant", "float m = 0.0f;")}),
        ("float sum = 0.f;", {("constant", "float sum = 1.0f;")}),
        ("if (n) __syncthreads();", {("barrier", "if (n) ;")}),
        ("const float* row = x + n * 2; int j = n - 1; if (static_cast<int>(j) == 1 << n) {}", set()),
    ],
)
def test_the_changes_of_a_line_of_cuda(line, wanted):
    assert mutated_lines(cuda(f"\n{line}\n")) == wanted


def test_the_changes_of_a_triton_kernel():
    text = triton("at = n + tl.arange(0, 8)  # 1.0 + é", "v = tl.load(x + at, at < n)", "tl.store(out + at, v + 2.0)")
    assert mutated_lines(text) == {
        ("bound", "v = tl.load(x + at, at + 1 < n)"),
        ("sign", "v = tl.abs(tl.load(x + at, at < n))"),
        ("sign", "tl.store(out + at, v - 2.0)"),
        ("term", "tl.store(out + at, v)"),
        ("constant", "tl.store(out + at, v + 2.2)"),
        *(("precision", f"v = (tl.load(x + at, at < n)).to(tl.{t}).to(tl.float32)") for t in ("float16", "bfloat16")),
        *(("precision", f"tl.store(out + at, (v + 2.0).to(tl.{t}).to(tl.float32))") for t in ("float16", "bfloat16")),
    }


def test_mutants_of_a_tuned_triton_solution_parse():
    text = (ROOT / "solutions/bn_relu_dilated_conv1d/fused_triton.py").read_text()
    changes = [change for _, change in choose({"": text}, 50, seed=0)]
    assert {change.kind for change in changes} == set(KINDS) - {"barrier"}
    for change in changes:
        ast.parse(change.applied_to(text))


def test_only_live_kernel_code_is_changed():
    text = r'''
"""__global__ void k(float* x) { x[0] = 1.0f; }"""
# __global__ void k(float* x) { x[0] = 1.0f; }
DRAFT = "__global__ void k(float* x) { x[0] = 1.0f; }"
SOURCE = """
#define SET float y = 1.0f;
__global__ void never_launched(float* x) { x[0] = 1.0f; }
__global__ void k(float* x);
__global__ void k(float* x) {
    // é: x[0] = 1.0f;
    /* __syncthreads(); */ printf(\"x[0] = 1.0f; }\\n\"); x[0] = 3.0f;
}
void launch(float* x, int n) { for (int i = 0; i < n; ++i) { x[i] = 1.0f; k<<<1, 1>>>(x); } }
"""
build(SOURCE, scale=1.0 + 2.0)
'''
    (change,) = changes_in(text)
    assert change.applied_to(text) == text.replace("3.0f", "3.3f")
    assert change.line_in(text) == 11


@pytest.mark.parametrize(
    "text",
    [
        cuda(SUM, "r"),
        cuda(SUM.replace("32", "{size + 1.0}"), "f", braces=("{{", "}}")),
        cuda(f" // note{SUM}".replace("\n", "\\n"), quotes='"'),
        cuda(SUM.replace("\n", '\\n"  # a "comment"\n"'), quotes='"')
        .replace("= ", "= (", 1)
        .replace("\nbuild", ")\nf"),
        "é = 'é'; " + cuda(SUM),
    ],
)
def test_any_form_of_string_gives_the_same_changes(text):
    def edits(text):
        return [(text[change.start : change.end], change.replacement) for change in changes_in(text)]

    assert edits(text) == edits(cuda(SUM)) != []


@pytest.mark.parametrize("text", ["def (", "f('__global__ void k(float* x) { x[0] = 1.0f;' + rest, 'k')", ""])
def test_text_without_a_whole_kernel_has_no_changes(text):
    assert changes_in(text) == []


def test_the_choice_is_seeded_and_spread_over_kinds_and_solutions():
    texts = {"a": cuda(SUM), "b": cuda(SUM), "long": cuda(SUM * 9), "no kernel": "x = 1.0"}
    chosen = choose(texts, 18, seed=1)
    assert chosen == choose(texts, 18, seed=1) != choose(texts, 18, seed=2)
    assert Counter(change.kind for _, change in chosen) == dict.fromkeys(KINDS, 3)
    assert all(5 <= count <= 7 for count in Counter(name for name, _ in chosen).values())
    everything = choose(texts, 10_000, seed=1)
    assert len(set(everything)) == len(everything) == sum(len(changes_in(text)) for text in texts.values())
