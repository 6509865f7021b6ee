"""`assert_correct` on functions and modules, as a library's own tests call it."""

import functools
import importlib
import linecache
import subprocess
import sys
import threading
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from harness import UsageError
from harness.engine.pickling.pickler import pickled
from harness.testing import assert_correct

from texts import ROOT, problem, solution

SCALE = 3.0


def matrix():
    return [torch.randn(24, 40)]


def scaled(x):
    return x * SCALE


def fails(words, *arguments, **keywords):
    with pytest.raises(AssertionError, match=words) as failed:
        assert_correct(*arguments, **keywords)
    return str(failed.value)


def test_a_function_is_judged_as_it_is_now_and_not_timed(monkeypatch):
    monkeypatch.setitem(globals(), "SCALE", 2.0)
    record = assert_correct(scaled, lambda x: x + x, matrix)
    assert (record.problem, record.verdict, record.timings, record.audit) == ("scaled", "correct", (), ())
    monkeypatch.setitem(globals(), "SCALE", 4.0)
    fails("^<lambda>: The solution is incorrect", scaled, lambda x: x + x, matrix)


def test_a_closures_tensors_keep_their_values_and_the_truth_is_in_float64():
    weight, norm = torch.randn(40, 8), nn.LayerNorm(40)
    transposed = weight.t().contiguous()
    record = assert_correct(lambda x: norm(x) @ weight, lambda x: F.linear(F.layer_norm(x, (40,)), transposed), matrix)
    assert not any("float" in note for note in record.notes)
    other = torch.randn(40, 8)
    fails("is incorrect", lambda x: x @ weight, lambda x: x @ other, matrix)


def test_each_combination_is_a_workload_and_a_failure_names_its_own():
    def inputs(rows, dtype):
        return {"x": torch.randn(rows, 16, dtype=dtype), "dim": -1}

    def wrong(x, dim):
        return x.softmax(0 if (len(x), x.dtype) == (9, torch.float32) else dim)

    over = {"rows": [1, 9], "dtype": (torch.float32, torch.bfloat16)}
    fails("workload rows=9, dtype=float32", lambda x, dim: x.softmax(dim), wrong, inputs, over)


def test_one_process_goes_through_the_workloads_as_the_callers_would():
    scratch = []

    def sized_once(x):
        scratch.append(scratch[0] if scratch else len(x))
        return torch.cat([x[: scratch[0]] * 2, x[scratch[0] :]])

    fails("workload rows=8", lambda x: x * 2, sized_once, lambda rows: torch.randn(rows, 4), {"rows": [4, 8]})


def packed(x):
    """What a kernel reads that takes a pointer and no strides."""
    return x.as_strided(x.shape, torch.empty(x.shape).stride())


def refusing(x, y):
    if not (x.is_contiguous() and y.is_contiguous()):
        raise ValueError("needs contiguous inputs")
    return packed(x) + packed(y)


def checks_only_the_first(x, y):
    assert x.is_contiguous()
    return x + packed(y)


def assumes_packed_rows(x, y):
    return x + (packed(y) if y.stride(-1) == 1 else y)


def test_strided_inputs_may_be_refused():
    record = assert_correct(torch.add, refusing, lambda: matrix() + matrix())
    assert "It refuses some strided inputs by raising, as it may." in record.notes


@pytest.mark.parametrize(
    ("wrong", "trial"), [(checks_only_the_first, "transposed"), (assumes_packed_rows, "as a slice of wider rows")]
)
def test_strided_inputs_may_not_be_misread(wrong, trial):
    fails(rf"(?s)is fragile.*input\[1\] {trial}", torch.add, wrong, lambda: matrix() + matrix())


def square(backward):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, grad):
            return backward(*ctx.saved_tensors) * grad

    return Square


def test_an_autograd_function_is_checked_with_its_backward():
    assert assert_correct(torch.square, square(lambda x: 2 * x), matrix, backward=True).gradients == "correct"
    fails("gradient of input", torch.square, square(lambda x: x).apply, matrix, backward=True)
    fails("transposed .backward mode", torch.square, square(lambda x: 2 * packed(x)), matrix, backward=True)


