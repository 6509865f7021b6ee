"""Hardware counters, read by Nsight Compute."""

import csv
import os
import shutil
from dataclasses import dataclass

from harness.build import toolchain

# Metrics of these sections, by the names that ncu shows.
_SECTIONS = ("SpeedOfLight", "Occupancy", "LaunchStats", "MemoryWorkloadAnalysis")
_SHOWN = (
    "Duration", "Compute (SM) Throughput", "DRAM Throughput", "L2 Cache Throughput", "L1/TEX Cache Throughput",
    "L1/TEX Hit Rate", "L2 Hit Rate", "Theoretical Occupancy", "Achieved Occupancy", "Grid Size", "Block Size",
    "Waves Per SM", "Registers Per Thread", "Static Shared Memory Per Block", "Dynamic Shared Memory Per Block",
)  # fmt: skip
_MOST_LAUNCHES = 24


@dataclass(frozen=True)
class Counter:
    name: str
    value: float
    unit: str


@dataclass(frozen=True)
class LaunchCounters:
    """One launch."""

    kernel: str
    counters: tuple[Counter, ...]


def find_ncu() -> str | None:
    return shutil.which("ncu", path=toolchain.environment()["PATH"] + os.pathsep + "/usr/local/cuda/bin")


def command(ncu: str) -> list[str]:
    """Leaves the card's clocks alone, and counts only between cudaProfilerStart and cudaProfilerStop.

    ncu writes numbers as its locale does, so it is given the one that `parse` reads.
    """
    return [
        "env", "LC_ALL=C",
        ncu, "--clock-control", "none", "--profile-from-start", "off", "--launch-count", str(_MOST_LAUNCHES), "--csv",
        *(argument for section in _SECTIONS for argument in ("--section", section)),
    ]  # fmt: skip


def parse(output: str) -> list[LaunchCounters]:
    """ncu's table, from among its own messages and whatever the solution printed."""
    lines = [line for line in output.splitlines() if line.startswith('"')]
    start = max((index for index, line in enumerate(lines) if line.startswith('"ID",')), default=len(lines))
    launches: dict[tuple[str, str], dict[str, Counter]] = {}
    for row in csv.DictReader(lines[start:]):
        if (name := row.get("Metric Name")) in _SHOWN:
            try:
                value = float((row.get("Metric Value") or "").replace(",", ""))
            except ValueError:  # "n/a", on a card without that counter
                continue
            launches.setdefault((row["ID"], row["Kernel Name"]), {})[name] = Counter(name, value, row["Metric Unit"])
    return [
        LaunchCounters(kernel, tuple(found[name] for name in _SHOWN if name in found))
        for (_, kernel), found in launches.items()
    ]


def describe_failure(output: str) -> str:
    if "ERR_NVGPUCTRPERM" in output:
        return (
            "The driver lets only root read this card's counters. Run as root, or load the nvidia module with "
            "NVreg_RestrictProfilingToAdminUsers=0."
        )
    last_lines = "\n".join(output.strip().splitlines()[-8:])
    return f"ncu read no counters. It ended with:\n{last_lines}"
