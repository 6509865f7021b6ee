"""What a results folder keeps and shows after several runs. A fake evaluator obeys each solution's text."""

import csv
import json
import re
import shutil
from contextlib import nullcontext
from pathlib import Path

import pytest

from harness import Verdict
from harness.cli.main import main
from harness.engine.protocol.evaluating import Order
from harness.report.publish import publish_store
from harness.results.store import Store
from harness.schedule.provenance import stamp
from harness.schedule.task import Task
from harness.system.cards import Card

from made_records import record

RIGHT, WRONG = "'correct'", "'incorrect'"


class Fake:
    """A solution is an expression in the settings, which gives its verdict."""

    card, versions = Card("cuda", "Card A", "9.0"), {"torch": "0"}

    def __init__(self):
        self.judged = []

    def under(self, _, settings):
        self.settings = settings
        return nullcontext(self)

    def run(self, jobs, _):
        for job in jobs:
            self.judged.append(job.solution.path)
            verdict = Verdict(eval(job.solution.text.splitlines()[-1], dict(vars(self.settings))))
            made = record(train=2.0 if verdict.accepted else None, verdict=verdict, reason="why", log=job.solution.path)
            yield job, stamp(made, Task(job, self.settings, 1, Order()), self.card, self.versions, 0)


@pytest.fixture(autouse=True)
def fake(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("harness.cli.options.evaluator_from", (made := Fake()).under)
    for number in range(1, 5):
        write(f"kb/level1/{number}_Op.py", f"# {number}")
    return made


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def run_of(folder, *texts):
    for number, text in enumerate(texts, 1):
        write(f"{folder}/level_1_problem_{number}_sample_0_kernel.py", text)
    return "--problems", Path("kb").absolute(), "--solutions", folder


def rows(*columns):
    with open("results/results.csv", encoding="utf-8") as file:
        return [tuple(row[name] for name in columns) for row in csv.DictReader(file)]


def scores(call):
    table = call("score")["table"]
    return {(row["run"], row["venue"].removeprefix("Card A")): row["figures"]["correct"]["value"] for row in table}


@pytest.mark.parametrize(
    ("first", "second", "names"),
    [("runs/a", "runs/b", ("a", "b")), ("one/samples", "two/samples", ("samples", "two/samples"))],
)
def test_a_second_run_does_not_hide_the_first(call, fake, first, second, names):
    runs = run_of(first, RIGHT, WRONG, WRONG, WRONG), run_of(second, RIGHT, RIGHT, RIGHT, "'crashed'")
    for flags in (*runs, *runs):
        call(*flags)
    assert scores(call) == {(names[0], ""): 0.25, (names[1], ""): 0.75} and len(fake.judged) == 8
    assert sorted(rows("run")) == [(name,) for name in names for _ in range(4)]
    assert len(list(Path("results/kernelbench").glob("*/eval_results.json"))) == 2
    lines = [line for line in Path("results/leaderboard.md").read_text().splitlines() if "problem_1" in line]
    assert len({line.split("|")[2] for line in lines}) == 2


def test_runs_that_are_judged_from_inside_their_folders_stay_apart(call, monkeypatch, tmp_path):
    for name, text in (("a", RIGHT), ("b", WRONG)):
        problems = run_of(name, text)[:2]
        with monkeypatch.context() as inside:
            inside.chdir(name)
            call(*problems, "--solutions", ".", "--results", tmp_path / "results")
    assert scores(call) == {("a", ""): 0.25, ("b", ""): 0}


def test_a_run_is_one_run_when_it_has_moved_or_is_judged_from_above(call, fake):
    call(*run_of("old/a", RIGHT, WRONG))
    shutil.move("old", "runs")
    call(*run_of("runs/a", RIGHT, RIGHT))
    assert len(fake.judged) == 3
    call(*run_of("runs"))
    assert scores(call) == {("a", ""): 0.5} and len(rows("run")) == 2


@pytest.mark.parametrize("is_judged_again", [False, True])
def test_a_run_that_has_moved_keeps_its_name_from_another(call, fake, is_judged_again):
    texts = RIGHT, WRONG, WRONG, WRONG
    call(*run_of("old/samples", *texts))
    shutil.move("old", "kept")
    moved, other = run_of("kept/samples", *texts), run_of("new/samples", RIGHT, RIGHT, RIGHT, "'crashed'")
    for flags in (*[moved] * is_judged_again, other, moved, other):
        call(*flags)
    assert scores(call) == {("samples", ""): 0.25, ("new/samples", ""): 0.75} and len(fake.judged) == 8


def test_each_run_shows_its_own_log(capsys):
    for name in "aba":
        assert main(list(map(str, run_of(name, WRONG)))) == 0
        log = capsys.readouterr().out.split("Log: ")[1].splitlines()[0]
        assert Path(Path(log).read_text()).parent.name == name


@pytest.mark.parametrize(
    ("flags", "passes", "venue"),
    [
        (["--require-kernel"], "not require_kernel", ", own kernel required"),
        (["--backward"], "not backward", ", gradients checked"),
        (["--sanitize"], "not sanitize", ", sanitized"),
        (["--mode", "train"], "mode == 'both'", ", train mode only"),
        (["--sandbox", "strict"], "sandbox == 'auto'", ", sandbox strict"),
        (["--stock-build"], "not stock_build", ", stock build"),
        (["--timeout", 5, "--force"], "timeout_s > 5", ", timeout 5 s"),
        (["--memory", 2, "--force"], "not memory_gib", ", memory 2 GiB"),
    ],
)
def test_a_setting_that_changes_a_verdict_gets_a_row_of_its_own(call, flags, passes, venue):
    run = run_of("a", RIGHT, f"{RIGHT} if {passes} else {WRONG}", WRONG, WRONG)
    call(*run), call(*run, *flags)
    assert scores(call) == {("a", ""): 0.5, ("a", venue): 0.25}
    assert Path("results/leaderboard.md").read_text().count("### 2_Op") == 2


def test_a_longer_timeout_keeps_the_passes_and_one_that_changes_nothing_divides_nothing(call, fake):
    run = run_of("a", RIGHT, f"{RIGHT} if timeout_s > 500 else 'timeout'", WRONG)
    call(*run), call(*run, "--timeout", 200)
    assert scores(call) == {("a", ""): 0.25}
    call(*run, "--timeout", 600)
    assert scores(call) == {("a", ""): 0.25, ("a", ", timeout 200 s"): 0.25, ("a", ", timeout 600 s"): 0.5}


@pytest.mark.parametrize("flags", [("--mode", "eval"), ("--check-only",)])
def test_judging_the_failures_in_another_way_leaves_the_runs_figures_alone(call, flags):
    call(*run_of("a", RIGHT, WRONG, WRONG, WRONG))
    exported = Path("results/eval_results.json").read_text()
    call(*run_of("a", RIGHT, RIGHT, RIGHT), "--id", "2,3", *flags)
    assert scores(call)["a", ""] == 0.25 and Path("results/eval_results.json").read_text() == exported
    assert list(json.loads(exported)) == list("1234")


def test_compare_pairs_each_run_with_itself_and_under_the_same_settings(call):
    a, b = run_of("a", f"{WRONG} if backward else {RIGHT}"), run_of("b", WRONG)
    call(*a), call(*a, "--backward"), call(*b)
    shutil.copytree("results", "before")
    call(*a)
    assert [one["outcome"] for one in call("compare", "before", "results")["changes"]] == ["too_close", "both_fail"]


@pytest.mark.parametrize("command", [(), ("--watch",), ("serve",)])
@pytest.mark.parametrize(
    ("name", "text"),
    [("results.csv", "problem,solution,verdict,notes\n"), ("leaderboard.md", "# Leaderboard\n\nMine.\n")],
)
def test_a_users_own_file_is_not_replaced(capsys, fake, command, name, text):
    flags = () if "serve" in command else map(str, run_of("a", RIGHT))
    write(f"results/{name}", text), write("results/.lock", "")
    assert main([*command, *flags]) == 2 and not fake.judged
    assert re.search(f"results/{name} .* --results", capsys.readouterr().err)
    assert Path("results", name).read_text() == text and not Path("results/records").exists()


def test_leftover_reports_are_replaced_but_not_a_copy_without_its_records(call):
    publish_store(Store(Path("results")))
    for _ in range(2):
        call(*run_of("a", RIGHT))
        shutil.rmtree("results/records")
    Path("copy").mkdir(), shutil.copy("results/results.csv", "copy")
    assert main([*map(str, run_of("a")), "--results", "copy"]) == 2


@pytest.fixture
def project(call):
    """Two problems, of which one is paired. Returns the folder's record files."""
    for name in ("solutions/p/kept.py", "solutions/p/gone.py", "solutions/q/other.py", "problems/q.py"):
        write(name, RIGHT)
    write("problems/p.py", f"ModelNew = None\n{RIGHT}")
    call()
    return sorted(Path("results").rglob("*.json"))


@pytest.mark.parametrize("targets", [(), ("solutions",), ("solutions/p",), ("problems/p.py",)])
def test_a_deleted_solution_loses_its_row_and_keeps_its_records(call, fake, project, targets):
    Path("solutions/p/gone.py").unlink()
    call("solutions/p/kept.py"), call("solutions/q")
    assert ("gone",) in rows("solution")
    call(*targets), call("solutions/q/other.py")
    assert rows("solution") == [("kept",), ("paired",), ("other",)]
    assert (
        "gone" not in Path("results/leaderboard.md").read_text()
        and call("score")["table"][0]["figures"]["solutions"] == 3
    )
    write("solutions/p/gone.py", RIGHT)
    call()
    assert (
        ("gone",) in rows("solution") and len(fake.judged) == 4 and sorted(Path("results").rglob("*.json")) == project
    )


def test_a_deleted_folder_and_a_deleted_paired_solution_lose_their_rows_from_any_working_directory(
    call, project, monkeypatch, tmp_path
):
    shutil.rmtree("solutions/q"), write("problems/p.py", RIGHT)
    with monkeypatch.context() as elsewhere:
        elsewhere.chdir("kb")
        call("--problems", tmp_path / "problems", "--results", tmp_path / "results")
    assert rows("solution") == [("gone",), ("kept",)]


def test_a_solution_that_is_deleted_after_its_folder_has_moved_loses_its_row(call, fake, project):
    shutil.move("solutions", "elsewhere")
    call("--solutions", "elsewhere")
    Path("elsewhere/p/gone.py").unlink()
    call("--solutions", "elsewhere")
    assert rows("solution") == [("kept",), ("paired",), ("other",)] and len(fake.judged) == 4


def test_a_sample_that_is_deleted_after_its_run_has_moved_loses_its_row(call):
    call(*run_of("old/a", RIGHT, RIGHT, RIGHT))
    shutil.move("old", "runs")
    call(*run_of("runs/a"))
    Path("runs/a/level_1_problem_3_sample_0_kernel.py").unlink()
    call(*run_of("runs/a", WRONG))
    assert rows("verdict") == [("incorrect",), ("correct",)]


def test_a_selection_or_another_runs_folder_drops_nothing_that_exists_or_lies_elsewhere(call):
    a, b = run_of("kb/runs/a", RIGHT, RIGHT, RIGHT), run_of("runs/b", RIGHT, RIGHT, RIGHT)
    call(*a), call(*b)
    shutil.rmtree("kb/runs/a"), Path("runs/b/level_1_problem_3_sample_0_kernel.py").unlink()
    call(*b, "--id", 1)
    assert scores(call) == {("a", ""): 0.75, ("b", ""): 0.5}
