"""The build cache: folders named by a hash of whatever made them.

An entry is written as a draft and renamed into place, so it is whole or absent. Every lock is an `flock`, which the
kernel drops when its holder dies. A folder in use carries a shared lock, and neither eviction nor the sweep of
abandoned drafts touches it. That lock is on a file inside it: NFS keeps a lock on a folder from the other machines, and
grants an exclusive one only on a file that is open for writing.
"""

import errno
import fcntl
import hashlib
import io
import json
import math
import os
import re
import secrets
import shutil
import tarfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from harness.errors import HarnessError, UsageError
from harness.system.paths import cache_dir

DEFAULT_GIB = 10.0
OWN_SHARE = 0.25  # of that, for the solutions' own caches
_SHRINK_TO = 0.8  # of the limit, so that a full cache is not scanned on every build
_KEY = re.compile(r"[0-9a-f]{32}")
_FILE = re.compile(r"\w[\w.+-]*")
_SUMS, _LARGEST_SUMMED_BYTES = ".sums", 64 << 20  # of a larger file, only the size is kept
_IN_USE = ".in-use"
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)
_private_root: Path | None = None


def key_of(*parts: object) -> str:
    """The key for anything made of strings, numbers, lists and dicts."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def use_private(root: Path) -> None:
    """From now on, this process uses a private cache under `root` instead of the shared one."""
    global _private_root
    _private_root = root


def is_entry_file(path: str) -> bool:
    """Whether `path` is a file of some entry."""
    return Path(path).parent.parent == _folder("entries")


def is_private() -> bool:
    return _private_root is not None


def obtain(key: str, make: Callable[[Path], None], held: ExitStack) -> Path:
    """The entry's folder, safe from eviction until `held` closes. If it is absent, one process calls `make` to fill it.

    When `make` raises, nothing is stored. An entry that has been damaged is made again.
    """
    entry = _folder("entries") / key
    if _mark_in_use(entry, held):
        if _is_intact(entry):
            return entry
        discard(key)
    most_bytes = limit_bytes(1 - OWN_SHARE)
    try:
        for name in ("entries", "unfinished", "locks"):
            _folder(name).mkdir(parents=True, exist_ok=True)
        with _exclusive(lock := _folder("locks") / key):
            try:
                while not _mark_in_use(entry, held):
                    _fill(entry, make, held, most_bytes)
            finally:
                lock.unlink(missing_ok=True)  # at worst two processes now make the same entry, and one is dropped
    except OSError as error:
        raise HarnessError(
            f"Cannot write to the build cache in {cache_dir()}: {error.strerror or error}. "
            "Free some space or set HARNESS_CACHE_DIR, then run again."
        ) from error
    return entry


@contextmanager
def exclusive_folder(key: str) -> Iterator[Path]:
    """A build folder that one process uses at a time. It may hold an earlier process's files."""
    with ExitStack() as held:
        folder = obtain(key, lambda _: None, held)
        with _exclusive(folder / ".exclusive"):
            yield folder


def discard(key: str) -> None:
    """Remove an entry that turned out to be damaged."""
    with suppress(OSError):
        _folder("unfinished").mkdir(exist_ok=True)
        _remove(_folder("entries") / key)


def export_entries(keys: Sequence[str], root: Path | None = None) -> bytes:
    """These builds as one blob for `import_entries` on another machine. A key not in the cache is left out.

    With `root`, they are read from the private cache under it.
    """
    blob = io.BytesIO()
    with ExitStack() as held, tarfile.open(fileobj=blob, mode="w:gz", compresslevel=1) as archive:
        for key in dict.fromkeys(keys):
            entry = _folder("entries", root) / key
            if _KEY.fullmatch(key) and not entry.is_symlink() and _mark_in_use(entry, held):
                for file in sorted(entry.iterdir()):
                    if _FILE.fullmatch(file.name) and file.is_file() and not file.is_symlink():
                        archive.add(file, f"{key}/{file.name}")
    return blob.getvalue()


def import_entries(blob: bytes, root: Path | None = None) -> None:
    """Add the builds in a blob from `export_entries` to this machine's cache, or to the private cache under `root`."""
    entries: dict[str, dict[str, bytes]] = {}
    try:
        with tarfile.open(fileobj=io.BytesIO(blob), mode="r:gz") as archive:
            for member in archive:
                key, _, name = member.name.partition("/")
                content = archive.extractfile(member) if member.isfile() else None
                if content is None or not _KEY.fullmatch(key) or not _FILE.fullmatch(name):
                    raise tarfile.TarError(f"unexpected member {member.name!r}")
                entries.setdefault(key, {})[name] = content.read()
    except (tarfile.TarError, EOFError, OSError) as error:
        raise HarnessError(f"Cannot import builds: the data is not a whole export ({error}).") from error
    with ExitStack() as held:
        for key, files in entries.items():
            if root is None:
                obtain(key, partial(_write_files, files), held)
            elif not (entry := _folder("entries", root) / key).exists():
                entry.mkdir(parents=True)
                _write_files(files, entry)
                _write_sums(entry)


def _write_files(files: dict[str, bytes], folder: Path) -> None:
    for name, content in files.items():
        (folder / name).write_bytes(content)


