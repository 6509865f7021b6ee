"""A stored result stands only while nothing that it depends on has changed."""

import csv
import os
import shutil
from dataclasses import replace

import pytest

from harness import Evaluator, Settings
from harness.cli.judging import judge_and_publish
from harness.record import Dependency
from harness.results.resume import is_up_to_date
from harness.results.store import Store
from harness.sources import dependencies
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


NATIVE = "FACTOR = int(torch.from_file({}, size=1, dtype=torch.uint8))"
BESIDE = "__import__('os').path.dirname(__file__) + '/fac' + 'tor'"


@pytest.mark.slow
@pytest.mark.parametrize("reader", ["the solution", "the problem", "a child process"])
def test_a_change_to_a_file_that_native_code_read_makes_a_pass_stale(tmp_path, on_path, reader):
    child = f"import subprocess\nFACTOR = subprocess.check_output(['cat', {BESIDE}])[0]"
    theirs, ours, folder = {
        "the solution": ("FACTOR = 2", NATIVE.format(BESIDE), "solutions/p"),
        "the problem": ("import torch\n" + NATIVE.format(BESIDE), "FACTOR = 2", "problems"),
        "a child process": ("FACTOR = 2", child, "solutions/p"),
    }[reader]
    solutions = {name: solution("return x * FACTOR", ours) for name in ("first", "second")}
    lay_out(tmp_path, f"{theirs}\n{problem('return x * FACTOR')}", **solutions)
    for name in ("factor", "unused"):
        (tmp_path / folder / name).write_bytes(b"\2")
    first = run(tmp_path, on_path[1])
    (tmp_path / folder / "unused").write_bytes(b"\3")
    assert {record.verdict for record in first.values()} == {"correct"} and run(tmp_path, on_path[1]) == first
    (tmp_path / folder / "factor").write_bytes(b"\3")
    assert {record.verdict for record in run(tmp_path, on_path[1]).values()} == {"incorrect"}


def test_a_change_to_a_variable_that_it_can_read_makes_a_pass_stale(tmp_path, monkeypatch):
    lay_out(
        tmp_path, problem("return x * 2"), s=solution("return x * 2", "import os\nos.getenv('TZ'), os.getenv('KEPT')")
    )
    monkeypatch.setenv("FACTOR", "a secret")
    with Evaluator(Settings(device="cpu", check_only=True, allow_env=["FACTOR"])) as evaluator:
        record, (job,) = run(tmp_path, evaluator)["s"], find_jobs(tmp_path / "problems", tmp_path / "solutions")
    assert "a secret" not in str(record.to_dict())
    for name, matters in {"FACTOR": True, "TRITON_NEW": True, "TZ": True, "LANG": False, "KEPT": False}.items():
        with monkeypatch.context() as patch:
            patch.setenv(name, "changed")
            assert is_up_to_date(record, job) != matters, name


def test_a_long_lived_evaluator_reuses_nothing_after_a_module_has_changed(on_path):
    folder, evaluator = on_path
    texts, records = (problem("return x * 2"), solution("return x * FACTOR", "from lasting import FACTOR")), []
    for factor in (2, 2, 30):
        (folder / "lasting.py").write_text(f"FACTOR = {factor}")
        records.append(evaluator.submit(*texts, reuse=True).result())
    assert records[0] == records[1] and [record.verdict for record in records] == ["correct", "correct", "incorrect"]


def test_a_package_that_is_upgraded_under_a_running_process_has_changed(tmp_path, monkeypatch):
    monkeypatch.setattr(dependencies, "_sites", lambda: [str(tmp_path)])
    monkeypatch.syspath_prepend(tmp_path)
    seen = []
    for version in ("1.0", "1.1"):
        (info := tmp_path / f"made_up-{version}.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: made_up\nVersion: {version}\n")
        os.utime(tmp_path, (len(seen), len(seen)))
        seen.append((dependencies.package_version("made_up"), dependencies.environment_version(Settings())))
        shutil.rmtree(info)
    assert [version for version, _ in seen] == ["1.0", "1.1"] and seen[0][1] != seen[1][1]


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


@pytest.mark.slow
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
