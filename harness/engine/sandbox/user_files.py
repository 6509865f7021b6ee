"""What a confined process may read of the user's folders: all but hidden files and results.

Landlock grants a folder with all that is in it. So one that has something to hide, at any depth, is granted by its
other entries, one by one.
"""

import os
import re
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache

from harness.engine.sandbox import system_files
from harness.system.confinement.view import SHM, TMP
from harness.system.paths import file_state, is_within, with_links

SCRATCH_PREFIX = "kernel-harness-"
MOST_FOLDERS, MOST_PATHS = 20_000, 2_000  # of one root, nearest first; each path costs every worker some microseconds
_NEVER = ("/etc", "/proc", "/sys", "/run/secrets")
_AMONG_RESULTS = re.compile(r"records|sweeps?|results\.csv|leaderboard\..*|eval_\w+\.json|tasks\.sqlite3.*")
_RECORD = re.compile(r"\d{20}\..*json")
_SCRATCH = re.compile(rf"{SCRATCH_PREFIX}\w{{8}}")
_FEW_FOLDERS, _PAUSE_FACTOR = 200, 20  # a search of more is checked only after so many times its own length
_SETTLED_NS = 2 * 10**9  # a folder's time is coarse, and may not show a change that soon follows another


@dataclass(frozen=True)
class Shown:
    paths: tuple[str, ...] = ()
    listed: tuple[str, ...] = ()  # the folders of which only some entries are among `paths`

    def __add__(self, other: "Shown") -> "Shown":
        return Shown(self.paths + other.paths, self.listed + other.listed)


@dataclass(frozen=True)
class _Listing:
    files: tuple[str, ...]  # and links
    folders: tuple[str, ...]
    entries: int  # with the hidden ones; -1 if it cannot be read


@dataclass
class _Search:
    shown: Shown
    states: dict[str, object]  # of the folders that it has looked through, the root first
    trusted_until: float = 0.0  # so long, only the root's state is compared


_searches: dict[str, _Search] = {}


def granted(paths: Iterable[str]) -> Shown:
    """With all that is in them. Only the folders that a process has of its own are taken apart."""
    shown = Shown()
    for *links, real in map(with_links, paths):
        parts = tuple(system_files.without([real], [f"{TMP}/.", f"{SHM}/."]))
        others = (part for part in parts if part == real or not _SCRATCH.fullmatch(os.path.basename(part)))
        shown += Shown((*links, *others), (real,) * (parts != (real,)))
    return shown


def public(roots: Iterable[str]) -> Shown:
    """Without hidden files and results."""
    shown, seen = Shown(), set[str]()
    for *links, real in map(with_links, dict.fromkeys(roots)):
        shown += Shown(tuple(links))
        if real not in seen and is_the_users(real):
            seen.add(real)
            shown += _searched_lately(real) if os.path.isdir(real) else Shown((real,))
    return shown


@lru_cache(maxsize=4096)
def is_the_users(path: str) -> bool:
    """False for what is readable anyway, and for what only a grant makes readable."""
    is_a_device = is_within(path, ["/dev"]) and not is_within(path, [SHM])
    return path != "/" and not is_a_device and not is_within(path, (*_NEVER, *system_files.paths()))


def subfolders(folder: str) -> list[str]:
    """Those that are not hidden."""
    return _visible(folder, _settled_state(folder), is_root=True)[1]


def _searched_lately(root: str) -> Shown:
    started, search = time.monotonic(), _searches.get(root)
    if search and search.trusted_until > started and _settled_state(root) == search.states[root]:
        return search.shown
    if not search or any(_settled_state(folder) != state for folder, state in search.states.items()):
        search = _searches[root] = _search(root)
    if len(search.states) > _FEW_FOLDERS:
        search.trusted_until = started + _PAUSE_FACTOR * (time.monotonic() - started)
    return search.shown


def _settled_state(folder: str) -> object:
    """One that may still change unnoticed equals no other."""
    state = file_state(folder)
    return state if state and time.time_ns() - state[0] > _SETTLED_NS else object()


def _search(root: str) -> _Search:
    states = {}
    order, entries, split = [root], dict[str, list[str]](), set[str]()
    for folder in order:
        states[folder] = _settled_state(folder)
        files, folders, is_whole = _visible(folder, states[folder], is_root=folder == root)
        reached = folders[: max(0, MOST_FOLDERS - len(order))]
        order += reached
        entries[folder] = [*reached, *files]
        if not is_whole or reached != folders:
            while folder not in split and is_within(folder, [root]):
                split.add(folder)
                folder = os.path.dirname(folder)
    if not split:
        return _Search(Shown((root,)), states)
    listed = [folder for folder in order if folder in split]
    paths = [path for folder in listed for path in entries[folder] if path not in split]
    if len(paths) > MOST_PATHS:  # most such files are other solutions
        paths.sort(key=lambda path: path.endswith(".py") and os.path.dirname(path) != root)
    return _Search(Shown(tuple(paths[:MOST_PATHS]), (root,)), states)


def _visible(folder: str, state: object, *, is_root: bool) -> tuple[list[str], list[str], bool]:
    """Its files, its folders, and whether it has nothing else."""
    listing = (_remembered if isinstance(state, tuple) else _listing)(folder, state)
    hidden = {"results"} if is_root else set()
    if has_results := _holds_results(folder, listing):
        hidden |= {name for name in (*listing.files, *listing.folders) if not is_root or _AMONG_RESULTS.fullmatch(name)}
    files, folders = (
        [path for name in names if name not in hidden and (path := f"{folder}/{name}") not in _left_out()]
        for names in (listing.files, listing.folders)
    )
    is_whole = listing.entries == len(files) + len(folders)
    return files, folders, is_whole and not has_results and folder not in (TMP, SHM)


@cache
def _left_out() -> frozenset[str]:
    """The secrets, and what needs no search, such as a virtual environment in the working directory."""
    return frozenset((*system_files.secrets(), *system_files.paths()))


def _listing(folder: str, _state: object) -> _Listing:
    files, folders, count = [], [], -1
    with suppress(OSError), os.scandir(folder) as entries:
        count = 0
        for entry in entries:
            count += 1
            if entry.name.startswith(".") or _SCRATCH.fullmatch(entry.name):
                continue
            if entry.is_dir(follow_symlinks=False):
                folders.append(entry.name)
            elif entry.is_symlink() or entry.is_file():
                files.append(entry.name)
    files.sort(key=lambda name: (name.endswith(".py") and not name.startswith("_"), name))
    return _Listing(tuple(files), tuple(sorted(folders)), count)


_remembered = lru_cache(maxsize=4 * MOST_FOLDERS)(_listing)


def _holds_results(folder: str, listing: _Listing) -> bool:
    """A run makes `records` before it judges, and fills it with `<problem>/<solution>/<time>.<card>.json`."""
    if "records" not in listing.folders:
        return "tasks.sqlite3" in listing.files
    inner = _listing(path := f"{folder}/records", None)
    for _ in range(2):
        if inner.files or not inner.folders:
            return not inner.files
        inner = _listing(path := f"{path}/{inner.folders[0]}", None)
    return not inner.files or any(_RECORD.fullmatch(name) or name.endswith(".log") for name in inner.files)