def test_an_out_argument_is_compared_and_is_no_audit_finding():
    def inputs():
        return {"input": torch.randn(24, 40), "out": torch.randn(24, 40)}

    assert assert_correct(torch.neg, lambda input, out: out.copy_(-input), inputs).audit == ()
    fails(r"input\['out'\]", torch.neg, lambda input, out: -input, inputs)


def test_inputs_that_never_change_are_warned_of():
    fixed = torch.randn(24, 40)
    with pytest.warns(UserWarning, match="proves little: a stale output would pass"):
        assert_correct(torch.sin, functools.partial(torch.sin), lambda: [fixed])


class Norm(nn.Module):
    def __init__(self, uses_gain):
        super().__init__()
        self.gain, self.uses_gain = nn.Parameter(torch.ones(40)), uses_gain

    def forward(self, x):
        return F.rms_norm(x, (40,), self.gain if self.uses_gain else None, 1e-5)


def test_a_module_gets_the_references_weights_which_are_moved_off_their_defaults():
    assert_correct(nn.RMSNorm(40, 1e-5), Norm(uses_gain=True), matrix)
    fails("is incorrect", nn.RMSNorm(40, 1e-5), Norm(uses_gain=False), matrix)


def test_a_module_that_was_folded_from_the_reference_keeps_its_weights():
    pair = nn.Sequential(nn.Linear(40, 8), nn.BatchNorm1d(8)).eval()
    assert_correct(pair, nn.utils.fuse_linear_bn_eval(*pair), matrix)
    fails("is incorrect", pair, nn.Linear(40, 8), matrix)


@dataclass
class Batch:
    values: torch.Tensor


def test_an_argument_keeps_its_class():
    assert_correct(lambda b: -b.values, lambda b: -b.values * isinstance(b, Batch), lambda: [Batch(*matrix())])


def test_a_file_may_stand_on_either_side(tmp_path):
    (tmp_path / "p.py").write_text(problem("return x * 3"))
    (tmp_path / "s.py").write_text(solution("return x * 3"))
    assert assert_correct(tmp_path / "p.py", scaled, check_only=True).solution == "scaled"
    assert assert_correct(scaled, tmp_path / "s.py", matrix).solution == "s"


LIBRARY = """
import threading, torch
_lock = threading.Lock()
def double(x):
    with _lock:
        return x * 2 if len(x) > 1 else x.missing
torch.library.define("shelf::double", "(Tensor x) -> Tensor")
torch.library.impl("shelf::double", "default", double)
"""


