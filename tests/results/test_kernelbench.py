import json
from pathlib import Path

import pytest

from harness.cli import score
from harness.errors import UsageError
from harness.record import KernelBenchVerdict, Verdict
from harness.results.kernelbench import export
from harness.results.kernelbench.recorded import read_eval_results
from harness.results.kernelbench.runs import runs_in
from harness.results.store import Store

from made_records import HOSTILE, record

RESULTS = Path("results")
PASSED, FAILED = {"compiled": True, "correctness": True}, {"compiled": True, "correctness": False}


@pytest.fixture(autouse=True)
def _two_levels_of_six_problems(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for level in (1, 2):
        Path(f"kb/level{level}").mkdir(parents=True)
        for number in range(1, 7):
            Path(f"kb/level{level}/{number}_Op{level}.py").touch()


def sample(number, speedup=2.0, verdict=Verdict.CORRECT, *, level=1, index=0, run="mine", **fields):
    problem, solution = f"{number}_Op{level}", f"level_{level}_problem_{number}_sample_{index}_kernel"
    paths = {"problem_path": f"kb/level{level}/{problem}.py", "solution_path": f"runs/{run}/{solution}.py"}
    return record(solution, speedup, problem=problem, verdict=verdict, **paths | fields)


def a_run():
    """Problem 5 could not be judged and problem 6 has no sample."""
    return [
        sample(1, 1.5),
        sample(2, 6.0, Verdict.FRAGILE, reason="Overflows at 1e5."),
        sample(3, None, Verdict.INCORRECT, reason=HOSTILE, kernelbench=KernelBenchVerdict(True)),
        sample(3, 3.0, index=1),
        sample(4, None, Verdict.COMPILE_ERROR, reason="line 3: expected a ';'"),
        sample(5, None, Verdict.NEEDS_GPU),
    ]


def write_eval_results(folder, records):
    export.write_runs(folder, runs_in(records), export.entry, export.baseline)


def load(path):
    return json.loads((RESULTS / path).read_text())


def scores(capsys, records, *argv):
    for one in records:
        Store(RESULTS).add(one)
    assert score.main(["--results", "results", "--json", *argv]) == 0
    return json.loads(capsys.readouterr().out)["scores"]


def test_the_exported_files_give_the_scores_own_figures(capsys):
    write_eval_results(RESULTS, a_run())
    entries, baseline = load("eval_results.json"), load("eval_baseline.json")["level1"]
    assert list(baseline) == [f"{number}_Op1.py" for number in range(1, 7)]
    assert [entry["sample_id"] for entry in entries["3"]] == [0, 1]
    assert entries["2"][0]["runtime"] == pytest.approx(0.8 / 6)
    assert (entries["4"][0]["compiled"], entries["4"][0]["runtime"]) == (False, -1)
    ratios = [
        baseline[f"{n}_Op1.py"]["mean"] / first["runtime"] for n, (first, *_) in entries.items() if first["correctness"]
    ]
    (found,) = scores(capsys, a_run())
    headline = found["summary"]["headline"]
    assert headline["fast_p"] == {p: sum(r > float(p) for r in ratios) / len(baseline) for p in headline["fast_p"]}
    assert (headline["fast_p"]["1.0"], headline["fast_p"]["1.5"]) == (2 / 6, 1 / 6)
    assert headline["geometric_mean"] == pytest.approx(3.0)
    assert found["summary"]["without_fragile"]["fast_p"]["1.0"] == 1 / 6
    assert found["summary"]["best_sample"]["fast_p"]["1.0"] == 3 / 6
    assert found["summary"]["pass_at_k"] == {"1": 2.5 / 6, "2": 3 / 6}


def test_nothing_is_written_for_other_layouts():
    write_eval_results(RESULTS, [record()])
    assert not RESULTS.exists()


def test_each_level_gets_its_own_files():
    write_eval_results(RESULTS, [sample(1)])
    write_eval_results(RESULTS, [sample(1), sample(1, None, Verdict.TIMEOUT, level=2)])
    assert not (RESULTS / "eval_results.json").exists()
    assert load("kernelbench/mine_level1/eval_results.json")["1"][0]["correctness"]
    assert not load("kernelbench/mine_level2/eval_results.json")["1"][0]["correctness"]


def test_our_own_file_is_replaced():
    write_eval_results(RESULTS, [sample(1)])
    write_eval_results(RESULTS, [sample(1), sample(2)])
    assert list(load("eval_results.json")) == ["1", "2"]


@pytest.mark.parametrize("theirs", [json.dumps({"1": [PASSED]}), '{"1": [{"compi'])
@pytest.mark.parametrize("levels", [(1,), (1, 2)])
def test_a_users_file_is_left_alone(theirs, levels):
    RESULTS.mkdir()
    (RESULTS / "eval_results.json").write_text(theirs)
    write_eval_results(RESULTS, [sample(2, level=level) for level in levels])
    assert (RESULTS / "eval_results.json").read_text() == theirs
    assert list(load("kernelbench/mine_level1/eval_results.json")) == ["2"]


def test_the_data_set_gives_the_levels_size():
    rows = ({"code": "", "level": 1, "name": f"{n}_Op1", "problem_id": n} for n in (1, 2, 3))
    Path("set.jsonl").write_text("\n".join(map(json.dumps, rows)))
    write_eval_results(RESULTS, [sample(2, problem_path="set.jsonl/level1/2_Op1.py")])
    assert len(load("eval_baseline.json")["level1"]) == 3


def test_cards_are_scored_apart_and_never_as_each_others_misses(capsys):
    found = scores(capsys, [sample(1), sample(2), sample(3, card="Card B")])
    assert [(one["venue"], one["summary"]["headline"]["problems"]) for one in found] == [("Card A", 5), ("Card B", 4)]


def test_a_moved_benchmark_is_reported_and_can_be_given(capsys):
    Path("kb").rename("moved")
    (lost,), (found,) = scores(capsys, [sample(1)]), scores(capsys, [], "--problems", "moved")
    assert (lost["level_found"], lost["summary"]["headline"]["problems"]) == (False, 1)
    assert (found["level_found"], found["summary"]["headline"]["problems"]) == (True, 6)


def test_other_solutions_are_scored_by_each_problems_best(capsys):
    (found,) = scores(capsys, [record("a", 0.5), record("b", 2.0), record("a", 0.5, problem="q")], "--p", "1")
    assert (found["run"], found["summary"]["headline"]["fast_p"]) == (None, {"1.0": 0.5})


@pytest.mark.parametrize(
    "data",
    [
        {"1": [FAILED | {"sample_id": 0}], "2": [PASSED], "3": [PASSED], "4": [FAILED], "5": [PASSED], "6": [PASSED]},
        {"1": FAILED, "2": PASSED, "3": PASSED, "4": FAILED, "5": PASSED, "6": PASSED},
        {"1_0": FAILED, "2_0": PASSED, "3_0": PASSED, "4_0": FAILED, "5_0": PASSED, "6_1": PASSED},
    ],
)
def test_changed_verdicts_from_each_form_of_the_file(capsys, data):
    Path("old.json").write_text(json.dumps(data), encoding="utf-16")
    against = scores(capsys, a_run(), "--against", "old.json")[0]["against"]
    changes = [(change["problem"], change["kind"]) for change in against.pop("changes")]
    assert changes == [("1_Op1", "now_accepted"), ("2_Op1", "now_fragile"), ("3_Op1", "now_rejected")]
    assert against == {"unchanged": 1, "unscored": 1, "not_run": 1, "not_recorded": 1, "suite": "KernelBench"}


def test_the_terminal_shows_both_verdicts_and_keeps_text_as_text(capsys):
    scores(capsys, a_run())
    mismatch = FAILED | {"metadata": {"correctness_issue": "Mismatch", "max_difference": ["0.000200"]}}
    Path("eval_results.json").write_text(json.dumps({"1": mismatch, "3": PASSED}))
    score.main(["results", "--against", "."])
    shown = capsys.readouterr().out
    for part in (
        "1 now rejected, 1 now accepted",
        "Mismatch (largest difference 0.000200)",
        "rule: correct",
        "[bold red]",
    ):
        assert part in shown
    assert "\x1b" not in shown


def test_a_file_is_matched_to_its_level_and_never_guessed(capsys):
    records = [sample(1, run="easy"), sample(1, level=2, run="hard")]
    Path("hard").mkdir()
    for path in ("old.json", "hard/eval_results.json"):
        Path(path).write_text(json.dumps({"1": PASSED}))
    assert [bool(one["against"]) for one in scores(capsys, records, "--against", "hard")] == [False, True]
    assert scores(capsys, [], "--against", "old.json", "--level", "1")[0]["against"]["unchanged"] == 1
    with pytest.raises(UsageError, match="--level"):
        score.main(["results", "--against", "old.json"])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"1": [', "line 1"),
        ("[]", "keyed by problem"),
        ('{"level1": {}}', "'level1'"),
        ('{"1": {"correctness": "false"}}', "true or false"),
        ('{"1": {"correctness": true, "sample_id": "x"}}', "sample_id"),
    ],
)
def test_a_bad_file_names_the_cause(text, cause):
    Path("old.json").write_text(text)
    with pytest.raises(UsageError, match=cause):
        read_eval_results(Path("old.json"))


def test_an_empty_results_folder_is_a_wrong_call():
    with pytest.raises(UsageError, match="no results"):
        score.main(["nowhere"])
