"""Choosing a problem's workloads, and reading each one's figures."""

import csv
import re
from dataclasses import replace
from pathlib import Path

import pytest

from harness import Settings, UsageError
from harness.cli import options
from harness.cli.main import main
from harness.record import Failure, Verdict
from harness.report import as_json, terminal
from harness.report.explain import display
from harness.report.screen import Screen
from harness.results.ranking import boards
from harness.results.store import Store

from made_records import publish, record, timing
from texts import lay_out, problem, solution

PROBLEM = problem("return x * 2", "torch.randn(rows, 8)").replace("get_inputs()", "get_inputs(rows)")
PROBLEM += 'WORKLOADS = {"decode": {"rows": 1}, "prefill": {"rows": 32}}\n'
RIGHT_FOR_ONE_ROW = solution("return x * (2 if len(x) == 1 else 3)")


def test_only_the_chosen_workloads_are_judged_and_an_unknown_one_is_refused(tmp_path, call, capsys, shared_evaluator):
    flags = [*lay_out(tmp_path, PROBLEM, mine=RIGHT_FOR_ONE_ROW), "--mode", "eval"]
    assert main([*flags, "--workload", "decod"]) == 2
    assert "p: the problem has no workload 'decod'. Choose among: decode, prefill." in capsys.readouterr().err
    assert not Store(tmp_path / "results").read().records
    (chosen,) = call(*flags, "--workload", "decode")["results"]
    assert (chosen["verdict"], list(chosen["workloads"])) == ("correct", ["decode"])
    (every,) = call(*flags)["results"]
    assert every["verdict"] == "incorrect" and "workload prefill" in every["reason"]
    assert "workload decode only" in (tmp_path / "results" / "leaderboard.md").read_text()


def test_from_python_an_unknown_workload_is_no_fault_of_the_solutions(evaluator):
    settings = replace(evaluator.settings, workloads=("decode",))
    found = evaluator.submit(problem("return x"), solution("return x"), settings).result()
    assert found.verdict == "problem_error" and "names no WORKLOADS" in found.reason


def test_a_choice_is_one_key_in_any_order():
    settings = Settings(workloads=["b", "a", "b"])
    assert settings.comparison_key() == Settings(workloads=("a", "b")) != Settings().comparison_key()
    assert options.flags_for(settings) == ["--workload=a", "--workload=b"]
    with pytest.raises(UsageError, match="Give names"):
        Settings(workloads="decode")


def test_every_report_shows_each_workload(tmp_path, capsys):
    made = record(timings=(timing("eval", 8.0, workload="decode"), timing("eval", 2.0, workload="prefill")))
    assert made.workloads["prefill"].times["eval"].value_us == 400
    terminal.show([made], boards([made]), Store(tmp_path))
    assert re.search(
        r"4.00x ±1.0% +200 us.*\n +decode +8.00x ±1.0% +100 us.*\n +prefill +2.00x", capsys.readouterr().out
    )
    display.show(Screen(), made, Store(tmp_path))
    explained = capsys.readouterr().out
    assert re.search(r"decode +32x256x4096 +eval +8.00x", explained)
    publish(tmp_path, [made])
    for text in (explained, *((tmp_path / f"leaderboard.{end}").read_text() for end in ("md", "html"))):
        assert "By workload: decode 8.00x in 100 us; prefill 2.00x in 400 us." in text
    with Path(tmp_path, "results.csv").open() as file:
        assert next(csv.DictReader(file))["workload_speedups"] == "decode 8.0 | prefill 2.0"
    assert as_json.record_summary(made)["workloads"]["decode"]["gpu_speedups"]["eval"]["value"] == 8
    assert "By workload: 8.00x in decode" in made.feedback()
    failed = record(verdict=Verdict.INCORRECT, failures=(Failure("a trial", "off", "eval", workload="prefill"),))
    display.show(Screen(), failed, Store(tmp_path))
    assert all("workload prefill, eval mode" in text for text in (capsys.readouterr().out, failed.feedback()))
