"""A judge's end of its channel to the scheduler."""

from collections.abc import Callable
from dataclasses import replace

from harness.engine.model.file_use import FileUse
from harness.engine.model.native_reads import NativeReads
from harness.engine.protocol.evaluating import (
    Baseline,
    BaselineFound,
    BaselineWanted,
    Evaluate,
    Judged,
    ReferenceAt,
    Stage,
)
from harness.job import digest
from harness.record import Dependency, Record
from harness.system.channel import Channel
from harness.system.lock import Lock


class SchedulerLink:
    def __init__(self, channel: Channel, files: FileUse, lock: Lock) -> None:
        self._channel, self._files, self._lock = channel, files, lock
        self._read: list[Dependency] = []
        self._native = NativeReads()

    def report(self, message: object) -> None:
        if isinstance(message, ReferenceAt):
            self._native.on_step(has_ended=message.step is None)
        self._channel.send(message)

    def begin(self, request: Evaluate) -> None:
        with self._files.unseen():
            self._native.begin(request.job, request.settings)

    def judged(self, record: Record) -> Judged:
        """With the files that native code has read."""
        known = (*(record.dependencies or ()), *self.files_read())
        with self._files.unseen():
            references, solutions = self._native.take(known)
        self._read += [one for one in references if one.name not in {read.name for read in self._read}]
        return Judged(replace(record, dependencies=(*(record.dependencies or ()), *solutions)), self.files_read())

    def stage(self, text: str) -> None:
        self.report(Stage(text))

    def files_read(self) -> tuple[Dependency, ...]:
        """By the problem, so far."""
        self._read += self._files.take()
        return tuple(self._read)

    def shared_baseline(self, what: object, measure: Callable[[], Baseline]) -> Baseline:
        """The one that any judge of this problem has taken, or is taking. Otherwise this judge takes it for all."""
        files = sorted((found.name, found.version) for found in self.files_read() if not found.is_package)
        with self._lock.released():
            self.report(BaselineWanted(digest(repr((what, files)))))
            found = self._channel.receive([BaselineFound])
        if found and found.baseline:
            return found.baseline
        baseline = None
        try:
            return (baseline := measure())
        finally:
            self.report(BaselineFound(baseline))
