"""The cache folder that belongs to one solution alone, for Triton, Inductor and builds that cannot be shared.

`own/<owner>/<generation>` is held by a shared lock while it is in use. `own/<owner>/size` says what the owner had when
it was last released, and `own/size` is the sum of those.
"""

import fcntl
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from harness.build import cache
from harness.errors import UsageError
from harness.job import Job, digest
from harness.sources.paired import problem_hash
from harness.system import disk
from harness.system.paths import cache_dir

_KEPT_S, _SWEPT_EVERY_S = 7 * 86_400, 86_400
_LEAST_BYTES = 64 << 10  # for one owner, which bounds their number too
_SHRINK_TO = 0.8  # of the limit, so that they are not all counted again at every release


def owner(job: Job, level: str) -> tuple[str, str]:
    """Names for the problem and the solution. Under `auto` a file keeps its name when it is edited."""
    source = job.solution
    solution = source.path if level == "auto" and source.path else repr((source.text, sorted(source.files.items())))
    return digest(repr((level, problem_hash(job.problem.text), sorted(job.problem.files.items())))), digest(solution)


class OwnCaches:
    """The newest generation of them, or with `fresh` a new and empty one. Without a solution, the judge's."""

    def __init__(self, problem: str, solution: str | None, *, fresh: bool) -> None:
        self._root = (cache_dir() / "own").resolve() / digest(repr((problem, solution)))
        with _all_locked():
            self._root.mkdir(exist_ok=True)
            os.utime(self._root)
            newest = max((int(entry.name) for entry in self._root.iterdir() if entry.name.isdecimal()), default=0)
            self.folder = self._root / str(newest + fresh)
            self.folder.mkdir(exist_ok=True)
            self.lock = _lock(self.folder, fcntl.LOCK_SH)  # a forked child must close its copy

    def release(self) -> None:
        """Removes older generations, and the least recently used owners if all together are too large."""
        os.close(self.lock)
        with suppress(OSError, UsageError):
            size_bytes = max(disk.size_bytes(str(self.folder)), _LEAST_BYTES)
            with _all_locked() as gone:
                generations = (path for path in self._root.iterdir() if path.name.isdecimal())
                gone += [path for path in generations if int(path.name) < int(self.folder.name) and _is_idle(path)]
                if (added_bytes := size_bytes - (_recorded(self._root) or 0)) or gone:
                    _record(self._root, size_bytes)
                    total_bytes = _recorded(self._root.parent)
                    if total_bytes is None or total_bytes + added_bytes > cache.limit_bytes(cache.OWN_SHARE):
                        gone += _evicted()
                    else:
                        _record(self._root.parent, total_bytes + added_bytes)


@contextmanager
def in_use(problem: str, solution: str) -> Iterator[Path]:
    caches = OwnCaches(problem, solution, fresh=False)
    try:
        yield caches.folder
    finally:
        caches.release()


def sweep() -> None:
    """Once a day, removes those that have not been used for a week."""
    stamp = cache_dir() / "own" / "swept"
    with suppress(OSError, UsageError):
        if not stamp.exists() or time.time() - stamp.stat().st_mtime > _SWEPT_EVERY_S:
            stamp.touch()
            with _all_locked() as gone:
                gone += _evicted()


def _evicted() -> list[Path]:
    """The owners to remove. It records the sum of the others."""
    owners = [
        (path.stat().st_mtime, _recorded(path) or disk.size_bytes(str(path)), path)
        for path in (cache_dir() / "own").iterdir()
        if path.is_dir()
    ]
    total_bytes, goal_bytes, gone = sum(size for _, size, _ in owners), cache.limit_bytes(cache.OWN_SHARE), []
    goal_bytes *= _SHRINK_TO if total_bytes > goal_bytes else 1
    for used_at, size_bytes, path in sorted(owners, key=lambda one: (one[1] <= goal_bytes, one[0])):
        if (total_bytes > goal_bytes or time.time() - used_at > _KEPT_S) and all(map(_is_idle, path.iterdir())):
            total_bytes -= size_bytes
            gone.append(path)
    _record(cache_dir() / "own", total_bytes)
    return gone


@contextmanager
def _all_locked() -> Iterator[list[Path]]:
    """The folders that are added to its list are moved away under the lock, and removed after it."""
    (root := cache_dir() / "own").mkdir(parents=True, exist_ok=True)
    descriptor, gone, moved = _lock(root, fcntl.LOCK_EX), list[Path](), list[Path]()
    try:
        yield gone
        for folder in filter(os.path.exists, gone):
            moved.append(folder.rename(root / f"gone-{secrets.token_hex(8)}"))
    finally:
        os.close(descriptor)
        for folder in moved:
            disk.remove(folder)


def _lock(path: Path, kind: int) -> int:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, kind)
    except BlockingIOError:
        os.close(descriptor)
        raise
    except OSError:  # NFS refuses some locks on a folder
        pass
    return descriptor


def _is_idle(generation: Path) -> bool:
    with suppress(BlockingIOError):
        os.close(_lock(generation, fcntl.LOCK_EX | fcntl.LOCK_NB))
        return True
    return False


def _recorded(folder: Path) -> int | None:
    with suppress(OSError, ValueError):
        return int((folder / "size").read_bytes())
    return None


def _record(folder: Path, size_bytes: int) -> None:
    with suppress(OSError):  # on a full disk, they are counted again
        (folder / "size").write_text(str(size_bytes))
