"""Times one solution in one workload, and holds its times against the baselines that all solutions share."""

import random
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import chain

from harness import limits
from harness.engine.device.roofline import rates_of
from harness.engine.judge.checks import declared
from harness.engine.judge.checks.notes import Notes
from harness.engine.judge.checks.solution_checker import SolutionChecker
from harness.engine.judge.context.attempt import Attempt
from harness.engine.judge.context.reference import Reference
from harness.engine.judge.context.rejection import Rejected
from harness.engine.judge.context.worker_client import WorkerClient
from harness.engine.judge.measure import baselines
from harness.engine.judge.measure.cells import Cell, panel
from harness.engine.judge.measure.sampler import CellSamples, Effort, Sampler, Samples
from harness.engine.memory_plan import NeedsMoreMemory
from harness.engine.problem.interface import ProblemError
from harness.engine.protocol.evaluating import Baseline, BaselineCell
from harness.engine.protocol.faults import Cause
from harness.engine.protocol.starting import COMPILED, EAGER
from harness.engine.timing import cautions
from harness.engine.timing.statistics import half_width
from harness.engine.timing.timings import Comparison, Side
from harness.errors import HarnessError
from harness.record import Caution, Launch, Profile, Record, Timing, Verdict
from harness.trial import BACKWARD

_TRACED_CALLS = {"wall": 8, "gpu": 32}  # by the clock that ranks
_FEWEST_PROCESSES, _MOST_PROCESSES = 3, 12  # of a solution that the host limits
_BUDGETS_FOR_PROCESSES = 14
_TIGHT = 0.045
_CALLS_FOR_A_CELL = 32


