"""The command, end to end."""

import csv
import json
import os
import shutil
import signal
import subprocess
import sys
from functools import partial

import psutil
import pytest

from harness import Evaluator, Settings
from harness.sources.discover import find_jobs

from texts import ROOT, command, lay_out, problem, run_eval, solution, wait_for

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


@pytest.mark.slow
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
    flags = [*lay_out(tmp_path, PROBLEM, a=RIGHT, b=solution("return x.relu()", top)), *QUICK, "--sandbox", "off"]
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


@pytest.mark.slow
def test_the_shipped_cuda_compiles_and_needs_a_gpu():
    jobs = [job for job in find_jobs(ROOT / "problems", ROOT / "solutions") if "load_inline" in job.solution.text]
    with Evaluator(Settings(device="cpu")) as evaluator:
        records = [record for _, record in evaluator.run(jobs)]
    assert len(records) >= 10
    for record in records:
        assert record.verdict == "needs_gpu" and record.builds[0].kernels, record.reason


@pytest.mark.slow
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
