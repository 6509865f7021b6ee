"""The few fields of a stored record that ranking, scoring and resuming read, which the index loads quickly."""

import json
import typing
from dataclasses import astuple, dataclass
from functools import lru_cache
from typing import Any, TypeAlias, TypeVar

from harness.job import digest
from harness.plain import from_plain, to_plain
from harness.record import Dependency, KernelBenchVerdict, Record, Speedup, Time, Verdict
from harness.record.means import RANKED_MODES
from harness.settings import Settings


@dataclass(frozen=True, kw_only=True)
class Excerpt:
    """A field that `Record` has too means the same here. `store.whole` reads the record itself."""

    problem: str
    solution: str
    verdict: Verdict
    reason: str
    speedups: dict[str, Speedup]
    times: dict[str, Time]
    wall_speedups: dict[str, Speedup]
    gpu_speedups: dict[str, Speedup]
    own_kernel: str
    audit: tuple[str, ...]
    kernelbench: KernelBenchVerdict | None
    device: str
    card: str
    versions: dict[str, str]
    settings: Settings
    seed: int
    problem_hash: str
    solution_hash: str
    dependencies: tuple[Dependency, ...] | None
    problem_path: str
    solution_path: str
    created: str
    format: int

    has_builds: bool
    source_digest: str
    timed_at: str
    file: str  # the record's
    number: int  # in the index

    @property
    def row(self) -> tuple[str, str]:
        return self.problem, self.solution


Result: TypeAlias = Record | Excerpt  # for code that reads only the fields that both have
R = TypeVar("R", bound=Result, covariant=True)

_SCALARS = (
    "problem", "solution", "reason", "own_kernel", "seed", "problem_hash", "solution_hash", "problem_path",
    "solution_path", "created", "format",
)  # fmt: skip
# Thousands of records agree in these, so each combination is parsed once.
_SHARED = ("verdict", "device", "card", "versions", "settings", "dependencies", "audit", "kernelbench")
_BY_MODE = {"speedups": Speedup, "times": Time, "wall_speedups": Speedup, "gpu_speedups": Speedup}
_TYPES = typing.get_type_hints(Excerpt)


def has_source(result: Result, text: str) -> bool:
    return result.source_digest == digest(text) if isinstance(result, Excerpt) else result.source == text


def has_builds(result: Result) -> bool:
    return result.has_builds if isinstance(result, Excerpt) else bool(result.builds)


def timed_at(result: Result) -> str:
    """Equal for results whose times can be compared: those of the same shapes and workloads, by the same clock."""
    if isinstance(result, Excerpt):
        return result.timed_at
    ranked = (timing for timing in result.timings if timing.mode in RANKED_MODES)
    return digest(repr(sorted((t.workload, t.mode, t.shape, t.clock == "loop") for t in ranked)))


def encoded(record: Record, file_name: str) -> str:
    scalars = {name: getattr(record, name) for name in _SCALARS}
    scalars |= {"has_builds": bool(record.builds), "source_digest": digest(record.source), "timed_at": timed_at(record)}
    shared = json.dumps({name: to_plain(getattr(record, name)) for name in _SHARED})
    figures = {name: {mode: astuple(one) for mode, one in getattr(record, name).items()} for name in _BY_MODE}
    return json.dumps([scalars, shared, figures, file_name])


@lru_cache(maxsize=1 << 15)  # a run opens the index once to resume and once to publish
def decoded(text: str, folder: str, number: int) -> Excerpt:
    fields, shared, figures, file_name = json.loads(text)
    for name, by_mode in figures.items():
        fields[name] = {mode: _BY_MODE[name](*values) for mode, values in by_mode.items()}
    return Excerpt(**fields, **_parse_shared(shared), file=f"{folder}/{file_name}", number=number)


@lru_cache(maxsize=4096)
def _parse_shared(text: str) -> dict[str, Any]:
    return {name: from_plain(_TYPES[name], value) for name, value in json.loads(text).items()}
