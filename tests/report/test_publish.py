import csv
import json
import re
from dataclasses import replace

import pytest
from markdown_it import MarkdownIt

from harness.job import Job, Source
from harness.record import Caution, Failure, Verdict
from harness.record.reasons import reason
from harness.report import as_json, terminal
from harness.report.explain import display
from harness.report.page import content
from harness.report.screen import Screen
from harness.report.wording import NO_GPU_TIME, ONE_EAGER_TIME, one_line
from harness.results.ranking import boards, entries_of
from harness.results.store import Store
from harness.settings import Settings

from made_records import HOSTILE, publish, record, timing
from texts import ROOT, as_solution, problem


def rows(folder, records):
    publish(folder, records)
    with (folder / "results.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def show(records, store):
    terminal.show(records, boards(records), store)


@pytest.fixture(autouse=True)
def plain_terminal(monkeypatch):
    for name in ("FORCE_COLOR", "NO_COLOR", "TTY_COMPATIBLE", "COLUMNS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TERM", "xterm")


def test_the_csv_has_each_solutions_newest_result_under_the_contracts_columns(tmp_path):
    (row,) = rows(tmp_path, [record("a", 9, card="Card B"), record("a", 2.0, 4.0, seed=2**63 - 1)])
    assert list(row.items())[:12] == [
        ("problem", "p"), ("solution", "a"), ("verdict", "correct"), ("place", "1"), ("speedup", "2.8284"),
        ("speedup_low", "2.8001"), ("speedup_high", "2.8567"), ("speedup_train", "2.0"), ("speedup_eval", "4.0"),
        ("own_kernel", ""), ("card", "Card A"), ("reason", ""),
    ]  # fmt: skip
    expected = {"time_us_train": 400, "eager_us_eval": 800, "speedup_vs_compile_eval": 2, "times_floor": 8**0.5}
    assert {name: float(row[name]) for name in expected} == pytest.approx(expected, rel=1e-4)
    assert row["seed"] == str(2**63 - 1)


def test_a_rejected_solution_has_no_speed_anywhere(tmp_path):
    cheat = record(train=77, verdict=Verdict.INVALID)
    (row,) = rows(tmp_path, [cheat])
    assert not any(value for name, value in row.items() if "speedup" in name or "_us_" in name)
    assert "77" not in (tmp_path / "leaderboard.md").read_text()
    assert as_json.record_summary(cheat)["speedups"] == {}


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", " =1", "\n=1"])
def test_no_cell_is_a_formula(tmp_path, text):
    (row,) = rows(tmp_path, [record(text, problem=text, reason=text, notes=(text,))])
    assert all(row[name].startswith("'") for name in ("problem", "solution", "reason", "notes"))


@pytest.mark.parametrize("name", ["fused-v2", "007", "-1", "1e5", "naïve, first", "NA", 'say "a=b"'])
def test_ordinary_names_are_unchanged(tmp_path, name):
    assert rows(tmp_path, [record(name)])[0]["solution"] == name


def test_a_csv_saved_by_a_spreadsheet_is_simply_replaced(tmp_path):
    records, file = [record("a")], tmp_path / "results.csv"
    written = rows(tmp_path, records)
    for saved in (file.read_bytes().replace(b",", b";"), "problem\r\n".encode("utf-16")):
        file.write_bytes(saved)
        assert rows(tmp_path, records) == written


def test_the_csv_is_written_again_only_when_a_row_changes(tmp_path):
    records, file = [record("a")], tmp_path / "results.csv"
    publish(tmp_path, records)
    first = file.stat().st_ino
    publish(tmp_path, records)
    assert file.stat().st_ino == first
    assert rows(tmp_path, [record("a", 3)])[0]["speedup_train"] == "3.0"


def test_no_records_give_a_header(tmp_path):
    assert rows(tmp_path, []) == []
    assert (tmp_path / "results.csv").read_text().startswith("problem,solution,verdict,")


def test_markdown_renders_users_text_as_text(tmp_path):
    name = f"{HOSTILE} `a` _b_ __c__ ~~d~~ ![e](f) &amp; \\"
    publish(tmp_path, [record(name, problem=name, reason=name, audit=(name,), card=name)])
    tokens = (
        MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse((tmp_path / "leaderboard.md").read_text())
    )
    pieces = [piece for token in tokens for piece in token.children or ()]
    assert sum(one_line(name) in piece.content for piece in pieces if piece.type == "text") == 6


def test_markdown_shows_the_baselines_and_flags(tmp_path):
    publish(tmp_path, [record("old_one", 2, device="cpu", card="CPU (x)"), record(problem_hash="2", audit=("zeros",))])
    page = (tmp_path / "leaderboard.md").read_text()
    assert "| 1 | old_one | correct | 2.00x ±1.0% | 400 us | 2.00x ±1.0% | 2.00x ±1.0% | 1.00x ±1.0% |" in page
    assert page.index("fails its audit:** zeros") < page.index("These are CPU times") < page.index("(older version)")


def test_a_pipe_gets_plain_text_with_reasons_advice_and_logs(tmp_path, capsys):
    store = Store(tmp_path)
    failed = record(HOSTILE, None, verdict=Verdict.COMPILE_ERROR, reason=HOSTILE, log="all of it")
    show([failed, record("b", cautions=(Caution("noisy", "Close things."),), device="cpu", card="")], store)
    out = capsys.readouterr().out
    assert "\x1b" not in out and "\u202e" not in out and not re.search(r" $", out, re.MULTILINE)
    for text in (one_line(HOSTILE), "on Card A", "on CPU", "Close things.", str(store.log_path(failed))):
        assert text in out


@pytest.mark.parametrize("no_color", ["", "1"])
def test_eighty_columns_keep_every_name_and_speedup_whole(tmp_path, capsys, monkeypatch, no_color):
    for name, value in {"FORCE_COLOR": "1", "COLUMNS": "80", "NO_COLOR": no_color}.items():
        monkeypatch.setenv(name, value)
    records = [record("triton_tuned", 2, 3, problem="layer_norm_gelu_dilated_conv1d"), record("x" * 200)]
    show(records, Store(tmp_path))
    out = capsys.readouterr().out
    assert ("\x1b[" in out) == (not no_color)
    plain = re.sub(r"\x1b\[[\d;]*m", "", out).partition("Results:")[0]
    assert max(map(len, plain.splitlines())) <= 80
    assert re.search(r"layer_norm_gelu_dilated_conv1d\n +triton_tuned +correct +2.45x ±1.0%", plain)


def test_thousands_of_rows_show_the_best_of_each_problem(tmp_path, capsys):
    show([record(f"s{i}", 1 + i / 100, problem=f"p{i % 50}") for i in range(2000)], Store(tmp_path))
    out = capsys.readouterr().out
    assert out.count("\n") < 300 and "2,000 correct" in out
    assert all(f"s{i} " in out for i in range(1950, 2000))


def test_progress_stays_off_stdout(capsys):
    job = Job(Source("p", ""), Source("a", ""))
    with terminal.progress(2) as display:
        display.stage(job, "building")
        display.finished(job, record("a", 2, device="cpu"))
    assert tuple(capsys.readouterr()) == ("", "[1/2] p/a: correct, 2.00x ±1.0% eager on the CPU\n")


def test_json_is_one_versioned_line_with_the_exact_text(capsys):
    as_json.emit("run", {"results": [as_json.record_summary(record(HOSTILE, 2, 8))]})
    (line,) = capsys.readouterr().out.splitlines()
    data = json.loads(line)
    assert line.isascii() and (data["schema"], data["command"]) == (1, "run")
    assert (data["results"][0]["solution"], data["results"][0]["score"]["value"]) == (HOSTILE, pytest.approx(4))


def test_every_column_of_the_last_release_is_still_there(tmp_path):
    columns = (ROOT / "tests" / "published_0_2_0" / "columns.txt").read_text().split()
    assert len(columns) == 65 and set(columns) < set(rows(tmp_path, [record()])[0])


@pytest.mark.parametrize(("rank", "order", "other"), [("wall", "lean heavy", "GPU"), ("gpu", "heavy lean", "wall")])
def test_every_report_has_the_time_and_the_other_clock_beside_the_one_that_ranks(tmp_path, capsys, rank, order, other):
    settings = Settings(rank=rank)
    records = [record("heavy", 2.0, gpu=8.0, settings=settings), record("lean", 3.2, gpu=4.0, settings=settings)]
    table = {row["solution"]: row for row in rows(tmp_path, records)}
    assert [table[name]["place"] for name in order.split()] == ["1", "2"]
    ranked, time_us, beside = (2, 400, 8) if rank == "wall" else (8, 100, 2)
    expected = {"speedup": ranked, "speedup_eval": ranked, "time_us_eval": time_us, "mean_time_us": time_us}
    expected |= {"wall_speedup_eval": 2, "wall_us_eval": 400, "gpu_speedup_eval": 8, "gpu_us_eval": 100}
    expected |= {"gpu_speedup_eval_low": 7.92, "compile_us_eval": 400, "times_floor": 1}
    assert {name: float(table["heavy"][name]) for name in expected} == pytest.approx(expected)
    page = (tmp_path / "leaderboard.md").read_text()
    assert f"| heavy | correct | {ranked}.00x ±1.0% | {time_us} us | {beside}.00x ±1.0% |" in page
    show(records, Store(tmp_path))
    out = capsys.readouterr().out
    assert re.search(rf"heavy +correct +{ranked}.00x ±1.0% +{time_us} us +{beside}.00x", out)
    for text in (out, page):
        assert f"{other} speedup".lower() in text.lower() and ("Card A, by GPU time" in text) == (rank == "gpu")
        assert "geometric means" in text


def test_a_row_without_a_trace_says_that_it_is_by_the_wall_clock(tmp_path, capsys):
    untraced = record(timings=(timing("eval", 2.0, device="cpu"),), settings=Settings(rank="gpu"))
    publish(tmp_path, [untraced])
    show([untraced], Store(tmp_path))
    assert NO_GPU_TIME in capsys.readouterr().out and NO_GPU_TIME in (tmp_path / "leaderboard.md").read_text()
    assert "for each call of a loop" in untraced.feedback() and "GPU time" not in untraced.feedback()


def test_rows_from_runs_that_timed_eager_differently_have_one_figure_everywhere(tmp_path, capsys):
    fast = record("fast", 3100 / 20, eager_us=3100.0)
    records = [record("slow", 5800 / 29, eager_us=5800.0), record("slowest", 5800 / 58, eager_us=5800.0), fast]
    table = [(row["place"], float(row["speedup"]), float(row["eager_scale"])) for row in rows(tmp_path, records)]
    assert table == [("1", 290, 1.871), ("2", 200, 1), ("3", 100, 1)]
    page = (tmp_path / "leaderboard.md").read_text()
    assert "| 1 | fast | correct | 290x ±1.0% | 20.0 us |" in page and ONE_EAGER_TIME in page
    terminal.show([fast], boards(records), Store(tmp_path))
    out = capsys.readouterr().out
    assert re.search(r"1 +fast +correct +290x", out) and ONE_EAGER_TIME in out and "slowest" not in out
    as_json.emit_results(entries_of(boards(records), [fast]), [json.dumps(as_json.own_fields(fast))], {})
    (result,) = json.loads(capsys.readouterr().out)["results"]
    assert (result["place"], result["speedup"], result["score"]["value"]) == ("1", pytest.approx(290), 155)


def test_a_term_of_the_harness_is_explained_wherever_a_reason_uses_it(tmp_path, capsys):
    failure = Failure("declared trial 3", "output is off apart from its outsize elements", "eval")
    made = [record(name, verdict=Verdict.INCORRECT, reason=reason([failure], 1), failures=(failure,)) for name in "ab"]
    show(made, Store(tmp_path))
    run = capsys.readouterr().out
    display.show(Screen(), made[0], Store(tmp_path))
    for text in (run, capsys.readouterr().out, made[0].feedback(), content.detail(made[0])):
        assert text.count("A declared trial is") == text.count("Outsize elements are") == 1


def test_a_routine_note_is_kept_and_not_printed_on_every_run(tmp_path, capsys, evaluator):
    parts = {"init": "self.norm = nn.BatchNorm1d(4)"}
    text = problem("return self.norm(x)", "torch.randn(popcorn_pri.jitter_int(16), 4)", **parts)
    made = evaluator.submit(text, as_solution(text), replace(evaluator.settings, check_only=True)).result()
    (note,) = (note for note in made.notes if "minimum" in note)
    show([made], Store(tmp_path))
    assert "minimum" not in capsys.readouterr().out and note in rows(tmp_path, [made])[0]["notes"]
