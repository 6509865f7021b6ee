"""`load_inline` through the cache: reuse, errors, damage and interruptions."""

import inspect
import os
import sys
import time
from pathlib import Path

import psutil
import pytest
from torch.utils import cpp_extension

from harness.build import cache, toolchain, torch_internals
from harness.build.outcome import BuildTimeout, ToolMissing
from harness.record import Record, Verdict
from harness.schedule import provenance

from inline_builds import line_of, run, tiny
from texts import ROOT


def test_a_second_call_runs_no_compiler(commands):
    source = tiny()
    first = run(source)
    assert (first.ext.answer(), first.builds[0].method, first.builds[0].cached) == (7, "plain", False)
    assert first.builds[0].cpu_s > 0
    commands.clear()
    second = run(source)
    assert (second.ext.answer(), second.builds[0].cached, commands) == (7, True, [])
    assert inspect.signature(second.load_inline) == inspect.signature(cpp_extension.load_inline)


def test_one_name_never_shares_a_binary():
    results = [run(tiny(f"return PyLong_FromLong({value});", name="fused_ops")) for value in (1, 2, 1)]
    assert [result.ext.answer() for result in results] == [1, 2, 1]


def test_a_failure_is_located_bracketed_and_cached(commands):
    source = tiny("return nowhere;")
    first = run(source)
    assert first.error.summary.startswith(f"mine.py:{line_of(source, 'nowhere')}: error: 'nowhere' was not declared")
    assert "return nowhere;" in first.error.log
    assert (first.starts, first.builds) == ([True], [None])
    commands.clear()
    moved = run("\n\n" + source)
    assert moved.error.summary.startswith(f"mine.py:{line_of(source, 'nowhere') + 2}: ")
    assert commands == []


def test_a_function_that_nothing_defines_is_a_compile_error():
    source = tiny("return PyLong_FromLong(absent(1));", extra="int absent(int);")
    assert run(source).error.summary.startswith(
        f"mine.py:{line_of(source, 'int absent')}: error: undefined symbol: absent(int)"
    )


def test_a_missing_header_is_looked_for_again(tmp_path, monkeypatch):
    monkeypatch.setenv("CPATH", str(tmp_path))
    source = tiny(extra="#include <installed_later.h>")
    assert run(source).error.summary.startswith(f"mine.py:{line_of(source, 'installed_later')}: error: ")
    (tmp_path / "installed_later.h").touch()
    assert run(source).ext.answer() == 7


def test_a_timeout_is_not_cached():
    source = tiny()
    assert isinstance(run(source, timeout_s=0.01).error, BuildTimeout)
    assert run(source).ext.answer() == 7


def test_a_missing_compiler_says_what_to_install(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(ToolMissing, match="install g") as caught:
        run(tiny())
    assert not caught.value.cuda


def test_the_fast_routes_know_this_torch():
    assert torch_internals.is_supported()


def test_on_a_torch_with_other_private_functions_it_builds_the_stock_way(monkeypatch, commands, caplog):
    original = cpp_extension._prepare_ldflags

    def renamed(a, b, *rest, **more):
        return original(a, b, *rest, **more)

    monkeypatch.setattr(cpp_extension, "_prepare_ldflags", renamed)
    monkeypatch.setattr(torch_internals, "is_supported", torch_internals.is_supported.__wrapped__)
    monkeypatch.setenv("PATH", toolchain.environment()["PATH"])
    right, broken = run(tiny()), run(tiny("return nowhere;"))
    assert (right.ext.answer(), right.builds[0].method, commands) == (7, "stock", [])
    assert "nowhere" in broken.error.summary
    record = Record(problem="p", solution="s", verdict=Verdict.CORRECT, builds=tuple(right.builds))
    for _ in range(2):
        provenance.warn_of_stock_builds(record, {"torch": "3.0"})
    assert len([message for message in caplog.messages if "built the stock way" in message]) == 1


def test_load_sees_a_changed_header(tmp_path):
    code = tiny("return PyLong_FromLong(VALUE);", extra='#include "value.h"').split('"""')[1]
    (tmp_path / "ext.cpp").write_text(code)
    for value in (3, 4):
        (tmp_path / "value.h").write_text(f"#define VALUE {value}\n")
        assert run(f"ext = load('from_files', [{str(tmp_path / 'ext.cpp')!r}])").ext.answer() == value


def test_a_build_moves_to_another_cache(tmp_path, monkeypatch, commands):
    source = tiny()
    blob = cache.export_entries([run(source).builds[0].key])
    monkeypatch.setenv("HARNESS_CACHE_DIR", str(tmp_path / "another node"))
    cache.import_entries(blob)
    commands.clear()
    assert (run(source).ext.answer(), commands) == (7, [])


def test_a_damaged_entry_is_rebuilt(tmp_path, monkeypatch):
    source = tiny()
    files = Path(run(source).ext.__file__).parent
    monkeypatch.setenv("HARNESS_CACHE_DIR", str(tmp_path))
    entry = tmp_path / "builds" / "entries" / files.name
    entry.mkdir(parents=True)
    for file in files.iterdir():
        (entry / file.name).write_bytes(file.read_bytes() if file.suffix == ".json" else b"")
    result = run(source)
    assert (result.ext.answer(), result.builds[0].cached) == (7, False)


def test_a_killed_build_does_not_block_the_next(tmp_path, monkeypatch):
    monkeypatch.setenv("HARNESS_CACHE_DIR", str(tmp_path / "cache"))
    gate, compiler = tmp_path / "gate", tmp_path / "c++"
    compiler.write_text(
        f'#!/bin/sh\ncase "$*" in *-shared*) [ -e {gate} ] || {{ touch {gate}; sleep 600; }};; esac\nexec c++ "$@"\n'
    )
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    source = tiny()
    script = f"import inline_builds; inline_builds.run({source!r})"
    env = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")])}
    builder = psutil.Popen([sys.executable, "-c", script], env=env, start_new_session=True)
    try:
        while not gate.exists():
            assert builder.poll() is None
            time.sleep(0.05)
        builder.kill()  # its linker lives on, as an orphan
        builder.wait()
        assert run(source).ext.answer() == 7
    finally:
        os.killpg(builder.pid, 9)
    assert list((tmp_path / "cache" / "builds" / "unfinished").iterdir()) == []