def test_the_callers_import_path_holds(tmp_path, monkeypatch):
    (tmp_path / "src").mkdir()
    (tmp_path / "src" / "my_kernels.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(tmp_path / "src")
    library = importlib.import_module("my_kernels")
    assert_correct(lambda x: x + x, lambda x: torch.ops.shelf.double(x), matrix)
    fails(r"my_kernels.py:6: AttributeError.*\n  6 \|", lambda x: x + x, library.double, lambda: torch.randn(1, 40))


CELL = """
import torch, triton, triton.language as tl

FACTOR = tl.constexpr({factor})

@triton.jit
def times(x):
    return x * FACTOR

@triton.autotune([triton.Config(dict(BLOCK=64))], key=["size"])
@triton.heuristics(dict(EVEN=lambda given: given["size"] % 64 == 0))
@triton.jit
def kernel(x, out, size, BLOCK: tl.constexpr, EVEN: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, times(tl.load(x + at, at < size)), at < size)

def launch(x):
    out = torch.empty_like(x := x.contiguous())
    kernel[(triton.cdiv(x.numel(), 64),)](x, out, x.numel())
    return out
"""


def cell(text, monkeypatch):
    """Run as a notebook runs it: under `__main__`, with its text in no file."""
    monkeypatch.setitem(linecache.cache, "<cell>", (len(text), None, text.splitlines(keepends=True), "<cell>"))
    exec(compile(text, "<cell>", "exec"), names := {"__name__": "__main__"})
    return names


def test_a_notebooks_triton_kernel(monkeypatch, evaluator):
    pytest.importorskip("triton")
    settings = {"triton_interpret": evaluator.card.device == "cpu"}
    assert_correct(scaled, cell(CELL.format(factor=3), monkeypatch)["launch"], lambda: torch.randn(70), **settings)
    fails("is incorrect", scaled, launch := cell(CELL.format(factor=2), monkeypatch)["launch"], matrix, **settings)
    broken = cell(CELL.format(factor=3).replace("tl.arange", "tl.a_range"), monkeypatch)["launch"]
    fails("a_range", scaled, broken, matrix, **settings)
    if evaluator.card.device == "cpu":
        with pytest.raises(pytest.skip.Exception, match="launch is needs_gpu"):
            assert_correct(scaled, launch, matrix)


def test_a_notebooks_triton_kernel_arrives_with_its_text(monkeypatch):
    """Triton's interpreter runs without it, and its compiler does not."""
    pytest.importorskip("triton")
    sent = pickled(cell(CELL.format(factor=3), monkeypatch)["kernel"], lambda module: False)
    del linecache.cache["<cell>"]
    kernel = sent.load().fn.fn
    assert kernel.src.startswith("def kernel(") and kernel.fn.__globals__["times"].src.endswith("return x * FACTOR\n")


def test_an_error_is_shown_at_its_line_in_the_test_file():
    fails(r"test_callables.py:\d+: AttributeError.*\n +\d+ \| fails", scaled, lambda x: x.missing, matrix)


@torch.library.custom_op("harness_tests::triple", mutates_args=())
def triple(x: torch.Tensor) -> torch.Tensor:
    return x * 3


triple.register_autograd(lambda ctx, grad: triple(grad))


@pytest.mark.parametrize(
    "operator",
    [
        lambda x: torch.ops.harness_tests.triple(x),
        pytest.param(torch.ops.harness_tests.triple.default, marks=pytest.mark.slow),
    ],
)
def test_a_custom_operator_is_registered_again(operator):
    assert assert_correct(scaled, operator, matrix, backward=True).gradients == "correct"


SCRIPT = """
import torch
from torch.utils.cpp_extension import load_inline
from harness.testing import assert_correct

print("ran")
text = '#include <pybind11/pybind11.h>\\nPYBIND11_MODULE(built, m) { m.def("two", [] { return 2; }); }'
built = load_inline("built", text, build_directory=".", no_implicit_headers=True)
two = built.two
for solution in (lambda x: x * two(), lambda x: x * built.two(), torch.compile(lambda x: x + x, backend="aot_eager")):
    print(assert_correct(lambda x: x * 2, solution, lambda: [torch.randn(8, 8)]).verdict)
"""


@pytest.mark.slow
def test_a_script_is_not_run_again_and_its_extension_and_compiled_function_travel(tmp_path, monkeypatch):
    (tmp_path / "script.py").write_text(SCRIPT)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("PATH", sys.prefix + "/bin", prepend=":")
    printed = subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path, text=True)
    assert printed.split() == ["ran", "correct", "correct", "correct"]


def test_the_first_example_of_the_docs(monkeypatch):
    cell((ROOT / "docs" / "python.md").read_text().split("```python")[1].split("```")[0], monkeypatch)["test_softmax"]()


def holding(lock):
    return lambda x: lock and x


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((scaled, scaled), "`inputs` must be a function"),
        ((scaled, scaled, matrix()), "`inputs` must be a function"),
        ((scaled, 3, matrix), "The solution is a int"),
        ((nn.ReLU, scaled, matrix), "the class ReLU. Give an instance"),
        ((scaled, scaled, matrix, {"rows": [1]}), "each key of `over` as a keyword.*rows"),
        ((scaled, scaled, lambda rows: [], {"rows": 4}), r"over\['rows'\] is 4"),
        ((scaled, scaled, lambda rows: [], [4]), "must give values by name"),
        ((__file__, scaled, matrix), "has its own get_inputs"),
        ((scaled, holding(threading.Lock()), matrix), "solution cannot be sent.*lock"),
    ],
)
def test_a_wrong_call_says_what_to_give(arguments, message):
    with pytest.raises(UsageError, match=message):
        assert_correct(*arguments)
