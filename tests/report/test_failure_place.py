import pytest

from harness import Verdict
from harness.report.failure_place import failing_line, first_error

from made_records import record
from texts import problem, solution

TRACEBACK = """Traceback (most recent call last):
  File "/work/mine.py", line 7, in forward
    raise_error: int = helper(x)
  File "/work/mine.py", line 4, in helper
    return other(x)
  File "/lib/not_mine.py", line 2, in other
    raise Odd("first")
other.Odd: first

During handling of the above exception, another exception occurred:

ValueError: second"""


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        ("$ nvcc -Werror error: a.cu\na.cu(3): warning #1-D: error: no\n  error: quoted\na.cu(5): error: yes", [3]),
        ("In file included from a.cpp:1:\nb.h:2:1: fatal error: c.h: missing\n  2 | #include\nstopped", [1, 2]),
        ("ptxas fatal   : Ptx assembly aborted", [0]),
        ("ld: a.o: in function `f':\na.cpp:(.text+0x5): undefined reference to `g'", [1]),
        (TRACEBACK, [7]),
        ('  File "a.py", line 1\nPTXASError: PTXAS error: Internal\nstderr:\nptxas line 5; it failed\n\n', [1, 2, 3]),
        ("max error 0.5\nall is well", []),
        ("", []),
    ],
)
def test_the_first_error(log, expected):
    assert list(first_error(log)) == expected


@pytest.mark.parametrize(
    ("fields", "line"),
    [
        ({"reason": "trial 1: mine.py:5: RuntimeError", "log": TRACEBACK}, 5),
        ({"reason": "It crashed.", "log": TRACEBACK}, 4),
        ({"reason": "not_mine.py:2: error: in another file"}, 0),
        ({"reason": "mine.py:99: past the end"}, 0),
    ],
)
def test_the_failing_line(fields, line):
    assert failing_line(record("mine", solution_path="a/mine.py", source="x\n" * 9, **fields)) == line


def test_both_are_found_in_a_real_failure(evaluator):
    text = solution("return helper(x)", "def helper(x):\n    return x.view(7, 7)")
    failed = evaluator.evaluate(problem("return x"), text)
    assert failed.verdict == Verdict.RUNTIME_ERROR and "view(7, 7)" in text.split("\n")[failing_line(failed) - 1]
    assert failed.log.split("\n")[first_error(failed.log)[0]].startswith("RuntimeError: shape '[7, 7]'")
