"""`harness.benchmark`: several implementations over a grid, each checked and then timed."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from harness.errors import UsageError
from harness.functions import grid, jobs
from harness.record import Record
from harness.trial import BACKWARD

if TYPE_CHECKING:
    import pandas as pd

_FIGURES = ("time_us", "reference_us", "speedup", "speedup_low", "speedup_high", "gb_per_s", "tflop_per_s")


def benchmark(
    reference: Callable[..., Any],
    solutions: Mapping[str, Callable[..., Any]],
    inputs: Callable[..., Any],
    over: Mapping[str, Iterable[Any]] | None = None,
    **settings: Any,
) -> "pd.DataFrame":
    """A row for each solution and workload. The arguments are those of `assert_correct`, with solutions by name.

    A solution that is not accepted in a workload has its verdict there, and no figures. `attrs["reasons"]` says why,
    by the row's index, and `attrs["card"]` what was timed. With `backward=True` the figures are of both passes.
    """
    import pandas as pd

    if jobs.is_path(reference):
        raise UsageError("The reference is a path. Give a function or a module, or judge that file with run_eval.py.")
    if not (isinstance(solutions, Mapping) and solutions):
        raise UsageError('Give the solutions by name, as in {"mine": f, "theirs": g}.')
    workloads = grid.workloads(inputs, over)
    keys = list(next(iter(workloads.values())))
    if taken := [key for key in keys if key in ("solution", "verdict", *_FIGURES)]:
        raise UsageError(f"The table has a column {taken[0]!r} of its own. Give that key of `over` another name.")
    chosen = jobs.settings_of({"mode": "train" if getattr(reference, "training", False) else "eval"} | settings)
    if chosen.mode == "both":
        raise UsageError('A row has one time. Give mode="train" or mode="eval".')
    if unknown := [name for name in chosen.workloads if name not in workloads]:
        raise UsageError(f"There is no workload {unknown[0]!r}. Choose among: {'; '.join(workloads)}.")

    whole = {name: jobs.job_of(reference, one, inputs, workloads, chosen) for name, one in solutions.items()}
    cells = [
        (name, workload) for workload in workloads if workload in (chosen.workloads or workloads) for name in whole
    ]
    each = [replace(whole[name], settings=replace(chosen, workloads=(w,) if w else ())) for name, w in cells]
    found = {id(job): record for job, record in jobs.evaluator_for(each[0]).run(each)}
    records = [found[id(job)] for job in each]
    rows = [
        {"solution": name, **workloads[workload], "verdict": str(record.verdict), **_figures(record)}
        for (name, workload), record in zip(cells, records, strict=True)
    ]
    table = pd.DataFrame(rows)
    table.attrs = {"card": records[0].card, "reasons": {at: r.reason for at, r in enumerate(records) if r.reason}}
    return table


def _figures(record: Record) -> dict[str, float]:
    """At the nominal shape, by the clock that ranks."""
    mode = BACKWARD if record.settings.backward else record.settings.mode
    timing = next((timing for timing in record.timings if timing.mode == mode), None)
    if timing is None or timing.time is None:
        return dict.fromkeys(_FIGURES, math.nan)
    time_us, speedup = timing.time.value_us, timing.speedup
    rates = timing.moved_bytes / time_us / 1e3, timing.flops / time_us / 1e6
    values = time_us, time_us * speedup.value, speedup.value, speedup.low, speedup.high, *rates
    return dict(zip(_FIGURES, values, strict=True))
