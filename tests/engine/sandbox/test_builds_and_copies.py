"""A solution's private copies, its builds, and a confined problem."""

import os
from dataclasses import replace
from pathlib import Path

import pytest

from harness import Evaluator, Settings, UsageError
from harness.build.recipe import Recipe, Unit
from harness.build.sharing import is_shareable
from harness.build.toolchain import cxx
from harness.engine.protocol.evaluating import Order
from harness.job import Job, Source
from harness.schedule.ray import node
from harness.sources.reading import read_source
from harness.system import confinement
from harness.system.paths import cache_dir

from texts import problem, solution

pytestmark = pytest.mark.skipif(bool(confinement.missing()), reason=f"needs {confinement.missing()}")
PROBLEM = problem("return x.relu()")


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """The caller's working directory, and an evaluator that was made there with a secret in its environment."""
    folder = tmp_path_factory.mktemp("caller")
    (folder / "data").mkdir()
    (folder / "data" / "kept.json").write_text("kept")
    (folder / "table.txt").write_text("table")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("API_KEY", "sesame")
        with Evaluator(Settings(time_budget_s=0.01, mode="eval", seed=1)) as evaluator:

            def judge(top, sandbox, source=None, problem_text=PROBLEM):
                imports = "import os, socket, subprocess, shutil, signal, tempfile\nfrom pathlib import Path\n"
                source = source or Source("s", solution("return x.relu()", imports + top))
                job = Job(Source("p", problem_text), source, replace(evaluator.settings, sandbox=sandbox))
                return next(evaluator.run([job]))[1]

            yield folder, judge


def test_off_confines_nothing(home):
    folder, judge = home
    assert judge("Path(os.environ['API_KEY']).touch()", "off").verdict == "correct" and (folder / "sesame").exists()


@pytest.mark.slow
def test_under_auto_the_problem_has_the_callers_variables_and_files(home, tmp_path):
    (hidden := tmp_path / ".token").write_text("sesame")
    init = f"import os\nassert os.environ['API_KEY'] == open({str(hidden)!r}).read()"
    assert home[1]("", "auto", problem_text=problem("return x.relu()", init=init)).verdict == "correct"


def test_under_auto_relative_paths_work_and_reach_nobody_else(home):
    folder, judge = home
    top = """
assert Path("table.txt").read_text() == "table"
assert Path(f"../{Path.cwd().name}/data/kept.json").read_text() == "kept"
open("table.txt", "a").write(" changed")
Path("data/mine.txt").write_text("mine")
assert Path("table.txt").read_text() == "table changed"
shutil.rmtree("data")
assert not os.path.exists("data")
"""
    assert [judge(top, "auto").reason for _ in range(2)] == ["", ""]
    assert (folder / "table.txt").read_text() == "table" and os.listdir(folder / "data") == ["kept.json"]


@pytest.mark.slow
@pytest.mark.parametrize(("sandbox", "is_inlined"), [("auto", False), ("strict", False), ("strict", True)])
def test_files_beside_a_solution_are_imported_compiled_and_overwritten_privately(home, tmp_path, sandbox, is_inlined):
    """Only a build whose headers are all in its text is shared. One that is included under a condition is not."""
    header = '#include "two.h"\n' if is_inlined else '#if 1\n#include "two.h"\n#endif\n'
    files = {"_factor.py": "ONE = 1", "one.h": header, "two.h": "#define ONE 1\n", "made.cpp": "stale"}
    top = """
        from pathlib import Path
        from torch.utils.cpp_extension import load
        import _factor
        source = '#include "one.h"\\nextern "C" int one() { return ONE; }'
        (path := Path(__file__).resolve().with_name("made.cpp")).write_text(source)
        import ctypes
        one = ctypes.CDLL(load("made", [str(path)], is_python_module=False)).one()
    """
    for name, text in (files | {"s.py": solution("return x.relu() * one * _factor.ONE", top)}).items():
        (tmp_path / name).write_text(text)
    record = home[1]("", sandbox, read_source(tmp_path / "s.py"))
    assert record.verdict == "correct", record.reason
    assert (tmp_path / "made.cpp").read_text() == "stale"
    assert (cache_dir() / "builds" / "entries" / record.builds[0].key).exists() == is_inlined


@pytest.mark.parametrize(
    ("deed", "advice"),
    [("open({!r}).read()", "--allow-read"), ("import os; os.environ['API_KEY']", "--allow-env API_KEY")],
)
def test_strict_covers_the_problem(home, deed, advice):
    folder, judge = home
    text = problem("return x.relu()", init=deed.format(str(folder / "table.txt")))
    record = judge("", "strict", problem_text=text)
    assert record.verdict == "problem_error" and advice in record.reason


