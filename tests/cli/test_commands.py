"""new, explain, compare, doctor and --watch, as a user calls them."""

import json
import os
import shlex
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from harness.cli.main import main
from harness.cli.watch import saves
from harness.record import Launch, Profile, Verdict
from harness.results.store import Store
from harness.sources.discover import find_jobs
from harness.sources.paired import problem_hash

from made_records import record
from texts import ROOT

RUN_EVAL = ROOT / "run_eval.py"
PROBLEM = """
import torch

class Model(torch.nn.Module):
    def forward(self, x):
        return x * 2 + 1

def get_inputs():
    return [torch.randn(3, 8, 67)]

def get_init_inputs():
    return []
"""
MINE = Path("solutions/affine/my first.py")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "problems").mkdir()
    (tmp_path / "problems/affine.py").write_text(PROBLEM)
    monkeypatch.chdir(tmp_path)


def test_from_new_through_a_planted_bug_to_a_row(call):
    """One watching process does all the judging, and the other commands find its results."""
    assert call("new", "affine", "my first", "--backend", "triton")["path"] == str(MINE)
    good = MINE.read_text()
    command = [sys.executable, RUN_EVAL, MINE, "--watch", "--json", "--time-budget", "0.01"]
    heed_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background job inherits ignoring it
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, preexec_fn=heed_ctrl_c) as watcher:
        try:
            assert json.loads(watcher.stdout.readline())["result"]["verdict"] == "correct"
            MINE.write_text(good.replace("x * 2 + 1", "x * 2 + (torch.arange(67, device=x.device) < 64)"))
            assert json.loads(watcher.stdout.readline())["change"]["outcome"] == "worse_verdict"
            explained = call("explain", MINE)
            MINE.write_text(good)
            third = json.loads(watcher.stdout.readline())
            assert third["change"]["ratio"]["value"] == third["against_best"]["ratio"]["value"] > 0
            assert (third["attempt"], third["best_attempt"]) == (3, 1)
        finally:
            watcher.send_signal(signal.SIGINT)
    assert watcher.returncode == 0
    assert "affine,my first,correct," in Path("results/results.csv").read_text()
    assert "only the last 3 (64 to 66)" in explained["mismatches"][0]["reading"]["places"][2]
    assert shlex.split(explained["repeat"])[2] == str(MINE)
    assert f"--seed {explained['result']['seed']} " in explained["repeat"]


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["cuda", "triton"])
def test_a_starter_is_correct_and_runs_its_own_kernel(call, backend):
    explained = call("explain", call("new", "affine", "mine", "--backend", backend)["path"])
    assert explained["result"]["verdict"] == "correct"
    assert any(kernel["own"] and "my_kernel" in kernel["name"] for kernel in explained["profiles"][0]["kernels"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["new", "affine", "taken"], "already exists"),
        (["new", "afine", "a"], "Try one of: affine"),
        (["new", "affine", "../a"], "cannot name a solution"),
        (["new", "affine", "paired"], "Choose another"),
        (["explain", "problems/affine.py"], "Give one of its solutions"),
        (["explain", "solutions"], "is a folder"),
        (["explain", "solutions/affine/taken.py", "--ncu", "--device", "cpu"], "no GPU"),
        (["compare", "solutions", "problems"], "holds no results"),
        (["compare", "solutions", "problems/affine.py"], "One is a file"),
        (["compare", "solutions", "solutions", "--margin", "nan"], "--margin"),
    ],
)
def test_a_wrong_call_says_why_and_changes_nothing(arguments, message, capsys):
    Path("solutions/affine").mkdir(parents=True)
    Path("solutions/affine/taken.py").write_text("mine")
    assert main(arguments) == 2
    assert message in capsys.readouterr().err
    assert [path.read_text() for path in Path("solutions").rglob("*.py")] == ["mine"]


def test_explain_reads_another_cards_result_and_writes_its_trace(call):
    call("new", "affine", "my first")
    (job,) = find_jobs(Path("problems"), Path("solutions"))
    launches = (Launch("my_kernel", 5, 3, 7, True),)
    hashes = {"problem_hash": problem_hash(PROBLEM), "solution_hash": job.solution.digest}
    stored = record("my first", problem="affine", profiles=(Profile("eval", launches, (), 0, 0),), **hashes)
    Store(Path("elsewhere")).add(stored)
    explained = call("explain", MINE, "--results", "elsewhere")
    assert explained["result"]["card"] == "Card A" and "--results elsewhere" in explained["repeat"]
    assert "my_kernel" in [event["name"] for event in json.loads(Path(explained["trace"]).read_text())["traceEvents"]]


@pytest.mark.parametrize(
    ("after", "status", "words"),
    [
        (record(train=3), 0, "faster"),
        (record(train=2.01), 0, "too close to call"),
        (record(train=1), 1, "slower"),
        (record(verdict=Verdict.INCORRECT), 1, "correct, now incorrect"),
        (record(card="Card B"), 2, "different cards"),
    ],
)
def test_compare_gives_ci_an_exit_status(after, status, words, call, capsys):
    Store(Path("before")).add(record(train=2))
    Store(Path("after")).add(after)
    assert main(["compare", "before", "after"]) == status
    assert words in capsys.readouterr().out
    assert call("compare", "before", "after", status=status)["regression"] == (status == 1)


def test_watching_sees_only_what_changed(monkeypatch):
    """Each pause between two looks does the next step of an editor's save."""
    first, second = Path("solutions/affine/a.py"), Path("solutions/affine/b.py")
    first.parent.mkdir(parents=True)
    for file in (first, second):
        file.write_text("old")
    steps = [first.unlink, lambda: first.write_text("ha"), lambda: first.write_text("whole"), second.touch]
    monkeypatch.setattr("harness.cli.watch.time.sleep", lambda _: steps.pop(0)())
    batches = saves(lambda: find_jobs(Path("problems"), Path("solutions"), [first, second]), pytest.fail)
    assert len(next(batches)) == 2
    assert [job.solution.text for job in next(batches)] == ["whole"]


@pytest.mark.slow
def test_doctor_finds_a_missing_compiler():
    done = subprocess.run(
        [sys.executable, RUN_EVAL, "doctor", "--json"], env=os.environ | {"CXX": "no-such-c++"}, capture_output=True
    )
    statuses = {check["name"]: check["status"] for check in json.loads(done.stdout)["checks"]}
    assert (done.returncode, statuses["compiler"], statuses["torch"]) == (1, "fault", "ok")


@pytest.mark.parametrize("command", ["new", "explain", "compare", "doctor"])
def test_help_imports_nothing_heavy(command):
    done = subprocess.run([sys.executable, "-X", "importtime", RUN_EVAL, command, "--help"], capture_output=True)
    imported = {line.rpartition(b"|")[2].strip() for line in done.stderr.splitlines()}
    assert b"--json" in done.stdout and not imported & {b"torch", b"pandas", b"numpy"}
