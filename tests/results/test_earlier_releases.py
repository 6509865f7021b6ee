"""The records that earlier releases stored keep opening, with every field.

Those in format_1 and published_0_1_2 are 0.1.2's, and those in published_0_2_0 are 0.2.0's. Never write them again.
"""

import csv
import json
import shutil
import zlib
from dataclasses import replace
from statistics import median

import pytest

from harness.cli.main import main
from harness.job import Job, Source
from harness.record.formats import record_from
from harness.report import chart, figures
from harness.report.publish import publish_store
from harness.results.change import Outcome, change
from harness.results.ranking import score
from harness.results.resume import is_reusable
from harness.results.store import Store
from harness.results.sweep import latest
from harness.schedule.ledger import Entry
from harness.settings import Settings
from harness.sources.paired import problem_hash

from made_records import record
from texts import ROOT

FOLDERS = [ROOT / "tests" / name for name in ("format_1", "published_0_1_2", "published_0_2_0")]


def stored_in(folder):
    return [json.loads(path.read_text()) for path in folder.glob("records/*/*/*.json")]


def leaves(data, path=()):
    """Every value by its path. A list is there with its length, so that an empty one counts too."""
    if isinstance(data, dict):
        return {at: leaf for key, value in data.items() for at, leaf in leaves(value, (*path, key)).items()}
    if isinstance(data, list):
        return {path: len(data)} | leaves(dict(enumerate(data)), path)
    return {path: data}


@pytest.mark.parametrize("folder", [*FOLDERS, *(ROOT / "results").glob("nvidia-*")], ids=lambda folder: folder.name)
def test_every_stored_field_comes_back_equal(folder):
    contents, stored = Store(folder).read(), stored_in(folder)
    assert stored and len(contents.records) == len(stored) and not contents.unreadable
    read = {record.created: leaves(record.to_dict()) for record in contents.records}
    for data in stored:
        assert {at: read[data["created"]].get(at, "lost") for at in leaves(data)} == leaves(data)


@pytest.mark.parametrize("release", [FOLDERS[:2], FOLDERS[2:]], ids=["0.1.2", "0.2.0"])
def test_each_release_is_covered_by_failures_timings_profiles_and_builds(release):
    stored = [data for folder in release for data in stored_in(folder)]
    assert all(any(data[name] for data in stored) for name in ("failures", "timings", "profiles", "builds"))


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_they_are_published_and_scored_and_left_as_they_are(folder, tmp_path, capsys):
    copy = shutil.copytree(folder, tmp_path / "results")
    assert publish_store(Store(copy)).unreadable == ()
    with (copy / "results.csv").open(encoding="utf-8") as file:
        rows = {(row["problem"], row["solution"], row["verdict"]) for row in csv.DictReader(file)}
    assert rows == {(data["problem"], data["solution"], data["verdict"]) for data in stored_in(folder)}
    assert main(["score", str(copy), "--json"]) == 0
    scores = json.loads(capsys.readouterr().out)["scores"]
    assert sum(sum(one["summary"]["verdicts"].values()) for one in scores) == len(rows)
    assert all(path.read_bytes() == (copy / path.relative_to(folder)).read_bytes() for path in folder.rglob("*.json"))


def published(solution, **settings):
    """One of 0.2.0's records from an H200, as data."""
    (data,) = (one for one in stored_in(FOLDERS[2]) if one["solution"] == solution)
    return data | {"settings": data["settings"] | settings}


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_their_speedups_are_shown_as_what_they_were(folder):
    for old in Store(folder).read().records:
        on_gpu = old.device == "cuda"
        assert (old.format, old.settings.rank, old.clock) == (1, "gpu", "gpu" if on_gpu else "wall")
        assert old.gpu_speedups == (old.speedups if on_gpu else {}) and old.times.keys() == old.speedups.keys()
        for timing in old.timings:
            assert timing.time.low_us < timing.time.value_us == median(timing.solution_us) < timing.time.high_us
            assert timing.gpu_us == (timing.time.value_us if on_gpu else None)
            assert figures.at_shape(timing).eager_us == pytest.approx(median(timing.eager_us), rel=1e-3)
        assert not (on_gpu and "loop" in old.feedback()) and figures.other_score(old) is None
        assert record_from(old.to_dict()) == old


def test_one_that_was_run_with_rank_wall_keeps_both_figures_and_ranks_by_gpu_time():
    old, usual = record_from(published("hopper_wgmma", rank="wall")), record_from(published("hopper_wgmma"))
    assert replace(old, notes=usual.notes) == usual and "--rank wall" in old.notes[-1]
    assert (score(old).value, old.wall_speedups["eval"].value) == pytest.approx((5.67, 2.98), abs=0.01)
    assert chart.draw([old]).axes[0].get_lines()[1].get_xdata() == pytest.approx([1.3], abs=0.1)  # torch.compile


@pytest.mark.parametrize("rank", ["wall", "gpu"])
def test_they_are_never_ranked_compared_or_scored_with_new_ones(rank, tmp_path, capsys):
    old = record_from(published("fused_triton", rank=rank))
    alike = {name: getattr(old, name) for name in ("problem", "problem_hash", "card")}
    new = record("new", 2.0, settings=replace(old.settings, rank=rank), **alike)
    for one in (old, new):
        Store(tmp_path).add(one)
    assert [len(board.entries) for board in publish_store(Store(tmp_path)).boards] == [1, 1]
    assert "by GPU time, by the method of 0.2.0" in (tmp_path / "leaderboard.md").read_text()
    assert change(old, new).outcome == Outcome.NOT_COMPARABLE and latest([old, new]) == [new]
    assert main(["score", str(tmp_path), "--json", "--rank", rank]) == 0
    table = json.loads(capsys.readouterr().out)["table"]
    means = {"0.2.0" in row["venue"]: row["figures"]["geometric_mean"]["value"] for row in table}
    assert means == pytest.approx({False: 2, True: 2.92 if rank == "gpu" else 1.76}, abs=0.01)


def test_they_are_judged_again():
    job = Job(Source("p", "x = 1"), Source("a", "y = 2"))
    hashes = {"problem_hash": problem_hash(job.problem.text), "solution_hash": job.solution.digest}
    new = record(settings=Settings(rank="gpu"), **hashes)
    old = record_from(new.to_dict() | {"format": 1})
    assert [is_reusable(one, job, new.settings, new.card, {}) for one in (new, old)] == [True, False]


def test_a_servers_ledger_opens_them_too():
    packed = zlib.compress(json.dumps(data := published("fused_triton")).encode())
    assert Entry("task", "key", 1, 0.0, 1.0, packed).record() == record_from(data)
