"""Finds the stored results whose solutions have been deleted from the folders that a run covers."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from harness.job import Job
from harness.results.excerpt import R, Result
from harness.results.keys import key_of, key_of_job
from harness.sources.discover import PAIRED
from harness.sources.paired import is_paired
from harness.sources.reading import read_source


@dataclass(frozen=True)
class Covered:
    """The folders that a run looks through for solutions."""

    trees: frozenset[Path]  # with their subfolders
    folders: frozenset[Path]  # without

    def __contains__(self, file: Path) -> bool:
        return file.parent in self.folders or not self.trees.isdisjoint(file.parents)


def covered_by(jobs: Sequence[Job], targets: Sequence[Path], problems: Path, solutions: Path) -> Covered | None:
    """None for a run of single files."""
    named = {os.path.abspath(path) for path in targets or [solutions]}
    found = {os.path.dirname(job.solution.path) for job in jobs if job.solution.path not in named}
    found |= set() if targets else {os.path.abspath(problems)}  # for its paired solutions
    trees = frozenset(map(Path, filter(os.path.isdir, named)))
    return Covered(trees, frozenset(map(Path, found))) if trees or found else None


def deleted(stored: Sequence[R], jobs: Sequence[Job], covered: Covered) -> list[R]:
    present = {key_of_job(job): Path(job.solution.path).parent for job in jobs}
    # A stored path may be relative to another working directory, so it is also tried from above the folders.
    outermost = [*covered.trees, *(f for f in covered.folders if covered.trees.isdisjoint(f.parents))]
    bases = {Path.cwd(), *(parent for folder in outermost for parent in folder.parents)}
    # A reused result keeps its path when its folder moves. The others of its run or its folder show where that went.
    moved = {_home(result): present[key] for result in stored if (key := key_of(result)) in present}
    moved |= {key.run: folder for key, folder in present.items() if key.run}
    absent = (result for result in stored if result.solution_path and key_of(result) not in present)
    return [result for result in absent if _is_deleted(result, covered, bases, moved.get(_home(result)))]


def _is_deleted(result: Result, covered: Covered, bases: Iterable[Path], moved_to: Path | None) -> bool:
    if _holds_it(path := Path(result.solution_path), result):
        return False
    places = [base / path for base in bases] + ([moved_to / path.name] if moved_to else [])
    files = [file for place in places if (file := Path(os.path.abspath(place))) in covered]
    return bool(files) and not any(_holds_it(file, result) for file in files)


def _home(result: Result) -> str:
    return key_of(result).run or os.path.dirname(result.solution_path)


def _holds_it(file: Path, result: Result) -> bool:
    if not os.path.lexists(file):
        return False
    if result.solution != PAIRED or result.solution_path != result.problem_path:
        return True
    source = read_source(file)
    return bool(source.fault) or is_paired(source.text)
