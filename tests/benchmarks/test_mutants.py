import csv
from dataclasses import replace

import pytest

from benchmarks import mutants
from harness import Verdict
from harness.record import Build, Failure, KernelBenchVerdict
from harness.sources.discover import find_jobs

from made_records import record
from texts import lay_out, problem, solution

TRITON = """
    import triton, triton.language as tl
    @triton.jit
    def kernel(x, out):
        v = tl.load(x + tl.arange(0, 64))
        tl.store(out + tl.arange(0, 64), -v)
        tl.debug_barrier()
"""
NEGATE = solution("out = torch.empty_like(x)\nkernel[(1,)](x, out)\nreturn out", TRITON)
CPP = '''
    from torch.utils.cpp_extension import load_inline
    load_inline("mutated", """
    #define __device__
    void __syncthreads() {}
    __device__ float scaled(float x) { __syncthreads(); return x * 2.0f; }
    __device__ float first(float* x) { return x[0]; }
    extern "C" float call(float* x) { return scaled(first(x)); }
    """, is_python_module=False, no_implicit_headers=True)
'''
CHECKED = replace(record(), kernelbench=KernelBenchVerdict(True, ""), own_kernel="used")


def run(folder, *flags):
    mutants.main([str(folder / "problems"), str(folder / "solutions"), "--results", str(folder / "results"), *flags])
    with open(folder / "results" / "mutants.csv") as file:
        return list(csv.DictReader(file))


@pytest.mark.slow
def test_it_counts_what_each_rule_catches_and_goes_on_from_its_records(tmp_path, monkeypatch, capsys):
    pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    lay_out(tmp_path, problem("return -x", "torch.rand(64)"), negate=NEGATE, wrong=NEGATE.replace("-v", "v"))
    rows = run(tmp_path, "--device", "cpu", "--count", "5")
    assert sorted((row["change"].split()[0], row["outcome"], row["caught_by_kernelbench"]) for row in rows) == [
        ("absolute", "rejected", "False"),
        ("barrier", "survived", "False"),
        ("negation", "rejected", "True"),
        *[("rounded", "rejected", "True")] * 2,
    ]
    first = capsys.readouterr().out
    assert "Flagged: 1 of 2 (50%)" in first
    assert "| all | 4 | 0 | 4 of 5 (80%) | 3 of 5 (60%) |" in " ".join(first.split())
    assert first.endswith("negate.py:10: barrier, barrier dropped\n  - tl.debug_barrier()\n  + pass\n")
    stored = set((tmp_path / "results/records").rglob("*.json"))
    assert run(tmp_path, "--device", "cpu", "--count", "5") == rows
    assert (capsys.readouterr().out, set((tmp_path / "results/records").rglob("*.json"))) == (first, stored)


def test_written_mutants_are_a_folder_of_solutions(tmp_path):
    lay_out(tmp_path, problem("return x"), negate=NEGATE)
    rows = run(tmp_path, "--only", "write", "--count", "3")
    jobs = find_jobs(tmp_path / "problems", tmp_path / "results/mutants")
    assert len(rows) == len({job.solution.text for job in jobs} - {NEGATE}) == 3
    assert {job.problem.name for job in jobs} == {"p"}


@pytest.mark.slow
def test_compiling_alone_tells_which_mutants_build(tmp_path):
    lay_out(tmp_path, problem("raise SystemExit"), on_the_host=solution("return x", CPP))
    outcomes = {row["kind"]: row["outcome"] for row in run(tmp_path, "--only", "compile", "--count", "5")}
    undeclared = dict.fromkeys(("precision", "sign"), "does not compile")  # this C++ lacks CUDA's functions
    assert outcomes == dict.fromkeys(("barrier", "constant", "term"), "compiles") | undeclared


def test_a_folder_without_kernels_is_refused(tmp_path, capsys):
    lay_out(tmp_path, problem("return x"), plain=solution("return x * 1.0"))
    with pytest.raises(SystemExit, match="2"):
        run(tmp_path, "--only", "write")
    assert "nothing to mutate" in capsys.readouterr().err


def test_a_mutant_is_caught_only_by_what_its_original_passes():
    scaled, shifted = (Failure(name, "", "eval", stress=True) for name in ("scaled", "shifted"))
    build = Build("ops", "key", "split", True, False, 1.0, 1.0, ())
    original = replace(CHECKED, verdict=Verdict.FRAGILE, failures=(scaled,), builds=(build,))
    for changed, wanted in [
        ({}, "survived"),
        ({"failures": (scaled, shifted)}, "newly fragile"),
        ({"verdict": Verdict.CRASHED}, "rejected"),
        ({"verdict": Verdict.COMPILE_ERROR}, "does not compile"),
        ({"builds": ()}, "does not compile"),  # and it fell back on PyTorch
        ({"verdict": Verdict.HARNESS_ERROR}, "not judged"),
    ]:
        assert mutants.outcome_of(replace(original, **changed), original) == wanted
    assert mutants.outcome_of(None, original) == "not judged"


@pytest.mark.parametrize(
    ("fields", "is_mutated"),
    [
        ({"verdict": Verdict.FRAGILE}, True),
        ({"verdict": Verdict.INCORRECT}, False),
        ({"kernelbench": KernelBenchVerdict(False, "not allclose")}, False),
        ({"own_kernel": "unused"}, False),
        ({"audit": ("zeros would pass",)}, False),
    ],
)
def test_which_originals_are_mutated(fields, is_mutated):
    assert (not mutants.why_not_mutated(replace(CHECKED, **fields))) == is_mutated
