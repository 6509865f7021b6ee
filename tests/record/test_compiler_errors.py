"""The one reader of compilers' output."""

import pytest

from harness.build.diagnostics import summarise
from harness.build.locate import SourceMap
from harness.record import compiler_errors


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        ("/a b/main.cpp:3:14: error: 'x' was not declared", ("main.cpp", 3, "'x' was not declared")),
        ("cuda.cu:2:10: fatal error: a.h: No such file", ("cuda.cu", 2, "a.h: No such file")),
        ('cuda.cu(7): error #20-D: identifier "x" is undefined', ("cuda.cu", 7, 'identifier "x" is undefined')),
        ("cuda.cu(7): catastrophic error: out of heap", ("cuda.cu", 7, "out of heap")),
        ("/home/mine (copy).py(12): error: expected a ;", ("mine (copy).py", 12, "expected a ;")),
        ("/error/note/cuda.cu:1:2: error: #error warning: old", ("cuda.cu", 1, "#error warning: old")),
        ("ptxas /tmp/a.ptx, line 30; error   : Unknown modifier", ("", 0, "Unknown modifier")),
        ("nvcc fatal   : Unknown option '-x'", ("", 0, "Unknown option '-x'")),
        ("ld: cannot find -lfoo\ncollect2: error: ld returned 1", ("", 0, "cannot find -lfoo")),
        ("/cache/x.so: undefined symbol: f(int)", ("", 0, "undefined symbol: f(int)")),
        ("cc1plus: error: bad flag\na.cpp:4:1: error: later", ("a.cpp", 4, "later")),
        ("$ c++ -DX='error: no'\na.cu(3): warning #1-D: error: no\n  a.cu(4): error: quoted\n\ta: error: b", None),
        ("a.cpp:1:1: note: b.cpp:2:2: error: no\nmax error 0.5", None),
    ],
)
def test_the_first_error(log, expected):
    error = compiler_errors.first(log)
    assert (error and (error.file, error.line, error.message)) == expected


def test_an_error_holds_its_excerpt_and_notes_and_nothing_of_the_next():
    log = "a.cpp:1:1: error: one\n  1 | x\nb.h:2:2: note: here\n  2 | y\na.cpp: In function 'f':\na.cpp:5:1: error: two"
    assert [list(error.log_lines) for error in compiler_errors.read(log)] == [[0, 1, 2, 3], [5]]


@pytest.mark.parametrize(
    "log",
    [
        "cuda.cu:1:1: warning: unused\ncuda.cu:2:5:   required from here\nlib.h:9:1: error: bad",
        "cuda.cu(1): warning #1-D: bad\nlib.h(9): error: bad\n  detected during instantiation at line 2 of /x/cuda.cu",
        "lib.h:9:1: error: bad\nnot_cuda.cu:1:1: note: elsewhere\ncuda.cu:2:1: note: in expansion of macro",
    ],
)
def test_an_error_in_a_header_is_placed_at_the_line_that_led_to_it(log):
    source = SourceMap('x = 1\ncode = """\nint first;\nint second;\n"""', "mine.py")
    assert summarise(log, {"cuda.cu": "int first;\nint second;"}, source) == "mine.py:4: error: bad (in lib.h:9)"


@pytest.mark.parametrize(("text", "line"), [("a.py:12: x", 12), ("/p/a.py(3): x", 3), ("ba.py:1: x", 0), ("a.py", 0)])
def test_the_line_that_a_message_names(text, line):
    assert compiler_errors.line_named(text, "a.py") == line
