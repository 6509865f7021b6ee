"""Triton compiles for an H100 here, with a stand-in for its driver. No kernel is launched."""

import subprocess
import sys

import pytest

from texts import ROOT

PROGRAM = """
import contextlib, threading
from types import SimpleNamespace
import torch
from harness.engine.worker import autotuning

events = []

@contextlib.contextmanager
def compiling():
    events.append("start")
    yield
    events.append("end")

autotuning.compile_ahead(compiling)
import triton, triton.language as tl
from triton.backends.compiler import GPUTarget

triton.runtime.driver.set_active(SimpleNamespace(
    get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: GPUTarget("cuda", 90, 32)
))
is_main = lambda: threading.current_thread() is threading.main_thread()
triton.knobs.runtime.jit_post_compile_hook = lambda **_: events.append("in turn" if is_main() else "ahead")

@triton.autotune([triton.Config({"BLOCK": size}) for size in (32, 64, 48)], key=["n"])
@triton.heuristics({"EVEN": lambda given: given["n"] % given["BLOCK"] == 0})
@triton.jit
def fill(out, n, BLOCK: tl.constexpr, EVEN: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(out + at, 1.0, mask=at < n)

try:
    fill.warmup(torch.empty(64), n=64, grid=(1,))
except triton.CompilationError as error:
    events.append("power of 2" in str(error))
print(events, threading.active_count())
"""


@pytest.mark.slow
def test_configurations_are_compiled_ahead_and_a_faulty_one_still_raises_in_its_turn(tmp_path):
    if not hasattr(pytest.importorskip("triton"), "AsyncCompileMode"):
        pytest.skip("this Triton does not compile on threads")
    (program := tmp_path / "program.py").write_text(PROGRAM)
    variables = {"PATH": "/usr/bin:/bin", "PYTHONPATH": str(ROOT), "TRITON_CACHE_DIR": str(tmp_path)}
    ended = subprocess.run([sys.executable, program], env=variables, capture_output=True, text=True, check=False)
    assert ended.stdout == "['start', 'ahead', 'ahead', 'end', True] 1\n", ended.stderr
