"""The scheduler's end of a judge. It starts one for each problem, and works out whose fault a judge's death is."""

import signal
import socket
import time
from dataclasses import dataclass, replace

from harness.engine import sandbox
from harness.engine.launch import ForkServers, judge_request
from harness.engine.protocol.evaluating import (
    BaselineFound,
    BaselineWanted,
    ContextLost,
    Evaluate,
    Judged,
    JudgeFailed,
    ReferenceAt,
    Slow,
    Stage,
    Step,
)
from harness.engine.sandbox import refusals
from harness.record import LOAD, Dependency, Failure, Record, Verdict
from harness.schedule import machine_faults
from harness.schedule.baseline_store import BaselineStore
from harness.schedule.machine_faults import CacheFolders
from harness.schedule.provenance import stamp, versions
from harness.schedule.task import Task
from harness.sources.dependencies import have_changed, of_variables, with_versions
from harness.system import confinement
from harness.system.cards import Card
from harness.system.child import FROM_OUTSIDE, Child, Exit, Gone
from harness.system.lock import Lock
from harness.trial import Trial

_FROM_A_JUDGE = (Stage, ReferenceAt, Slow, BaselineWanted, BaselineFound, Judged, ContextLost, JudgeFailed)


@dataclass(frozen=True)
class _Death:
    message: str
    step: Step | None = None  # of the reference, if that is the cause
    printed: str = ""


