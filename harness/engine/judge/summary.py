"""Makes one record of those of a solution's workloads."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from harness.record import Record, Verdict
from harness.record.means import mean_speedup, mean_time
from harness.record.reasons import reason

T = TypeVar("T")


def summary(by_workload: Mapping[str, Record], calls: Mapping[str, float], seed: int) -> Record:
    """Only the last of them may be a rejection. `calls` weighs their speedups and times."""
    records = list(by_workload.values())
    last = records[-1]
    failures = [replace(f, workload=name) for name, record in by_workload.items() for f in record.failures]
    verdict = Verdict.FRAGILE if last.verdict.accepted and failures else last.verdict
    if not verdict.accepted:
        failures = failures[len(failures) - len(last.failures) :]
    timed = records if verdict.accepted else []
    timings = [timing for record in timed for timing in record.timings]
    weights = [calls.get(name, 1.0) for name in by_workload]
    rules = [(name, record.kernelbench) for name, record in by_workload.items() if record.kernelbench]
    refusals = (replace(rule, reason=_in(name, rule.reason)) for name, rule in rules if not rule.correct)
    return replace(
        last,
        verdict=verdict,
        reason=_in(list(by_workload)[-1], last.reason) or reason(failures, seed),
        failures=tuple(failures),
        timings=tuple(timings),
        speedups=_means([record.speedups for record in timed], mean_speedup, weights),
        speedups_vs_compile=_means([record.speedups_vs_compile for record in timed], mean_speedup, weights),
        wall_speedups=_means([record.wall_speedups for record in timed], mean_speedup, weights),
        gpu_speedups=_means([record.gpu_speedups for record in timed], mean_speedup, weights),
        times=_means([record.times for record in timed], mean_time, weights),
        profiles=tuple(profile for record in timed for profile in record.profiles),
        cautions=tuple({c.kind: c for record in reversed(timed) for c in record.cautions}.values()),
        notes=_distinct(record.notes for record in records),
        audit=tuple(_in(name, finding) for name, record in by_workload.items() for finding in record.audit),
        own_kernel="unused" if any(record.own_kernel == "unused" for record in records) else last.own_kernel,
        torch_operators=tuple(sorted(_distinct(record.torch_operators for record in records))),
        kernelbench=next(refusals, last.kernelbench),
        traces=tuple(trace for record in records for trace in record.traces),
        builds=tuple({build.key or build: build for record in reversed(records) for build in record.builds}.values()),
        dependencies=None if last.dependencies is None else _distinct(record.dependencies or () for record in records),
        jittered_sizes=by_workload[failures[0].workload if failures else next(iter(by_workload))].jittered_sizes,
        log="\n".join(_distinct([record.log] for record in records if record.log)),
    )


def _in(workload: str, text: str) -> str:
    return f"{text} (workload {workload})" if workload and text else text


def _distinct(groups: Iterable[Iterable[Any]]) -> tuple[Any, ...]:
    return tuple(dict.fromkeys(item for group in groups for item in group))


def _means(by_mode: Sequence[Mapping[str, T]], mean: Callable[..., T], weights: Sequence[float]) -> dict[str, T]:
    """For each mode that every workload has."""
    if len(by_mode) < 2:
        return dict(*by_mode)
    shared = (mode for mode in by_mode[0] if all(mode in one for one in by_mode))
    return {mode: mean([one[mode] for one in by_mode], weights) for mode in shared}
