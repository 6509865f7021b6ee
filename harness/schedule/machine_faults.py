"""Finds the machine's share in a failure: a full disk, a deleted cache, a pause. A solution's word is not enough."""

import os
import time
import weakref
from contextlib import suppress
from dataclasses import dataclass

from harness.record import Record, Verdict
from harness.results.resume import OUT_OF_SPACE, OVER_ITS_LIMIT
from harness.system import disk
from harness.system.paths import cache_dir, temporary_dir
from harness.system.pauses import Pauses

_CLEARING_S = 2.0  # for the files of a solution that has just been ended
_ABOUT_VALUES = (Verdict.CORRECT, Verdict.INCORRECT, Verdict.INVALID)


@dataclass(frozen=True)
class Suspicion:
    """A reason to judge again."""

    tries: int  # in all
    fault: str = ""  # the reason of a `harness_error` if the last try has it too; without one, that try's record stands


class CacheFolders:
    """Holds the cache's folders open, since one that is deleted and made again may get the same number."""

    def __init__(self) -> None:
        self._descriptors: list[int] = []
        weakref.finalize(self, _close, self._descriptors)
        with suppress(OSError):
            (cache_dir() / "own").mkdir(parents=True, exist_ok=True)
        for name in ("own", "builds/entries", "toolkits"):
            with suppress(OSError):
                self._descriptors.append(os.open(cache_dir() / name, os.O_PATH))

    def were_deleted(self) -> bool:
        try:
            return any(not os.fstat(descriptor).st_nlink for descriptor in self._descriptors)
        except OSError:  # on NFS
            return True


def _close(descriptors: list[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


def suspicion(record: Record, started: float, pauses: Pauses, cache: CacheFolders) -> Suspicion | None:
    if pauses.stopped_at > started:  # even a pass may have skipped what it seemed to have no time for
        return Suspicion(3, "its judge was stopped from outside again and again. Let the harness's processes run")
    if record.verdict == Verdict.CORRECT:
        return None
    if cache.were_deleted():
        return Suspicion(3, f"the cache, {cache_dir()}, was deleted again and again while it ran. Run it again")
    if record.verdict in _ABOUT_VALUES or OVER_ITS_LIMIT.search(record.reason):
        return None
    lacked_space = bool(OUT_OF_SPACE.search(record.reason) or OUT_OF_SPACE.search(record.log))
    if full := _full_disk(lacked_space):
        return Suspicion(1, full)
    if lacked_space:  # a neighbour may have taken it for a moment
        return Suspicion(3)
    return Suspicion(2) if pauses.was_absent_since(started) else None


def _full_disk(lacked_space: bool) -> str:
    deadline = time.monotonic() + _CLEARING_S
    for variable, folder in (("TMPDIR", temporary_dir()), ("HARNESS_CACHE_DIR", cache_dir())):
        while disk.is_short(folder) if lacked_space else disk.is_full(folder):
            if time.monotonic() > deadline:
                return f"the disk of {folder} is full. Free some space or set {variable}, then run again"
            time.sleep(0.05)
    return ""
