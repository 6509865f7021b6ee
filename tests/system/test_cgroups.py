"""A container's limits, with stand-ins for the files of /proc and /sys."""

import math
import os

import pytest

from harness import Settings
from harness.engine import launch
from harness.system import cgroups, memory, processes

GIB = 1 << 30
STATISTICS = f"anon 1\n{{0}}active_file {GIB // 4}\n{{0}}inactive_file {GIB // 4}\n"
LAYOUTS = {
    "a container, version 2": (
        "0::/\n",
        "1 0 0:1 / {0}/v2 rw - cgroup2 cgroup rw\n",
        {"v2/memory.max": 2 * GIB, "v2/memory.current": GIB, "v2/memory.stat": STATISTICS.format("")}
        | {"v2/cpu.max": "150000 100000"},
    ),
    "a Slurm step, limited by its job": (
        "0::/job/step\n",
        "1 0 0:1 / {0}/v2 rw shared:9 - cgroup2 cgroup2 rw\n",
        {"v2/job/memory.max": 2 * GIB, "v2/job/memory.current": GIB, "v2/job/memory.stat": STATISTICS.format("")}
        | {"v2/job/cpu.max": "150000 100000", "v2/job/step/memory.max": "max", "v2/job/step/cpu.max": "max 100000"},
    ),
    "a container, version 1": (
        "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n",
        "1 0 0:1 /docker/abc {0}/m rw - cgroup cgroup rw,memory\n"
        "2 0 0:2 /docker/abc {0}/c rw - cgroup cgroup cpu,cpuacct\n",
        {
            "m/memory.limit_in_bytes": 2 * GIB,
            "m/memory.usage_in_bytes": GIB,
            "m/memory.stat": STATISTICS.format("total_"),
        }
        | {"c/cpu.cfs_quota_us": 150000, "c/cpu.cfs_period_us": 100000},
    ),
}


@pytest.fixture
def lay_out(tmp_path, monkeypatch):
    def write(groups, mounts, files):
        for name, text in {"cgroup": groups, "mountinfo": mounts.format(tmp_path), **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}".strip() + "\n")

    monkeypatch.setattr(cgroups, "_SELF", tmp_path)
    cgroups._folders.cache_clear()
    yield write
    cgroups._folders.cache_clear()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_limits_are_honoured(lay_out, monkeypatch, layout):
    lay_out(*LAYOUTS[layout])
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert (memory.solution_limit_bytes(Settings()), memory.free_bytes(1.0)) == (GIB, 1.5 * GIB)
    assert (processes.usable_cores(), launch.environment({})["OMP_NUM_THREADS"]) == (1, "1")


def test_no_limit_is_none(lay_out):
    groups, mounts, _ = LAYOUTS["a container, version 1"]
    files = {"m/memory.limit_in_bytes": 9223372036854771712, "c/cpu.cfs_quota_us": -1, "c/cpu.cfs_period_us": 100000}
    lay_out(groups, mounts + "3 0 0:3 / /mnt rw - fuse  rw\n", files)
    assert cgroups.memory_limit_bytes() == cgroups.free_memory_bytes() == cgroups.cpu_limit() == math.inf
