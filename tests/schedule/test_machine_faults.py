"""A fault of the machine is never kept as a solution's verdict. Each test stops or fills only what it has made."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace

import psutil
import pytest

from harness import Evaluator, Settings, limits
from harness.results.resume import may_go_better

from texts import ROOT, problem, solution, wait_for

PROBLEM = problem("return x.relu()")
WAITS = """
import os, pathlib, time
pathlib.Path("/proc/self/comm").write_text("waiting")
while os.path.exists({!r}):
    time.sleep(0.01)
pathlib.Path(os.environ["TRITON_HOME"], "kernel").touch()
"""


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    """An evaluator with a cache of its own, and a folder that its solutions can see."""
    folder = tmp_path_factory.mktemp("faults")
    (folder / "seen").mkdir()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HARNESS_CACHE_DIR", str(folder / "cache"))
        patch.setattr(limits, "STOPPED_S", 2.5)
        others = psutil.Process().children()
        with Evaluator(Settings(device="cpu", mode="eval", check_only=True, allow_read=[folder / "seen"])) as made:
            assert made.evaluate(PROBLEM, solution("return x.relu()")).verdict == "correct"
            (made.fork_server,) = set(psutil.Process().children()) - set(others)
            made.folder = folder
            yield made


def disturbed(evaluator, disturb, **changes):
    """The record of a right solution, during whose first run `disturb` gets its worker."""
    (marker := evaluator.folder / "seen" / "wait").touch()
    text = solution("return x.relu()", WAITS.format(str(marker)))
    future = evaluator.submit(PROBLEM, text, replace(evaluator.settings, **changes))

    def workers():
        return [process for process in evaluator.fork_server.children(recursive=True) if process.name() == "waiting"]

    wait_for(workers)
    disturb(workers()[0])
    marker.unlink()
    return future.result(timeout=120)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGSTOP])
def test_a_signal_from_outside(own, number):
    assert disturbed(own, lambda worker: worker.send_signal(number), timeout_s=2).verdict == "correct"


def test_a_signal_that_comes_again_is_a_verdict_that_is_never_reused(own):
    record = own.evaluate(PROBLEM, solution("os.kill(os.getpid(), 15)", "import os"))
    assert record.verdict == "crashed" and may_go_better(record)
    assert not may_go_better(own.evaluate(PROBLEM, solution("os.abort()", "import os")))


@pytest.mark.slow
@pytest.mark.parametrize("whom", ["the judge", "the fork server"])
def test_a_process_that_is_stopped_and_never_resumed(own, whom):
    def stop(worker):
        (judge,) = set(own.fork_server.children()) - set(worker.parents())
        (judge if whom == "the judge" else own.fork_server).suspend()

    assert disturbed(own, stop, timeout_s=2).verdict == "correct"


def test_a_cache_that_is_deleted_under_a_solution(own):
    assert disturbed(own, lambda _: shutil.rmtree(own.folder / "cache")).verdict == "correct"
    source = 'extern "C" int one() { return 1; }'
    top = "from torch.utils.cpp_extension import CUDA_HOME, load_inline\n"
    top += "assert not CUDA_HOME or __import__('os').listdir(CUDA_HOME)\n"
    top += f"load_inline('one', {source!r}, no_implicit_headers=True, is_python_module=False)"
    # At one stroke, since the size of the last solution's caches is written there just after its record.
    shutil.rmtree((own.folder / "cache").rename(own.folder / "deleted"))
    assert own.evaluate(PROBLEM, solution("return x.relu()", top)).reason == ""


def test_a_solution_cannot_blame_the_disk(own):
    record = own.evaluate(PROBLEM, solution("raise OSError(28, os.strerror(28))", "import os"))
    assert record.verdict == "runtime_error"


def test_closing_does_not_wait_for_a_stopped_fork_server(own):
    own.fork_server.suspend()
    started = time.monotonic()
    own.close()
    assert not own.fork_server.is_running() and time.monotonic() - started < 60


ON_A_SMALL_DISK = """
import json, os, pathlib, shutil
from harness import Evaluator, Settings
from texts import problem, solution, wait_for
IMPORTS = "import tempfile, time\\n"
WRITES = "kept = [tempfile.NamedTemporaryFile(buffering=0) for _ in range({})]\\n"
WRITES += "for file in kept:\\n    assert file.write(bytes(1 << 20)) + file.write(b'.')\\ntime.sleep({})"
modest, greedy = (solution("return x", IMPORTS + WRITES.format(*how)) for how in ((4, 0), (100, 30)))
with Evaluator(Settings(device="cpu", mode="eval", check_only=True)) as one, Evaluator(one.settings) as other:
    records = [evaluator.evaluate(problem("return x"), modest) for evaluator in (one, other)]
    records = [f.result() for f in [one.submit(problem("return x"), greedy), other.submit(problem("return x"), modest)]]
    ballast = pathlib.Path(os.environ["TMPDIR"], "ballast")
    for left in (0, 2 << 20):
        wait_for(lambda: not shutil.disk_usage(ballast.parent).used)  # files go just after their solution's record
        ballast.write_bytes(bytes((64 << 20) - left))
        assert shutil.disk_usage(ballast.parent).free == left
        records.append(one.submit(problem("return x"), modest, reuse=True).result())
        ballast.unlink()
    records.append(one.submit(problem("return x"), modest, reuse=True).result())
print(json.dumps([(record.verdict, record.reason) for record in records]))
"""


@pytest.mark.slow
def test_a_small_tmpdir(tmp_path):
    def with_a_small_disk(*command):
        mounts = 'mount -t tmpfs -o size=64m tmpfs "$TMPDIR" && exec "$@"'
        variables = os.environ | {"TMPDIR": str(tmp_path), "PYTHONPATH": f"{ROOT}:{ROOT / 'tests'}"}
        words = ["unshare", "--map-root-user", "--mount", "sh", "-c", mounts, "sh", *command]
        return subprocess.run(words, env=variables, capture_output=True, text=True, timeout=600)

    if not shutil.which("unshare") or with_a_small_disk("true").returncode:
        pytest.skip("needs user namespaces, for a disk of its own")
    done = with_a_small_disk(sys.executable, "-c", ON_A_SMALL_DISK)
    assert done.returncode == 0, done.stderr
    greedy, neighbour, *on_a_full_disk, later = json.loads(done.stdout)
    assert greedy[0] == "runtime_error" and "files on disk" in greedy[1]
    assert neighbour[0] == later[0] == "correct"
    for verdict, reason in on_a_full_disk:
        assert verdict == "harness_error" and "set TMPDIR" in reason