def _folder(name: str, root: Path | None = None) -> Path:
    return (root or _private_root or cache_dir()) / "builds" / name


def limit_bytes(share: float) -> float:
    text = os.environ.get("HARNESS_CACHE_GIB") or str(DEFAULT_GIB)
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text) * 2**30 * share
    raise UsageError(f"HARNESS_CACHE_GIB is {text!r}. Set it to a positive number of GiB, such as 10.")


def _lock(descriptor: int, kind: int) -> None:
    try:
        fcntl.flock(descriptor, kind)
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        raise HarnessError(
            f"The file system of the cache, {cache_dir()}, has no working locks ({error.strerror}). "
            "Set HARNESS_CACHE_DIR to a folder on a local disk."
        ) from error


@contextmanager
def _exclusive(path: Path) -> Iterator[int]:
    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            try:
                _lock(descriptor, fcntl.LOCK_EX)
            except OSError as error:
                if error.errno == errno.ESTALE:  # another machine removed the file during the wait
                    continue
                raise
            yield descriptor
            return
        finally:
            os.close(descriptor)


def _open_in_use(folder: Path, access: int) -> int:
    """A solution can write in its private cache, so the name may be a link or a pipe."""
    return os.open(folder / _IN_USE, access | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK, 0o666)


def _mark_in_use(folder: Path, held: ExitStack) -> bool:
    """Mark a folder as in use, and as just used. False if it is not there."""
    try:
        descriptor = _open_in_use(folder, os.O_RDONLY)
        held.callback(os.close, descriptor)
        _lock(descriptor, fcntl.LOCK_SH)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ESTALE):
            return False
        if isinstance(error, PermissionError) and not os.access(folder, os.R_OK | os.X_OK):
            raise HarnessError(f"Cannot read {folder}: {error.strerror}. Set HARNESS_CACHE_DIR.") from error
    with suppress(OSError):  # a read-only cache still serves hits
        os.utime(folder)
    return folder.exists()


def _fill(entry: Path, make: Callable[[Path], None], held: ExitStack, limit_bytes: float) -> None:
    draft = _folder("unfinished") / secrets.token_hex(8)
    with _exclusive(_folder("size")):
        for other in _folder("unfinished").iterdir():
            _remove_if_idle(other)
        draft.mkdir()
        _mark_in_use(draft, held)
    try:
        make(draft)
        _write_sums(draft)
        with _exclusive(_folder("size")) as size_file:
            _add_size_and_evict(size_file, _size_bytes(draft), limit_bytes)
            try:
                draft.rename(entry)
            except OSError as error:  # NFS may say for a while that another machine's entry does not exist
                if error.errno not in (errno.EEXIST, errno.ENOTEMPTY):
                    raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _add_size_and_evict(size_file: int, added_bytes: int, limit_bytes: float) -> None:
    """Add to the running total. Past the limit, recount and evict the least recently used entries."""
    recorded = os.pread(size_file, 32, 0).strip()
    total_bytes = int(recorded) + added_bytes if recorded.isdigit() else math.inf
    if total_bytes > limit_bytes:
        entries = []
        for entry in _folder("entries").iterdir():
            with suppress(FileNotFoundError):
                entries.append((entry.stat().st_mtime_ns, _size_bytes(entry), entry))
        total_bytes = added_bytes + sum(size_bytes for _, size_bytes, _ in entries)
        goal_bytes = limit_bytes * (_SHRINK_TO if total_bytes > limit_bytes else 1)
        for _, size_bytes, entry in sorted(entries):
            if total_bytes > goal_bytes and _remove_if_idle(entry):
                total_bytes -= size_bytes
    os.pwrite(size_file, f"{total_bytes:<32}".encode(), 0)


def _sum(file: Path) -> list[int]:
    size_bytes = file.stat().st_size
    return [size_bytes, zlib.crc32(file.read_bytes()) if size_bytes <= _LARGEST_SUMMED_BYTES else 0]


def _write_sums(folder: Path) -> None:
    files = (file for file in folder.rglob("*") if file.is_file() and file.name != _IN_USE)
    sums = {str(file.relative_to(folder)): _sum(file) for file in files}
    (folder / _SUMS).write_text(json.dumps(sums))


def _is_intact(entry: Path) -> bool:
    try:
        return all(_sum(entry / name) == known for name, known in json.loads((entry / _SUMS).read_text()).items())
    except (OSError, ValueError, AttributeError):
        return False


def _size_bytes(folder: Path) -> int:
    return sum(file.lstat().st_size for file in folder.rglob("*"))


def _remove_if_idle(folder: Path) -> bool:
    try:
        descriptor = _open_in_use(folder, os.O_RDWR)
    except OSError:
        return False
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    else:
        _remove(folder)
        return True
    finally:
        os.close(descriptor)


def _remove(folder: Path) -> None:
    """Rename first, so that a kill midway leaves an abandoned draft and not half an entry.

    NFS keeps a folder while a file in it is open. The next sweep of the drafts removes what is left.
    """
    with suppress(FileNotFoundError):
        shutil.rmtree(folder.rename(_folder("unfinished") / secrets.token_hex(8)), ignore_errors=True)
