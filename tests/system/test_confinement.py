"""What a confined process sees of others. tests/engine/sandbox has the rest, through the evaluator."""

import subprocess
import sys

import pytest

from harness.system import confinement

from texts import ROOT

READS_A_LATER_COMMAND_LINE = """
import os
from dataclasses import replace
from harness.system import confinement
by = confinement.means() if {with_landlock} else replace(confinement.means(), landlock=0)
confinement.confine(confinement.Policy((), ("/proc", "/usr")), by=by)
for pid in ("self", input("confined\\n")):
    try:
        print(bool(os.read(os.open(f"/proc/{{pid}}/cmdline", os.O_RDONLY), 100)))
    except OSError:
        print(False)
"""


@pytest.mark.parametrize("with_landlock", [True, False])
def test_a_process_that_starts_later_is_hidden_too(with_landlock):
    code = READS_A_LATER_COMMAND_LINE.format(with_landlock=with_landlock)
    if with_landlock and not confinement.means().landlock:
        pytest.skip("needs Landlock")
    if not with_landlock and not (confinement._capabilities() & confinement._ADMINISTER and confinement.covered()):
        pytest.skip("needs root, and namespaces")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", code], cwd=ROOT, **pipes) as confined:
        assert confined.stdout.readline() == "confined\n"
        with subprocess.Popen(["cat"], **pipes) as later:
            assert confined.communicate(f"{later.pid}\n")[0].split() == ["True", "False"]
