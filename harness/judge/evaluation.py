"""One solution from start to verdict."""

import gc
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch

from harness.device.lock import Lock
from harness.errors import HarnessError
from harness.job import Job
from harness.judge import checks, timing
from harness.judge.bench import JUDGE_SHARE, TRUTH_DTYPES, WORKER_SHARE, Bench, OutOfMemory
from harness.judge.examiner import Examiner, Rejected, during
from harness.judge.kernelbench_rule import kernelbench_verdict
from harness.judge.reasons import reason
from harness.judge.remote import Worker
from harness.judge.tools import sanitize
from harness.model.bundle import dtype_name
from harness.model.call import BACKWARD
from harness.reference.answers import NoTruth
from harness.reference.audit import audit
from harness.reference.problem import ProblemError
from harness.results.record import Failure, KernelBenchVerdict, Record, Timing, Verdict
from harness.timing.statistics import geometric_mean
from harness.worker.faults import Cause


def evaluate(bench: Bench, job: Job, skipped: Collection[str], audit_only: bool) -> Record:
    """Starts again, with the whole card or with a narrower truth, for as long as that can help."""
    while True:
        attempt = _Attempt(bench, job, skipped)
        try:
            return attempt.audit() if audit_only else attempt.judge()
        except ProblemError as error:
            if not bench.jitter_less(str(error)):
                return attempt.without_verdict(Verdict.PROBLEM_ERROR, str(error))
        except NoTruth as error:
            bench.fallbacks.append(str(error))
        except OutOfMemory:
            if not bench.needs_whole_card and bench.card.device == "cuda":
                bench.needs_whole_card = True
            elif TRUTH_DTYPES[len(bench.fallbacks)] is not None:
                bench.fallbacks.append("it does not fit in memory")
            else:
                message = "the reference does not fit in memory; use a larger machine or smaller sizes"
                return attempt.without_verdict(Verdict.HARNESS_ERROR, message)
        finally:
            attempt.tidy()
        bench.forget()


