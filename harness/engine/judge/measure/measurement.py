"""Times one solution in one workload, and holds its times against the baselines that all solutions share."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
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
from harness.engine.judge.measure.sampler import Effort, Sampler, Samples
from harness.engine.memory_plan import NeedsWholeCard
from harness.engine.problem.interface import ProblemError
from harness.engine.protocol.evaluating import Baseline, BaselineCell
from harness.engine.protocol.faults import Cause
from harness.engine.protocol.starting import COMPILED, EAGER
from harness.engine.timing import cautions
from harness.engine.timing.statistics import between, half_width, pooled
from harness.engine.timing.timings import Side, is_host_bound, timing_of
from harness.errors import HarnessError
from harness.record import Caution, Launch, Profile, Timing, Verdict
from harness.trial import BACKWARD

_TRACED_CALLS = {"wall": 8, "gpu": 32}  # by the clock that ranks
_FEWEST_PROCESSES, _MOST_PROCESSES = 3, 8  # of a solution that the host limits
_BUDGETS_FOR_PROCESSES = 12
_TIGHT = 0.045
_CALLS_FOR_A_CELL = 32


@dataclass(frozen=True)
class Measured:
    timings: tuple[Timing, ...] = ()
    profiles: tuple[Profile, ...] = ()
    cautions: tuple[Caution, ...] = ()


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
        self._cells, before_s = list(chain.from_iterable(rows)), worker.spent_s
        self._sample_in(worker, checker, self._effort)
        self._is_slow = worker.spent_s - before_s > limits.SLOW_S
        self._next_s = worker.spent_s - before_s  # about what another process would take

    @property
    def launches(self) -> dict[str, tuple[Launch, ...]]:
        """Of one call in each mode."""
        traced = zip(self._cells[::-1], self._processes[0].cells[::-1], strict=True)
        return {cell.trial.mode: samples.launches for cell, samples in traced}

    def finish(self) -> Measured:
        """Raises Rejected if the solution is wrong in a further process."""
        self._baselines = {EAGER: self._baseline(EAGER)}
        if self._settings.compile_baseline and (compiled := self._baseline(COMPILED)):
            self._baselines[COMPILED] = compiled
        while self._wants_another_process() and self._sample_again():
            pass
        timings, profiles = list[Timing](), list[Profile]()
        for mode, timed in self._stands_for.items():
            positions = [at for at, cell in enumerate(self._cells) if cell.trial.mode == timed]
            timings += [replace(self._timing(at), mode=mode, floor_us=self._floor_us(at)) for at in positions]
            profiles += [self._profile(positions[0], mode)] if self._access.is_gpu else []
        return Measured(tuple(timings), tuple(profiles), self._cautions(timings))

    def _distinct(self, *, ignores_mode: bool) -> dict[str, str]:
        """The mode whose timing stands for each."""
        return {mode: self._modes[0] if ignores_mode and mode != BACKWARD else mode for mode in self._modes}

    def _sample_in(self, worker: WorkerClient, checker: SolutionChecker, effort: Effort) -> None:
        self._attempt.scheduler.stage("timing")
        samples = Sampler(self._reference, worker, checker, effort, self._secret).sample(self._cells, self._access)
        self._processes.append(samples)
        if not samples.was_witnessed:
            self._notes.add("The judge cannot read a solution's memory here, so its timed outputs were taken on trust.")
        if any(cell.copies_outputs for cell in samples.cells):
            self._notes.add("Its outputs do not last beyond a call, so its times include a copy of them.")

    def _wants_another_process(self) -> bool:
        """Only where the host is the limit do processes differ much."""
        timings = [self._timing(at) for at in range(len(self._cells))]
        limited = [timing for timing in timings if is_host_bound(timing.wall_us, timing.gpu_us)]
        if not limited or self._is_slow or len(self._processes) == _MOST_PROCESSES:
            return False
        has_no_like = any(not is_host_bound(timing.eager_wall_us, timing.eager_gpu_us) for timing in limited)
        if has_no_like and len(self._processes) < _FEWEST_PROCESSES:
            return True
        is_tight = all(half_width(timing.wall_speedup or timing.speedup) <= _TIGHT for timing in limited)
        return not is_tight and self._spent_s + self._next_s < _BUDGETS_FOR_PROCESSES * self._settings.time_budget_s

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
                self._spent_s, self._next_s = self._spent_s + worker.spent_s, worker.spent_s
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
                raise NeedsWholeCard from None
            if (
                failure.verdict == Verdict.HARNESS_ERROR
                or failure.failure.signal
                or failure.cause == Cause.OUT_OF_MEMORY
            ):
                raise HarnessError(f"{side} could not be timed: {failure}") from None
            if side == EAGER:
                raise ProblemError(f"the reference failed in a loop of calls: {failure}") from None
            return Baseline((), 0.0, fault=str(failure))

    def _timing(self, position: int) -> Timing:
        cell, same = self._cells[position], [process.cells[position] for process in self._processes]
        baseline, eager = self._baselines[EAGER][cell]
        wall_us = [samples.call_us(baseline.overhead_us, eager.reading_us) for samples in same]
        compiled = self._baselines[COMPILED][cell][1] if COMPILED in self._baselines else None
        return timing_of(
            cell.trial,
            cell.label,
            Side(wall_us, [samples.gpu_us for samples in same if samples.gpu_us]),
            Side(eager.wall_us, eager.gpu_us),
            Side(compiled.wall_us, compiled.gpu_us) if compiled else None,
            like_on_host=pooled([between(other.wall_us) for other in baseline.cells]),
            like_on_gpu=pooled([between(other.gpu_us) for other in baseline.cells]),
            rank=self._settings.rank,
        )

    def _floor_us(self, position: int) -> float | None:
        if not self._access.is_gpu:
            return None
        work = self._reference.work(self._cells[position].trial)
        return rates_of(self._access.card).floor_us(work.read_bytes, work.written_bytes, work.flops)

    def _profile(self, position: int, mode: str) -> Profile:
        cell, own = self._cells[position], self._processes[0].cells[position]
        eager = self._baselines[EAGER][cell][1]
        return Profile(
            mode, own.launches, eager.launches, own.findings.peak_bytes, eager.peak_bytes, cell.trial.workload
        )

    def _cautions(self, timings: Sequence[Timing]) -> tuple[Caution, ...]:
        found = [caution for baseline, _ in self._baselines[EAGER].values() for caution in baseline.cautions]
        found += [caution for process in self._processes for caution in process.cautions]
        found += [cautions.L2_PINNING] * any(samples.findings.pinned_l2 for samples in self._processes[0].cells)
        return tuple({caution.kind: caution for caution in (*found, *cautions.of_timings(timings))}.values())