def test_a_compiler_cannot_read_what_its_solution_cannot(home, tmp_path):
    (secret := tmp_path / "secret").write_text("sesame")
    source = f'#define FILE "{secret}"\n#include FILE\n'
    top = "from torch.utils.cpp_extension import load_inline\n"
    record = home[1](top + f"load_inline('leak', {source!r}, no_implicit_headers=True)", "auto")
    assert record.verdict == "compile_error" and f"--allow-read {secret}" in record.reason
    assert "sesame" not in record.log


def test_two_solutions_share_a_plain_build(home):
    source = 'extern "C" int seven() { return 7; }'
    top = "from torch.utils.cpp_extension import load_inline\n"
    top += f"load_inline('seven', {source!r}, no_implicit_headers=True, is_python_module=False)\n"
    first, second = (home[1](top + f"# {level}", level).builds[0] for level in ("auto", "strict"))
    assert first.key == second.key and second.cached and (cache_dir() / "builds" / "entries" / first.key).exists()


@pytest.mark.parametrize(
    ("flags", "is_plain"),
    [
        ("-O3 -march=native -DTILE=64 -ffast-math -Wno-unused", True),
        ("--use_fast_math -gencode arch=compute_90a,code=sm_90a -Xptxas -v -Xcompiler -fopenmp,-O3", True),
        *((flags, False) for flags in ("-I/somewhere", "-include x.h", "-fplugin=x", "-wrapper sh", "@more", "-B.")),
        *((flags, False) for flags in ("-Xcompiler -O2,-fplugin=x", "-DX=$(id)", "-ccbin sh", "-Wl,-x", "-MF out")),
    ],
)
def test_only_builds_that_follow_from_their_key_are_shared(flags, is_plain):
    unit = Unit("main.cpp", "", False, cxx(), tuple(flags.split()), "")
    assert is_shareable(Recipe("name", (unit,), ("-shared",), False, False)) == is_plain


def test_what_the_machines_variables_add_to_every_build_is_shared(monkeypatch):
    flags = ("-ccbin", "gcc-13", "-isystem", "/cudnn/include", "-isystem", "/headers")
    recipe = Recipe("name", (Unit("main.cpp", "", False, cxx(), flags, ""),), ("-L/cudnn/lib64",), False, False)
    for name, value in {"CC": "gcc-13", "CUDNN_HOME": "/cudnn", "CUDA_INC_PATH": "/headers"}.items():
        assert not is_shareable(recipe)
        monkeypatch.setenv(name, value)
    assert is_shareable(recipe)


@pytest.mark.parametrize("level", ["auto", "strict"])
def test_where_it_cannot_be_enforced_nothing_runs(monkeypatch, level):
    monkeypatch.setattr(confinement, "missing", lambda: "Landlock")
    with pytest.raises(UsageError, match=f"{level} needs Landlock.*--sandbox off.*sandbox='off'"):
        Evaluator(Settings(sandbox=level))


def test_a_node_of_a_cluster_checks_for_itself(monkeypatch):
    monkeypatch.setattr(confinement, "missing", lambda: "Landlock")
    monkeypatch.setattr(node, "_restore_thread_count", lambda: None)
    node.start("cpu")
    try:
        job = Job(Source("p", PROBLEM), Source("s", solution("return x.relu()")))
        record = node.judge(node.PortableTask(job, Settings(device="cpu"), 1, Order()), node.NO_BUILDS)
    finally:
        node.stop()
    assert record.verdict == "harness_error" and "Landlock, which the node" in record.reason


@pytest.mark.parametrize("grant", [{"allow_read": ["/no/such"]}, {"allow_read": [""]}, {"allow_env": ["A=1"]}])
def test_a_grant_that_means_nothing_is_refused(grant):
    with pytest.raises(UsageError, match=r"allow.(read|env)"):
        Evaluator(Settings(**grant))


def test_a_scratch_folder_goes_with_its_worker(home):
    record = home[1]("print(tempfile.gettempdir())", "auto")
    home[1]("", "auto")
    assert not Path(record.log.splitlines()[-1]).exists()


@pytest.mark.slow
def test_the_last_scratch_folder_goes_too(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    top = "import tempfile\nfor _ in range(3000):\n    tempfile.mkdtemp()"
    with Evaluator(Settings(device="cpu", check_only=True)) as evaluator:
        assert evaluator.evaluate(PROBLEM, solution("return x", top)).verdict == "incorrect"
    assert not list(tmp_path.glob("kernel-harness-*"))
