"""A stored result stands only while nothing that it depends on has changed."""

import csv
from dataclasses import replace

import pytest

from harness import Evaluator, Settings
from harness.cli.judging import judge_and_publish
from harness.record import Dependency
from harness.results.resume import is_up_to_date
from harness.results.store import Store
from harness.sources.discover import find_jobs

from texts import lay_out, problem, solution


@pytest.fixture(scope="module")
def on_path(tmp_path_factory):
    """A folder on PYTHONPATH, and an evaluator that was started with it."""
    folder = tmp_path_factory.mktemp("on_path")
    (granted := folder / ".granted").mkdir()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(folder))
        with Evaluator(Settings(device="cpu", time_budget_s=0.01, seed=1, allow_read=[granted])) as evaluator:
            yield folder, evaluator


def run(folder, evaluator):
    jobs = find_jobs(folder / "problems", folder / "solutions")
    records, _ = judge_and_publish(jobs, evaluator, Store(folder / "results"), force=False)
    return {record.solution: record for record in records}


HEADER = """
import ctypes
from torch.utils.cpp_extension import load_inline
source = '#include "factor.h"\\nextern "C" int factor() {{ return FACTOR; }}'
options = dict(extra_include_paths=[{!r}], no_implicit_headers=True, is_python_module=False)
FACTOR = ctypes.CDLL(load_inline("factor", source, **options)).factor()
"""


@pytest.mark.parametrize("place", ["beside the problem", "on the path", "a header elsewhere", "data elsewhere"])
def test_a_change_to_anything_that_it_used_makes_a_pass_stale(tmp_path, on_path, place):
    (folder, evaluator), granted = on_path, on_path[0] / ".granted"
    path, line, theirs, ours = {
        "beside the problem": (tmp_path / "problems/_k.py", "FACTOR = {}", "from _k import FACTOR", "FACTOR = 2"),
        "on the path": (folder / "far.py", "FACTOR = {}", "FACTOR = 2", "from far import FACTOR"),
        "a header elsewhere": (
            granted / "factor.h",
            "#define FACTOR {}\n",
            "FACTOR = 2",
            HEADER.format(str(granted)),
        ),
        "data elsewhere": (granted / "k", "{}", "FACTOR = 2", f"FACTOR = int(open({str(granted / 'k')!r}).read())"),
    }[place]
    lay_out(tmp_path, f"{theirs}\n{problem('return x * FACTOR')}", s=solution("return x * FACTOR", ours))
    path.write_text(line.format(2))
    first = run(tmp_path, evaluator)["s"]
    assert first.verdict == "correct", first.reason
    assert run(tmp_path, evaluator)["s"] == first
    path.write_text(line.format(30))
    assert run(tmp_path, evaluator)["s"].verdict == "incorrect"


def test_a_compilers_temporary_output_is_no_dependency(tmp_path, on_path):
    made = f"{tmp_path}/made.o"
    compiles = f"import os\nos.system('touch {made}')\nopen({made!r}).close()\nos.remove({made!r})"
    lay_out(tmp_path, problem("return x * 2", init=compiles), s=solution("return x * 2"))
    record, (job,) = run(tmp_path, on_path[1])["s"], find_jobs(tmp_path / "problems", tmp_path / "solutions")
    assert record.verdict == "correct" and is_up_to_date(record, job)


def test_an_installed_package_counts_by_its_version(tmp_path, on_path):
    lay_out(tmp_path, problem("return x * 2"), s=solution("return x * 2", "import rich"))
    record, (job,) = run(tmp_path, on_path[1])["s"], find_jobs(tmp_path / "problems", tmp_path / "solutions")
    assert "rich" in [found.name for found in record.dependencies if found.is_package] and is_up_to_date(record, job)
    assert [found.name for found in record.dependencies if not found.is_package] == []
    assert not is_up_to_date(replace(record, dependencies=(Dependency("rich", "0.1", is_package=True),)), job)


def test_a_file_that_a_solution_writes_beside_itself_makes_nothing_stale(tmp_path):
    writes = "import os, pathlib\npathlib.Path(__file__).with_name('made.cu').write_text(str(os.getpid()))"
    lay_out(
        tmp_path, problem("return x * 2"), sibling=solution("return x + x"), writer=solution("return x + x", writes)
    )
    with Evaluator(Settings(device="cpu", time_budget_s=0.01, sandbox="off")) as evaluator:
        assert run(tmp_path, evaluator) == run(tmp_path, evaluator)
    assert (tmp_path / "solutions" / "p" / "made.cu").exists()


def test_triton_interpret_is_a_setting(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    with Evaluator() as evaluator:
        assert (
            evaluator.settings.triton_interpret and evaluator.settings.comparison_key() != Settings().comparison_key()
        )


def test_a_pass_under_other_settings_hides_no_failure(tmp_path, on_path, monkeypatch):
    evaluator = on_path[1]
    lay_out(tmp_path, problem("return x * 2"), s=solution("return x * (2 + self.training)"))
    assert run(tmp_path, evaluator)["s"].verdict == "incorrect"
    monkeypatch.setattr(evaluator, "settings", replace(evaluator.settings, mode="eval"))
    run(tmp_path, evaluator)
    (row,) = csv.DictReader((tmp_path / "results" / "results.csv").read_text().splitlines())
    assert row["verdict"] == "correct" and "mode both" in row["notes"] and "incorrect" in row["notes"]
    board = (tmp_path / "results" / "leaderboard.md").read_text()
    assert board.count("### p") == 2 and "| incorrect |" in board and "No kernel of its own" in board
