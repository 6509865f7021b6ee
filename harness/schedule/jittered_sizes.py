"""Finds which sizes a problem jitters, and refuses a choice of sizes that no problem would use."""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace

from harness.engine.protocol.evaluating import Order
from harness.errors import UsageError
from harness.job import Job, Source
from harness.schedule.evaluator import Evaluator, run_order
from harness.settings import Settings
from harness.sizes import Size
from harness.sources.companions import imported_modules

_NEVER_JITTER = {"torch", "numpy", "triton", "einops", "", *sys.stdlib_module_names} - {"importlib"}


def jittered_sizes(evaluator: Evaluator, problem: Source, settings: Settings) -> tuple[Size, ...] | None:
    """In the order that `get_inputs` asks for them. None for a broken problem, whose rows will say what is wrong."""
    if problem.fault:
        return None
    if "popcorn" not in problem.text and imported_modules(problem.text) <= _NEVER_JITTER:
        return ()  # without drawing its inputs, which for a whole benchmark are gigabytes
    job = Job(problem, Source("survey", ""), replace(settings, sizes=(), only_sizes=False))
    return run_order(evaluator, job, Order(survey=True)).jittered_sizes


def require_sizes(evaluator: Evaluator, jobs: Sequence[Job], settings: Settings | None = None) -> None:
    """Raises UsageError unless one of the jobs' problems takes as many sizes as the settings give."""
    settings = settings or evaluator.settings
    if settings.sizes:
        problems = dict.fromkeys(job.problem for job in jobs)
        require_enough_jittered(settings.sizes, ((p.name, jittered_sizes(evaluator, p, settings)) for p in problems))


def require_enough_jittered(sizes: Sequence[int], surveyed: Iterable[tuple[str, tuple[Size, ...] | None]]) -> None:
    """The same for (name, jittered sizes) pairs, of which it reads no more than it needs."""
    seen = {}
    for name, found in surveyed:
        if found is None or len(found) >= len(sizes):
            return
        seen[name] = found
    name, most = max(seen.items(), key=lambda item: len(item[1]))
    asked = f"--sizes {','.join(map(str, sizes))}"
    if not most:
        raise UsageError(
            f"{asked} would be ignored: {f'{name} jitters no size' if len(seen) == 1 else 'no problem jitters a size'}"
            ". Leave it out, or have get_inputs take its sizes from popcorn_pri.jitter_int."
        )
    raise UsageError(
        f"{asked} gives {len(sizes)} sizes, and {name} jitters only {len(most)}"
        f"{', the most of any selected problem' * (len(seen) > 1)}. "
        f"Its nominal sizes are --sizes {','.join(str(size.nominal) for size in most)}."
    )
