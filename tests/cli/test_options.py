"""Options are refused, or said to be of no effect, instead of being misread."""

import json
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.cli import parsing
from harness.cli.main import main
from harness.results.store import Store

from made_records import record
from texts import lay_out, problem, solution

JITTERED = "from harness.popcorn_pri import jitter_int\n" + problem("return x * 2", "torch.randn(jitter_int(9), 4)")
RIGHT = solution("return x + x")
A, B = "solutions/p/a.py", "solutions/p/b.py"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch, shared_evaluator):
    lay_out(tmp_path, JITTERED, a=RIGHT, b=RIGHT)
    monkeypatch.chdir(tmp_path)
    Path("problems/fixed.py").write_text(problem("return x * 2") + RIGHT)
    for folder in ("before", "after"):
        Store(Path(folder)).add(record())


def status_of(command):
    try:
        return main([word.strip("'") for word in command.split()])
    except SystemExit as refusal:  # argparse's
        return refusal.code


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("--id 10-5", "Write 5-10"),
        ("--level 1,3-2", "runs backwards"),
        ("--id 1,,2", "not a list"),
        ("--id 1-99999999999", "too long"),
        ("--id 1 2", "commas and no spaces"),
        ("--sizes 4,5", "p jitters only 1, the most of any selected problem. Its nominal sizes are --sizes 9."),
        ("problems/fixed.py --sizes 4", "fixed jitters no size"),
        ("problems/fixed.py --sizes 4 --watch", "fixed jitters no size"),
        (f"explain {A} --sizes 4,5", "jitters only 1"),
        (f"compare {A} {B} --sizes 4,5", "jitters only 1"),
        ("audit p --sizes 4,5 --only-sizes", "jitters only 1"),
        ("--sizes 4-8", "holds a range"),
        ("--sizes 4,096", "Write 4096"),
        ("--sizes 0", "positive"),
        ("--sizes 4 --sizes 8", "use the command sweep"),
        ("--precision fp16 --precision bf16", "use the command sweep"),
        ("--check-only --baseline compile", "times nothing"),
        ("--results ''", "path is empty"),
        (f"--results {A}/deeper", "a.py is a file"),
        (f"compare {A} {B} --results {A}", "a.py is a file"),
        ("--ray ''", "address is empty"),
        ("--server ''", "address is empty"),
        (f"explain {A} --ncu --server http://127.0.0.1:1", "--server cannot be used with --ncu"),
        ("--solutions solution", "no solutions folder"),
        ("problems/fixed.py --problems problem", "Check --problems"),
        ("p", "Give its file: problems/p.py"),
        ("explain a", f"Give its file: {A}"),
        ("sweep p/b", f"Give its file: {B}"),
        ("help", "--help"),
        (f"explian {A}", "the command explain?"),
        (f"--device cpu explain {A}", "comes before its options"),
        ("compare before after --mode eval --id 3", "--id, --mode cannot be used with two results folders"),
        ("audit p --sizes 4", "unless --only-sizes"),
        ("audit p --level 2", "matches --level 2"),
    ],
)
def test_what_would_be_misread_is_refused_before_anything_is_stored(command, message, capsys):
    assert status_of(command) == 2
    assert message in capsys.readouterr().err and not Path("results").exists()


@pytest.mark.parametrize(
    ("command", "warning"),
    [
        ("compare before after --margin 1 --margin 2", "--margin was given more than once"),
        ("compare before after --timeout 9", "--timeout has no effect"),
        ("compare before ./before", "nothing can differ"),
        ("audit fixed --time-budget 40", "240 s of sampling in all"),
        ("audit fixed --backward --results there", "--results, --backward have no effect"),
    ],
)
def test_what_is_only_of_no_use_is_said(command, warning, capsys):
    assert status_of(command) == 0
    assert warning in capsys.readouterr().err


def test_sizes_that_one_problem_takes_are_noted_on_the_rows_that_ignore_them(capsys):
    assert status_of(f"problems/fixed.py {A} --sizes 5 --json") == 0
    fixed, jittered = json.loads(capsys.readouterr().out)["results"]
    assert "The problem jitters none of its sizes, so --sizes was ignored." in fixed["notes"]
    assert jittered["timings"][0]["shape"] == "5x4" and "ignored" not in str(jittered["notes"])
    assert Path("results/results.csv").read_text().count("--sizes was ignored") == 1


def test_a_size_that_the_problem_would_never_draw_is_noted(capsys):
    Path("problems/p.py").write_text(JITTERED.replace("jitter_int(9)", "jitter_int(8, align=4)"))
    assert status_of(f"{A} --sizes 6 --only-sizes --check-only") == 0
    assert "would never draw 6 in --sizes: that size is always a multiple of 4." in capsys.readouterr().out


def test_sizes_too_large_for_the_reference_are_not_the_solutions_fault(capsys):
    assert status_of(f"{A} --sizes {10**15} --check-only --mode eval --json") == 1
    (result,) = json.loads(capsys.readouterr().out)["results"]
    assert result["verdict"] == "harness_error" and "smaller sizes" in result["reason"]


def test_repeated_ids_add_up_and_those_that_select_nothing_are_named(capsys):
    Path("bench/level1").mkdir(parents=True)
    for number in (1, 2, 5):
        Path(f"bench/level1/{number}_A.py").write_text(problem("return x") + "class ModelNew(Model): pass\nbroken(")
    assert status_of("--problems bench --id 1 --id 3-6 --level 1,7 --json") == 0
    out, err = capsys.readouterr()
    assert [result["problem"] for result in json.loads(out)["results"]] == ["1_A", "5_A"]
    assert "Nothing was selected by --level 7." in err and "Nothing was selected by --id 3-4,6." in err


@given(st.sets(st.integers(0, 30), min_size=1))
def test_ranges_are_read_as_they_are_written(numbers):
    assert parsing.numbers(parsing.ranges(numbers)) == tuple(sorted(numbers))


def test_help_starts_with_the_few_options_of_every_day(capsys):
    assert status_of("--help") == 0
    usage, _, _, first, *rest = capsys.readouterr().out.split("\n\n")
    assert usage.endswith("[FILE_OR_FOLDER ...] [options]")
    every_day = ["--help", "--json", "--watch", "--force", "--strict", "--mode", "--baseline", "--version"]
    assert re.findall(r"(?m)^  (?:-h, )?(--[\w-]+)", first) == every_day
    assert all(len(re.findall(r"(?m)^  --", section)) <= 10 for section in rest)
