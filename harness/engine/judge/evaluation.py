"""Takes one solution from its start to its verdict: load, declared trials, gradients, timing, stress trials."""

from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch

from harness.engine import memory_plan
from harness.engine.device import redzones
from harness.engine.judge.checks import declared, randomness, stress, tools
from harness.engine.judge.checks.kernelbench_rule import kernelbench_verdict
from harness.engine.judge.checks.own_kernels import OwnKernels
from harness.engine.judge.checks.solution_checker import SolutionChecker, some
from harness.engine.judge.context.attaching import attach
from harness.engine.judge.context.attempt import Attempt
from harness.engine.judge.context.rejection import Rejected, during
from harness.engine.judge.context.worker_client import WorkerClient
from harness.engine.judge.measure import panel
from harness.engine.protocol import calling
from harness.engine.protocol.faults import Cause
from harness.engine.reference import trials
from harness.engine.timing.statistics import geometric_mean
from harness.errors import HarnessError
from harness.record import LOAD, Failure, KernelBenchVerdict, Record, Timing, Verdict, compiler_errors
from harness.record.reasons import reason
from harness.trial import BACKWARD


class Evaluation:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt, self._context, self._settings = attempt, attempt.context, attempt.settings
        self._held = ExitStack()
        self._failures: list[Failure] = []
        self._checker: SolutionChecker | None = None
        self.had_caches = False  # the solution found files of its own from an earlier run
        job = attempt.request.job
        self._record = Record(problem=job.problem.name, solution=job.solution.name, verdict=Verdict.CORRECT)

    def run(self) -> Record:
        """Raises NeedsWholeCard, StagingMoved, or whatever the reference's guard raises."""
        order = self._attempt.request.order
        self._context.inputs(self._attempt.guard)  # first, so that a broken problem is never the solution's fault
        with self._held:
            try:
                if order.audit:
                    self._take_the_card()
                    self._audit()
                    self._set(notes=self._notes())
                elif order.survey:
                    self._survey()
                elif order.tool:
                    self._take_the_card()
                    self._set(log=tools.profile(self._attempt, order.tool))
                else:
                    self._judge()
            finally:
                self._checker = None  # so that its memory can go before the card does
        self._add_sizes()
        return self._record

    def _survey(self) -> None:
        attempt, context = self._attempt, self._context
        with context.on_the_card(), attempt.guard.step("drawing inputs"):
            context.inputs(attempt.guard).is_jittered(trials.nominal(context.seed))

    def _add_sizes(self) -> None:
        """Records the problem's sizes and each failure's, and notes the part of `--sizes` that was of no use."""
        inputs, record, given = self._context.inputs(self._attempt.guard), self._record, self._settings.sizes
        if any(failure.trial == LOAD for failure in record.failures):
            return  # what is known of the inputs then depends on the solutions before it
        asked, notes = inputs.asked(trials.nominal(self._context.seed)), list(record.notes)
        if asked is not None and (spare := given[len(asked) :]):
            unused = f"{','.join(map(str, spare))} in --sizes" if asked else "--sizes"
            notes.append(f"The problem jitters {len(asked) or 'none'} of its sizes, so {unused} was ignored.")
        for value, size in zip(given, asked or (), strict=False):
            if size.at_most(value) != value:
                rule = f"a multiple of {size.align}" if value % size.align else f"at least {size.minimum}"
                notes.append(f"The problem would never draw {value} in --sizes: that size is always {rule}.")
        if self._settings.only_sizes:
            notes.append("Checked at one shape alone, for --only-sizes.")
        failures = (replace(f, sizes=inputs.chosen(f.calls[-1].shape)) if f.calls else f for f in record.failures)
        self._set(jittered_sizes=asked, notes=tuple(notes), failures=tuple(failures))

    def _judge(self) -> None:
        worker = self._held.enter_context(WorkerClient(self._attempt))
        log = ""
        try:
            self._check_and_time(worker)
            self._set(verdict=Verdict.FRAGILE if self._failures else Verdict.CORRECT)
        except Rejected as rejection:
            self._reject(rejection, worker)
            log = rejection.fault.log if rejection.fault else ""
        self.had_caches = any(fact.had_caches for fact in worker.facts)
        self._set(dependencies=tuple(worker.dependencies.values()))
        if printed := worker.end():
            log += f"\n{compiler_errors.PRINTED}\n{printed}"
        self._set(log=log.strip(), builds=tuple(filter(None, worker.builds)), notes=self._notes(None in worker.builds))
        if self._settings.sanitize:
            self._sanitize()
        if not self._record.verdict.accepted:
            self._set(timings=(), profiles=(), cautions=(), speedups={}, speedups_vs_compile={}, wall_speedups={})
        self._set(failures=tuple(self._failures), reason=reason(self._failures, self._context.seed))

    def _check_and_time(self, worker: WorkerClient) -> None:
        attempt, settings = self._attempt, self._settings
        attempt.stage("loading")
        with during(Failure(LOAD, "")):
            worker.load()
        share = self._take_the_card().worker
        self._held.callback(worker.end)  # while the card is still held: a context's end disturbs a timing too
        with during(Failure(LOAD, "")), self._context.lock.long_step():
            attach(attempt, worker, share)
        oracle = attempt.oracle()
        memory_plan.check_room_on_host(settings, oracle.call_bytes, oracle.models.parameter_bytes)
        checker = self._checker = SolutionChecker(attempt, oracle, worker)
        self._audit()
        if calls := attempt.request.order.replay:
            return stress.replay(checker, calls)
        if settings.kernelbench_rule:
            self._set(kernelbench=kernelbench_verdict(attempt, worker))
        declared.declared(checker)
        if oracle.is_large:
            with during(Failure("handing back memory", "")):
                worker.ask(calling.ReleaseMemory(with_last_call=True))
        randomness.distributions(checker, tested := set(checker.own_randomness))
        if settings.backward:
            self._set(gradients="incorrect")  # stays if the check raises
            self._set(gradients=declared.gradients(checker))
        modes = [*settings.modes, *[BACKWARD] * (self._record.gradients == "correct")]
        measured = panel.Measurements((), (), ()) if settings.check_only else panel.measure(checker, modes)
        if settings.check_only:
            declared.at_given_sizes(checker)
            checker.notes["Checked only: it has no timing, and lacks the checks on timed calls."] = None
        self._set(timings=measured.timings, profiles=measured.profiles, cautions=measured.cautions)
        self._set(
            speedups=_by_mode(measured.timings, "speedup"),
            speedups_vs_compile=_by_mode(measured.timings, "speedup_vs_compile"),
            wall_speedups=_by_mode(measured.timings, "wall_speedup"),
        )
        attempt.stage("stressing")
        (own_kernels := OwnKernels(checker)).watch()
        stressed = list(stress.stress(checker))
        self._failures += [*list(checker.counter_failures.values())[:1], *stressed]
        if checker.own_randomness and worker.is_alive:
            randomness.distributions(checker, checker.own_randomness - tested)  # its first draws agreed by chance
            randomness.without_dropout(checker)
        own_kernels.look_again()
        own_kernel, operators = own_kernels.verdict(measured.profiles)
        self._set(own_kernel=own_kernel, torch_operators=operators)
        if settings.require_kernel and own_kernel == "unused":
            still = f". PyTorch computes it, with {some(list(operators))}" if operators else ""
            message = f"no kernel of its own computes the output, and --require-kernel asks for one{still}"
            raise Rejected(Verdict.INVALID, Failure("own kernel", message))

    def _reject(self, rejection: Rejected, worker: WorkerClient) -> None:
        card, verdict, failure = self._context.card, rejection.verdict, rejection.failure
        if rejection.cause == Cause.OUT_OF_MEMORY and card.device == "cuda":
            if self._attempt.plan.can_take_more_of(card.device):
                raise memory_plan.NeedsWholeCard
            worker.end()
            free_bytes, held_bytes = torch.cuda.mem_get_info()[0], torch.cuda.memory_reserved()
            if why := memory_plan.unfair_share(self._context.needs, card.memory_bytes, free_bytes, held_bytes):
                verdict, failure = Verdict.HARNESS_ERROR, replace(failure, message=why)
        self._failures = [
            failure if verdict.scored else Failure(LOAD, failure.message, signal=failure.signal)
        ]  # no trial is to blame
        self._set(verdict=verdict)
        fails_any_rule = verdict.scored and verdict != Verdict.INVALID
        if self._settings.kernelbench_rule and self._record.kernelbench is None and fails_any_rule:
            self._set(kernelbench=KernelBenchVerdict(False, failure.message))

    def _take_the_card(self) -> memory_plan.Reservation:
        attempt, context = self._attempt, self._context
        is_first = context.needs is None and context.card.device == "cuda"
        attempt.stage("preparing the reference" if is_first else "waiting for the card")
        self._held.enter_context(context.on_the_card())
        reserved = context.reserve(attempt.plan, attempt.guard)
        attempt.stage("checking")
        return reserved

    def _audit(self) -> None:
        if self._settings.only_sizes and not self._attempt.request.order.audit:
            return  # the problem's author did not choose these sizes
        self._set(audit=self._context.audit(self._attempt.oracle(), self._attempt.guard))

    def _sanitize(self) -> None:
        verdict = self._record.verdict
        never_ran = self._checker is None or verdict in (Verdict.TIMEOUT, Verdict.COMPILE_ERROR)
        if self._context.card.device != "cuda" or never_ran:
            self._set(notes=(*self._record.notes, "compute-sanitizer was not run."))
            return
        self._attempt.stage("sanitizing")
        try:
            finding, log = tools.sanitize(self._attempt)
        except HarnessError as error:
            finding, log = "", str(error)
            if verdict.accepted:
                raise
        self._set(log=f"{self._record.log}\n--- compute-sanitizer ---\n{log}".strip())
        if finding:
            self._failures.insert(0, Failure("compute-sanitizer", finding))
            self._set(verdict=Verdict.INCORRECT if verdict.accepted else verdict)
        elif verdict.accepted:
            self._set(notes=(*self._record.notes, "Clean under compute-sanitizer (memcheck and racecheck)."))

    def _notes(self, a_build_failed: bool = False) -> tuple[str, ...]:
        notes = [*self._attempt.plan.notes, *(self._checker.notes if self._checker else ())]
        notes += sorted(self._context.inputs(self._attempt.guard).notes)
        if self._checker and self._context.card.device == "cuda" and not redzones.sees_stray_writes():
            notes.append("Under cudaMallocAsync, only --sanitize sees a write beyond a tensor.")
        if self._checker and "train" in self._settings.modes:
            modes = self._checker.oracle.models.built_modes
            if kept := [name or "the model" for name, training in modes.items() if not training]:
                notes.append(
                    f"The reference builds {some(kept)} in eval mode. As in KernelBench, it stays so in train mode."
                )
        if a_build_failed and self._record.verdict.accepted:
            notes.append("One of its builds failed, and it went on without that.")
        return tuple(notes)

    def _set(self, **fields: Any) -> None:
        self._record = replace(self._record, **fields)


def _by_mode(timings: tuple[Timing, ...], field: str) -> dict[str, Any]:
    modes = dict.fromkeys(timing.mode for timing in timings if getattr(timing, field))
    return {mode: geometric_mean([getattr(t, field) for t in timings if t.mode == mode]) for mode in modes}
