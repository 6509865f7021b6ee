"""How a solution's failure ends its checks, and how it learns its place among the trials."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from harness.engine.model.arguments import Arguments
from harness.engine.protocol.faults import Cause, Fault
from harness.record import Failure, Verdict
from harness.trial import History


class Stopped(Exception):
    """The worker did not do what it was asked to."""

    def __init__(self, verdict: Verdict, fault: Fault, *, was_hanging: bool = False, signal: int = 0) -> None:
        super().__init__(fault.message)
        self.verdict, self.fault, self.was_hanging, self.signal = verdict, fault, was_hanging, signal


class Rejected(Exception):
    """The solution has failed, at a known place."""

    def __init__(
        self, verdict: Verdict, failure: Failure, fault: Fault | None = None, was_hanging: bool = False
    ) -> None:
        super().__init__(failure.message)
        self.verdict, self.failure, self.fault, self.was_hanging = verdict, failure, fault, was_hanging

    @property
    def cause(self) -> Cause | None:
        return self.fault.cause if self.fault else None


@contextmanager
def during(where: Failure) -> Iterator[None]:
    """Turns Stopped into Rejected, at the place that `where` describes."""
    try:
        yield
    except Stopped as stop:
        failure = replace(where, message=str(stop), signal=stop.signal)
        raise Rejected(stop.verdict, failure, stop.fault, stop.was_hanging) from None


def place(history: History, inputs: Arguments | None = None) -> Failure:
    """A failure of the last call of `history`, with its message still to be filled in."""
    trial = history[-1]
    return Failure(trial.name, "", trial.mode, trial.stress, inputs.shape if inputs else "", calls=history)