class Measurement:
    """The baselines are timed once the solution's worker has ended, so that its code cannot slow them."""

    def __init__(self, attempt: Attempt, reference: Reference, modes: Sequence[str], notes: Notes) -> None:
        self._attempt, self._reference, self._modes, self._notes = attempt, reference, modes, notes
        self._access, self._settings = attempt.access, attempt.request.settings
        self._secret = random.Random(f"{attempt.timing_seed} {reference.trials.workload}")
        self._effort = Effort(self._settings.time_budget_s, _TRACED_CALLS[self._settings.rank])
        self._panel = panel(reference, modes, self._settings, notes)
        self._processes: list[Samples] = []
        self._spent_s = 0.0  # by the processes after the first

    def sample(self, checker: SolutionChecker, worker: WorkerClient) -> None:
        """Times the solution in the worker that has been checked. Raises Rejected."""
        self._checker, self._memory_share = checker, worker.memory_share
        self._stands_for = self._distinct(ignores_mode=checker.ignores_mode)
        rows = [self._panel[mode] for mode in dict.fromkeys(self._stands_for.values())]
        if len(rows[0]) > 1 and not worker.has_time_for(_CALLS_FOR_A_CELL * sum(map(len, rows))):
            rows = [row[:1] for row in rows]
            self._notes.add("Timed at the nominal shape alone, to stay within --timeout.")
        self._rows = {row[0].trial.mode: row for row in rows}
        self._cells, before_s = list(chain.from_iterable(rows)), worker.spent_s
        self._sample_in(worker, checker, self._effort)
        self._next_s = worker.spent_s - before_s  # about what another process would take
        first = self._processes[0]
        self._is_slow = self._next_s + first.checked_calls * first.check_s > limits.SLOW_S

    @property
    def launches(self) -> dict[str, tuple[Launch, ...]]:
        """Of one call in each mode."""
        return {mode: self._samples(row[0])[0].launches for mode, row in self._rows.items()}

    def finish(self, record: Record) -> Record:
        """The record with all its figures. Raises Rejected if the solution is wrong in a further process."""
        self._baselines = {EAGER: self._baseline(EAGER)}
        if self._settings.compile_baseline and (compiled := self._baseline(COMPILED)):
            self._baselines[COMPILED] = compiled
        while self._wants_another_process() and self._sample_again():
            pass
        timings, profiles, means = list[Timing](), list[Profile](), dict[str, Comparison]()
        for mode, timed in self._stands_for.items():
            for cell in (row := self._rows[timed]):
                timing = self._compared([cell]).timing(cell.trial, cell.label)
                timings.append(self._with_work(replace(timing, mode=mode), cell))
            profiles += [self._profile(row[0], mode)] if self._access.is_gpu else []
            means[mode] = self._compared(row)
        return replace(
            record,
            timings=tuple(timings),
            profiles=tuple(profiles),
            cautions=self._cautions(timings),
            times={mode: mean.time for mode, mean in means.items()},
            speedups={mode: mean.speedup for mode, mean in means.items()},
            wall_speedups={mode: mean.wall_speedup for mode, mean in means.items()},
            gpu_speedups={mode: mean.gpu_speedup for mode, mean in means.items() if mean.gpu_speedup},
            speedups_vs_compile={mode: one.speedup_vs_compile for mode, one in means.items() if one.speedup_vs_compile},
        )

    def _distinct(self, *, ignores_mode: bool) -> dict[str, str]:
        """The mode whose timing stands for each."""
        return {mode: self._modes[0] if ignores_mode and mode != BACKWARD else mode for mode in self._modes}

    def _sample_in(self, worker: WorkerClient, checker: SolutionChecker, effort: Effort) -> None:
        self._attempt.scheduler.stage("timing")
        samples = Sampler(self._reference, worker, checker, self._access, effort, self._secret).sample(self._cells)
        self._processes.append(samples)
        if not samples.was_witnessed:
            self._notes.add("The judge cannot read a solution's memory here, so its timed outputs were taken on trust.")
        if any(cell.copies_outputs for cell in samples.cells):
            self._notes.add("Its outputs do not last beyond a call, so its times include a copy of them.")

    def _wants_another_process(self) -> bool:
        """Only where the host is the limit do processes differ much."""
        count, means = len(self._processes), list(map(self._compared, self._rows.values()))
        limited = [mean for mean in means if mean.is_host_bound]
        if self._is_slow or count == _MOST_PROCESSES:
            return False
        if count < _FEWEST_PROCESSES and (count > 1 or not all(mean.is_eager_host_bound for mean in limited)):
            return True  # eager's processes cannot speak for it, and two are too few
        has_budget = self._spent_s + self._next_s < _BUDGETS_FOR_PROCESSES * self._settings.time_budget_s
        return has_budget and any(half_width(mean.wall_speedup) > _TIGHT for mean in limited)

    def _sample_again(self) -> bool:
        """False if the solution does not start a second time, which says nothing against its first process."""
        reference, first, is_ready = self._reference, self._checker, False
        try:
            with self._attempt.started(self._attempt.solution_worker(), self._memory_share) as worker:
                checker = SolutionChecker(reference, worker, self._notes)
                if reference.models.is_stateful:
                    declared.check(checker, reference, worker, first.matching)
                else:
                    next(checker.constructions(first.matching))
                checker.own_randomness |= first.own_randomness
                is_ready = True
                traced_calls = self._effort.traced_calls * (self._settings.rank == "gpu")
                self._sample_in(
                    worker, checker, replace(self._effort.after(self._processes[0]), traced_calls=traced_calls)
                )
                self._next_s = worker.spent_s + self._processes[-1].cpu_drawing_s
                self._spent_s += self._next_s
        except Rejected as rejection:
            if is_ready or rejection.verdict in (Verdict.INCORRECT, Verdict.INVALID):
                raise
            self._notes.add(f"Its interval is from fewer processes, since another did not start: {rejection}")
        return is_ready

    def _baseline(self, side: str) -> dict[Cell, tuple[Baseline, BaselineCell]]:
        """Backward mode is timed apart, since not every solution has it."""
        stands_for = self._distinct(ignores_mode=not self._reference.models.traits("train").knows_its_mode)
        distinct, found = list(dict.fromkeys(stands_for.values())), dict[Cell, tuple[Baseline, BaselineCell]]()
        for modes in filter(None, ([m for m in distinct if m != BACKWARD], [m for m in distinct if m == BACKWARD])):
            cells = [cell for mode in modes for cell in self._panel[mode]]
            what = side, [cell.trial for cell in cells], self._effort.budget_s
            baseline = self._attempt.scheduler.shared_baseline(what, partial(self._measure_baseline, side, cells))
            if baseline.fault:
                self._notes.add(f"No torch.compile baseline: {baseline.fault}")
                return {}
            found |= {cell: (baseline, times) for cell, times in zip(cells, baseline.cells, strict=True)}
        return {
            cell: found[twin]
            for mode, timed in stands_for.items()
            for cell, twin in zip(self._panel[mode], self._panel[timed], strict=True)
        }

    def _measure_baseline(self, side: str, cells: Sequence[Cell]) -> Baseline:
        attempt, effort = self._attempt, replace(self._effort, traced_calls=_TRACED_CALLS["wall"])
        attempt.scheduler.stage(f"timing {side}")
        try:
            return baselines.measure(
                cells,
                self._reference,
                lambda: attempt.started(attempt.baseline_worker(side), self._memory_share),
                self._access,
                effort,
            )
        except Rejected as failure:
            if failure.cause == Cause.OUT_OF_MEMORY and attempt.plan.can_take_more_of(self._settings.device):
                raise NeedsMoreMemory from None
            if (
                failure.verdict == Verdict.HARNESS_ERROR
                or failure.failure.signal
                or failure.cause == Cause.OUT_OF_MEMORY
            ):
                raise HarnessError(f"{side} could not be timed: {failure}") from None
            if side == EAGER:
                raise ProblemError(f"the reference failed in a loop of calls: {failure}") from None
            return Baseline((), 0.0, fault=str(failure))

    def _samples(self, cell: Cell) -> list[CellSamples]:
        """Each process's."""
        return [process.cells[self._cells.index(cell)] for process in self._processes]

    def _compared(self, cells: Sequence[Cell]) -> Comparison:
        own = []
        for cell in cells:
            (baseline, eager), same = self._baselines[EAGER][cell], self._samples(cell)
            wall_us = [samples.call_us(baseline.overhead_us, eager.reading_us) for samples in same]
            own.append(Side(wall_us, [samples.gpu_us for samples in same if samples.gpu_us]))
        groups = self._rows.values() if len(cells) > 1 else ([cell] for cell in self._cells)
        like = dict.fromkeys(self._sides(EAGER, group) for group in groups)  # one mode may stand for both
        return Comparison(own, self._sides(EAGER, cells), self._sides(COMPILED, cells), list(like), self._settings.rank)

    def _sides(self, baseline: str, cells: Sequence[Cell]) -> tuple[Side, ...]:
        found = (self._baselines[baseline][cell][1] for cell in cells if baseline in self._baselines)
        return tuple(Side(times.wall_us, times.gpu_us) for times in found)

    def _with_work(self, timing: Timing, cell: Cell) -> Timing:
        work = self._reference.work(cell.trial)
        timing = replace(timing, moved_bytes=work.read_bytes + work.written_bytes, flops=work.flops)
        if not self._access.is_gpu:
            return timing
        rates = rates_of(self._access.card)
        return replace(timing, floor_us=rates.floor_us(work.read_bytes, work.written_bytes, work.flops_as_16_bit))

    def _profile(self, cell: Cell, mode: str) -> Profile:
        own, eager = self._samples(cell)[0], self._baselines[EAGER][cell][1]
        return Profile(
            mode, own.launches, eager.launches, own.findings.peak_bytes, eager.peak_bytes, cell.trial.workload
        )

    def _cautions(self, timings: Sequence[Timing]) -> tuple[Caution, ...]:
        found = [caution for baseline, _ in self._baselines[EAGER].values() for caution in baseline.cautions]
        found += [caution for process in self._processes for caution in process.cautions]
        found += [cautions.L2_PINNING] * any(samples.findings.pinned_l2 for samples in self._processes[0].cells)
        return tuple({caution.kind: caution for caution in (*found, *cautions.of_timings(timings))}.values())
