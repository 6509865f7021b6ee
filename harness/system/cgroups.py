"""The memory and CPU limits of this process's control groups, which is how containers and Slurm set them.

Linux's own figures, and so psutil's, are the whole machine's.
"""

import math
import os
from contextlib import suppress
from functools import cache
from pathlib import Path

_SELF = Path("/proc/self")
# Each limit's file with that of the usage, and the prefix of a whole subtree's statistics: version 2, then version 1.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.high", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def memory_limit_bytes() -> float:
    """Infinite where there is none."""
    limits = (_number(folder / limit) for folder in _folders("memory") for limit, _, _ in _MEMORY_FILES)
    return min(limits, default=math.inf)


def free_memory_bytes() -> float:
    """What is left under the tightest limit. Cached files count as free, since Linux drops them before it kills."""
    free = math.inf
    for folder in _folders("memory"):
        for limit, usage, prefix in _MEMORY_FILES:
            if (most := _number(folder / limit)) < math.inf:
                words = _words(folder / "memory.stat")
                statistics = dict(zip(words[::2], words[1::2], strict=False))
                cached = sum(int(statistics.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
                free = min(free, max(0, most - max(0, _number(folder / usage, 0) - cached)))
    return free


def cpu_limit() -> float:
    """In cores; infinite where there is none."""
    cores = math.inf
    for folder in _folders("cpu"):
        words = _words(folder / "cpu.max") or _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        if len(words) == 2 and words[0].isdecimal():  # no limit is "max", or -1
            cores = min(cores, int(words[0]) / int(words[1]))
    return cores


@cache
def _folders(controller: str) -> tuple[Path, ...]:
    """This process's group and those above it, as far up as they are mounted."""
    groups: dict[str, Path] = {}
    for line in _lines(_SELF / "cgroup"):
        _, controllers, group = line.split(":", 2)
        groups |= dict.fromkeys(controllers.split(","), Path(group))
    found = []
    for line in _lines(_SELF / "mountinfo"):
        (_, _, _, root, point, *_), (kind, *_, options) = (half.split() for half in line.split(" - ", 1))
        name = (
            "" if kind == "cgroup2" else controller if kind == "cgroup" and controller in options.split(",") else None
        )
        if name is not None and name in groups:
            inside = groups[name].relative_to(root) if groups[name].is_relative_to(root) else Path()
            found += [Path(point) / folder for folder in (inside, *inside.parents)]
    return tuple(found)


def _number(file: Path, default: float = math.inf) -> float:
    words = _words(file)
    return int(words[0]) if words and words[0].isdecimal() and int(words[0]) < 1 << 62 else default


def _words(file: Path) -> list[str]:
    return " ".join(_lines(file)).split()


def _lines(file: Path) -> list[str]:
    with suppress(OSError):
        return os.fsdecode(file.read_bytes()).splitlines()
    return []
