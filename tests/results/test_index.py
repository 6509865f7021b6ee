"""The index is a cache: the reports are the same with it, without it and after any change to the records."""

import json
import random
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from harness import Settings, Verdict
from harness.cli.judging import judge_and_publish
from harness.record import Dependency, Record
from harness.report import as_json, parts, terminal
from harness.report.publish import publish_store
from harness.results import index, store
from harness.results.excerpt import Excerpt
from harness.results.store import Store, whole
from harness.sources.discover import find_jobs
from harness.sources.paired import problem_hash

from made_records import HOSTILE, publish, record, sample
from texts import lay_out


@pytest.fixture(autouse=True)
def _any_folder_is_indexed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HARNESS_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(index, "FEWEST_TO_INDEX", 1)
    monkeypatch.setattr("harness.cli.judging.FEWEST_TO_INDEX", 3)
    monkeypatch.setattr("os.fsync", lambda _: None)


@pytest.fixture
def reads(monkeypatch):
    """The solutions whose record files are parsed."""
    names, read = [], store._data
    monkeypatch.setattr(store, "_data", lambda file: names.append(file.parent.name) or read(file))
    return names


@pytest.fixture
def results():
    made = Store(Path("results"))
    for one in (
        record("a", None, verdict=Verdict.INCORRECT, reason="Off in train mode."),
        record("a", settings=Settings(mode="eval"), own_kernel="unused", audit=("Zeros pass.",)),
        record("b", 9, card="Card B"),
        record("b", 3, source="print('b')"),
        record(HOSTILE + "\udcff", None, verdict=Verdict.CRASHED, reason=HOSTILE, log=HOSTILE),
        sample("run", 1),
        sample("run", 2, None, Verdict.NEEDS_GPU),
    ):
        made.add(one)
    return made


def files(folder):
    found = (path for path in Path(folder).rglob("*.*") if "records" not in path.parts and path.name != ".lock")
    return {path.relative_to(folder): path.read_bytes() for path in found}


def assert_as_from_the_records(results):
    publish_store(results)
    contents = Store(results.folder).read()
    publish(Path("direct"), (*contents.under_other_settings, *contents.records))
    assert files(results.folder) == files("direct")


def test_the_reports_are_those_of_the_whole_records(results):
    for _ in range(2):
        assert_as_from_the_records(results)
    assert "Under other settings" in Path("results/results.csv").read_text()
    assert tuple(map(whole, parts.excerpts(results).records)) == results.read().records


def test_an_excerpt_is_no_record_and_lacks_what_it_does_not_hold(results):
    derived = {"has_builds", "source_digest", "timed_at", "file", "number"}
    for excerpt, full in zip(parts.excerpts(results).records, results.read().records, strict=True):
        assert {name: vars(full)[name] for name in vars(excerpt).keys() - derived}.items() <= vars(excerpt).items()
        assert not isinstance(excerpt, Record) and not any(hasattr(excerpt, name) for name in ("failures", "timings"))


def test_only_what_is_new_is_read_and_only_what_changed_is_written(results, reads):
    publish_store(results)
    before = {path: Path("results", path).stat().st_ino for path in files("results")}
    reads.clear()
    publish_store(Store(Path("results").absolute()))
    assert reads == [] and before == {path: Path("results", path).stat().st_ino for path in before}
    results.add(record("new"))
    publish_store(results)
    assert reads == ["new"]


def newest_file(solution):
    return max(Path("results/records/p", solution).glob("*.json"))


@pytest.mark.parametrize(
    "change",
    [
        lambda: Store(Path("results")).add(record("b", 5)),
        lambda: shutil.rmtree("results/records/p/b"),
        lambda: newest_file("a").unlink(),
        lambda: newest_file("b").write_text(newest_file("b").read_text().replace('"correct"', '"invalid"')),
        lambda: newest_file("a").write_text("{"),
        lambda: shutil.rmtree("cache"),
        lambda: next(Path("cache").rglob("*.sqlite")).write_bytes(b"no database" * 1000),
        lambda: (file := next(Path("cache").rglob("*.sqlite"))).write_bytes(file.read_bytes()[:20_000]),
        lambda: shutil.rmtree("cache") or Path("cache").touch(),
    ],
    ids=["added", "row removed", "record removed", "edited", "damaged", "deleted", "garbage", "cut short", "no cache"],
)
def test_any_change_to_the_records_or_the_index(results, change):
    publish_store(results)
    change()
    assert_as_from_the_records(results)


def test_no_damage_inside_the_index_changes_a_report(results):
    publish_store(results)
    expected, (file,) = files(results.folder), Path("cache").rglob("*.sqlite")
    whole_index, draws = file.read_bytes(), random.Random(0)
    used = [at for at, byte in enumerate(whole_index) if byte]
    for _ in range(25):
        at = draws.choice(used)
        damage = draws.choice([bytes([whole_index[at] ^ 1]), draws.randbytes(8), bytes(300)])
        file.write_bytes(whole_index[:at] + damage + whole_index[at + len(damage) :])
        publish_store(results)
        assert files(results.folder) == expected


def test_a_damaged_record_is_named_every_time(results):
    newest_file("a").write_text("{")
    assert [len(publish_store(results).unreadable) for _ in range(2)] == [1, 1]


def test_other_code_and_a_removed_folder_leave_no_index_behind(results, monkeypatch):
    publish_store(results)
    monkeypatch.setattr(parts, "_code_version", lambda: "newer")
    monkeypatch.setitem(parts.MAKERS, "csv", lambda *_: "another row\n")
    publish_store(results)
    assert "another row" in Path("results/results.csv").read_text()
    Path("results").rename("moved")
    publish_store(Store(Path("moved")))
    assert len(list(Path("cache").rglob("*.sqlite"))) == 1


def test_a_rerun_resumes_from_excerpts_and_shows_whole_records(tmp_path, reads, capsys):
    lay_out(tmp_path, "the problem", **{name: f"# {name}" for name in "abcd"})
    Path("data").write_text("1")
    results, judged = Store(Path("results")), []

    def run(jobs, _):
        for job in jobs:
            judged.append(job.solution.name)
            fields = {"problem_hash": problem_hash(job.problem.text), "solution_hash": job.solution.digest}
            fields |= {"source": job.solution.text, "solution_path": job.solution.path, "notes": ("A note.",)}
            yield job, record(job.solution.name, dependencies=(Dependency("gone", "missing"),), **fields)

    evaluator = SimpleNamespace(run=run, settings=Settings(), card=SimpleNamespace(name="Card A"), versions={})

    def rerun(*targets):
        judged.clear(), reads.clear(), capsys.readouterr()
        return judge_and_publish(
            find_jobs(Path("problems"), Path("solutions"), targets), evaluator, results, force=False
        )

    first, _ = rerun()
    Path("solutions/p/_unused.py").touch()
    again, boards = rerun()
    assert (judged, reads) == ([], []) and all(isinstance(one, Excerpt) for one in again)
    assert list(map(json.loads, parts.summaries(again, results))) == list(map(as_json.own_fields, first))
    terminal.show(again, boards, results)
    assert "400 us" in (shown := capsys.readouterr().out) and "A note." in shown
    assert list(map(whole, rerun()[0])) == first

    Path("solutions/p/c.py").write_text("# changed")
    rerun(Path("solutions/p/c.py"))
    assert judged == ["c"] and set(reads) == {"c"}
    results.add(replace(first[0], settings=Settings(check_only=True), created="2027"))
    rerun()
    assert judged == ["a"]
