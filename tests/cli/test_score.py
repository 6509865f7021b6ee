"""`score A B C`: the paper's table."""

import csv
import io
import json
import re
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from harness import Settings, Verdict
from harness.cli.main import main
from harness.record import Build
from harness.report.publish import publish_store
from harness.report.wording import one_line
from harness.results.store import Store

from made_records import HOSTILE, record, sample


@pytest.fixture(autouse=True)
def _two_levels_of_four_problems(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("FORCE_COLOR", "COLUMNS"):
        monkeypatch.delenv(name, raising=False)
    for level in (1, 2):
        Path(f"kb/level{level}").mkdir(parents=True)
        for number in range(1, 5):
            Path(f"kb/level{level}/{number}_Op{level}.py").touch()


@pytest.fixture
def score(capsys):
    def run(*arguments):
        assert main(["score", *arguments]) == 0
        return capsys.readouterr().out

    return run


def stored(folder, *records):
    for one in records:
        Store(Path(folder)).add(one)
    return folder


def table(score, *arguments):
    return list(csv.DictReader(io.StringIO(score(*arguments, "--format", "csv"))))


def figures(row, *names):
    return [float(row[name]) if row[name] else None for name in names]


def three_runs():
    first = stored(
        "A",
        sample("big", 1, 4, own_kernel="used"),
        sample("big", 2, 1, Verdict.FRAGILE, own_kernel="unused"),
        sample("big", 3, None, Verdict.COMPILE_ERROR),
        sample("big", 3, 3, index=1, own_kernel="used"),
        sample("big", 1, 2, level=2),
    )
    second = stored("B", sample("small", 1, None, Verdict.INCORRECT))
    return first, second, stored("C", sample("unrun", 1, None, Verdict.NEEDS_GPU))


def test_a_row_for_each_run_by_level(score):
    rows = table(score, *three_runs())
    assert [(row["level"], row["results"], row["run"]) for row in rows] == [
        (level, *names) for level in "12" for names in (("A", "big"), ("B", "small"), ("C", "unrun"))
    ]
    names = ("problems", "compiled", "correct", "fast_1", "geometric_mean", "pass@1", "pass@2", "own_kernel")
    assert figures(rows[0], *names) == pytest.approx([4, 0.5, 0.5, 0.25, 2, 2.5 / 4, 0.75, 2 / 3], abs=1e-4)
    assert figures(rows[0], "correct_low", "correct_high") == pytest.approx([0.15, 0.85], abs=1e-3)
    assert figures(rows[1], *names) == [4, 0.25, 0, 0, None, 0, None, None]
    assert figures(rows[2], *names) == figures(rows[4], *names) == [None] * 8


def test_every_rate_has_an_interval_around_it(score):
    row = table(score, *three_runs())[0]
    names = [name.removesuffix("_low") for name in row if name.endswith("_low")]
    assert len(names) == 12
    for name in names:
        low, value, high = figures(row, f"{name}_low", name, f"{name}_high")
        assert low <= value <= high and low < high


def test_other_ways_to_count(score):
    three_runs()
    assert figures(table(score, "A", "--best-sample")[0], "correct", "fast_1") == [0.75, 0.5]
    assert figures(table(score, "A", "--fragile-as-miss")[0], "correct", "compiled", "own_kernel") == [0.25, 0.5, 1]
    (row,) = table(score, "--level", "1", "A", "--p", "3.5", "--k", "2", "9")
    assert figures(row, "fast_3.5", "pass@2", "pass@9") == [0.25, 0.75, None]
    shown = score("A")
    for line in (r"fragile as a miss +4 +0.250", r"best sample +4 +0.750", "no kernel of their own: 1"):
        assert re.search(line, shown)


@pytest.mark.parametrize("form", ["terminal", "markdown", "latex"])
def test_what_was_not_measured_is_a_dash(score, form):
    shown = score(three_runs()[2], "--format", form)
    assert "0.000" not in shown and len(re.findall(r" --?(?= |\n)", shown)) >= 12


def one_right_of_four(run, others):
    return stored(run, sample(run, 1, verdict=Verdict.FRAGILE), *(sample(run, n, None, others) for n in (2, 3)))


@pytest.mark.parametrize("verdict", [verdict for verdict in Verdict if not verdict.scored])
def test_a_sample_that_could_not_be_judged_stays_in_the_denominator(score, verdict):
    honest, dodging = table(score, one_right_of_four("A", Verdict.INCORRECT), one_right_of_four("B", verdict))
    names = ("problems", "correct", "fast_1", "pass@1")
    assert figures(honest, *names) == figures(dodging, *names) == [4, 0.25, 0.25, 0.25]
    assert figures(dodging, "compiled", "tried", "unjudged", "fragile") == [0.25, 3, 2, 1]
    stored("B", sample("B", 1, None, verdict, index=1))
    assert figures(table(score, "B")[0], "pass@1", "pass@2") == [0.125, 0.25]


@pytest.mark.parametrize("form", ["terminal", "markdown", "latex"])
def test_every_form_counts_what_was_tried_unjudged_and_fragile(score, form):
    shown = re.sub(r"[ |&]+", " ", score(one_right_of_four("A", Verdict.NEEDS_GPU), "--format", form))
    assert "problems tried unjudged fragile" in shown and "A 1 4 3 2 1 " in shown


@pytest.mark.parametrize(
    "finding", ["zeros would pass", "a constant would pass", "a stale output would pass (workload decode)"]
)
def test_a_problem_with_a_constant_answer_is_left_out_for_all_runs_alike(score, finding):
    stored("A", sample("lazy", 1, 500, audit=(finding,)), sample("lazy", 2, 2), sample("lazy", 1, 3, level=2))
    stored("B", sample("failed", 1, None, Verdict.COMPILE_ERROR), sample("failed", 2, 2), sample("absent", 2, 2))
    rows = table(score, "A", "B", "--level", "1")
    assert [figures(row, "problems", "fast_1", "geometric_mean") for row in rows] == [[3, 0.33333, 2]] * 3
    assert figures(table(score, "A")[1], "problems", "geometric_mean") == [4, 3]
    assert all(
        "does not depend on the inputs: 1_Op1." in score("A", "--format", form) for form in ("terminal", "latex")
    )
    publish_store(Store(Path("A")))
    exported = Path("A/kernelbench/lazy_level1")
    assert list(json.loads((exported / "eval_results.json").read_text())) == ["2"]
    assert len(json.loads((exported / "eval_baseline.json").read_text())["level1"]) == 3


def test_only_a_constant_answer_in_the_problems_current_version_leaves_it_out(score):
    stored("A", record(train=500, audit=("zeros would pass",)))
    assert figures(table(score, "A")[0], "problems", "fast_1", "geometric_mean") == [None] * 3
    stored("A", record("b", problem_hash="fixed", audit=("the output does not depend on input 1",)))
    assert figures(table(score, "A")[0], "problems", "fast_1", "geometric_mean") == [1, 1, 2]


def test_failed_builds_on_a_machine_without_a_gpu_say_nothing_of_correctness(score):
    built = (Build("ops", "key", "split", True, False, 1, 1, ()),)
    waiting = [sample("m", number, None, Verdict.NEEDS_GPU, builds=built) for number in (1, 2, 3)]
    (row,) = table(score, stored("A", *waiting, sample("m", 4, None, Verdict.COMPILE_ERROR)))
    assert figures(row, "compiled", "correct", "fast_1", "pass@1") == [0.75, None, None, None]


@pytest.mark.parametrize("partial", [Settings(check_only=True), Settings(sizes=(8,), only_sizes=True)])
def test_a_result_that_lacks_some_checks_is_neither_a_hit_nor_a_miss(score, partial):
    stored("A", sample("m", 1), sample("m", 2, None, settings=partial), sample("m", 2, index=1))
    stored("A", sample("m", 3, None, Verdict.INVALID), sample("m", 3, None, settings=partial))
    full, checked = table(score, "A")
    assert figures(full, "problems", "correct") == pytest.approx([3, 1 / 3], abs=1e-4)
    assert "checked" in checked["measured_on"] and figures(checked, "correct", "fast_0") == [None, None]
    assert len(json.loads(score("A", "--json"))["scores"]) == 1
    publish_store(Store(Path("A")))
    entries = json.loads(Path("A/eval_results.json").read_text())
    assert {number: own[0]["correctness"] for number, own in entries.items()} == {"1": True, "2": True, "3": False}
    assert list(json.loads(Path("A/eval_baseline.json").read_text())["level1"]) == [f"{n}_Op1.py" for n in (1, 3, 4)]


def test_the_wall_clock_scores_unless_the_run_or_the_call_asks_for_gpu_time(score):
    stored("gpu", record(train=0.5, gpu=2, settings=Settings(rank="gpu")))
    stored("wall", record(train=0.5, gpu=2))
    stored("cpu", record(train=4, device="cpu"))
    stored("old", record(settings=Settings(rank="gpu"), wall_speedups={}, format=1))
    expected = {(): [2, 0.5, 4, 2], ("--rank", "wall"): [0.5, 0.5, 4, None], ("--rank", "gpu"): [2, 2, 4, 2]}
    for flags, means in expected.items():
        rows = table(score, "gpu", "wall", "cpu", "old", *flags)
        assert [figures(row, "geometric_mean", "fast_1") for row in rows] == [[m, m and float(m > 1)] for m in means]


def test_models_by_the_names_that_problems_share(score):
    stored("A", *(record(name, value, problem=p) for p in "pq" for name, value in (("m10", 3), ("m2", 0.5))))
    stored("A", record("m10", problem="r"), record("once", problem="r"))
    found = [(row["run"], *figures(row, "problems", "fast_1")) for row in table(score, "A")]
    assert found == [("all solutions", 3, 1), ("m2", 3, 0), ("m10", 3, 1)]
    stored("B", record())
    assert [len(table(score, "A", "B", *flags)) for flags in ((), ("--by-name",))] == [2, 4]


def test_folders_of_one_name_are_told_apart_and_differences_are_said(score):
    folders = stored("x/results", record()), stored("y/results", record(card="Card B", problem_hash="other"))
    shown = score(*folders, "--results", "./x/results/")
    assert re.search(r"x/results +Card A .*\n.*\ny/results +Card B", shown) and "different versions of 1" in shown


def test_json_keeps_its_fields_and_gains_the_table(score):
    data = json.loads(score(*three_runs(), "--json"))
    assert data["scores"][0].keys() >= {"run", "level", "variant", "venue", "level_found", "summary", "against"}
    assert [(one["results"], one["level"]) for one in data["scores"]] == [("A", 1), ("A", 2), ("B", 1), ("C", 1)]
    assert (
        data["table"][0]["figures"]["fast_p"]["1.0"]["value"]
        == data["scores"][0]["summary"]["headline"]["fast_p"]["1.0"]
    )
    assert data["table"][2]["figures"]["correct"] is None and data["table"][2]["figures"]["unjudged"] == 1
    assert data["scores"][3]["summary"]["headline"]["fast_p"]["1.0"] is None


def test_files_take_their_form_from_their_names_and_keep_text_as_text(score):
    name = HOSTILE.replace("/", "") + r" 50% a_b & \input{x} $^~"
    stored("A", sample(name, 1), sample("[plain]", 1))
    for file in ("paper/t.md", "paper/t.tex", "paper/t.CSV"):
        assert "\x1b" not in score("A", "--output", file)
    tokens = MarkdownIt("commonmark").enable("table").parse(Path("paper/t.md").read_text())
    assert one_line(name) in [piece.content for token in tokens for piece in token.children or ()]
    assert next(csv.DictReader(io.StringIO(Path("paper/t.CSV").read_text())))["run"] == f"'{one_line(name)}"
    latex = Path("paper/t.tex").read_text()
    assert r"50\% a\_b \& \textbackslash{}input\{x\} \$\textasciicircum{}" in latex and "\n{[}plain{]} &" in latex
    columns = len(re.search(r"tabular}{(\w+)}", latex)[1])
    assert [len(re.findall(r"(?<!\\)&", line)) for line in latex.split("\n") if line.endswith(r"\\")] == [
        columns - 1
    ] * 3


def test_eighty_columns_lose_no_figure(score, monkeypatch):
    wide = score(*three_runs())
    for name, value in {"FORCE_COLOR": "1", "NO_COLOR": "1", "COLUMNS": "80", "TERM": "xterm"}.items():
        monkeypatch.setenv(name, value)
    narrow = score("A", "B", "C")
    assert max(map(len, narrow.splitlines())) <= 80
    assert sorted(re.findall(r"\d\.\d+", narrow)) == sorted(re.findall(r"\d\.\d+", wide))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["A", "nowhere"], "nowhere holds no results"),
        (["A", "B", "--level", "3"], "no results of level 3"),
        (["A", "--output", "table.xlsx"], "End it in .md, .tex or .csv"),
        (["A", "--output", "A/results.csv"], "a run's own file"),
        (["A", "--output", "B", "--format", "csv"], "is a folder"),
        (["A", "--format", "latex", "--json"], "Give --output"),
    ],
)
def test_a_wrong_call_says_why(arguments, message, capsys):
    three_runs()
    assert main(["score", *arguments]) == 2 and message in capsys.readouterr().err


@pytest.mark.parametrize("name", ["007", "1e3", "nan", "NA", "-", "caf\udce9"])
def test_a_name_that_looks_like_a_number_or_cannot_be_decoded_stays_a_name(score, name):
    stored(name := f"./{name}", record())
    stored("1.50", record())
    shown = one_line(name[2:])
    assert [row["results"].lstrip("'") for row in table(score, name, "1.50")] == [shown, "1.50"]
    tokens = MarkdownIt("commonmark").enable("table").parse(score(name, "1.50", "--format", "markdown"))
    assert {shown, "1.50"} <= {piece.content for token in tokens for piece in token.children or ()}


def test_latex_needs_no_package_and_rules_off_each_level(score):
    lines = score(*three_runs(), "--format", "latex").splitlines()[1:]
    assert [line.split(" & ")[0] for line in lines] == [
        r"\begin{tabular}{lll" + "r" * 16 + "}",
        *(r"\hline", "results", r"\hline", "A", "B", "C", r"\hline", "A", "B", "C", r"\hline"),
        r"\end{tabular}",
    ]
