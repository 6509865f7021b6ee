"""The limits on memory, processes, threads and a solution's own caches. tests/schedule has those of a small disk."""

import os
import time
from dataclasses import replace

import pytest

from harness.engine.sandbox.own_caches import OwnCaches
from harness.system import disk, usage

from texts import problem, solution

IMPORTS = "import mmap, os, subprocess, threading, time\n"
FILLS = "\nfor _ in range(60):\n    kept.write(bytes(16 << 20))"


def judged(evaluator, top, **changes):
    settings = replace(evaluator.settings, memory_gib=0.75, mode="eval", **changes)
    return evaluator.submit(problem("return x.relu()"), solution("return x.relu()", IMPORTS + top), settings).result()


@pytest.mark.parametrize(
    ("top", "words"),
    [
        ("kept = mmap.mmap(-1, 1 << 30)" + FILLS, "--memory"),
        ("from harness.system.memory import *\nkept = open(memory_file('shared'), 'wb')" + FILLS, "--memory"),
        ("kept = open('/dev/shm/kept', 'xb')" + FILLS, "--memory"),
        (f"subprocess.run('for i in $(seq {usage.most_processes()}); do sleep 60 & done', shell=True)", "processes"),
        ("os.posix_fallocate(os.open('kept', os.O_CREAT | os.O_RDWR), 0, 5 << 30)", "files on disk"),
    ],
    ids=["a shared mapping", "a memory file", "/dev/shm", "processes", "one large file"],
)
def test_past_a_limit(evaluator, top, words):
    record = judged(evaluator, top + "\ntime.sleep(30)")
    assert record.verdict == "runtime_error" and words in record.reason, record.reason


def test_memory_that_its_forks_share_counts_once(evaluator):
    top = "kept = b'x' * (200 << 20)\nfor _ in range(4):\n    os.fork() or time.sleep(60)\ntime.sleep(1.3)"
    assert judged(evaluator, top, check_only=True).verdict == "correct"


def test_own_caches_keep_to_their_share_of_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HARNESS_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("HARNESS_CACHE_GIB", str(4 * 3.9 / 1024))
    made, held = {}, OwnCaches("problem", "in use", fresh=False)
    for name, mib in (("in use", 1), ("old", 1), ("newer", 1), ("newest", 1), ("too large", 5)):
        made[name] = OwnCaches("problem", name, fresh=False)
        (made[name].folder / "file").write_bytes(os.urandom(mib << 20))
        os.utime(made[name].folder.parent, (time.time() - 100 + len(made),) * 2)
        made[name].release()
    held.release()
    assert [name for name, caches in made.items() if caches.folder.exists()] == ["in use", "newer", "newest"]


def test_a_folder_too_deep_for_python_counts_as_huge_and_is_removed(tmp_path, monkeypatch):
    (top := tmp_path / "top").mkdir()
    monkeypatch.chdir(top)
    for _ in range(1100):
        os.mkdir("deep")
        os.chdir("deep")
    os.chdir(tmp_path)
    assert disk.size_bytes(str(top)) == disk.TOO_MANY_BYTES
    disk.remove(top)
    assert not top.exists()
