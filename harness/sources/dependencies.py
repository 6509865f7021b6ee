"""The versions of the files, packages and variables that a result depends on."""

import hashlib
import os
import site
import time
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from functools import cache, lru_cache
from importlib import metadata
from itertools import islice
from pathlib import Path

from harness.job import Job, digest
from harness.record import Dependency
from harness.settings import Settings
from harness.system import variables
from harness.system.paths import file_state

UNKNOWN = "unknown"  # a version that nothing has, so that its result is never reused
TOOL_VARIABLES = "$"  # stands for all those that steer compilers and kernel languages; `$NAME` for one
_LARGEST_HASHED_BYTES = 64 << 20
_SETTLED_NS = 2 * 10**9  # a file's time is coarse, and may not show a change that soon follows another
_MOST_FILES = 2_000  # of a folder that is versioned as a whole


def have_changed(dependencies: Iterable[Dependency]) -> bool:
    installed = _installed()
    return any(one.version != _version(one, installed) for one in dependencies)


def file_version(path: str) -> str:
    """A digest of its content; of a very large file, its size and time; and `missing` if it cannot be read."""
    state = file_state(path) if "\0" not in path else None
    if state is None:
        return "missing"
    return (_remembered if time.time_ns() - state[0] > _SETTLED_NS else _file_version)(path, state)


def content_version(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def package_version(module: str) -> str:
    """Of the distributions that provide a top-level module. One that was only copied there counts by its files."""
    return _version(Dependency(module, "", is_package=True), _installed())


def with_versions(found: Iterable[Dependency], earlier: Iterable[Dependency] = ()) -> tuple[Dependency, ...]:
    """A judge or a worker leaves a package's version empty. One of `earlier` keeps the version that was imported."""
    versions = {one.name: one.version for one in earlier}
    return tuple(
        replace(one, version=one.version or versions.get(one.name) or package_version(one.name)) for one in found
    )


def of_variables(job: Job, settings: Settings, values: Mapping[str, str]) -> list[Dependency]:
    """Those that steer the tools, those that were granted, and any other that the code names and can read."""
    ours, theirs = (variables.named_in([one.text, *one.files.values()]) for one in (job.solution, job.problem))
    names = {name for name in ours | theirs if variables.reaches(name, settings)} | {*settings.allow_env}
    names |= theirs if settings.sandbox != "strict" else set()
    named = (f"${name}" for name in sorted(names) if not variables.steers_tools(name))
    return [Dependency(name, _variable_version(name, values), is_package=True) for name in (TOOL_VARIABLES, *named)]


def environment_version(settings: Settings) -> str:
    """Of all that a solution can use on this machine beyond the system, for a client that cannot look here."""
    modules = [path for folder in os.environ.get("PYTHONPATH", "").split(":") if folder for path in _files(folder)]
    files = [path for path in modules if path.endswith((".py", ".so", "METADATA"))]
    files += [path for granted in settings.allow_read for path in (granted, *_files(granted)) if os.path.isfile(path)]
    values = [_variable_version(f"${name}", os.environ) for name in ("", *settings.allow_env)]
    installed = [(path.name, file_state(str(path))) for folder in _sites() for path in sorted(Path(folder).glob("*"))]
    packages = [entry for entry in installed if entry[0].endswith(("-info", ".py", ".pth"))]
    return digest(repr(([(path, file_state(path)) for path in files], values, packages)))


def _version(one: Dependency, installed: object) -> str:
    if not one.is_package:
        return file_version(one.name)
    if one.name.startswith("$"):
        return _variable_version(one.name, os.environ)
    if version := _distribution_version(one.name, installed):
        return version
    files = [path for folder in _sites() for path in (f"{folder}/{one.name}.py", *_files(f"{folder}/{one.name}"))]
    versions = [file_version(path) for path in files if path.endswith((".py", ".so")) and os.path.isfile(path)]
    return digest(repr(versions)) if versions else ""


def _variable_version(name: str, values: Mapping[str, str]) -> str:
    """Never the value itself, which may be a secret."""
    names: Collection[str] = sorted(filter(variables.steers_tools, values)) if name == TOOL_VARIABLES else [name[1:]]
    return digest(repr([(one, values.get(one)) for one in names]))


def _file_version(path: str, state: tuple[int, int, int, int]) -> str:
    _, modified_ns, size_bytes, _ = state
    if size_bytes > _LARGEST_HASHED_BYTES:
        return f"{size_bytes} bytes at {modified_ns}"
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:  # it may be a pipe
            return content_version(file.read(size_bytes))
    except OSError:
        return "missing"


_remembered = lru_cache(maxsize=1 << 14)(_file_version)


def _files(folder: str) -> list[str]:
    def walk() -> Iterable[str]:
        for parent, folders, names in os.walk(folder):
            folders[:] = sorted(name for name in folders if name[0] != "." and name not in ("__pycache__", "records"))
            yield from (os.path.join(parent, name) for name in sorted(names))

    return list(islice(walk(), _MOST_FILES))


@cache
def _sites() -> list[str]:
    return [*site.getsitepackages(), site.getusersitepackages()]


def _installed() -> object:
    """Changes whenever a package is installed, upgraded or removed, as under a server that goes on running."""
    return tuple(map(file_state, _sites()))


@lru_cache(maxsize=1024)
def _distribution_version(module: str, installed: object) -> str:
    try:
        return metadata.version(module)
    except (metadata.PackageNotFoundError, ValueError):  # the distribution has another name, which takes long to find
        return " ".join(map(metadata.version, sorted(set(_distributions(installed).get(module, ())))))


@lru_cache(maxsize=1)
def _distributions(_installed: object) -> dict[str, list[str]]:
    return dict(metadata.packages_distributions())
