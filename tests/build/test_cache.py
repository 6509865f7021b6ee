"""The cache and the running of compilers, with stand-ins for both the builds and the compilers."""

import errno
import fcntl
import io
import os
import stat
import tarfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pytest

from harness.build import cache
from harness.build.commands import CompilerFailed, Runner
from harness.build.objects import Compiler
from harness.build.outcome import BuildTimeout
from harness.build.recipe import Unit
from harness.errors import HarnessError, UsageError


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HARNESS_CACHE_DIR", str(tmp_path / "cache"))


def store(name, make=lambda folder: (folder / "file").write_bytes(bytes(1000))):
    with ExitStack() as held:
        return cache.obtain(cache.key_of(name), make, held)


def test_one_of_many_callers_makes_the_entry():
    made = []

    def make(folder):
        made.append(folder)
        time.sleep(0.1)
        (folder / "file").write_text("whole")

    with ThreadPoolExecutor(8) as pool:
        texts = list(pool.map(lambda _: (store("a", make) / "file").read_text(), range(8)))
    assert (len(made), texts) == (1, ["whole"] * 8)


def test_eviction_spares_what_is_recent_or_in_use(monkeypatch):
    monkeypatch.setenv("HARNESS_CACHE_GIB", str(4500 / (1 - cache.OWN_SHARE) / 2**30))
    with ExitStack() as held:
        entries = {"in use": cache.obtain(store("in use").name, pytest.fail, held)}
        for name in ("reused", "old", "older", "reused", "new"):
            time.sleep(0.02)  # file times are coarse
            entries[name] = store(name)
    assert {name for name, entry in entries.items() if entry.exists()} == {"in use", "reused", "new"}


@pytest.mark.parametrize("limit", ["lots", "0", "-1", "nan"])
def test_a_bad_limit_is_named(monkeypatch, limit):
    monkeypatch.setenv("HARNESS_CACHE_GIB", limit)
    with pytest.raises(UsageError, match="HARNESS_CACHE_GIB"):
        store("a")


def test_a_full_disk_stores_nothing():
    def make(folder):
        (folder / "file").write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(HarnessError, match="No space left"):
        store("a", make)
    assert (store("a") / "file").stat().st_size == 1000


def test_import_takes_only_whole_exports():
    blob = cache.export_entries([store("a").name, cache.key_of("absent")])
    foreign = io.BytesIO()
    with tarfile.open(fileobj=foreign, mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("../file"))
    for bad in (blob[: len(blob) // 2], foreign.getvalue()):
        with pytest.raises(HarnessError, match="Cannot import"):
            cache.import_entries(bad)


def compile_with(script, timeout_s=60):
    with ExitStack() as held:
        return Compiler(Runner(timeout_s), held).compile(
            Unit("a.cpp", "", False, ("sh", "-c", script), (), ""), "stock"
        )


@pytest.mark.parametrize(
    "script",
    [
        "kill -9 $$",
        "echo 'c++: fatal error: Killed signal terminated program cc1plus'; exit 1",
        "echo 'a.cpp:9:1: fatal error: error writing to a.s: No space left on device'; exit 1",
        "echo 'cc1plus: out of memory allocating 65536 bytes'; exit 1",
    ],
)
def test_the_machines_fault_is_not_the_solutions_and_is_not_cached(script):
    with pytest.raises(HarnessError, match="no fault of the solution"):
        compile_with(script)
    assert compile_with("touch unit.o").path.exists()


def test_a_quoted_source_line_is_not_the_machines_fault():
    with pytest.raises(CompilerFailed):
        compile_with("""printf 'a.cpp:1:1: error: bad\\n    1 | fail("out of memory")\\n'; exit 1""")


def test_a_timeout_ends_the_compilers_children(tmp_path):
    with pytest.raises(BuildTimeout, match="did not finish in 2 s"):
        compile_with(f"sleep 600 & echo $! > {tmp_path}/pid; wait", timeout_s=2)
    child = [p for p in psutil.process_iter(["status"]) if p.pid == int((tmp_path / "pid").read_text())]
    assert not child or psutil.wait_procs(child, timeout=1)[0] or child[0].status() == psutil.STATUS_ZOMBIE


def test_compilers_run_niced():
    assert int(compile_with("nice; touch unit.o").log) >= min(19, psutil.Process().nice() + 10)


def test_it_takes_only_locks_that_nfs_grants(monkeypatch):
    """flock(2): NFS wants a file that is open for writing for an exclusive lock, and for reading for a shared one."""

    def flock(descriptor, kind, real=fcntl.flock):
        refused = os.O_RDONLY if kind & fcntl.LOCK_EX else os.O_WRONLY
        access = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE
        if access == refused or stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EBADF, "Bad file descriptor")
        real(descriptor, kind)

    monkeypatch.setattr(fcntl, "flock", flock)
    test_eviction_spares_what_is_recent_or_in_use(monkeypatch)


def test_a_file_system_without_locks_is_named(monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", flock)
    with pytest.raises(HarnessError, match=r"no working locks.*HARNESS_CACHE_DIR"):
        store("a")
