"""The command, end to end."""

import contextlib
import csv
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import psutil
import pytest
from texts import ROOT, command, lay_out, problem, run_eval, solution

from harness import Evaluator, HarnessError, Record, Settings, Verdict, limits
from harness.catalog.discover import find_jobs
from harness.process.launch import ForkServer
from harness.results.store import Store

PROBLEM = problem("return x.relu()")
RIGHT, WRONG = solution("return x.clamp_min(0)"), solution("return x")
QUICK = ("--time-budget", 0.01)


def rows(folder):
    with (folder / "results" / "results.csv").open(encoding="utf-8-sig") as file:
        found = list(csv.DictReader(file))
    assert len({row["solution"] for row in found}) == len(found)
    return {row["solution"]: row["verdict"] for row in found}


def stored(folder):
    return sorted(path.parent.name for path in folder.glob("results/records/*/*/*.json"))


def wait_for(condition):
    deadline = time.monotonic() + 240
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_the_everyday_jobs(tmp_path):
    paired = PROBLEM + "class ModelNew(Model):\n    pass\n"
    flags = [*lay_out(tmp_path, paired, right=RIGHT, wrong=WRONG), *QUICK]
    assert run_eval(*flags).returncode == 0
    assert rows(tmp_path) == {"paired": "correct", "right": "correct", "wrong": "incorrect"}

    assert run_eval(*flags, "--strict").returncode == 1
    assert stored(tmp_path) == ["paired", "right", "wrong"]  # nothing ran again

    lay_out(tmp_path, paired + "raise SystemExit\n", added=RIGHT)
    done = run_eval(*flags, "--strict", "--json", tmp_path / "solutions" / "p" / "added.py")
    assert done.returncode == 0 and len(json.loads(done.stdout)["results"]) == 1
    assert rows(tmp_path) == {"paired": "correct", "right": "correct", "wrong": "incorrect", "added": "correct"}

    run_eval(*flags)  # a paired file's solution has changed, and its problem has not
    assert stored(tmp_path) == ["added", "paired", "paired", "right", "wrong"]
    assert rows(tmp_path)["paired"] == "runtime_error"


@pytest.mark.parametrize("arguments", [["missing.py"], ["--timeout", "-1"], ["--problems", "missing"], ["--nonsense"]])
def test_a_wrong_call_exits_with_2(tmp_path, arguments):
    done = run_eval(*arguments, cwd=tmp_path)
    assert done.returncode == 2 and "Traceback" not in done.stderr
    assert not list(tmp_path.iterdir())


