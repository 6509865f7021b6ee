"""Runs the problem's code under a watchdog, so that its errors, hangs and crashes are never the solution's."""

import signal
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from harness.engine.device import driver
from harness.engine.memory_plan import OutOfMemory, is_out_of_memory
from harness.engine.model.loading import explain
from harness.engine.problem import hub
from harness.engine.problem.interface import ProblemError
from harness.engine.protocol.evaluating import ReferenceAt, Step
from harness.engine.reference.precisions import NoTruth
from harness.engine.sandbox import refusals
from harness.job import Source
from harness.settings import Settings
from harness.system import confinement, memory
from harness.trial import Trial


class BrokenContext(Exception):
    """The reference broke the CUDA context, so this judge is of no more use."""

    def __init__(self, step: Step, message: str) -> None:
        super().__init__(message)
        self.step = step


class ReferenceGuard:
    """A step that runs past its limit ends the judge by SIGALRM, which works inside a kernel or a C loop too."""

    def __init__(self, source: Source, settings: Settings, report: Callable[[ReferenceAt], None]) -> None:
        self._source, self._settings, self._report = source, settings, report

    @contextmanager
    def step(self, doing: str, *, calls: float = 1, trial: Trial | None = None) -> Iterator[None]:
        """Around about `calls` calls of the reference. Raises ProblemError, NoTruth, OutOfMemory or BrokenContext."""
        step = Step(doing, calls * self._settings.reference_limit_s, trial)
        bounded = memory.within_free_memory if self._settings.device == "cpu" else nullcontext
        self._report(ReferenceAt(step))
        try:
            with self._watched(step), bounded():
                yield
        finally:
            self._report(ReferenceAt(None))

    def quiet_step(self, doing: str) -> AbstractContextManager[None]:
        """The same without a message to the scheduler."""
        return self._watched(Step(doing, self._settings.reference_limit_s))

    @contextmanager
    def _watched(self, step: Step) -> Iterator[None]:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_REAL, min(step.limit_s, 1e8))
        try:
            yield
        except (Exception, SystemExit) as error:
            self._check_context(step, error)
            if is_out_of_memory(error):
                raise OutOfMemory from error
            if isinstance(error, NoTruth | ProblemError):
                raise
            hint = hub.advice(error, self._settings)
            if self._settings.sandbox == "strict":
                hint += refusals.advice(str(error), self._source.text, "strict", confinement.covered())
            if isinstance(error, ModuleNotFoundError):
                hint = f"; install the package that provides {error.name}"
            raise ProblemError(f"the reference failed ({step.doing}): {explain(error, self._source)}{hint}") from error
        else:
            self._check_context(step)
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)

    def _check_context(self, step: Step, cause: BaseException | None = None) -> None:
        try:
            if torch.cuda.is_initialized() and driver.has_context():
                driver.synchronize()
        except RuntimeError as error:
            raise BrokenContext(step, explain(cause or error, self._source)) from error


@contextmanager
def watchdog_paused() -> Iterator[None]:
    """Around a wait for the card, which is no time of the reference's."""
    left_s, _ = signal.setitimer(signal.ITIMER_REAL, 0)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, left_s)
