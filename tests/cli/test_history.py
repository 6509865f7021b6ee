"""`history`, `--restore`, and how a run stands against the earlier attempts."""

from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest

from harness import Settings, Verdict
from harness.cli.main import main
from harness.record import Dependency
from harness.results.store import Store
from harness.sources.paired import problem_hash

from made_records import HOSTILE, record
from texts import lay_out, problem, solution

PROBLEM, MINE = problem("return x"), Path("solutions/p/mine.py")


def text(number):
    return solution(f"return x  # é {number}")


def attempt(number, value, **fields):
    usual = {"source": text(number), "solution_path": str(MINE), "problem_hash": problem_hash(PROBLEM)}
    return record("mine", value, **usual | fields)


def stored(*attempts):
    for one in attempts:
        Store(Path("results")).add(one)


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    lay_out(tmp_path, PROBLEM, mine=text(0))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def judged_as(monkeypatch):
    """The main job gets this record from its evaluator."""

    def choose(made):
        evaluator = SimpleNamespace(settings=Settings(), card=SimpleNamespace(name="Card A"), versions={})
        evaluator.run = lambda jobs, _: ((job, made) for job in jobs)
        monkeypatch.setattr("harness.cli.options.evaluator_from", lambda *_: nullcontext(evaluator))

    return choose


def test_the_best_is_the_first_in_rank_of_those_measured_like_the_newest(call, capsys):
    stored(
        attempt(1, 9, problem_hash="earlier"),
        attempt(2, 3.05),
        attempt(3, 8, verdict=Verdict.FRAGILE),
        attempt(4, 7, settings=Settings(mode="eval")),
        attempt(5, 4, eager_us=1600.0),  # its speedup is higher only because eager was slow
        attempt(6, None, verdict=Verdict.INCORRECT, reason=HOSTILE),
        attempt(7, None, settings=Settings(check_only=True)),
    )
    found = call("history", MINE)
    assert [one["attempt"] for one in found["attempts"]] == [1, 2, 3, 4, 5, 6, 7] and found["best"] == 2
    assert found["attempts"][5]["feedback"].startswith("The solution is incorrect.") and MINE.read_text() == text(0)
    assert main(["history", str(MINE)]) == 0
    out = capsys.readouterr().out
    rows = {line.split()[0]: line for line in out.split("\n") if line.strip()}
    assert "3.05x" in rows["2"] and rows["2"].endswith("best") and "\x1b" not in out
    assert "another version" in rows["1"] and "eval mode only" in rows["4"] and f"history {MINE} --restore best" in out


def test_restoring_loses_no_text(call):
    stored(attempt(1, 3), attempt(2, 2))
    MINE.chmod(0o640)
    assert call("history", MINE, "--restore", "best")["kept"] == f"{MINE}.unjudged"
    assert (MINE.read_text(), Path(f"{MINE}.unjudged").read_text()) == (text(1), text(0))
    assert call("history", MINE, "--restore", 2)["kept"] is None and MINE.read_text() == text(2)
    reply = f"My reasoning.\n```python\n{text(2)}```\n".encode("utf-16")
    MINE.write_bytes(reply)
    assert Path(call("history", MINE, "--restore", 1)["kept"]).read_bytes() == reply
    assert Path(f"{MINE}.unjudged").read_text() == text(0) and MINE.stat().st_mode & 0o777 == 0o640


def test_a_link_stays_a_link_and_a_deleted_file_comes_back(call):
    stored(attempt(1, 3))
    MINE.rename("real.py")
    MINE.symlink_to(Path("real.py").absolute())
    call("history", MINE, "--restore", 1)
    assert MINE.is_symlink() and Path("real.py").read_text() == text(1)
    MINE.unlink()
    Store(Path("results")).drop(attempt(1, 3))
    assert call("history", MINE, "--restore", "best")["restored"] == 1 and MINE.read_text() == text(1)


def test_it_warns_of_what_it_cannot_bring_back(capsys):
    stored(attempt(1, 3, problem_hash="earlier", dependencies=(Dependency("kernel.cu", "then"),)), attempt(2, 2))
    assert main(["history", str(MINE), "--restore", "1"]) == 0
    warned = capsys.readouterr().err
    assert "kernel.cu, which changed since" in warned and "another version of the problem" in warned


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--restore", "best"], "No attempt was accepted"),
        (["--restore", "0"], "from 1 to 2"),
        (["--restore", "3"], "from 1 to 2"),
        (["--restore", "2"], "no text"),
        (["--results", "elsewhere"], "holds no attempt"),
    ],
)
def test_what_cannot_be_restored_is_refused(capsys, words, message):
    stored(attempt(1, None, verdict=Verdict.CRASHED), attempt(2, None, verdict=Verdict.COMPILE_ERROR, source=""))
    assert main(["history", str(MINE), *words]) == 2
    assert message in capsys.readouterr().err and MINE.read_text() == text(0)


def test_small_losses_in_a_row_show_against_the_best(judged_as, call, capsys):
    stored(attempt(1, 3.0), attempt(2, 2.95), attempt(3, 2.9), attempt(4, None, verdict=Verdict.CRASHED))
    judged_as(attempt(5, 2.85))
    assert main([str(MINE)]) == 0
    out = capsys.readouterr().out
    assert "Against the last attempt (3, 2.90x): too close to call" in out
    assert "Against the best attempt (1, 3.00x): slower: 0.950x" in out and f"history {MINE} --restore best" in out
    judged_as(attempt(6, 4.0))
    found = call(MINE)
    assert (found["attempt"], found["best_attempt"], found["against_best"]["outcome"]) == (6, 1, "faster")
    assert found["change"]["before"]["speedup"] == pytest.approx(2.85)
    assert found["results"][0]["feedback"].startswith("The solution is correct.")
    judged_as(attempt(7, 5.0))
    assert main([str(MINE)]) == 0
    assert "last and best attempt (6, 4.00x): faster" in (out := capsys.readouterr().out) and "best so far" in out
