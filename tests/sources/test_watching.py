"""Watching a folder that is too large to search at every look."""

from pathlib import Path

import pytest

from harness.sources import watching
from harness.sources.discover import find_jobs
from harness.sources.watching import WatchedJobs

from texts import lay_out


def everything(*targets):
    return find_jobs(Path("problems"), Path("solutions"), targets)


@pytest.fixture
def watched(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(watching, "_QUICK_SEARCH_S", 0)
    monkeypatch.setattr(watching, "_PAUSE_FACTOR", 10**9)
    monkeypatch.setattr(watching, "_COARSEST_CLOCK_NS", 0)
    lay_out(tmp_path, "the problem", first="1", second="import first", third="import kernels")
    Path("problems/q.py").write_text("another")
    Path("solutions/p/kernels").mkdir()
    searches = []
    made = WatchedJobs(lambda: searches.append(1) or everything(), everything)
    made.poll()
    searches.clear()
    return made, searches


def write(path, text="changed"):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(text)


@pytest.mark.parametrize(
    ("change", "is_searched"),
    [
        (lambda: write("solutions/p/notes.txt"), False),
        (lambda: write("solutions/p/first.py"), False),
        (lambda: write("solutions/p/.swap") or Path("solutions/p/.swap").replace("solutions/p/third.py"), False),
        (lambda: write("solutions/p/new.py"), False),
        (lambda: write("solutions/q/new.py"), True),
        (lambda: write("solutions/p/_helper.py"), True),
        (lambda: write("solutions/p/kernels/a.cu"), True),
        (lambda: write("problems/p.py"), True),
        (lambda: Path("solutions/p/first.py").unlink(), True),
    ],
    ids=["no source", "saved", "renamed over", "new", "new folder", "helper", "subfolder", "problem", "removed"],
)
def test_a_poll_finds_what_a_search_would(watched, change, is_searched):
    jobs, searches = watched
    change()
    jobs.poll()
    assert jobs.jobs == {job.row: job for job in everything()} and bool(searches) == is_searched


def test_two_saves_within_one_tick_of_a_coarse_clock(watched, monkeypatch):
    jobs, _ = watched
    states = watching._states(jobs._folders)
    monkeypatch.setattr(watching, "_states", lambda _: states)
    monkeypatch.setattr(watching, "_COARSEST_CLOCK_NS", 60 * 10**9)
    write("solutions/p/first.py", "2")
    jobs.poll()
    assert jobs.jobs["p", "first"].solution.text == "2"
