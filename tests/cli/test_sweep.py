"""`sweep`, as a user calls it."""

import csv
import json
import shlex
from pathlib import Path

import pytest

from harness.cli.main import main
from harness.results.store import Store
from harness.settings import Settings

from made_records import record
from texts import lay_out, problem, solution

JITTER = "from harness.popcorn_pri import jitter_int\n"
PROBLEM = JITTER + problem("return x * 2", "torch.randn(jitter_int(3), jitter_int(128))")
ONE_BLOCK = solution("y = x * 2\ny[:, 100:] = 0\nreturn y")
FILE, FOLDER = "solutions/p/one_block.py", Path("results/sweeps/p")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch, shared_evaluator):
    lay_out(tmp_path, PROBLEM, one_block=ONE_BLOCK)
    monkeypatch.chdir(tmp_path)


def test_a_sweep_shows_where_a_kernel_starts_to_fail(capsys):
    """It fails at the nominal size, which must not count against the sizes at which it is right."""
    command = ["sweep", FILE, "--sizes", "2,101", "--sizes", "2,100", "--precision", "fp32", "--precision", "bf16"]
    assert main([*command, "--json"]) == 0
    (found,) = json.loads(capsys.readouterr().out)["sweeps"]
    cells = [(cell["precision"], cell["sizes"], cell["result"]["verdict"]) for cell in found["cells"]]
    assert cells == [(p, [2, n], v) for p in ("fp32", "bf16") for n, v in ((100, "correct"), (101, "incorrect"))]
    rows = list(csv.DictReader(Path(found["csv"]).read_text().splitlines()))
    assert [(row["sizes"], row["nominal_shape"], bool(row["speedup_eval"])) for row in rows[:2]] == [
        ("2 100", "2x100", True),
        ("2 101", "", False),
    ]
    plot = Path(found["plot"]).read_text()
    assert plot.count(">fails<") == 4 and ">one_block<" in plot and ">eager<" in plot
    assert not Path("results/records").exists()

    stored = sorted(FOLDER.rglob("*.json"))
    assert main([*command, "--strict"]) == 1
    out = capsys.readouterr().out
    assert "one_block in bf16: incorrect at 2,101." in out
    explain = shlex.split(next(line for line in out.splitlines() if " explain " in line))
    assert explain[2:4] == ["explain", FILE] and "--sizes 2,101 --only-sizes" in " ".join(explain)
    assert main(explain[2:]) == 0 and not Path("results/records").exists()  # from the stored cell
    assert "only the last" in capsys.readouterr().out
    Path(found["plot"]).unlink()
    assert main(["sweep", FILE, "--stored"]) == 0
    assert Path(found["plot"]).read_text() == plot and sorted(FOLDER.rglob("*.json")) == stored


def test_without_sizes_it_climbs_a_ladder(capsys):
    Path("problems/p.py").write_text(PROBLEM.replace("jitter_int(128)", "jitter_int(64, minimum=64)"))
    assert main(["sweep", "problems/p.py"]) == 0
    out = " ".join(capsys.readouterr().out.split())
    assert "3,64 3x64 correct" in out and "3,128 3x128 incorrect 3,256 3x256 incorrect" in out


def test_stored_results_of_another_card_are_drawn_without_older_texts(capsys):
    for length, source in ((10, "old"), (20, "new"), (40, "new")):
        settings = Settings(sizes=(2, length), only_sizes=True)
        Store(FOLDER).add(record("one_block", settings=settings, source=source))
    assert main(["sweep", FILE, "--stored", "--json"]) == 0
    assert [cell["sizes"] for cell in json.loads(capsys.readouterr().out)["sweeps"][0]["cells"]] == [[2, 20], [2, 40]]
    assert "Time for each call of a loop on Card A" in (FOLDER / "sweep.svg").read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--sizes", "1,2", "--sizes", "1,2,3"], "p jitters only 2. Its nominal sizes are --sizes 3,128"),
        (["--vary", "3"], "Give 1 to 2"),
        (["--vary", "1", "--sizes", "4"], "--vary cannot be used with --sizes"),
        (["--stored"], "holds no such sweep"),
        (["--stored", "--mode", "eval"], "--mode cannot be used with --stored"),
        (["--results", FILE], "is a file"),
    ],
)
def test_a_wrong_call_says_why_and_writes_nothing(flags, message, capsys):
    assert main(["sweep", FILE, *flags]) == 2
    assert message in capsys.readouterr().err and not Path("results").exists()


def test_a_problem_with_fixed_sizes_has_nothing_to_sweep(capsys):
    Path("problems/p.py").write_text(problem("return x * 2"))
    assert main(["sweep", FILE]) == 2
    assert "jitter_int" in capsys.readouterr().err
