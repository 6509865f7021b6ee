"""Keeps a set of jobs up to date with their files, cheaply enough to poll several times a second."""

import os
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

from harness.errors import UsageError
from harness.job import Job
from harness.sources.companions import COMPILED
from harness.sources.data_files import problem_version
from harness.sources.reading import Reader
from harness.system.paths import file_state

Row = tuple[str, str]
_State = tuple[int, ...] | None

_QUICK_SEARCH_S = 0.04  # a search that takes less is made at every poll
_PAUSE_FACTOR = 50  # a slower one is repeated after this many times what it took
_COARSEST_CLOCK_NS = 2 * 10**9  # of a filesystem's times


class WatchedJobs:
    """A search reads every file, which works on any filesystem and with any editor's way of saving.

    Where that is slow, the files' times and sizes say what to read again, and a search is made only for a change that
    is more than a solution's own, and now and then for whatever they miss.
    """

    def __init__(self, search: Callable[[], list[Job]], jobs_at: Callable[[Path], list[Job]]) -> None:
        """`jobs_at` gives the jobs that a search would find for one new file, or none if only a search can tell."""
        self._find, self._jobs_at = search, jobs_at
        self.jobs: dict[Row, Job] = {}
        self.versions: dict[Row, tuple[str, str]] = {}  # a new dictionary after each poll
        self._rows: dict[str, Row] = {}  # by their solutions' files, but for paired ones
        self._folders: set[str] = set()
        self._states: dict[str, _State] = {}
        self._polled_ns, self._next_search_s = 0, 0.0

    def poll(self) -> None:
        """Raises UsageError as a search does."""
        if time.monotonic() >= self._next_search_s or not self._read_what_changed():
            self._search()

    def _search(self) -> None:
        started_s, self._polled_ns, self._next_search_s = time.monotonic(), time.time_ns(), 0.0
        jobs = self._find()
        self.jobs, self.versions, self._rows = {}, {}, {}
        self._take(jobs)
        if (spent_s := time.monotonic() - started_s) >= _QUICK_SEARCH_S:
            self._folders = _folders_around(jobs)
            self._states = _states(self._folders)
            self._next_search_s = time.monotonic() + _PAUSE_FACTOR * spent_s
            # What was written during the search may have been read before that, so it counts as changed.
            during = range(self._polled_ns, time.time_ns())
            self._states |= {path: () for path, state in self._states.items() if state and state[0] in during}

    def _read_what_changed(self) -> bool:
        """Reads the changed solutions again. False if the change needs a full search."""
        now_ns, states = time.time_ns(), _states(self._folders)
        changed = {path for path, _ in states.items() ^ self._states.items()}
        if any(not states.get(path) or (path in self._states and path not in self._rows) for path in changed):
            return False
        jobs = []
        for path in changed - self._states.keys():
            try:
                if not (found := self._jobs_at(Path(path))) or any(job.row in self.jobs for job in found):
                    return False
            except UsageError:
                return False
            jobs += found
        recent_ns = self._polled_ns - _COARSEST_CLOCK_NS  # a second write within one tick leaves the times as they were
        recent = {path for path, state in states.items() if state and recent_ns < state[0] < now_ns}
        reader = Reader()
        for path in (changed | recent | self._importers(changed)) & self._rows.keys():
            job = self.jobs[self._rows[path]]
            jobs.append(replace(job, solution=reader.read(Path(path), job.solution.name)))
        self.versions, self._states, self._polled_ns = dict(self.versions), states, now_ns
        self._take(jobs)
        return True

    def _importers(self, changed: set[str]) -> set[str]:
        """The solutions that may import one of these files, and so have it as a companion."""
        if not (stems := {Path(path).stem for path in changed}):
            return set()
        folders = tuple({os.path.join(os.path.dirname(path), "") for path in changed})
        near = ((path, self.jobs[row].solution.text) for path, row in self._rows.items() if path.startswith(folders))
        return {path for path, text in near if any(stem in text for stem in stems)}

    def _take(self, jobs: Iterable[Job]) -> None:
        for job in jobs:
            self.jobs[job.row] = job
            self.versions[job.row] = (problem_version(job.problem) + job.problem.companions, job.solution.digest)
            if job.solution.path != job.problem.path:
                self._rows[job.solution.path] = job.row


def _folders_around(jobs: list[Job]) -> set[str]:
    """The problems' and solutions' folders, and the latter's parents, siblings and subfolders, for new files."""
    own = {os.path.dirname(job.solution.path) for job in jobs}
    above = own | set(map(os.path.dirname, own))
    inside = {path for path, state in _states(above).items() if state is None}
    return above | inside | {os.path.dirname(job.problem.path) for job in jobs if job.problem.path}


def _states(folders: Iterable[str]) -> dict[str, _State]:
    """Of the source files in these folders. A subfolder is there with None, so that its coming or going shows."""
    states: dict[str, _State] = {}
    for folder in folders:
        try:
            with os.scandir(folder) as entries:
                for entry in entries:
                    if entry.name.startswith((".", "__pycache__")):
                        continue
                    if entry.name.endswith((".py", ".py.txt", ".json", ".jsonl", ".yaml", *COMPILED)):
                        states[entry.path] = file_state(entry.path)
                    elif entry.is_dir():
                        states[entry.path] = None
        except OSError:
            continue  # its files count as gone, and a search says why
    return states
