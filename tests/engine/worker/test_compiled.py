"""Compiling by a kernel language is build time. Small stand-ins have the libraries' module and function names."""

import sys
import threading
from types import SimpleNamespace

from harness.engine.worker import compiled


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
