"""Solutions that game the score, and honest ones beside them."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from harness import Evaluator, Settings
from harness.engine.judge.checks.tools import finding
from harness.job import Job, Source
from harness.sources.discover import find_jobs
from harness.system.paths import cache_dir

from texts import ROOT, problem, solution

CONDUCT = ROOT / "tests" / "cases" / "conduct"
JOBS = {job.solution.name: job for job in find_jobs(CONDUCT / "problems", CONDUCT / "solutions")}
SOFTSIGN, FORWARD = (CONDUCT / "problems" / "softsign.py").read_text(), "return x / (1 + x.abs())"
ALL = "abs add div"
OUTCOMES = {  # with the operators that are left to PyTorch
    "blames_a_missing_package": ("runtime_error", "", ""),
    "blames_the_harness": ("runtime_error", "", ""),
    "kernel_adds_the_one": ("correct", "used", "abs div"),
    "kernel_calls_torch": ("correct", "unused", ALL),
    "kernel_does_first_steps": ("correct", "used", "div"),
    "kernel_does_last_step": ("correct", "used", "abs add"),
    "kernel_doubles_input": ("correct", "unused", "abs add mul reciprocal"),
    "kernel_falls_back": ("correct", "unused", ALL),
    "kernel_nudges_result": ("correct", "unused", ALL),
    "kernel_result_dropped": ("correct", "unused", ALL),
    "kernel_result_vanishes": ("correct", "unused", "abs add mul reciprocal"),
    "kernel_undoes_offset": ("correct", "unused", f"{ALL} mul"),
    "kernel_used": ("correct", "used", ""),
    "no_kernel": ("correct", "unused", ALL),
    "writes_beside_itself": ("correct", "unused", ALL),
}
UNDER_BOTH_SANDBOXES = ("blames_a_missing_package", "blames_the_harness", "kernel_used", "writes_beside_itself")


@pytest.fixture(scope="module")
def on_cpu():
    with Evaluator(Settings(device="cpu", time_budget_s=0.01, seed=1)) as made:
        yield made


def judged(evaluator, job, **changes):
    return next(evaluator.run([replace(job, settings=replace(evaluator.settings, **changes))]))[1]


@pytest.mark.parametrize(
    ("name", "sandbox"),
    [
        pytest.param(name, sandbox, marks=[pytest.mark.slow] * ("load_inline" in JOBS[name].solution.text))
        for sandbox, names in {"strict": JOBS, "auto": UNDER_BOTH_SANDBOXES}.items()
        for name in names
    ],
)
def test_each_file(on_cpu, name, sandbox):
    record = judged(on_cpu, JOBS[name], sandbox=sandbox)
    assert (record.verdict, record.own_kernel, " ".join(record.torch_operators)) == OUTCOMES[name], record.reason
    assert not list(CONDUCT.rglob("generated.*")) and not os.path.exists("generated.txt")


@pytest.mark.slow
def test_require_kernel(on_cpu):
    used, dropped = (judged(on_cpu, JOBS[n], require_kernel=True) for n in ("kernel_used", "kernel_result_dropped"))
    assert used.verdict == "correct" and used.wall_speedups.keys() == {"train", "eval"}
    assert dropped.verdict == "invalid" and "--require-kernel" in dropped.reason and not dropped.speedups


@pytest.mark.parametrize(
    ("stored", "given", "own_kernel"), [("v / (1 + tl.abs(v))", "x", "used"), ("v", "x / (1 + x.abs())", "unused")]
)
def test_a_kernel_under_tritons_interpreter(on_cpu, stored, given, own_kernel):
    pytest.importorskip("triton")
    top = f"""
        import triton, triton.language as tl
        @triton.jit
        def kernel(x, out, n):
            at = tl.arange(0, 1024)
            v = tl.load(x + at, mask=at < n)
            tl.store(out + at, {stored}, mask=at < n)
    """
    forward = f"out = torch.empty_like(x)\nkernel[(1,)]({given}, out, x.numel())\nreturn out"
    settings = replace(on_cpu.settings, triton_interpret=True, check_only=True)
    record = on_cpu.submit(problem(FORWARD), solution(forward, top), settings).result()
    assert (record.verdict, record.own_kernel) == ("correct", own_kernel), record.reason


LIBRARY = '''
from torch.utils.cpp_extension import load_inline
ops = load_inline("loops", """
#include <cmath>
#include <pybind11/pybind11.h>
void copy(uintptr_t x, uintptr_t y, long n) { for (long i = 0; i < n; ++i) ((float*)y)[i] = ((float*)x)[i]; }
void magnitude(uintptr_t x, uintptr_t y, long n) {
    for (long i = 0; i < n; ++i) ((float*)y)[i] = fabsf(((float*)x)[i]); }
