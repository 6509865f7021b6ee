"""Compiling by a kernel language is build time. Small stand-ins have the libraries' module and function names."""

import sys
import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest

from harness import Verdict
from harness.engine.worker import compiled

from texts import problem, solution

STAND_IN = """
import os, sys
folder = os.path.join("stand_ins", *{module!r}.split(".")[:-1])
os.makedirs(folder)
for depth in range(1 + {module!r}.startswith("cuda."), {module!r}.count(".") + 1):
    open(os.path.join("stand_ins", *{module!r}.split(".")[:depth], "__init__.py"), "w").close()
with open(os.path.join(folder, {module!r}.rpartition(".")[2] + ".py"), "w") as file:
    file.write("import threading\\nhang = lambda *_: threading.Event().wait()\\n" + {definition!r})
sys.path.insert(0, os.path.abspath("stand_ins"))
"""


@pytest.mark.parametrize(
    ("module", "definition", "call", "at_import"),
    [
        ("tilelang.jit", "par_compile = hang", "par_compile()", True),
        ("cutlass.base_dsl.dsl", "class BaseDSL: compile_and_cache = hang", "BaseDSL().compile_and_cache()", False),
        ("cuda.tile._compile", "compile_tile = hang", "compile_tile()", False),
    ],
)
def test_a_compiler_that_never_ends_meets_the_build_limit(evaluator, module, definition, call, at_import):
    """The library may be imported only inside `forward`, or compile while the solution is imported."""
    top, compiles = STAND_IN.format(module=module, definition=definition), f"import {module} as library\nlibrary.{call}"
    text = solution("return x", top + compiles) if at_import else solution(compiles, top)
    record = evaluator.submit(problem("return x"), text, replace(evaluator.settings, build_timeout_s=0.3)).result()
    assert record.verdict == Verdict.COMPILE_ERROR and "--build-timeout" in record.reason


def test_compiles_on_several_threads_are_one_build(monkeypatch):
    events, both_inside = [], threading.Barrier(2)
    library = SimpleNamespace(compile=both_inside.wait)
    monkeypatch.setattr(compiled, "ENTRY_POINTS", {"library_of_this_test": ("compile", "Absent.method")})
    monkeypatch.setitem(sys.modules, "library_of_this_test", library)
    compiled.Compilers(lambda: events.append("start"), lambda: events.append("end"))
    (other := threading.Thread(target=library.compile)).start()
    library.compile()
    other.join()
    assert events == ["start", "end"]