class _Attempt:
    def __init__(self, bench: Bench, job: Job, skipped: Collection[str]) -> None:
        self._bench, self._job, self._skipped = bench, job, skipped
        self._held = ExitStack()
        self._failures: list[Failure] = []
        self._examiner: Examiner | None = None
        self.record = Record(problem=job.problem.name, solution=job.solution.name, verdict=Verdict.CORRECT)

    def audit(self) -> Record:
        self._take_the_card()
        self._audit()
        return replace(self.record, notes=self._notes())

    def judge(self) -> Record:
        bench = self._bench
        bench.problem  # noqa: B018 (a broken problem is never the solution's fault)
        worker = self._held.enter_context(self._worker())
        log = ""
        try:
            self._examine(worker)
            self._set(verdict=Verdict.FRAGILE if self._failures else Verdict.CORRECT)
        except Rejected as rejection:
            self._reject(rejection)
            log = rejection.fault.log if rejection.fault else ""
        if printed := worker.end():
            log += f"\n--- the end of what the solution printed ---\n{printed}"
        self._set(log=log.strip(), builds=tuple(filter(None, worker.builds)), notes=self._notes(None in worker.builds))
        if bench.settings.sanitize:
            self._sanitize()
        if not self.record.verdict.accepted:
            self._set(timings=(), profiles=(), cautions=(), speedups={}, speedups_vs_compile={})
        return replace(self.record, failures=tuple(self._failures), reason=reason(self._failures, bench.seed))

    def without_verdict(self, verdict: Verdict, why: str) -> Record:
        return Record(problem=self.record.problem, solution=self.record.solution, verdict=verdict, reason=why)

    def tidy(self) -> None:
        self._examiner = None
        with self._held:
            if self._bench.needs_whole_card:  # the next evaluation on this card may need it all too
                self._bench.forget()

    def _examine(self, worker: Worker) -> None:
        bench, settings = self._bench, self._bench.settings
        bench.stage("loading")
        with during(Failure("load", "")):
            worker.ask("load", job=self._job, settings=settings, card=bench.card)
        self._take_the_card()
        self._held.callback(worker.end)  # while the card is still held: a context's end disturbs a timing too
        with during(Failure("load", "")):
            share = 1.0 if bench.needs_whole_card else WORKER_SHARE
            worker.attach(bench.staging, bench.device, share, dtype_name(torch.get_default_dtype()))
        bench.stage("checking")
        bench.check_room_for_a_solution()
        examiner = self._examiner = Examiner(bench, bench.oracle, worker)
        self._audit()
        if settings.kernelbench_rule:
            self._set(kernelbench=kernelbench_verdict(bench, worker))
        checks.declared(examiner)
        if settings.backward:
            self._set(gradients="incorrect")  # stays if the check raises
            self._set(gradients=checks.gradients(examiner))
        bench.stage("timing")
        measured = timing.measure(examiner, [*settings.modes, *[BACKWARD] * (self.record.gradients == "correct")])
        self._set(timings=measured.timings, profiles=measured.profiles, cautions=measured.cautions)
        self._set(
            speedups=_by_mode(measured.timings, "speedup"),
            speedups_vs_compile=_by_mode(measured.timings, "speedup_vs_compile"),
        )
        bench.stage("stressing")
        stressed = list(checks.stress(examiner, self._skipped))
        self._failures += [*list(examiner.counter_failures.values())[:1], *stressed]
        if examiner.own_randomness and worker.is_alive:
            checks.without_randomness(examiner)

    def _reject(self, rejection: Rejected) -> None:
        bench, verdict, failure = self._bench, rejection.verdict, rejection.failure
        if rejection.fault and rejection.fault.cause == Cause.OUT_OF_MEMORY and bench.card.device == "cuda":
            if not bench.needs_whole_card:
                raise OutOfMemory
            if (held := torch.cuda.memory_reserved()) > bench.card.memory_bytes / 2:
                verdict = Verdict.HARNESS_ERROR
                failure = replace(failure, message=f"out of GPU memory, of which the judge holds {held >> 30} GiB")
        self._failures = [failure if verdict.scored else Failure("load", failure.message)]  # no trial is to blame
        self._set(verdict=verdict)
        fails_any_rule = verdict.scored and verdict != Verdict.INVALID
        if bench.settings.kernelbench_rule and self.record.kernelbench is None and fails_any_rule:
            self._set(kernelbench=KernelBenchVerdict(False, failure.message))

    @contextmanager
    def _worker(self) -> Iterator[Worker]:
        descriptor = self._bench.staging.descriptor if self._bench.card.device == "cpu" else None
        worker = Worker(self._bench.server, self._bench.settings, self._bench.card, self._bench.lock, descriptor)
        try:
            yield worker
        finally:
            worker.end()

    def _take_the_card(self) -> None:
        bench = self._bench
        bench.stage("waiting for the card")
        room = Lock(bench.card, "memory")
        self._held.enter_context(room.exclusive() if bench.needs_whole_card else room.shared())
        self._held.enter_context(bench.lock.shared())
        bench.device.limit_memory(1.0 if bench.needs_whole_card else JUDGE_SHARE)
        self._held.callback(bench.device.release_memory)
        self._held.callback(gc.collect)

    def _audit(self) -> None:
        bench, oracle = self._bench, self._bench.oracle
        if bench.audit is None:
            bench.device.release_memory()
            with bench.reference("the audit", steps=4):
                bench.audit = audit(oracle)
        self._set(audit=bench.audit)

    def _sanitize(self) -> None:
        bench, verdict = self._bench, self.record.verdict
        if bench.card.device != "cuda" or self._examiner is None or verdict in (Verdict.TIMEOUT, Verdict.COMPILE_ERROR):
            self._set(notes=(*self.record.notes, "compute-sanitizer was not run."))
            return
        bench.stage("sanitizing")
        try:
            finding, log = sanitize(self._job, replace(bench.settings, seed=bench.seed), bench.card)
        except HarnessError as error:
            finding, log = "", str(error)
            if verdict.accepted:
                raise
        self._set(log=f"{self.record.log}\n--- compute-sanitizer ---\n{log}".strip())
        if finding:
            self._failures.insert(0, Failure("compute-sanitizer", finding))
            self._set(verdict=Verdict.INCORRECT if verdict.accepted else verdict)
        elif verdict.accepted:
            self._set(notes=(*self.record.notes, "Clean under compute-sanitizer (memcheck and racecheck)."))

    def _notes(self, a_build_failed: bool = False) -> tuple[str, ...]:
        bench = self._bench
        notes = [*(self._examiner.notes if self._examiner else ()), *sorted(bench.problem.notes)]
        if bench.fallbacks:
            dtype = TRUTH_DTYPES[len(bench.fallbacks)]
            instead = f"in {dtype_name(dtype)} without TF32" if dtype else "in its own precision"
            notes.insert(0, f"The reference cannot run in float64 ({bench.fallbacks[0]}), so it was run {instead}.")
        if a_build_failed and self.record.verdict.accepted:
            notes.append("One of its builds failed, and it went on without that.")
        return tuple(notes)

    def _set(self, **fields: Any) -> None:
        self.record = replace(self.record, **fields)


def _by_mode(timings: tuple[Timing, ...], field: str) -> dict[str, Any]:
    modes = dict.fromkeys(timing.mode for timing in timings if getattr(timing, field))
    return {mode: geometric_mean([getattr(t, field) for t in timings if t.mode == mode]) for mode in modes}
