"""`explain --shrink`, and which result `explain` picks and where it writes."""

import ctypes
import json
import shlex
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest

from harness.cli.main import main
from harness.record import Failure, Launch, Profile, Verdict
from harness.results.store import Store, unpublished
from harness.settings import Settings
from harness.sources.discover import find_jobs
from harness.sources.paired import problem_hash
from harness.trial import Shape, Trial

from made_records import record
from texts import lay_out, problem, solution

PROBLEM = "from harness.popcorn_pri import jitter_int\n" + problem(
    "return x * 2", "torch.randn(jitter_int(3), jitter_int(16))"
)
FILE = Path("solutions/p/a.py")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch, shared_evaluator):
    lay_out(tmp_path, PROBLEM, a=solution("return x + x"))
    monkeypatch.chdir(tmp_path)


def store(**fields):
    (job,) = find_jobs(Path("problems"), Path("solutions"))
    Store(Path("results")).add(record(problem_hash=problem_hash(PROBLEM), solution_hash=job.solution.digest, **fields))


def test_shrink_prints_a_command_that_fails_at_the_smallest_sizes(call, capsys):
    """One row has a bug of its own, which is not the one that was found."""
    FILE.write_text(solution("y = x * 2\nif self.training:\n    y[:, 5:] = 0\nreturn y.squeeze(0)"))
    assert main(["explain", str(FILE), "--shrink"]) == 0
    out = capsys.readouterr().out
    assert "sizes 2,6, inputs 2x6, 1 call\n  call 1: train mode" in out and "--sizes 2,6 " in out.splitlines()[-1]
    (again,) = call(*shlex.split(out.splitlines()[-1])[2:])["results"]
    (failure,) = again["failures"]
    assert (again["verdict"], failure["shape"], len(failure["calls"])) == ("incorrect", "2x6", 1)


@pytest.mark.slow
def test_a_failure_that_takes_two_shapes_keeps_both(call):
    Path("problems/p.py").write_text(PROBLEM.replace("jitter_int(3), jitter_int(16)", "jitter_int(8), 4"))
    FILE.write_text(solution("self.rows = self.rows or len(x)\nreturn x[: self.rows] * 2", init="self.rows = 0"))
    found = call("explain", FILE, "--shrink", "--mode", "eval", "--seed", 1)
    assert found["shrunk"]["calls"] == ["eval mode, sizes 1", "eval mode, sizes 2"]
    assert "--only-sizes" not in found["repeat"]


def test_a_failure_that_no_replay_shows_is_shrunk_by_whole_runs(call):
    FILE.write_text(solution("return x * (2 if x.shape[1] < 2 else 3)"))
    real = call("explain", FILE)["result"]["failures"][0]
    (stored,) = unpublished(Path("results")).read().records
    passing = (Trial("timed call 1", "eval", Shape("minimum", 0), 1),)
    failures = (replace(stored.failures[0], calls=passing),)
    unpublished(Path("results")).add(replace(stored, failures=failures))
    shrunk = call("explain", FILE, "--shrink")["shrunk"]
    assert (real["sizes"], shrunk["sizes"]) == ([3, 16], [1, 2])


def test_a_failure_that_does_not_come_again_is_still_explained(capsys, monkeypatch):
    calls = (Trial("declared trial 1", "eval", Shape("nominal", 0), 1),)
    failure = Failure("declared trial 1", "a lost race", "eval", calls=calls)
    store(verdict=Verdict.INCORRECT, failures=(failure,), settings=Settings(check_only=True, mode="eval"))
    assert main(["explain", str(FILE), "--shrink"]) == 1
    out, err = capsys.readouterr()
    assert "a lost race" in out and "--seed 7" in out and "did not come again" in err


@pytest.mark.parametrize(
    ("fields", "why"),
    [({}, "is correct."), ({"verdict": Verdict.COMPILE_ERROR, "failures": (Failure("load", "x"),)}, "no single call")],
)
def test_there_may_be_nothing_to_shrink(fields, why, capsys):
    store(**fields)
    assert main(["explain", str(FILE), "--shrink", "--trace", "t.json", "--json"]) == 0
    out, err = capsys.readouterr()
    assert json.loads(out)["shrunk"] is None and why in err and "--trace has no effect" in err


def test_the_command_that_repeats_it_goes_to_the_same_server(call):
    store()
    assert "--server http://127.0.0.1:1 " in call("explain", FILE, "--server", "http://me:secret@127.0.0.1:1")["repeat"]


def test_ncu_is_refused_where_a_server_would_judge(monkeypatch, capsys):
    monkeypatch.setenv("HARNESS_SERVER", "http://127.0.0.1:1")
    assert main(["explain", str(FILE), "--ncu"]) == 2 and "HARNESS_SERVER" in capsys.readouterr().err


def test_a_setting_counts_even_where_it_is_the_default(call):
    store(settings=Settings(mode="eval"))
    assert call("explain", FILE)["result"]["card"] == "Card A"
    assert call("explain", FILE, "--mode", "both", "--check-only")["result"]["settings"]["mode"] == "both"


def test_explain_and_compare_never_change_a_published_figure(call):
    def published():
        return {path: path.read_bytes() for path in Path("results").rglob("*") if path.is_file()}

    FILE.write_text(solution("return x * (2 + self.training)"))
    (other := FILE.with_name("b.py")).write_text(solution("return x * 2"))
    assert call(FILE, "--check-only")["results"][0]["verdict"] == "incorrect"
    before, flags = published(), ("--mode", "eval", "--only-sizes")
    explained = call("explain", FILE, *flags)["result"]
    (change,) = call("compare", FILE, other, *flags, "--margin", 1e6)["changes"]
    assert explained["verdict"] == change["after"]["verdict"] == "correct" and published() == before
    assert change["before"]["created"] == explained["created"]  # it was not judged again


@contextmanager
def read_only(folder):
    """Root too must heed the permissions, so this thread lays down its capabilities meanwhile."""
    libc, header, held = ctypes.CDLL(None), (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    assert libc.capget(header, held) == 0
    modes = {path: path.stat().st_mode for path in (folder, *folder.rglob("*"))}
    for path, mode in modes.items():
        path.chmod(mode & ~0o222)
    assert libc.capset(header, (ctypes.c_uint32 * 6)(held[0] & ~0b10, *held[1:])) == 0  # CAP_DAC_OVERRIDE
    try:
        yield
    finally:
        libc.capset(header, held)
        for path, mode in modes.items():
            path.chmod(mode)


def test_a_read_only_results_folder_is_explained_and_left_as_it_is(call, capsys):
    store(profiles=(Profile("eval", (Launch("my_kernel", 5, 3, 7, True),), (), 0, 0),))
    before = sorted(Path("results").rglob("*"))
    with read_only(Path("results")):
        assert "my_kernel" in Path(call("explain", FILE)["trace"]).read_text()
        assert main(["explain", str(FILE), "--trace", "results/asked.json"]) == 1
        FILE.write_text(solution("raise KeyError('edited')"))
        assert main(["explain", str(FILE)]) == 0
        out, err = capsys.readouterr()
        assert "Cannot write results/asked.json" in err
        assert "edited" in Path(out.split("All of it: ")[1].splitlines()[0]).read_text()
        assert main(["explain", str(FILE)]) == 0 and not capsys.readouterr().err  # it is not judged again
    assert sorted(Path("results").rglob("*")) == before
