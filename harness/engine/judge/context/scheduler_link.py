"""A judge's end of its channel to the scheduler."""

from collections.abc import Callable

from harness.engine.model.file_use import FileUse
from harness.engine.protocol.evaluating import Baseline, BaselineFound, BaselineWanted, Stage
from harness.job import digest
from harness.record import Dependency
from harness.system.channel import Channel
from harness.system.lock import Lock


class SchedulerLink:
    def __init__(self, channel: Channel, files: FileUse, lock: Lock) -> None:
        self._channel, self._files, self._lock = channel, files, lock
        self._read: list[Dependency] = []
        self.report = channel.send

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
