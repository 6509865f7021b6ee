"""Times eager PyTorch or `torch.compile` as a solution is timed, in several workers."""

import random
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from itertools import groupby
from statistics import median

from harness import limits
from harness.engine.judge.context.card_access import CardAccess
from harness.engine.judge.context.construction import constructions
from harness.engine.judge.context.reference import Reference
from harness.engine.judge.context.rejection import during, place
from harness.engine.judge.context.worker_client import WorkerClient
from harness.engine.judge.measure.cells import Cell
from harness.engine.judge.measure.sampler import Effort, Sampler, Samples
from harness.engine.protocol.evaluating import Baseline, BaselineCell
from harness.engine.timing import statistics
from harness.engine.timing.timings import is_host_bound

_FEWEST_PROCESSES, _MOST_PROCESSES = 3, 12
_BUDGETS_FOR_PROCESSES = 24
_TIGHT = 0.004  # the half-width that its spread would give a solution from one process
_ENOUGH_PROCESSES = 5  # more only narrow the interval much where the host is the limit


def measure(
    cells: Sequence[Cell],
    reference: Reference,
    start_worker: Callable[[], AbstractContextManager[WorkerClient]],
    access: CardAccess,
    effort: Effort,
) -> Baseline:
    """Raises Rejected if a worker fails."""
    processes, spent_s = list[Samples](), 0.0
    while True:
        with start_worker() as worker:
            _construct(reference, worker)
            processes.append(Sampler(reference, worker, None, access, effort, random.Random()).sample(cells))
        traced_calls = effort.traced_calls * (len(processes) < _ENOUGH_PROCESSES)
        effort = replace(effort.after(processes[0]), traced_calls=traced_calls)
        baseline, spent_s = _summed_up(processes), spent_s + worker.spent_s
        by_mode = groupby(zip(cells, baseline.cells, strict=True), lambda pair: pair[0].trial.mode)
        spread = statistics.pooled([statistics.between([times.wall_us for _, times in row]) for _, row in by_mode])
        fewest = _FEWEST_PROCESSES if spent_s < limits.SLOW_S else 2
        most = _MOST_PROCESSES if any(map(_is_host_bound, baseline.cells)) else _ENOUGH_PROCESSES
        drawing_s = sum(process.cpu_drawing_s for process in processes)
        is_spent = spent_s + drawing_s > _BUDGETS_FOR_PROCESSES * effort.budget_s or len(processes) >= most
        if len(processes) >= fewest and (is_spent or spread.half_width <= _TIGHT):
            return baseline


def _construct(reference: Reference, worker: WorkerClient) -> None:
    next(constructions(reference, worker))
    if reference.models.is_stateful:
        with during(place(reference.trials.declared)):
            for trial in reference.trials.declared:
                worker.call(trial, reference.draw(trial))
            worker.save_state()


def _summed_up(processes: Sequence[Samples]) -> Baseline:
    # The least, since on a busy machine a usual empty block can take longer than a lucky full one.
    overhead_us = min(time_us for process in processes for time_us in process.empty_us)
    cells = []
    for same in zip(*(process.cells for process in processes), strict=True):
        reading_us = median(block.reading_us for samples in same for block in samples.blocks)
        wall_us = tuple(samples.call_us(overhead_us, reading_us) for samples in same)
        gpu_us = tuple(tuple(samples.gpu_us) for samples in same if samples.gpu_us)
        cells.append(BaselineCell(wall_us, gpu_us, reading_us, same[0].launches, same[0].findings.peak_bytes))
    cautions = {caution.kind: caution for process in processes for caution in process.cautions}
    return Baseline(tuple(cells), overhead_us, tuple(cautions.values()))


def _is_host_bound(cell: BaselineCell) -> bool:
    return is_host_bound(median(cell.wall_us[0]), median(cell.gpu_us[0]) if cell.gpu_us else None)
