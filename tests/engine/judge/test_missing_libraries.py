"""A library that the machine lacks is not the solution's fault, but a solution cannot claim that it is."""

import pytest

from harness import Verdict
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
