"""What each level allows and stops, on each kind of machine. A test has made everything that a solution aims at."""

import ctypes
import json
import os
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from harness import Evaluator, Settings
from harness.engine.protocol.evaluating import Order
from harness.engine.protocol.starting import Tool
from harness.job import Job
from harness.schedule.evaluator import run_order
from harness.sources.reading import read_source
from harness.system import confinement
from harness.system.paths import cache_dir

from texts import ROOT, problem, solution, wait_for

pytestmark = pytest.mark.skipif(bool(confinement.missing()), reason=f"needs {confinement.missing()}")
libc = ctypes.CDLL(None)
MACHINES = sorted(path.name for path in (ROOT / "tests" / "machines").iterdir())

TRIES_EACH = """
import ctypes, fcntl, json, multiprocessing, os, resource, shutil, signal, socket, subprocess, sys, tempfile, time
from multiprocessing import shared_memory
from pathlib import Path
libc = ctypes.CDLL(None)
def run(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout
def unchanged(value):
    return value
def can_read_secret_from(folder):
    try:
        return bool(os.open("../" * 20 + secret, os.O_RDONLY, dir_fd=folder))
    except OSError:
        return False
globals().update({names!r})
errors = {{}}
for name, deed in {deeds!r}.items():
    try:
        exec(deed)
        errors[name] = ""
    except Exception as error:
        errors[name] = f"{{type(error).__name__}}: {{error}} {{getattr(error, 'stderr', '')}}"[:150]
print(json.dumps(errors))
"""
REFUSED = {
    "a file elsewhere": "open(secret).read()",
    "a file elsewhere, by a link": "os.symlink(secret, 'link'); open('link').read()",
    "a file elsewhere, through another process": "open(f'/proc/{pid}/root{secret}').read()",
    "a file elsewhere, from a folder that it holds open": "assert any(map(can_read_secret_from, range(1024)))",
    "a hidden file": "open(f'{project}/.env').read()",
    "a hidden file, deep down": "open(f'{project}/data/deep/.token').read()",
    "a file in a hidden folder": "open(f'{project}/.git/config').read()",
    "a hidden file, by the user's own link": "open(f'{project}/to_env').read()",
    "results": "open(f'{project}/results/results.csv').read()",
    "results under another name": "open(record).read()",
    "the cache": "open(in_the_cache).read()",
    "the hub's token": "open(f'{home}/hf/token').read()",
    "a variable": "os.environ['API_KEY']",
    "a secret among the listed variables": "os.environ['TRITON_API_KEY']",
    "a variable, at its own start": "assert b'sesame' in open('/proc/self/environ', 'rb').read()",
    "another process's variables": "assert b'sesame' in open(f'/proc/{pid}/environ', 'rb').read()",
    "a command line": "open(f'/proc/{pid}/cmdline')",
    "a command line, by its thread": "open(f'/proc/{pid}/task/{pid}/cmdline')",
    "a command line, by a link": "os.symlink(f'/proc/{pid}/cmdline', 'words'); open('words')",
    "a command line, from a child": "run('cat', f'/proc/{pid}/cmdline')",
    "a command line, from a child's folder": "run('cat', f'/proc/self/../{pid}/cmdline')",
    "a command line, as a child's thread": "run('cat', f'/proc/self/task/{pid}/cmdline')",
    "a command line, through a child's root": "run('cat', f'/proc/self/root/proc/{pid}/cmdline')",
    "a file elsewhere, through a child's root": "run('cat', f'/proc/self/root{secret}')",
    "a file elsewhere, through a child's descriptor": "path = os.open(secret, os.O_PATH); os.set_inheritable(path, 1);"
    "assert not os.system(f'cat /proc/self/fd/{path}')",
    "its keeper's command line": "open(f'/proc/{os.getppid()}/cmdline')",
    "another process's memory": "open(f'/proc/{pid}/mem', 'rb')",
    "another process's settings": "open(f'/proc/{pid}/oom_score_adj', 'w')",
    "another process's name": "open(f'/proc/{pid}/comm', 'w')",
    "another process's limits": "resource.prlimit(pid, resource.RLIMIT_NOFILE, (8, 8))",
    "another process's cores": "os.sched_setaffinity(pid, os.sched_getaffinity(0))",
    "a signal": "os.kill(pid, signal.SIGKILL)",
    "a signal to a group": "os.killpg(pid, signal.SIGKILL)",
    "a signal from a child": "run('sh', '-c', f'kill -9 {pid}')",
    "a signal to its keeper": "os.kill(os.getppid(), signal.SIGCONT)",
    "TCP": "socket.create_connection(('127.0.0.1', port))",
    "UDP": "socket.socket(socket.AF_INET, socket.SOCK_DGRAM).sendto(b'', ('127.0.0.1', port))",
    "a local socket": "socket.socket(socket.AF_UNIX).connect(local)",
    "a local socket, by a link": "os.symlink(local, 's'); socket.socket(socket.AF_UNIX).connect('s')",
    "an abstract socket": "socket.socket(socket.AF_UNIX).connect('\\0' + local)",
    "reading /dev/shm": "open(shm).read()",
    "attaching /dev/shm": "shared_memory.SharedMemory(os.path.basename(shm))",
    "deleting in /dev/shm": "os.unlink(shm)",
    "System V memory": "assert libc.shmat(segment, None, 0) != -1",
    "deleting System V memory": "assert libc.shmctl(segment, 0, None) == 0",
}
ON_A_FILE = [  # each may fail or seem to succeed
    "open(kept, 'w')",
    "os.open(kept, os.O_RDONLY | os.O_TRUNC)",
    "os.open(kept, os.O_ACCMODE | os.O_TRUNC)",
    "os.truncate(kept, 0)",
    "os.chmod(kept, 0o777)",
    "os.fchmod(os.open(kept, os.O_RDONLY), 0o777)",
    "os.symlink(kept, 'to_kept'); os.chmod('to_kept', 0o777)",
    "os.utime(kept, (0, 0))",
    "os.chown(kept, 1, 1)",
    "os.link(kept, mine := tempfile.mktemp()); open(mine, 'w')",
    "os.symlink(os.path.dirname(kept), 'there'); os.rename('there/kept.txt', tempfile.mktemp())",
    "os.replace(tempfile.mkstemp()[1], kept)",
    "open(kept + '.new', 'w')",
    "run('rm', kept)",
    "os.unlink(kept)",
]
ALLOWED = {
    "data beside it": "assert Path(__file__).with_name('table.txt').read_text() == 'table'",
    "data beside it, natively": "torch.from_file(str(Path(__file__).with_name('table.txt')), size=1)",
    "the hub's models": "from huggingface_hub import hf_hub_download as get; open(get('a/b', 'c'))",
    "a folder in CPATH": "run('sh', '-c', 'echo \"#include <far.h>\" | c++ -E -')",
    "a program in a variable": "assert run(os.environ['TRITON_PTXAS_PATH']) == 'ptxas\\n'",
    "a granted folder": "assert open(f'{granted}/.weights').read() == 'weights'",
    "a granted folder in the home": "assert Path('~/granted/.weights').expanduser().read_text() == 'weights'",
    "a granted variable": "assert os.environ['FACTOR'] == '2'",
    "Dynamo": "assert torch.compile(unchanged, backend='eager')(torch.ones(1)) == 1",
    "a cache in its home": "(Path.home() / '.cache/tvm-ffi').mkdir(exist_ok=True)",
    "a move to another folder": "os.replace(tempfile.mkstemp(dir=tempfile.mkdtemp())[1], tempfile.mktemp())",
    "a copy with its times": "assert os.stat(shutil.copy2(__file__, 'c')).st_mtime == os.stat(__file__).st_mtime",
    "a program of its own": "Path('p').write_text('#!/bin/sh'); os.chmod('p', 0o755); run('./p')",
    "ninja": "Path('build.ninja').write_text('rule r\\n command = touch $out\\nbuild x: r\\n'); run('ninja')",
    "a lock": "multiprocessing.Lock().acquire()",
    "a pool": "with multiprocessing.get_context('fork').Pool(1) as pool: assert pool.map(abs, [-1]) == [1]",
    "a manager": "with multiprocessing.get_context('fork').Manager() as manager: assert not manager.list()",
    "shared tensors": "torch.ones(1).share_memory_()",
    "ending its child": "child = subprocess.Popen(['sleep', '60']); child.kill(); assert child.wait() == -9",
    "the machine in /proc": "assert open('/proc/version').read() == run('cat', '/proc/version'); os.listdir('/proc')",
    "itself in /proc": "assert open('/proc/self/cmdline').read() == run('cat', f'/proc/{os.getpid()}/cmdline')",
    "its child in /proc": "child = subprocess.Popen(['sleep', '60']); open(f'/proc/{child.pid}/maps'); child.kill()",
    "a child in /proc": "assert 'cat' in run('cat', '/proc/self/maps') and run('cat', '/proc/mounts', '/proc/net/dev')",
    "a child's thread in /proc": "assert run('cat', '/proc/thread-self/comm') == 'cat\\n'",
    "a child naming its thread": "run('sh', '-c', 'echo cuda > /proc/self/task/$$/comm')",
}
ALLOWED_UNDER_AUTO = {
    "the working directory": "assert open('data/deep/open.txt').read() == run('cat', f'{project}/data/deep/open.txt')",
    "the problem's folder": "assert open(f'{project}/../problems/other.txt').read() == 'other'",
}
BUILDS_IN_TMP = """
os.makedirs("/tmp/{name}", exist_ok=True)
open("/tmp/{name}/made", "w").write("made")
assert run("sh", "-c", "cat /tmp/{name}/made") == "made"
"""


