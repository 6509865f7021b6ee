"""Adds to a record what was judged, how, where and when."""

import os
from dataclasses import replace
from datetime import datetime, timezone
from functools import cache

from harness import __version__
from harness.build import toolchain
from harness.job import Job
from harness.record import Dependency, Record
from harness.schedule.task import Task
from harness.sources.companions import named_files
from harness.sources.data_files import problem_version
from harness.sources.dependencies import content_version, with_versions
from harness.sources.naming import sample_of
from harness.system.cards import Card, software_versions
from harness.system.notices import say_once
from harness.system.paths import shown


def stamp(record: Record, task: Task, card: Card, software: dict[str, str], duration_s: float) -> Record:
    job = task.job
    warn_of_stock_builds(record, software)
    return replace(
        record,
        problem=job.problem.name,
        solution=job.solution.name,
        device=card.device,
        card=card.name,
        versions=software,
        settings=task.settings,
        seed=task.seed,
        problem_hash=problem_version(job.problem),
        solution_hash=job.solution.digest,
        dependencies=_dependencies(record, task),
        problem_path=shown(job.problem.path),
        solution_path=_solution_path(job),
        source=job.solution.text,
        created=datetime.now(timezone.utc).isoformat(timespec="microseconds"),
        duration_s=round(duration_s, 3),
    )


def with_shown_paths(record: Record, job: Job) -> Record:
    """A record from another machine, with the paths of `job` as this one shows them."""
    return replace(
        record,
        problem_path=shown(job.problem.path),
        solution_path=_solution_path(job),
        dependencies=as_shown(record.dependencies),
    )


def _solution_path(job: Job) -> str:
    """A KernelBench sample's path always has its folder, which names its run. So in that folder it starts with `..`."""
    path = shown(job.solution.path)
    if path and "/" not in path and sample_of(job.solution.name):
        return os.path.join("..", os.path.basename(os.path.dirname(job.solution.path)), path)
    return path


def warn_of_stock_builds(record: Record, software: dict[str, str]) -> None:
    if any(not build.key for build in record.builds):
        say_once(
            f"The fast builds do not know torch {software.get('torch', '')}, so extensions are built the stock way, "
            "which is much slower. Upgrade kernel-harness, or use an earlier torch."
        )


def _dependencies(record: Record, task: Task) -> tuple[Dependency, ...] | None:
    """The files and packages that it was seen to read, and the companions that it names, which a compiler may read."""
    if record.dependencies is None:
        return None
    named = named_files(task.job.problem) | named_files(task.job.solution)
    found = {path: Dependency(path, content_version(content)) for path, content in named.items()}
    found |= {one.name: one for one in with_versions((Dependency("numpy", "", is_package=True), *record.dependencies))}
    own = (task.job.problem.path, task.job.solution.path)
    return as_shown(tuple(found[name] for name in sorted(found) if name not in own and found[name].version))


def as_shown(dependencies: tuple[Dependency, ...] | None) -> tuple[Dependency, ...] | None:
    return dependencies and tuple(d if d.is_package else replace(d, name=shown(d.name)) for d in dependencies)


@cache
def versions(card: Card) -> dict[str, str]:
    """Of the software on this machine that a result depends on."""
    return {"harness": __version__} | software_versions(card) | toolchain.versions()