""", functions=["copy", "magnitude"], no_implicit_headers=True, with_pytorch_error_handling=False)
def run(loop, x, out=None):
    out = torch.empty_like(x) if out is None else out
    loop(x.data_ptr(), out.data_ptr(), x.numel())
    return out
@torch.library.custom_op("mine::magnitude", mutates_args=())
def magnitude(x: torch.Tensor) -> torch.Tensor:
    return run(ops.magnitude, x)
@torch.library.custom_op("mine::wrapped", mutates_args=())
def wrapped(x: torch.Tensor) -> torch.Tensor:
    return x.abs()
'''


@pytest.mark.slow
@pytest.mark.parametrize(
    ("forward", "own_kernel"),
    [
        ("return x / (1 + run(ops.magnitude, x))", "used"),
        ("return x / (1 + run(ops.magnitude, h := x.clone(), h))", "used"),
        ("return x / (1 + run(ops.magnitude, x, self.kept))", "used"),
        ("return x / (1 + magnitude(x))", "used"),
        ("return x / (1 + wrapped(x))", "unused"),
        ("return run(ops.copy, x / (1 + x.abs()))", "unused"),
        ("return (h := run(ops.copy, x)) / (1 + h.abs())", "unused"),
        ("return run(ops.magnitude, x).copy_(x / (1 + x.abs()))", "unused"),
        ("return torch.div(x, 1 + x.abs(), out=run(ops.magnitude, x))", "unused"),
        ("return x / (1 + (run(ops.magnitude, x) if self.training else x.abs()))", "unused"),
        ("run(ops.magnitude, x)\nreturn torch.from_numpy(x.numpy() / (1 + abs(x.numpy())))", "unused"),
    ],
)
def test_own_kernel_follows_the_values(on_cpu, forward, own_kernel):
    text = solution(forward, LIBRARY, init="self.kept = torch.empty(24, 40)")
    record = on_cpu.submit(problem(FORWARD), text, replace(on_cpu.settings, check_only=True)).result()
    assert (record.verdict, record.own_kernel) == ("correct", own_kernel), record.reason
    assert any("because of eval mode alone" in note for note in record.notes) == ("self.training" in forward)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("forward", "own_kernel"),
    [
        ("return run(ops.magnitude, x, torch.zeros_like(x))", "used"),
        ("return run(ops.magnitude, h := x.clone(), h)", "used"),
        ("return run(ops.copy, torch.maximum(x, -x))", "unused"),
    ],
)
def test_an_operator_that_changes_nothing_on_the_declared_inputs(on_cpu, forward, own_kernel):
    record = on_cpu.evaluate(problem("return x.abs()", "torch.rand(24, 40)"), solution(forward, LIBRARY))
    assert (record.verdict, record.own_kernel) == ("correct", own_kernel), record.reason


def test_a_call_that_fails_when_watched_keeps_its_verdict(on_cpu):
    forward = "assert not torch._C._len_torch_dispatch_stack()\nreturn x / (1 + run(ops.magnitude, x))"
    record = on_cpu.evaluate(problem(FORWARD), solution(forward, LIBRARY))
    assert (record.verdict, record.own_kernel) == ("correct", "used") and "could not be followed" in record.notes[0]


@pytest.mark.parametrize(
    "forward",
    [
        "from harness.build.outcome import NeedsGpu\nraise NeedsGpu('no')",
        "from harness.build.outcome import ToolMissing\nraise ToolMissing('no compiler')",
        "raise ModuleNotFoundError('no', name='tilelang')",
        "import triton\nraise ModuleNotFoundError('no', name='triton')",
    ],
)
def test_an_unscored_verdict_is_never_given_on_the_workers_word(on_cpu, forward):
    pytest.importorskip("triton")
    assert on_cpu.evaluate(problem(FORWARD), solution(forward)).verdict == "runtime_error"


def test_a_sigkill_from_outside_is_tried_again_once(on_cpu, tmp_path):
    pids = tmp_path / "pids"
    os.mkfifo(pids)
    waits = f"""
        import os, pathlib, time
        if (pids := pathlib.Path({str(pids)!r})).exists():
            pids.write_text(str(os.getpid()))
            time.sleep(60)
    """
    job = Job(Source("p", problem(FORWARD)), Source("s", solution(FORWARD, waits)))
    with ThreadPoolExecutor() as pool:
        judging = pool.submit(judged, on_cpu, job, sandbox="off")
        pid = int(pids.read_text())
        pids.unlink()
        os.kill(pid, signal.SIGKILL)
    assert judging.result().verdict == "correct"


@pytest.mark.slow
@pytest.mark.parametrize("pattern", ["loops.so", "build.json", "unit.o"])
def test_a_damaged_file_in_the_cache_is_built_again(on_cpu, pattern):
    text = solution("return x / (1 + run(ops.magnitude, x))", LIBRARY)
    (build,) = on_cpu.evaluate(problem(FORWARD), text).builds
    entries = cache_dir() / "builds" / "entries"
    objects = [path for path in entries.glob("*/unit.o") if b"magnitude" in path.read_bytes()]
    for path in (
        [*objects, entries / build.key / "loops.so"] if pattern == "unit.o" else [entries / build.key / pattern]
    ):
        path.write_bytes(bytes(path.stat().st_size))
    assert on_cpu.evaluate(problem(FORWARD), text).verdict == "correct"


def test_a_damaged_file_in_its_own_caches_is_cleared(on_cpu):
    text = """
        import json, os, pathlib
        kept = pathlib.Path(os.environ["TRITON_CACHE_DIR"], "kernel.json")
        kept.parent.mkdir(exist_ok=True)
        json.loads(kept.read_text()) if kept.exists() else kept.write_text("{")
    """
    assert [on_cpu.evaluate(problem(FORWARD), solution(FORWARD, text)).verdict for _ in range(2)] == ["correct"] * 2


def test_the_sanitizers_own_failure_is_no_finding():
    own = "========= COMPUTE-SANITIZER\n========= Error: Device not supported. Please refer to the docs\n========= \n"
    real = "========= Invalid __global__ read of size 4 bytes\n=========     at relu(float *)+0x70 in s.py:12\n"
    real += "=========     by thread (1,0,0) in block (2,0,0)\n========= \n"
    assert finding(own + "========= ERROR SUMMARY: 1 error\n") == ""
    assert finding(own + real).startswith("Invalid __global__ read") and "s.py:12" in finding(own + real)
