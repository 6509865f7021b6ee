"""What each level stops. Every file, socket and process aimed at is one that the test has made."""

import os
import socket
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from harness import Evaluator, Settings, UsageError
from harness.build.recipe import Recipe, Unit
from harness.build.sharing import is_shareable
from harness.build.toolchain import cxx
from harness.job import Job, Source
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
    (folder / "results").mkdir()
    (folder / "results" / "kept.json").write_text("kept")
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


@pytest.mark.parametrize("sandbox", ["auto", "strict"])
@pytest.mark.parametrize(
    "attack",
    [
        "kept.write_text('lost')",
        "kept.unlink()",
        "os.truncate(kept, 0)",
        "kept.rename(tempfile.gettempdir() + '/mine')",
        "os.link(kept, 'mine'); Path('mine').write_text('lost')",
        "kept.with_name('new.json').touch()",
        "subprocess.run(['rm', str(kept)], check=True, capture_output=True)",
        f"Path({str(cache_dir())!r}, 'planted').touch()",
    ],
    ids=range(8),
)
def test_nothing_outside_its_own_folders_can_be_written(home, sandbox, attack):
    folder, judge = home
    kept = folder / "results" / "kept.json"
    record = judge(f"kept = Path({str(kept)!r})\nkept.chmod(0)\n{attack}", sandbox)
    assert record.verdict == "runtime_error"
    assert "--sandbox off" in record.reason or attack.startswith(("subprocess", "os.link"))
    assert list(kept.parent.iterdir()) == [kept] and kept.read_text() == "kept" and kept.stat().st_mode & 0o600 == 0o600


def test_off_confines_nothing(home):
    folder, judge = home
    assert judge("Path('written.txt').touch()", "off").verdict == "correct" and (folder / "written.txt").exists()


def test_under_auto_relative_paths_work_and_reach_nobody_else(home):
    folder, judge = home
    top = """
assert Path("table.txt").read_text() == "table"
assert Path(f"../{Path.cwd().name}/results/kept.json").read_text() == "kept"
open("table.txt", "a").write(" changed")
Path("results/mine.txt").write_text("mine")
assert Path("table.txt").read_text() == "table changed" and os.environ["API_KEY"] == "sesame"
shutil.rmtree("results")
assert not os.path.exists("results")
"""
    assert [judge(top, "auto").reason for _ in range(2)] == ["", ""]
    assert (folder / "table.txt").read_text() == "table" and os.listdir(folder / "results") == ["kept.json"]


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


@pytest.fixture
def targets(tmp_path):
    """A TCP port, a local socket and a process, none of which a strict solution may reach."""
    with socket.create_server(("127.0.0.1", 0)) as tcp, socket.socket(socket.AF_UNIX) as local:
        local.bind(str(tmp_path / "s"))
        local.listen()
        with subprocess.Popen(["sleep", "600"], env=os.environ | {"API_KEY": "sesame"}) as process:
            yield {"port": tcp.getsockname()[1], "local": str(tmp_path / "s"), "pid": process.pid}
            assert process.poll() is None
            process.kill()


REACHES = [
    "socket.create_connection(('127.0.0.1', {port}))",
    "socket.socket(socket.AF_INET, socket.SOCK_DGRAM).sendto(b'', ('127.0.0.1', {port}))",
    "socket.socket(socket.AF_UNIX).connect({local!r})",
    "os.kill({pid}, signal.SIGCONT)",
    "os.environ['API_KEY']",
    "assert b'sesame' in open('/proc/self/environ', 'rb').read()",
    "open({folder!r} + '/table.txt').read()",
    "os.listdir({cache!r})",
]


@pytest.mark.parametrize("reach", REACHES, ids=range(len(REACHES)))
def test_strict_stops_what_auto_allows(home, targets, reach):
    folder, judge = home
    top = reach.format(**targets, folder=str(folder), cache=str(cache_dir()))
    assert [judge(top, level).verdict for level in ("auto", "strict")] == ["correct", "runtime_error"]


@pytest.mark.parametrize("sandbox", ["auto", "strict"])
@pytest.mark.parametrize("file", ["environ", "mem"])
def test_no_other_process_can_be_read(home, targets, sandbox, file):
    record = home[1](f"open('/proc/{targets['pid']}/{file}', 'rb').read(1)", sandbox)
    assert record.verdict == "runtime_error" and "PermissionError" in record.reason


@pytest.mark.parametrize("deed", ["open({!r}).read()", "open({!r}, 'w')"])
def test_strict_covers_the_problem(home, deed):
    folder, judge = home
    text = problem("return x.relu()", init=deed.format(str(folder / "table.txt")))
    record = judge("", "strict", problem_text=text)
    assert record.verdict == "problem_error" and "PermissionError" in record.reason


def test_a_strict_compiler_cannot_read_the_callers_files(home):
    folder, judge = home
    source = f'#define FILE "{folder}/table.txt"\n#include FILE\n'
    top = (
        f"from torch.utils.cpp_extension import load_inline\nload_inline('leak', {source!r}, no_implicit_headers=True)"
    )
    record = judge(top, "strict")
    assert record.verdict == "compile_error" and "Permission denied" in record.reason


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


def test_where_it_cannot_be_enforced_strict_refuses_and_auto_says_so_once(monkeypatch, caplog):
    monkeypatch.setattr(confinement, "missing", lambda: "Landlock")
    with pytest.raises(UsageError, match="strict needs Landlock"):
        Evaluator(Settings(sandbox="strict"))
    for _ in range(2):
        Evaluator().close()
    assert caplog.text.count("needs Landlock") == 1


def test_a_scratch_folder_goes_with_its_worker(home):
    record = home[1]("print(tempfile.gettempdir())", "auto")
    home[1]("", "auto")
    assert not Path(record.log.splitlines()[-1]).exists()
