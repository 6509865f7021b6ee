"""Keeps two runs apart in one results folder when their folders have the same name, as `a/samples` and `b/samples`."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache, cached_property
from itertools import islice
from pathlib import Path

from harness.job import Job
from harness.results.excerpt import Result, has_source
from harness.results.keys import key_of, key_of_job
from harness.sources.reading import read_source

_COMPARED_SAMPLES = 50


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
        parts = folder.strip("/").split("/")
        names = [run, *("/".join(parts[-count:]) for count in range(run.count("/") + 2, len(parts) + 1))]
        own = (name for name in names if name in self._runs and _lies_in(self._runs[name], folder))
        return next(own, None) or next((name for name in names if name not in self._runs), run)

    @cached_property
    def _runs(self) -> dict[str, list[Result]]:
        runs = defaultdict(list)
        for result in self._stored():
            runs[key_of(result).run].append(result)
        return runs


def _lies_in(run: Sequence[Result], folder: str) -> bool:
    """A run whose folder is gone has moved here if at least half of its samples that are here have the same text."""
    home = os.path.dirname(run[-1].solution_path)
    if os.path.isdir(home):
        return os.path.samefile(home, folder)
    if folder.endswith(f"/{home}"):  # a path that was relative to another working directory
        return True
    files = ((result, Path(folder, os.path.basename(result.solution_path))) for result in run)
    are_same = (has_source(result, read_source(file).text) for result, file in files if file.is_file())
    compared = list(islice(are_same, _COMPARED_SAMPLES))
    return any(compared) and 2 * sum(compared) >= len(compared)
