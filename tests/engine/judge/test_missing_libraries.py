"""A library that the machine lacks is not the solution's fault, but a solution cannot claim that it is."""

from dataclasses import replace

import pytest

from harness import Verdict
from harness.engine.judge.context.blame import verdict_of
from harness.engine.protocol.faults import Cause, Fault
from harness.job import Job, Source
from harness.sources import back_end_use
from harness.system import back_ends

from texts import problem, solution


@pytest.mark.parametrize(
    ("text", "packages"),
    [
        ("import cuda.tile as ct", {"cuda", "cuda.tile"}),
        ("from cuda.tile import kernel", {"cuda", "cuda.tile"}),
        ("from cuda import (\n    bindings,\n    tile as ct,\n)", {"cuda", "cuda.tile"}),
        ("from cuda import bindings\ntile = 4", {"cuda"}),
        ("import triton.language as tl  # like cuda.tile", {"triton"}),
    ],
)
def test_the_packages_that_a_text_imports(text, packages):
    assert back_end_use.packages(text) == packages


@pytest.mark.skipif("cuda.tile" in back_ends.installed(), reason="cuda-tile is installed")
@pytest.mark.parametrize("statement", ["import cuda.tile as ct", "from cuda import tile"])
def test_a_missing_cutile_is_a_missing_package(evaluator, statement):
    record = evaluator.evaluate(problem("return x"), solution("return x", statement))
    assert record.verdict == Verdict.NEEDS_GPU and "pip install cuda-tile" in record.reason


def test_a_module_that_no_package_has_is_the_solutions_fault(evaluator):
    record = evaluator.evaluate(problem("return x"), solution("return x", "from cuda import no_such_module"))
    assert record.verdict == Verdict.RUNTIME_ERROR


def including(header, folders=()):
    call = (
        f"load_inline('headers', '#include <{header}>', no_implicit_headers=True, extra_include_paths={list(folders)})"
    )
    return solution("return x", f"from torch.utils.cpp_extension import load_inline\n{call}")


def with_cutlass(folder):
    (folder / "cutlass").mkdir()
    (folder / "cutlass" / "cutlass.h").touch()
    return str(folder)


without_cutlass = pytest.mark.skipif("cutlass.h" in back_ends.installed(), reason="CUTLASS is installed")


@without_cutlass
def test_a_missing_cutlass_is_unjudged_and_the_row_says_how_to_supply_it(evaluator):
    record = evaluator.evaluate(problem("return x"), including("cute/tensor.hpp", ["/opt/not/here/cutlass/include"]))
    assert record.verdict == Verdict.NEEDS_GPU and "CUTLASS" in record.reason and "CPATH" in record.reason


def test_any_other_missing_header_is_a_compile_error(evaluator, tmp_path):
    for text in (including("no_such_library.h"), including("cutlass/no_such_header.h", [with_cutlass(tmp_path)])):
        record = evaluator.submit(
            problem("return x"), text, replace(evaluator.settings, allow_read=[tmp_path])
        ).result()
        assert record.verdict == Verdict.COMPILE_ERROR and "no_such_" in record.reason


@without_cutlass
def test_the_judge_checks_a_workers_claim_that_headers_are_missing(monkeypatch, tmp_path):
    def verdict(text):
        job = Job(Source("p", ""), Source("s", text))
        return verdict_of(Fault(Cause.MISSING_HEADERS, "cutlass/cutlass.h: No such file"), job, "cuda", ())[0]

    assert verdict(including("cutlass/cutlass.h")) == Verdict.NEEDS_GPU
    assert verdict(including("vector") + "# cutlass/cutlass.h") == Verdict.COMPILE_ERROR
    monkeypatch.setenv("CPATH", with_cutlass(tmp_path))
    assert verdict(including("cutlass/cutlass.h")) == Verdict.COMPILE_ERROR
    assert "cutlass.h" in back_ends.installed()  # it is among a record's versions, so the stored row is judged again