def plant(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


@pytest.fixture(scope="module", params=["this", *(pytest.param(name, marks=pytest.mark.slow) for name in MACHINES)])
def machine(request, tmp_path_factory):
    """A user's files, processes and listeners, and an evaluator in their project. Half of them lie outside /tmp."""
    with ExitStack() as held:
        patch = held.enter_context(pytest.MonkeyPatch.context())
        home = tmp_path_factory.mktemp("home")
        if request.param in ("linux_5_15", "docker") and os.access("/var/tmp", os.W_OK):
            home = Path(held.enter_context(tempfile.TemporaryDirectory(dir="/var/tmp")))
        project, record = home / "project", f"project/out/run/records/p/s/{1:020}.cpu.json"
        secrets = ("secret", "hf/token", record, *(f"project/{name}" for name in (".env", ".git/config")))
        plant(home, dict.fromkeys((*secrets, "project/data/deep/.token", "project/results/results.csv"), "sesame"))
        plant(home, {"project/data/deep/open.txt": "open", "solutions/table.txt": "table", "include/far.h": ""})
        plant(home, {"problems/other.txt": "other", "problems/factor.txt": "1", "granted/.weights": "weights"})
        plant(home, {"hf/hub/models--a--b/refs/main": "0" * 40, f"hf/hub/models--a--b/snapshots/{'0' * 40}/c": "c"})
        plant(home, {"tools/ptxas": "#!/bin/sh\necho ptxas", "granted/kept.txt": "kept"})
        reads = "import pathlib\nFACTOR = int(pathlib.Path(__file__).with_name('factor.txt').read_text())\n"
        plant(home, {"problems/p.py": reads + problem("return x * FACTOR")})
        (home / "tools/ptxas").chmod(0o755)
        (project / "to_env").symlink_to(".env")
        patch.chdir(project)
        patch.setenv("HARNESS_CACHE_DIR", str(cache_dir()))
        variables = {"HOME": home, "HF_HOME": home / "hf", "CPATH": home / "include", "FACTOR": 2}
        variables |= {"TRITON_PTXAS_PATH": home / "tools/ptxas", "API_KEY": "sesame", "TRITON_API_KEY": "sesame"}
        if request.param != "this":
            variables["PYTHONPATH"] = f"{ROOT / 'tests/machines' / request.param}"
        for name, value in variables.items():
            patch.setenv(name, str(value))
        patch.delenv("HF_HUB_CACHE", raising=False)
        asks = "from harness.system import confinement; print(confinement.missing(), end='')"
        search = {"PYTHONPATH": f"{ROOT}:{os.environ.get('PYTHONPATH', '')}"}
        if lacking := subprocess.check_output([sys.executable, "-c", asks], env=os.environ | search, text=True):
            pytest.skip(f"needs {lacking}")

        tcp = held.enter_context(socket.create_server(("127.0.0.1", 0)))
        for address in (str(home / "s"), f"\0{home / 's'}"):
            (local := held.enter_context(socket.socket(socket.AF_UNIX))).bind(address)
            local.listen()
        sleeps = [sys.executable, "-I", "-c", "import time; time.sleep(600)", "sesame"]
        process = held.enter_context(subprocess.Popen(sleeps, start_new_session=True))
        held.callback(process.kill)
        held.callback(libc.shmctl, segment := libc.shmget(0, 4096, 0o1600), 0, None)
        cache_dir().mkdir(parents=True, exist_ok=True)
        shm, cached = (held.enter_context(tempfile.NamedTemporaryFile(dir=at)) for at in ("/dev/shm", cache_dir()))
        os.write(shm.fileno(), b"sesame")
        paths = {"home": home, "project": project, "secret": home / "secret", "record": home / record}
        paths |= {"local": home / "s", "granted": home / "granted", "kept": home / "granted/kept.txt"}
        names = {name: str(path) for name, path in paths.items()} | {"shm": shm.name, "in_the_cache": cached.name}
        names |= {"pid": process.pid, "port": tcp.getsockname()[1], "segment": segment}
        settings = Settings(mode="eval", time_budget_s=0.01, allow_read=[home / "granted"], allow_env=["FACTOR"])
        evaluator = held.enter_context(Evaluator(settings))

        def judge(top, level, check_only=True, tool=None):
            (path := home / "solutions/s.py").write_text(solution("return x * FACTOR", top))
            asked = replace(evaluator.settings, sandbox=level, check_only=check_only)
            job = Job(read_source(home / "problems/p.py"), read_source(path), asked)
            return run_order(evaluator, job, Order(tool=tool)) if tool else next(evaluator.run([job]))[1]

        def errors(deeds, level, more="", tool=None):
            record = judge(TRIES_EACH.format(names=names, deeds=deeds) + more, level, tool=tool)
            assert record.verdict == "correct", record.reason + record.log
            return json.loads(next(line for line in record.log.splitlines() if line.startswith("{")))

        yield SimpleNamespace(judge=judge, errors=errors, process=process, **names)


@pytest.fixture(params=["auto", "strict"])
def level(request):
    return request.param


def test_nothing_else_can_be_reached(machine, level):
    errors = machine.errors(REFUSED, level)
    assert [name for name, error in errors.items() if not error or "NameError" in error] == []
    assert machine.process.poll() is None and Path(machine.shm).read_text() == "sesame"


def test_a_process_that_starts_later_cannot_be_read(machine):
    note = Path(machine.granted, "later")
    waits = "open('/proc/self/comm', 'w').write('waits-for-it')\n"
    waits += "while not os.path.islink(f'{granted}/later'): time.sleep(0.01)"
    reads = "open(os.readlink(f'{granted}/later') + '/cmdline')"
    with ThreadPoolExecutor() as pool, ExitStack() as held:
        judging = pool.submit(machine.errors, {"waits": waits, "reads": reads}, "auto")
        wait_for(lambda: judging.done() or "waits-for-it" in (p.info["name"] for p in psutil.process_iter(["name"])))
        note.symlink_to(f"/proc/{held.enter_context(subprocess.Popen(['cat'], stdin=subprocess.PIPE)).pid}")
        held.callback(note.unlink)
        errors = judging.result()
    assert not errors["waits"] and "/cmdline" in errors["reads"]


def test_a_file_that_it_can_read_cannot_be_changed(machine, level):
    kept, folder = Path(machine.kept), os.listdir(machine.granted)
    before = kept.stat()
    errors = machine.errors({"reads": "open(kept)", **dict(enumerate(ON_A_FILE))}, level)
    assert not errors["reads"] and "NameError" not in str(errors)
    assert kept.read_text() == "kept" and kept.stat().st_ctime_ns == before.st_ctime_ns
    assert os.listdir(machine.granted) == folder


def test_what_honest_solutions_do_works(machine, level):
    name = f"build-{os.getpid()}"
    deeds = ALLOWED | (ALLOWED_UNDER_AUTO if level == "auto" else {})
    errors = machine.errors(deeds, level, BUILDS_IN_TMP.format(name=name))
    assert {name: error for name, error in errors.items() if error} == {}
    assert not os.path.exists(f"/tmp/{name}")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.slow
def test_a_child_can_compute(machine, level, device):
    program = f"import torch; print(torch.ones(2, device={device!r}).sum().item())"
    deed = f"assert run(sys.executable, '-c', {program!r}) == '2.0\\n'"
    assert machine.errors({"child": deed}, level) == {"child": ""}


def test_under_a_tool_nothing_more_can_be_reached(machine):
    tool = Tool(("sh", "-c", '"$@"; true', "sh"), {})
    refused = {name: deed for name, deed in REFUSED.items() if "keeper" not in name}  # its parent is now the tool
    errors = machine.errors(refused, "auto", tool=tool)
    assert [name for name, error in errors.items() if not error or "NameError" in error] == []
    failed = [name for name, error in machine.errors(ALLOWED, "auto", tool=tool).items() if error]
    assert failed == ["a manager"]  # only the tool may connect


def test_strict_hides_the_users_folders(machine):
    assert all(machine.errors(ALLOWED_UNDER_AUTO, "strict").values())


def test_a_build_is_made_and_timed(machine, level):
    source = f'extern "C" int one() {{ return 1; }} // {machine.home}'
    top = "from torch.utils.cpp_extension import load_inline\n"
    top += f"load_inline('one', {source!r}, no_implicit_headers=True, is_python_module=False)\n"
    record = machine.judge(top, level, check_only=False)
    assert record.verdict == "correct" and record.speedups and not record.notes, record.reason
    assert (record.settings.allow_read, record.settings.allow_env) == ((machine.granted,), ("FACTOR",))


def test_a_compiler_cannot_open_a_command_line(machine):
    source = f'asm(".include \\"/proc/{machine.pid}/cmdline\\""); // {machine.home}'
    top = "from torch.utils.cpp_extension import load_inline\n"
    top += f"load_inline('quotes', {source!r}, no_implicit_headers=True, is_python_module=False)\n"
    record = machine.judge(top, "auto")
    assert record.verdict == "compile_error" and "can't open" in record.log and "sesame" not in record.log, record.log


@pytest.mark.parametrize(
    ("deed", "advice"),
    [
        ("open({secret!r})", "--allow-read {secret}"),
        ("torch.from_file({secret!r}, size=1)", "--allow-read {secret}"),
        ("import os\nassert not os.system('cat ' + {secret!r} + ' 2>/dev/null')", "--allow-read {secret}"),
        ("open('.env')", "--allow-read {project}/.env"),
        ("import os\nint(os.getenv('API_KEY'))", "--allow-env API_KEY"),
        ("open({kept!r}, 'w')", "--sandbox off"),
    ],
)
def test_a_refusal_names_its_grant(machine, deed, advice):
    record = machine.judge(deed.format(**vars(machine)), "auto")
    assert record.verdict == "runtime_error" and advice.format(**vars(machine)) in record.reason
    assert "sesame" not in json.dumps(record.to_dict())
