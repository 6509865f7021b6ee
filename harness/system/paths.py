"""The package's and the cache's folders, and atomic writes."""

import os
import re
import secrets
import site
import sys
import sysconfig
import tempfile
from collections.abc import Iterable
from importlib import util
from pathlib import Path

from harness.errors import HarnessError

PACKAGE = Path(__file__).resolve().parents[1]
SHIPPED = PACKAGE / "bundled" if (PACKAGE / "bundled").is_dir() else PACKAGE.parent  # holds problems/ and solutions/
_MOST_LINKS = 40  # as in the kernel


def cache_dir() -> Path:
    """The root of every cache; `HARNESS_CACHE_DIR` moves it."""
    if chosen := os.environ.get("HARNESS_CACHE_DIR"):
        return Path(chosen).expanduser().resolve()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kernel-harness"


def temporary_dir() -> str:
    """TMPDIR, also while it is full, when `tempfile` would choose another."""
    chosen = os.environ.get("TMPDIR") or "/tmp"
    return os.path.abspath(chosen) if os.access(chosen, os.W_OK | os.X_OK) else tempfile.gettempdir()


def shown(path: Path | str) -> str:
    """Relative to the working directory, where it is inside it. No path stays none."""
    if not path:
        return ""
    whole = Path(os.path.abspath(os.path.expanduser(path)))
    text = str(whole.relative_to(Path.cwd()) if whole.is_relative_to(Path.cwd()) else whole)
    return f"./{text}" if text.startswith("-") else text


def is_installed(file: str) -> bool:
    """Whether it belongs to Python, to the harness or to a package in site-packages."""
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages(), str(PACKAGE)]
    return os.path.realpath(file).startswith(tuple(f"{os.path.realpath(folder)}/" for folder in folders))


def is_within(path: str, folders: Iterable[str]) -> bool:
    """By their text alone, which is many times faster than `Path.is_relative_to`."""
    return any(path == folder or path.startswith(folder.rstrip("/") + "/") for folder in folders)


def with_links(path: str) -> list[str]:
    """The links through which an absolute path leads, each in its real folder, and last the real path."""
    real, ahead, links = "/", path.split("/")[::-1], list[str]()
    while ahead and len(links) < _MOST_LINKS:
        step = os.path.normpath(os.path.join(real, ahead.pop()))
        if os.path.islink(step):
            links.append(step)
            ahead += os.path.join(real, os.readlink(step)).split("/")[::-1]
            step = "/"
        real = step
    return links if ahead else [*links, real]


def slug(text: str) -> str:
    """`NVIDIA H100 80GB` as `nvidia-h100-80gb`."""
    return re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")


def write_atomically(path: Path, text: str) -> None:
    """Leave either the old file or the whole new one, whatever kills the process."""
    draft = path.with_name(f".{secrets.token_hex(6)}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        if draft.exists():
            draft.unlink()
        raise HarnessError(
            f"Cannot write {path}: {error.strerror}. Free some space or choose another folder, then run again; "
            "finished results are kept."
        ) from error


def write_if_changed(path: Path, text: str) -> None:
    """`write_atomically`, unless the file holds that text already."""
    if not holds(path, text):
        write_atomically(path, text)


def holds(path: Path, text: str) -> bool:
    content = text.encode(errors="backslashreplace")
    try:
        return path.stat().st_size == len(content) and path.read_bytes() == content
    except OSError:
        return False


def file_state(path: str) -> tuple[int, int, int, int] | None:
    """Changes when the file is written or replaced, even by a tool that sets its time back. None if it is not there."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ctime_ns, status.st_mtime_ns, status.st_size, status.st_ino


def bytecode_dir() -> Path | None:
    """A place for .pyc files where torch was installed without them, which makes every start several times slower."""
    spec = util.find_spec("torch")
    if spec is None or spec.origin is None:
        return None
    installed = Path(spec.origin).parent / "__pycache__" / f"__init__.{sys.implementation.cache_tag}.pyc"
    return None if installed.exists() else cache_dir() / "bytecode"
