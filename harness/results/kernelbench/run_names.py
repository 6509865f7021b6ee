"""Keeps two runs apart in one results folder when their folders have the same name, as `a/samples` and `b/samples`."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache, cached_property

from harness.job import Job
from harness.results.excerpt import Result
from harness.results.keys import key_of, key_of_job


class RunNames:
    """The run that was stored first keeps its name. A later one takes as many more folders as make its name unique."""

    def __init__(self, stored: Callable[[], Iterable[Result]]) -> None:
        """`stored` gives the results folder's records, oldest first. It is called once, and only for samples."""
        self._stored, self._name = stored, cache(self._choose)

    def applied(self, jobs: Sequence[Job]) -> list[Job]:
        return list(map(self._renamed, jobs))

    def _renamed(self, job: Job) -> Job:
        _, run, name = key_of_job(job)
        if not run or (chosen := self._name(run, os.path.dirname(job.solution.path))) == run:
            return job
        return replace(job, solution=replace(job.solution, name=f"{chosen}/{name}"))

    def _choose(self, run: str, folder: str) -> str:
        """A stored run whose folder is gone has been moved, and its name goes with it."""
        parts = folder.strip("/").split("/")
        names = [run, *("/".join(parts[-count:]) for count in range(run.count("/") + 2, len(parts) + 1))]
        taken = [name for name in names if os.path.isdir(self._folders.get(name, ""))]
        own = (name for name in taken if os.path.samefile(self._folders[name], folder))
        return next(own, None) or next((name for name in names if name not in taken), run)

    @cached_property
    def _folders(self) -> dict[str, str]:
        return {key_of(result).run: os.path.dirname(result.solution_path) for result in self._stored()}
