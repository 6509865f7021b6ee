"""What KernelBench's and PopcornBench's file names say."""

import re
from dataclasses import dataclass
from functools import lru_cache
from pathlib import PurePath

_LEVEL = re.compile(r"level_?([0-9]+)")
_NUMBERED = re.compile(r"([0-9]+)_")
_SAMPLE = re.compile(r"level_([0-9]+)_problem_([0-9]+)(?:_sample_([0-9]+))?_kernel")


@dataclass(frozen=True)
class Place:
    """Where a problem stands in a benchmark: `level<L>/[<variant>/]<id>_<Name>.py`."""

    level: int | None
    variant: str
    id: int | None


@dataclass(frozen=True, order=True)
class Sample:
    """A generated solution: `level_<L>_problem_<P>[_sample_<S>]_kernel.py`."""

    level: int
    problem_id: int
    sample_id: int


def level_of(folder_name: str) -> int | None:
    return int(match[1]) if (match := _LEVEL.fullmatch(folder_name)) else None


def place_of(problem: PurePath) -> Place:
    numbered = problem.parent if problem.name in ("definition.json", "reference.py") else problem
    number = int(match[1]) if (match := _NUMBERED.match(numbered.name)) else None
    if (level := level_of(problem.parent.name)) is not None:
        return Place(level, "", number)
    if (level := level_of(problem.parent.parent.name)) is not None:
        return Place(level, problem.parent.name, number)
    return Place(None, "", number)


@lru_cache(maxsize=1 << 16)
def sample_of(solution_name: str) -> Sample | None:
    match = _SAMPLE.fullmatch(solution_name.rpartition("/")[2])
    return Sample(int(match[1]), int(match[2]), int(match[3] or 0)) if match else None