def test_help_imports_nothing_heavy():
    imported = run_eval("--help", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    assert "harness.cli" in imported and "torch" not in imported and "pandas" not in imported


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_a_run_ended_midway_loses_nothing_and_leaves_no_process(tmp_path, ending):
    marker, go_on = tmp_path / "started", tmp_path / "go_on"
    top = f"""
        import os, subprocess, time
        if not os.path.exists({str(go_on)!r}):
            subprocess.Popen(["sleep", "600"], start_new_session=True)
            open({str(marker)!r}, "w")
            time.sleep(600)
    """
    flags = [*lay_out(tmp_path, PROBLEM, a=RIGHT, b=solution("return x.relu()", top)), *QUICK]
    hears_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a shell's background jobs ignore it
    with psutil.Popen(command(*flags), stderr=subprocess.DEVNULL, preexec_fn=hears_ctrl_c) as run:
        wait_for(lambda: marker.exists() and stored(tmp_path))
        descendants = run.children(recursive=True)
        assert "sleep" in [process.name() for process in descendants]
        run.send_signal(ending)
    wait_for(lambda: not any(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in descendants))
    go_on.touch()
    assert run_eval(*flags).returncode == 0
    assert rows(tmp_path) == {"a": "correct", "b": "correct"} and stored(tmp_path) == ["a", "b"]


def test_limits_and_a_lying_worker_cost_one_row_each():
    hijack = (
        "import gc, harness.process.channel as c\nline = next(o for o in gc.get_objects() if type(o) is c.Channel)\n"
    )
    cases = [
        (RIGHT + "#" * limits.SOURCE_BYTES, "compile_error", "MiB"),
        (
            solution("kept = [b'x' * (1 << 26) for _ in range(16)]\ntime.sleep(30)", "import time"),
            "runtime_error",
            "--memory",
        ),
        (solution("while True:\n    print('x' * (1 << 20))"), "runtime_error", "printed more"),
        (solution("return x.new_zeros(1).expand(1 << 14, 1 << 14)"), "incorrect", "shape"),
        (solution("return [0] * 100_000"), "runtime_error", "limit"),
        (solution("line._connection.sendall(b'\\xff' * 64)\nreturn x", hijack), "crashed", "protocol"),
        (solution("line.send({'result': {'time_us': 'fast'}})\nreturn x", hijack), "crashed", "protocol"),
        (solution("line.send({'result': {'time_us': -1, 'host_us': 0}})\nreturn x", hijack), "invalid", "time"),
        (solution("os.kill(os.getppid(), 9)\ntime.sleep(30)", "import os, time"), "crashed", "signal 9"),
        (solution("os.killpg(0, 15)", "import os"), "crashed", "signal 15"),
        (RIGHT, "correct", ""),
    ]
    with Evaluator(Settings(device="cpu", memory_gib=0.9, time_budget_s=0.01)) as evaluator:
        for index, record in evaluator.evaluate_many((PROBLEM, case[0]) for case in cases):
            assert (record.verdict, cases[index][2] in record.reason) == (cases[index][1], True), record.reason


def test_a_slow_solution_is_timed_on_fewer_shapes_rather_than_timed_out():
    jittered = problem("return x.relu()", "torch.randn(popcorn_pri.jitter_int(100))")
    with Evaluator(Settings(device="cpu", timeout_s=10)) as evaluator:
        record = evaluator.evaluate(jittered, solution("time.sleep(0.08)\nreturn x.relu()", "import time"))
    assert record.verdict == "correct" and len(record.timings) == 2
    assert any("--timeout" in note for note in record.notes)


def test_a_worker_has_ended_only_once_the_process_behind_its_shield_has():
    """Its CUDA context would otherwise be torn down during the next timing."""
    with contextlib.closing(ForkServer()) as server:
        for _ in range(5):
            worker = server.spawn("worker", "")
            worker.send({"request": "stop_trace"})
            worker.receive()
            (behind,) = psutil.Process(worker.pid).children()
            worker.end()
            assert not psutil.pid_exists(behind.pid)


def test_a_lost_fork_server_is_not_the_solutions_fault():
    with Evaluator(Settings(time_budget_s=0.01)) as evaluator:
        others = psutil.Process().children()
        assert evaluator.evaluate(PROBLEM, RIGHT).verdict == "correct"
        (server,) = set(psutil.Process().children()) - set(others)
        server.kill()
        assert evaluator.evaluate(PROBLEM, RIGHT).verdict == "correct"


def test_the_shipped_cuda_compiles_and_needs_a_gpu():
    jobs = [job for job in find_jobs(ROOT / "problems", ROOT / "solutions") if "load_inline" in job.solution.text]
    with Evaluator(Settings(device="cpu")) as evaluator:
        records = [record for _, record in evaluator.run(jobs)]
    assert len(records) >= 10
    for record in records:
        assert record.verdict == "needs_gpu" and record.builds[0].kernels, record.reason


def test_a_full_disk_is_a_clear_error_and_keeps_the_old_record(tmp_path, monkeypatch):
    store, record = Store(tmp_path), Record(problem="p", solution="s", verdict=Verdict.CORRECT)
    store.add(record)
    with open("/dev/full", "wb", buffering=0) as full, pytest.raises(HarnessError, match="No space left"):
        monkeypatch.setattr(os, "fsync", lambda _: full.write(b"x"))
        store.add(Record(problem="p", solution="s", verdict=Verdict.INCORRECT))
    assert Store(tmp_path).read().records == (record,)
    assert len([path for path in tmp_path.rglob("*") if path.is_file()]) == 1


def test_a_damaged_or_newer_record_is_named_and_left_alone(tmp_path):
    store = Store(tmp_path)
    store.add(Record(problem="../p", solution="..", verdict=Verdict.CORRECT, card="c"))
    (path,) = tmp_path.glob("records/*/*/*.json")
    path.with_name("9.c.json").write_text('{"format": 99}')
    path.with_name("8.c.json").write_text("{")
    contents = Store(tmp_path).read()
    assert [record.problem for record in contents.records] == ["../p"]
    assert len(contents.unreadable) == 2 and "upgrade" in contents.unreadable[0]


@pytest.mark.parametrize("folder", [Path(__file__).parent / "format_1", *(ROOT / "results").glob("nvidia-*")])
def test_stored_results_keep_opening(folder):
    contents = Store(folder).read()
    assert contents.records and not contents.unreadable


def test_an_installed_harness_keeps_new_solutions_in_the_working_directory(tmp_path):
    package, work = tmp_path / "site" / "harness", tmp_path / "work"
    shutil.copytree(ROOT / "harness", package)
    (package / "bundled").mkdir()
    work.mkdir()
    lay_out(package / "bundled", PROBLEM, shipped=RIGHT)
    installed = [sys.executable, "-c", "from harness.cli.main import main; raise SystemExit(main())"]
    for arguments in (["new", "p", "mine", "--backend", "triton"], ["--device", "cpu", "--time-budget", "0.01"]):
        subprocess.run(
            [*installed, *arguments], cwd=work, env=os.environ | {"PYTHONPATH": str(package.parent)}, check=True
        )
    assert (work / "solutions" / "p" / "mine.py").exists()
    assert rows(work) == {"mine": "correct"}
