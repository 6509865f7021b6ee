"""The cache folder that belongs to one solution alone, for Triton, Inductor and builds that cannot be shared."""

import contextlib
import fcntl
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from harness.job import Job, digest
from harness.sources.paired import problem_hash
from harness.system.paths import cache_dir

_KEPT_S, _SWEPT_EVERY_S = 7 * 86_400, 86_400


def owner(job: Job, level: str) -> tuple[str, str]:
    """Names for the problem and the solution. Under `auto` a file keeps its name when it is edited."""
    source = job.solution
    solution = source.path if level == "auto" and source.path else repr((source.text, sorted(source.files.items())))
    return digest(repr((level, problem_hash(job.problem.text), sorted(job.problem.files.items())))), digest(solution)


@contextlib.contextmanager
def in_use(problem: str, solution: str | None, *, fresh: bool) -> Iterator[Path]:
    """The newest generation of its caches, or with `fresh` a new and empty one. Without a solution, the judge's.

    A process that is forked within holds it for as long as it lives. Older generations go once nobody holds them.
    """
    root = cache_dir() / "own" / digest(repr((problem, solution)))
    own = root / "0"
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):  # the child meets the same trouble, and reports it
            root.mkdir(parents=True, exist_ok=True)
            os.utime(root)
            with _locked(root, fcntl.LOCK_EX):
                newest = max((int(entry.name) for entry in root.iterdir() if entry.name.isdecimal()), default=0)
                (own := root / str(newest + fresh)).mkdir(exist_ok=True)
                held.enter_context(_locked(own, fcntl.LOCK_SH))
                for old in set(root.iterdir()) - {own}:
                    with contextlib.suppress(OSError), _locked(old, fcntl.LOCK_EX | fcntl.LOCK_NB):
                        shutil.rmtree(old)
        yield own


@contextlib.contextmanager
def _locked(folder: Path, kind: int) -> Iterator[None]:
    """The lock lasts until every copy of its descriptor is closed, a forked child's too."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, kind)
        yield
    finally:
        os.close(descriptor)


def sweep() -> None:
    """Once a day, removes those that have not been used for a week."""
    stamp = cache_dir() / "own" / "swept"
    with contextlib.suppress(OSError):
        if not stamp.exists() or time.time() - stamp.stat().st_mtime > _SWEPT_EVERY_S:
            stamp.touch()
            for old in (entry for entry in stamp.parent.iterdir() if time.time() - entry.stat().st_mtime > _KEPT_S):
                shutil.rmtree(old, ignore_errors=True)
