"""A PID namespace, for a user who is not root. tests/engine/sandbox has the rest, through the evaluator."""

import signal
import subprocess
import sys

import psutil
import pytest

from texts import ROOT

IN_A_NAMESPACE = """
import ctypes, os, subprocess
from harness.system import confinement
confinement.landlock.version = lambda: 0
if os.geteuid() == 0:
    os.setgid(65534), os.setuid(65534)
    ctypes.CDLL(None).prctl(4, 1)  # PR_SET_DUMPABLE, which a change of user clears
os.chdir("/")
if lacking := confinement.missing():
    raise SystemExit(print(lacking))
confinement.enter_pid_namespace()
"""
READS_COMMAND_LINES = """
confinement.confine(confinement.Policy((), ("/proc", "/usr")))
for pid in ("self", 1, input("ready\\n")):
    try:
        print(bool(os.read(os.open(f"/proc/{pid}/cmdline", os.O_RDONLY), 100)))
    except OSError:
        print(False)
"""
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}


def started(code):
    process = psutil.Popen([sys.executable, "-c", IN_A_NAMESPACE + code], cwd=ROOT, **PIPES)
    if (line := process.stdout.readline()).startswith(("Landlock", "seccomp")):
        process.communicate()
        pytest.skip(f"needs {line}")
    assert line == "ready\n"
    return process


def test_a_process_that_starts_later_is_hidden_too():
    with started(READS_COMMAND_LINES) as confined, subprocess.Popen(["cat"], **PIPES) as later:
        assert confined.communicate(f"{later.pid}\n")[0].split() == ["True", "False", "False"]


@pytest.mark.parametrize(("end", "code"), [("os._exit(3)", 3), ("os.kill(os.getpid(), 15)", -signal.SIGTERM)])
def test_the_caller_ends_as_its_child_does_and_leaves_nothing(end, code):
    daemon = "subprocess.run('setsid sleep 600 >&- &', shell=True)"
    with started(f"{daemon}\ninput('ready\\n')\n{end}") as caller:
        inside = caller.children(recursive=True)
        caller.communicate("\n")
    assert caller.returncode == code
    assert len(inside) == 3 and not any(process.is_running() for process in inside)


def test_a_machine_that_masks_a_part_of_proc_is_refused():
    """As a container does. The kernel then lets no other /proc be mounted, since that would show the part."""
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True, check=False).returncode:
        pytest.skip("needs root, for mounts of its own")
    masked = ["unshare", "--mount", "sh", "-c", 'mount --bind /dev/null /proc/version && exec "$@"', "sh"]
    said = subprocess.check_output([*masked, sys.executable, "-c", IN_A_NAMESPACE], cwd=ROOT, text=True)
    assert "in which /proc can be mounted" in said
