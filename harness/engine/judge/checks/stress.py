"""Runs the trials that go beyond a problem's own inputs, and skips those that its reference does not take."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from harness import sizes
from harness.engine import memory_plan
from harness.engine.judge.checks import declared
from harness.engine.judge.checks.notes import Notes
from harness.engine.judge.checks.solution_checker import SolutionChecker
from harness.engine.judge.context.reference import Reference
from harness.engine.judge.context.rejection import Rejected, during, place
from harness.engine.judge.context.worker_client import WorkerClient
from harness.engine.model.outputs import fingerprint
from harness.engine.problem.interface import ProblemError
from harness.engine.protocol import calling
from harness.engine.protocol.faults import Cause
from harness.engine.reference import trials
from harness.engine.reference.answers import Answer
from harness.engine.reference.precisions import NoTruth
from harness.record import Failure, Verdict
from harness.settings import Settings
from harness.trial import BACKWARD, History, Trial

_LARGE_CALL_COST = sizes.ENLARGEMENT**3  # in calls at the nominal shape, for work that is cubic in the size
_NO_ROOM = "it would not fit in memory"


class DiedInSkippedTrial(Exception):
    """Called after an estimate alone, the solution died in a trial that the reference turns out not to take."""

    def __init__(self, episode: History) -> None:
        super().__init__()
        self.episode = episode


class _Skipped(Exception):
    """The message says why."""


class Stress:
    def __init__(
        self, checker: SolutionChecker, reference: Reference, worker: WorkerClient, settings: Settings
    ) -> None:
        self._checker, self._reference, self._worker, self._settings = checker, reference, worker, settings

    def check_signs(self, mode: str, notes: Notes) -> None:
        """Raises Rejected for a solution that is only right on what `torch.rand` happens to give."""
        for trial in self._reference.signed_trials(mode):
            for failure in self._unless_skipped((trial,), notes):
                raise Rejected(Verdict.INCORRECT, failure)

    def failures(self, notes: Notes, *, can_get_more_memory: bool) -> Iterator[Failure]:
        """Runs every stress episode and yields every failure, each of which makes a solution fragile."""
        done: list[Trial] = []
        for episode in (*self._reference.stress_episodes(), *self._strided_episodes()):
            last = episode[-1]
            if self._checker.ignores_mode and last.mode != BACKWARD and any(trials.alike(last, t) for t in done):
                continue
            done.append(last)
            try:
                yield from self._unless_skipped(episode, notes)
            except Rejected as rejection:
                ran_out_of_time = rejection.verdict == Verdict.TIMEOUT and not rejection.was_hanging
                needs_room = rejection.cause == Cause.OUT_OF_MEMORY and can_get_more_memory
                if ran_out_of_time or needs_room or rejection.verdict in (Verdict.INVALID, Verdict.HARNESS_ERROR):
                    raise
                if last.strides and rejection.verdict == Verdict.RUNTIME_ERROR and self._worker.is_alive:
                    notes.add("It refuses some strided inputs by raising, as it may.")
                    continue
                yield rejection.failure
                if rejection.fault and rejection.fault.fatal:
                    return

    def replay(self, calls: History) -> None:
        """Makes and checks the calls of a stored failure. Raises Rejected if one fails again."""
        held = calls[-1].rereads + 1 if calls[-1].rereads else 0
        failure = declared.construct_and_check(self._checker, self._reference, calls[: len(calls) - held])
        failure = failure or (
            self._reread(calls) if held else next(iter(self._checker.counter_failures.values()), None)
        )
        if failure:
            raise Rejected(Verdict.FRAGILE if failure.stress else Verdict.INCORRECT, failure)

    def _unless_skipped(self, episode: History, notes: Notes) -> Iterator[Failure]:
        try:
            yield from self._episode(episode)
        except _Skipped as why:
            if not self._worker.is_alive and not self._reference.is_known_to_fail(episode[-1]):
                raise DiedInSkippedTrial(episode) from None
            notes.add(f"Not tested with {episode[-1].name} in {episode[-1].mode} mode, since {why}.")

    def _strided_episodes(self) -> list[History]:
        forward = self._reference.strided_trials()
        backward = {trial.name: replace(trial, mode=BACKWARD) for trial in forward if self._settings.backward}
        return [(trial,) for trial in (*forward, *backward.values())]

    def _episode(self, episode: History) -> Iterator[Failure]:
        """Runs one episode. One that leaves a sampler under suspicion is run again, until that is settled."""
        after_declared, strikes = self._reference.after_declared, self._checker.strikes.strikes
        with during(place(after_declared(episode[0]))):
            self._worker.rewind()
        if episode[-1].rereads:
            yield from filter(None, [self._reread(after_declared(*episode))])
            return
        histories = (after_declared(*episode[:length]) for length in range(1, len(episode) + 1))
        failures = list(filter(None, map(self._trial, histories)))
        yield from failures
        if not failures and self._checker.strikes.strikes > strikes:
            yield from self._episode(tuple(trials.redrawn(trial, 0) for trial in episode))

    def _trial(self, history: History) -> Failure | None:
        """A skipped trial ends its episode, or the solution would be a call behind the reference."""
        if history[-1].signed:
            return declared.check_one(self._checker, self._reference, history, partial(self._answer, history))
        if history[-1].shape.kind != sizes.LARGE:
            return self._checker.check(history, partial(self._answer, history))
        if not self._worker.has_time_for(_LARGE_CALL_COST):
            raise _Skipped("it would not end within --timeout")
        try:
            call_bytes = sizes.ENLARGEMENT * self._reference.needs.call_bytes
            memory_plan.check_room_in_worker(self._settings, call_bytes)
            if self._settings.device == "cuda":
                return self._checker.check(history, partial(self._answer, history))
            answer = self._answer(history)  # on the host, only its real size tells whether the worker has room
            memory_plan.check_room_in_worker(self._settings, answer.size_bytes)
            return self._checker.check(history, lambda: answer)
        except memory_plan.OutOfMemory:
            raise _Skipped(_NO_ROOM) from None
        except Rejected as rejection:
            if rejection.cause == Cause.OUT_OF_MEMORY:
                raise _Skipped(_NO_ROOM) from None
            raise

    def _answer(self, history: History) -> Answer:
        try:
            answer = None if self._reference.is_known_to_fail(history[-1]) else self._checker.answer(history)
        except (ProblemError, NoTruth):
            raise _Skipped("the reference raises there") from None
        if answer is None or not self._reference.came_through(history[-1], answer):
            raise _Skipped("the reference gives no usable answer there")
        return answer

    def _reread(self, history: History) -> Failure | None:
        """Holds on to one call's outputs while more calls are made, and then reads them again."""
        worker, calls = self._worker, history[-1 - history[-1].rereads :]
        lasting = self._reference.lasting_outputs(history[: -len(calls)], calls)
        before: dict[str, list[int]] = {}
        for trial in calls:
            inputs = self._reference.draw(trial)
            where = place(history, inputs)
            with during(where):
                worker.call(trial, inputs)
                if trial is calls[0]:
                    outlines = worker.outlines()
                    lasting = {name: outline for name, outline in lasting.items() if outlines.get(name) == outline}
                    before = {name: fingerprint(tensor) for name, tensor in worker.fetch(lasting)}
                    worker.ask(calling.HoldOutputs())
        with during(where):
            worker.ask(calling.RecallOutputs())
            changed = [name for name, tensor in worker.fetch(lasting) if fingerprint(tensor) != before[name]]
        if not changed:
            return None
        message = f"{changed[0]} was overwritten by a later call: return a new tensor, as the reference does"
        return replace(where, tensor=changed[0], message=message)
