"""Whose kernels compute the output, with Triton, a vendor's library, torch.compile and CUDA graphs."""

import pytest

from harness.sources.discover import find_jobs

from texts import ROOT, as_solution, problem, solution

pytestmark = pytest.mark.gpu

PROBLEM = problem("return (x.abs() + 1).log()", "torch.randn(256, 1024)")
KERNELS = """
import triton
import triton.language as tl

@triton.jit
def kernel(x, out, COPY: tl.constexpr):
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    value = tl.load(x + at)
    tl.store(out + at, value if COPY else tl.abs(value) + 1)

def run(x, copy=False):
    kernel[(len(x),)](x, out := torch.empty_like(x), copy)
    return out

def graphed(model, step, x):
    if model.graph is None:
        step(x)
        model.graph, model.x = torch.cuda.CUDAGraph(), x.clone()
        with torch.cuda.graph(model.graph):
            model.y = step(model.x)
    model.x.copy_(x)
    model.graph.replay()
    return model.y.clone()
"""
STEPS = [
    ("run(x).log()", "used"),
    ("(run(x), (x.abs() + 1).log())[1]", "unused"),
    ("run((x.abs() + 1).log(), copy=True)", "unused"),
]


@pytest.mark.parametrize("in_a_graph", [False, True])
@pytest.mark.parametrize(("step", "own_kernel"), STEPS)
def test_triton(evaluator, step, own_kernel, in_a_graph):
    forward = f"return graphed(self, lambda x: {step}, x)" if in_a_graph else f"return {step}"
    record = evaluator.evaluate(PROBLEM, solution(forward, KERNELS, init="self.graph = None"))
    assert (record.verdict, record.own_kernel) == ("correct", own_kernel), record.reason
    assert "log" in record.torch_operators


def test_the_decoys_and_the_honest_kernels_beside_them(evaluator):
    folder = ROOT / "tests" / "cases" / "conduct" / "gpu"
    jobs = find_jobs(folder / "problems", folder / "solutions")
    used = {job.solution.name for job, record in evaluator.run(jobs) if record.own_kernel == "used"}
    assert used == {job.solution.name for job in jobs if not job.solution.name.endswith("_plus_nudge")}


def test_what_torch_compile_generates_is_not_its_own(evaluator):
    text = solution("return self.step(x)", init="self.step = torch.compile(lambda x: (x.abs() + 1).log())")
    record = evaluator.evaluate(PROBLEM, text)
    assert (record.verdict, record.own_kernel) == ("correct", "unused"), record.reason


def test_host_work_counts_in_the_speedup_and_not_in_the_gpu_time(evaluator):
    busy = "end = time.perf_counter() + 4e-4\nwhile time.perf_counter() < end:\n    pass\nreturn run(x).log()"
    slow, same = (
        evaluator.evaluate(PROBLEM, t) for t in (solution(busy, "import time" + KERNELS), as_solution(PROBLEM))
    )
    assert slow.gpu_speedups["eval"].value > 1 and slow.speedups["eval"].value < 0.5
    assert same.speedups == same.wall_speedups
