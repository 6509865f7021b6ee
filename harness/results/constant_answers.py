"""Problems whose answer does not depend on their inputs. A solution need not compute it, so its speed earns nothing."""

import os
from collections.abc import Iterable
from functools import lru_cache
from pathlib import PurePath
from typing import NamedTuple

from harness.results.excerpt import Result
from harness.results.store import is_partial
from harness.sources.naming import place_of, sample_of

# How the audit's findings begin. One may end with its workload.
_FINDINGS = ("zeros would pass", "a constant would pass", "a stale output would pass", "its inputs are the same")


class ProblemId(NamedTuple):
    """The same for a problem in every run and every results folder, whatever its version."""

    level: int | None
    variant: str
    name: str


def has_constant_answer(result: Result) -> bool:
    """An unused input is not enough, since the answer may still depend on the others."""
    return any(finding.startswith(_FINDINGS) for finding in result.audit)


def constant_problems(results: Iterable[Result]) -> frozenset[ProblemId]:
    """One finding is enough, since a solution that fails early has no audit."""
    return frozenset(id_of(result) for result in results if has_constant_answer(result) and not is_partial(result))


def id_of(result: Result) -> ProblemId:
    sample = sample_of(result.solution)
    return _id(result.problem, result.problem_path, sample.level if sample else None)


@lru_cache(maxsize=4096)
def _id(problem: str, path: str, level: int | None) -> ProblemId:
    place = place_of(PurePath(path))
    level = place.level if level is None else level
    return ProblemId(level, place.variant, problem if level is None else os.path.basename(problem))
