"""A profile's launches, summed by kernel."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from harness.record.parts import Launch


@dataclass(frozen=True)
class Kernel:
    """All the launches of one kernel in one call."""

    name: str
    launches: int
    total_us: float
    own: bool


def kernels(launches: Sequence[Launch]) -> list[Kernel]:
    """The slowest first."""
    by_name = defaultdict(list)
    for launch in launches:
        by_name[launch.name].append(launch)
    found = [Kernel(name, len(same), busy_us(same), same[0].own) for name, same in by_name.items()]
    return sorted(found, key=lambda kernel: -kernel.total_us)


def busy_us(launches: Sequence[Launch]) -> float:
    return sum(launch.duration_us for launch in launches)


def short_name(name: str) -> str:
    """A kernel's C++ name without its return type, its namespaces and its parameters."""
    for noise in ("void ", "(anonymous namespace)::", "at::native::", "at::", "c10::", "std::"):
        name = name.replace(noise, "")
    depth = 0
    for index, character in enumerate(name):
        depth += {"<": 1, ">": -1}.get(character, 0)
        if character == "(" and depth == 0 and index and name[index - 1] != " ":
            return name[:index]
    return name
