"""Takes one solution through one workload: load, declared trials, gradients, timing, stress trials."""

from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch

from harness.engine import memory_plan
from harness.engine.device import redzones
from harness.engine.judge.checks import declared, gradients, randomness, suite_rule
from harness.engine.judge.checks.notes import Notes, some
from harness.engine.judge.checks.own_kernels import OwnKernels
from harness.engine.judge.checks.solution_checker import SolutionChecker
from harness.engine.judge.checks.stress import Stress
from harness.engine.judge.checks.tools import Tools
from harness.engine.judge.context.attempt import Attempt
from harness.engine.judge.context.reference import Reference
from harness.engine.judge.context.rejection import Rejected, during
from harness.engine.judge.context.worker_client import WorkerClient
from harness.engine.judge.measure.measurement import Measurement
from harness.engine.protocol import calling
from harness.engine.protocol.faults import Cause
from harness.engine.reference.trials import Trials
from harness.errors import HarnessError
from harness.record import LOAD, Failure, KernelBenchVerdict, Record, Verdict
from harness.trial import BACKWARD, Trial


class Evaluation:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt, self._access, self._workload = attempt, attempt.access, attempt.workload
        self._settings, self._order, self._stage = (
            attempt.request.settings,
            attempt.request.order,
            attempt.scheduler.stage,
        )
        self._nominal = Trials(attempt.request.seed, self._settings.modes).nominal
        self._held, self._notes = ExitStack(), Notes()
        self._failures: list[Failure] = []
        self._has_run = False  # the solution has come as far as its checks
        self.had_caches = False  # it found files of its own from an earlier run
        problem, name = self._workload.inputs.problem, self._workload.inputs.workload
        self._rule, self._trace = problem.rule(name, self._settings), problem.trace(name)
        self._applies_rule = self._settings.kernelbench_rule and self._rule.is_applied
        self._record = Record(problem="", solution="", verdict=Verdict.CORRECT)

    def run(self) -> Record:
        """Its reason is left for `summary`. Raises what `retries` handles."""
        with self._held:
            if self._order.audit:
                self._take_the_card()
                self._audit()
            elif self._order.survey:
                with self._workload.on_the_card(), self._attempt.guard.step("drawing inputs"):
                    self._workload.inputs.is_jittered(self._nominal)
            elif self._order.tool:
                self._take_the_card()
                self._set(log=self._tools().profile(self._order.tool))
            else:
                self._judge()
        if not any(failure.trial == LOAD for failure in self._failures):  # or it depends on the solutions before it
            self._add_sizes()
        notes = (*self._attempt.plan.notes, *self._notes, *sorted(self._workload.inputs.notes))
        traces = (self._trace,) if self._trace else ()
        return replace(self._record, failures=tuple(self._failures), notes=notes, traces=traces)

    def _judge(self) -> None:
        worker, log = self._attempt.solution_worker(is_first=True), ""
        self._held.callback(release := self._attempt.handover.release, worker)
        try:
            self._check_and_time(worker)
            self._set(verdict=Verdict.FRAGILE if self._failures else Verdict.CORRECT)
        except Rejected as rejection:
            self._reject(rejection, worker)
            log = rejection.fault.log if rejection.fault else ""
        self.had_caches = any(fact.had_caches for fact in worker.facts)
        if printed := release(worker):
            log += f"\n--- the end of what the solution printed ---\n{printed}"
        self._set(log=log.strip(), builds=tuple(filter(None, worker.builds)))
        self._set(dependencies=tuple(worker.dependencies.values()))
        if None in worker.builds and self._record.verdict.accepted:
            self._notes.add("One of its builds failed, and it went on without that.")
        if self._settings.sanitize:
            self._sanitize()

    def _check_and_time(self, worker: WorkerClient) -> None:
        settings, notes = self._settings, self._notes
        reference = self._start(worker)
        checker = SolutionChecker(reference, worker, notes)
        stress = Stress(checker, reference, worker, settings)
        if self._order.replay:
            return stress.replay(self._order.replay)
        self._apply_the_suites_rule(reference, worker)
        self._check_declared(checker, reference, worker)
        if reference.needs.is_large:
            with during(Failure("handing back memory", "")):
                worker.ask(calling.ReleaseMemory(with_last_call=True))
        for mode in settings.modes[: 1 if checker.ignores_mode else None]:
            stress.check_signs(mode, notes)
        randomness.check_distributions(tested := set(checker.own_randomness), reference, worker, notes)
        if settings.backward:
            self._set(gradients="incorrect")  # stays if a check raises
            if has_gradients := gradients.check(checker, reference, worker, notes):
                stress.check_signs(BACKWARD, notes)
            self._set(gradients="correct" if has_gradients else "")
        measurement = self._time(checker, reference, worker)

        self._stage("stressing")
        own_kernels = OwnKernels(reference, worker, notes)
        own_kernels.watch(settings.modes[: 1 if checker.ignores_mode else None])
        stressed = list(
            stress.failures(notes, can_get_more_memory=self._attempt.plan.can_take_more_of(settings.device))
        )
        self._failures += [*list(checker.counter_failures.values())[:1], *stressed]
        if checker.own_randomness and worker.is_alive:  # in a mode that is new here, its first draws agreed by chance
            randomness.check_distributions(checker.own_randomness - tested, reference, worker, notes)
            randomness.check_without_dropout(checker.own_randomness, reference, worker, notes, settings.device)
        self._require_kernel(*own_kernels.verdict(measurement.launches if measurement else {}))
        if not (measurement or settings.sanitize or reference.needs.is_heavy):
            self._attempt.handover.offer(worker)
        if measurement:
            worker.end()
            self._record = measurement.finish(self._record)

    def _apply_the_suites_rule(self, reference: Reference, worker: WorkerClient) -> None:
        if self._settings.kernelbench_rule and self._rule.caveat:
            self._notes.add(self._rule.caveat)
        if self._applies_rule:
            text = self._attempt.request.job.solution.text
            self._set(kernelbench=suite_rule.verdict_by(self._rule, self._workload.inputs, reference, worker, text))

    def _check_declared(self, checker: SolutionChecker, reference: Reference, worker: WorkerClient) -> None:
        """A trace gets the errors of the last call, which is the one that failed if any did."""

        def measure(trial: Trial) -> None:
            if self._trace:
                errors = suite_rule.errors_of_last_call(self._rule, trial, reference, worker)
                self._trace = replace(self._trace, errors=errors)

        try:
            declared.check(checker, reference, worker)
        except Rejected as rejection:
            if rejection.verdict == Verdict.INCORRECT:
                measure(rejection.failure.calls[-1])
            raise
        measure(reference.trials.declared[-1])

    def _start(self, worker: WorkerClient) -> Reference:
        """Loads the solution, and only then waits for the card and prepares the reference."""
        self._stage("loading")
        with during(Failure(LOAD, "")):
            worker.load()
        share = self._take_the_card().worker
        # While the card is still held: a context's end disturbs a timing too.
        self._held.callback(self._attempt.handover.release, worker)
        self._attempt.attach(worker, share)
        reference, self._has_run = self._attempt.reference(), True
        memory_plan.check_room_on_host(self._settings, reference.needs)
        self._audit()
        if self._access.is_gpu and not redzones.sees_stray_writes():
            self._notes.add("Under cudaMallocAsync, only --sanitize sees a write beyond a tensor.")
        kept = [name or "the model" for name, training in reference.models.built_modes.items() if not training]
        if reference.models.stays_in_eval and "train" in self._settings.modes:
            self._notes.add("The reference is built in eval mode, and stays so in train mode.")
        elif kept and "train" in self._settings.modes:
            self._notes.add(
                f"The reference builds {some(kept)} in eval mode. As in KernelBench, it stays so in train mode."
            )
        return reference

    def _time(self, checker: SolutionChecker, reference: Reference, worker: WorkerClient) -> Measurement | None:
        settings = self._settings
        if settings.check_only:
            if settings.sizes and not settings.only_sizes:
                declared.check_at(settings.sizes, checker, reference, worker)
            self._notes.add("Checked only: it has no timing, and lacks the checks on timed calls.")
            return None
        modes = [*settings.modes, *[BACKWARD] * (self._record.gradients == "correct")]
        (measurement := Measurement(self._attempt, reference, modes, self._notes)).sample(checker, worker)
        return measurement

    def _require_kernel(self, own_kernel: str, operators: tuple[str, ...]) -> None:
        self._set(own_kernel=own_kernel, torch_operators=operators)
        if self._settings.require_kernel and own_kernel == "unused":
            still = f". PyTorch computes it, with {some(operators)}" if operators else ""
            message = f"no kernel of its own computes the output, and --require-kernel asks for one{still}"
            raise Rejected(Verdict.INVALID, Failure("own kernel", message))

    def _reject(self, rejection: Rejected, worker: WorkerClient) -> None:
        card, verdict, failure = self._access.card, rejection.verdict, rejection.failure
        if rejection.cause == Cause.OUT_OF_MEMORY and card.device == "cuda":
            if self._attempt.plan.can_take_more_of(card.device):
                raise memory_plan.NeedsMoreMemory
            worker.end()
            free_bytes, held_bytes = torch.cuda.mem_get_info()[0], torch.cuda.memory_reserved()
            if why := memory_plan.unfair_share(self._workload.needs, card.memory_bytes, free_bytes, held_bytes):
                verdict, failure = Verdict.HARNESS_ERROR, replace(failure, message=why)
        if isinstance(rejection, gradients.ForwardOnly):
            self._set(gradients="forward_only")
        if not verdict.scored:  # no trial is to blame
            failure = Failure(LOAD, failure.message, signal=failure.signal)
        self._failures = [failure]
        self._set(verdict=verdict)
        fails_any_rule = verdict.scored and verdict != Verdict.INVALID
        if self._applies_rule and self._record.kernelbench is None and fails_any_rule:
            self._set(kernelbench=KernelBenchVerdict(False, failure.message, self._rule.suite))

    def _take_the_card(self) -> memory_plan.Reservation:
        is_first = self._workload.needs is None and self._access.is_gpu
        self._stage("preparing the reference" if is_first else "waiting for the card")
        self._held.enter_context(self._workload.on_the_card())
        reserved = self._workload.reserve(self._attempt.plan, self._attempt.guard)
        self._stage("checking")
        return reserved

    def _audit(self) -> None:
        if self._order.audit or not self._settings.only_sizes:  # the problem's author did not choose those sizes
            self._set(audit=self._workload.audit(self._attempt.reference()))

    def _tools(self) -> Tools:
        attempt = self._attempt
        return Tools(attempt.reference(), attempt.solution_worker, self._settings, attempt.plan, self._access.lock)

    def _sanitize(self) -> None:
        verdict = self._record.verdict
        if not (self._access.is_gpu and self._has_run) or verdict in (Verdict.TIMEOUT, Verdict.COMPILE_ERROR):
            return self._notes.add("compute-sanitizer was not run.")
        self._stage("sanitizing")
        try:
            finding, log = self._tools().sanitize()
        except HarnessError as error:
            finding, log = "", str(error)
            if verdict.accepted:
                raise
        self._set(log=f"{self._record.log}\n--- compute-sanitizer ---\n{log}".strip())
        if finding:
            self._failures.insert(0, Failure("compute-sanitizer", finding))
            self._set(verdict=Verdict.INCORRECT if verdict.accepted else verdict)
        elif verdict.accepted:
            self._notes.add("Clean under compute-sanitizer (memcheck and racecheck).")

    def _add_sizes(self) -> None:
        """Records the problem's sizes and each failure's, and notes the part of `--sizes` that was of no use."""
        inputs, given = self._workload.inputs, self._settings.sizes
        asked = inputs.asked(self._nominal)
        if asked is not None and (spare := given[len(asked) :]):
            unused = f"{','.join(map(str, spare))} in --sizes" if asked else "--sizes"
            self._notes.add(f"The problem jitters {len(asked) or 'none'} of its sizes, so {unused} was ignored.")
        for value, size in zip(given, asked or (), strict=False):
            if size.at_most(value) != value:
                rule = f"a multiple of {size.align}" if value % size.align else f"at least {size.minimum}"
                self._notes.add(f"The problem would never draw {value} in --sizes: that size is always {rule}.")
        if self._settings.only_sizes:
            self._notes.add("Checked at one shape alone, for --only-sizes.")
        self._failures = [replace(f, sizes=inputs.chosen(f.calls[-1].shape)) if f.calls else f for f in self._failures]
        self._set(jittered_sizes=asked)

    def _set(self, **fields: Any) -> None:
        self._record = replace(self._record, **fields)