class JudgeClient:
    """Has one judge at a time, and keeps it for as long as solutions of its problem come."""

    def __init__(self, server: ForkServers, card: Card, baselines: BaselineStore | None = None) -> None:
        self._server, self.card, self._baselines = server, card, baselines or BaselineStore()
        self._judge: Child | None = None
        self._cache: CacheFolders | None = None  # as they were at the start of the last evaluation
        self.judge_key = ""
        self._read: tuple[Dependency, ...] = ()  # by the judge
        self._beside: dict[str, str] = {}
        self._skipped: list[Trial] = []
        self._broken: dict[float, Record] = {}  # the outcome for a reference that kills its judge, by its time limit

    def judge(self, task: Task) -> Record:
        started = time.monotonic()
        if task.judge_key != self.judge_key or self._is_stale(task):
            self.vacate()
            self.judge_key, self._skipped, self._broken = task.judge_key, [], {}
            self._read, self._beside = (), task.job.problem.files
        if fault := task.job.solution.fault:
            record = replace(_row(Verdict.COMPILE_ERROR, fault), failures=(Failure(LOAD, fault),))
        elif task.settings.sandbox != "off" and (lacking := confinement.missing()):  # on a node of a cluster
            why = sandbox.cannot_be_enforced(task.settings.sandbox, lacking, f"the node {socket.gethostname()}")
            record = _row(Verdict.HARNESS_ERROR, why)
        else:
            record = self._broken.get(task.settings.reference_limit_s) or self._despite_the_machine(task)
            record = refusals.confirmed(record, task.job, task.settings)
        return stamp(record, task, self.card, versions(self.card), time.monotonic() - started)

    def vacate(self) -> None:
        """Ends the judge while no timing runs, since the end of a CUDA context disturbs one."""
        if self._judge is not None:
            with Lock(self.card, "time").shared():
                self.abandon()

    def abandon(self) -> None:
        """Ends the judge at once."""
        if self._judge is not None:
            self._judge.end()
            self._judge = None

    def forget(self) -> None:
        """Also drops what it has learned of its problem."""
        self.abandon()
        self.judge_key = ""

    def _is_stale(self, task: Task) -> bool:
        """Whether something that the judge has imported or read has changed since."""
        is_strict = task.settings.sandbox == "strict"
        has_other_files = is_strict and task.job.problem.files != self._beside
        return have_changed(self._read) or has_other_files or bool(self._cache and self._cache.were_deleted())

    def _despite_the_machine(self, task: Task) -> Record:
        server, tries = self._server.of(task.settings), 0
        while True:
            started, tries, self._cache = time.monotonic(), tries + 1, CacheFolders()
            record = self._evaluate(task)
            is_cancelled = task.future.done() or task.is_put_off
            if is_cancelled or not (found := machine_faults.suspicion(record, started, server.pauses, self._cache)):
                break
            self.vacate()
            self._skipped, self._broken = [], {}
            if tries >= found.tries:
                record = replace(_row(Verdict.HARNESS_ERROR, found.fault), log=record.log) if found.fault else record
                break
        if record.dependencies is None:
            return record
        return replace(
            record, dependencies=(*record.dependencies, *of_variables(task.job, task.settings, server.variables))
        )

    def _evaluate(self, task: Task) -> Record:
        retried = False
        while True:
            outcome = self._ask(task)
            if task.future.done() or task.is_put_off:  # which may have killed the judge
                self.abandon()
                return _row(Verdict.HARNESS_ERROR, "cancelled")
            if isinstance(outcome, Record):
                if outcome.verdict != Verdict.HARNESS_ERROR or not self._server.of(task.settings).has_died() or retried:
                    return outcome
                outcome = _Death(outcome.reason)
            self.abandon()
            step = outcome.step
            if step and step.trial and step.trial.may_be_skipped and step.trial not in self._skipped:
                self._skipped.append(step.trial)
            elif step:
                broken = _row(Verdict.PROBLEM_ERROR, f"the reference failed ({step.doing}): {outcome.message}")
                return self._broken.setdefault(task.settings.reference_limit_s, broken)
            elif retried:
                return replace(_row(Verdict.HARNESS_ERROR, f"the judge {outcome.message}"), log=outcome.printed)
            else:
                retried = True

    def _ask(self, task: Task) -> Record | _Death:
        start = judge_request(task.job, task.settings, self.card)
        judge = self._judge = self._judge or self._server.of(task.settings).spawn(start)
        step, heard_at, claimed = None, time.monotonic(), ""
        try:
            with task.running_in(judge):
                judge.send(Evaluate(task.job, task.settings, task.seed, task.order, tuple(self._skipped)))
                while True:
                    match judge.receive(_FROM_A_JUDGE):
                        case Slow(blocks_card):
                            task.on_slow(blocks_card)
                        case Stage(text):
                            task.stage(text)
                        case ReferenceAt(now):
                            step, heard_at = now, time.monotonic()
                        case BaselineWanted(what):
                            found = self._baselines.find_or_claim(key := f"{task.judge_key} {what}")
                            claimed = "" if found else key
                            judge.send(BaselineFound(found))
                        case BaselineFound(taken):
                            self._baselines.settle(claimed, taken if claimed else None)
                            claimed = ""
                        case Judged(record, files):
                            self._read = with_versions(files, self._read)
                            return replace(record, dependencies=(*(record.dependencies or ()), *self._read))
                        case ContextLost(lost_at, message):
                            return _Death(message, lost_at)
                        case JudgeFailed(message, log):
                            self.vacate()
                            return replace(_row(Verdict.HARNESS_ERROR, message), log=log)
        except Gone as gone:
            return replace(_death(gone.exit, step, task, time.monotonic() - heard_at), printed=judge.printed)
        finally:
            self._baselines.settle(claimed, None)


def _death(ending: Exit, step: Step | None, task: Task, silent_s: float) -> _Death:
    overdue = step or Step("drawing inputs", task.settings.reference_limit_s)
    if ending.signal == signal.SIGALRM and silent_s >= min(overdue.limit_s, 2 * task.settings.timeout_s) * 0.9:
        return _Death(f"it ran past {overdue.limit_s:g} s; raise --timeout", overdue)  # the reference's watchdog
    from_outside = ending.code is None or ending.signal in (*FROM_OUTSIDE, signal.SIGALRM)
    return _Death(f"process {ending}", None if from_outside else step)


def _row(verdict: Verdict, reason: str) -> Record:
    return Record(problem="", solution="", verdict=verdict, reason=reason)
