"""Records on disk: `records/<problem>/<solution>/<time>.<card>.json`, written once and never changed.

An empty file `<run>.dropped` or `dropped` beside them says that their solution was deleted. They are then not read.
"""

import json
import os
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Generic
from urllib.parse import quote

from filelock import FileLock

from harness.errors import HarnessError, UsageError
from harness.job import digest
from harness.plain import to_plain
from harness.record import Record
from harness.record.formats import record_from, settings_in
from harness.results.excerpt import Excerpt, R, Result
from harness.results.keys import by_age, key_of, run_name
from harness.settings import Settings
from harness.system.paths import cache_dir, file_state, holds, shown, slug, write_atomically

_UNREADABLE = (OSError, ValueError, RecursionError, UsageError)
_DROPPED = "dropped"


@dataclass(frozen=True)
class Contents(Generic[R]):
    records: tuple[R, ...]  # the newest of each solution on each card, oldest first
    unreadable: tuple[str, ...]  # a message for each file that was passed over
    under_other_settings: tuple[R, ...] = ()  # earlier ones: the newest under each other choice of settings

    @property
    def current(self) -> tuple[R, ...]:
        """The newest of each solution on each card under each choice of settings, oldest first."""
        return by_age((*self.under_other_settings, *self.records))

    @property
    def to_score(self) -> tuple[R, ...]:
        """`current`, without the partial results of solutions that have a full one for that version of the problem."""
        current = self.current
        full = {(key_of(one), one.problem_hash) for one in current if not is_partial(one)}
        return tuple(one for one in current if not (is_partial(one) and (key_of(one), one.problem_hash) in full))


@dataclass(frozen=True)
class Found:
    file: Path
    record: Record
    is_newest: bool  # on its card; or else it is the newest under its settings


def is_partial(record: Result) -> bool:
    """Whether it lacks some of the checks, and so never stands for a full result."""
    return record.settings.check_only or record.settings.only_sizes


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def add(self, record: Record) -> None:
        folder = self._folder_of(record.problem, record.solution)
        if record.log:
            write_atomically(self.log_path(record), record.log)
        name = f"{time.time_ns():020d}.{slug(record.card)}.json"
        write_atomically(folder / name, json.dumps(to_plain(record), separators=(",", ":")) + "\n")
        self.restore(record.row, key_of(record).run)

    def drop(self, result: Result) -> None:
        """Takes its solution out of the reports, and keeps its records."""
        write_atomically(self._folder_of(*result.row) / _marker(key_of(result).run), "")

    def restore(self, row: tuple[str, str], run: str) -> None:
        """Undoes `drop`, if there was one."""
        if os.path.exists(marker := self._folder_of(*row) / _marker(run)):
            marker.unlink(missing_ok=True)

    def log_path(self, record: Record) -> Path:
        """A copy of the newest log as plain text. It exists where `record.log` is not empty."""
        return self._folder_of(record.problem, record.solution) / f"{slug(record.card)}.log"

    def log_file(self, record: Record) -> Path:
        """`log_path`, or a copy in the cache if a record of another run or other settings has since replaced that."""
        path = self.log_path(record)
        if path.exists() and not holds(path, record.log):
            write_atomically(path := cache_dir() / "logs" / f"{digest(record.log)}.log", record.log)
        return path

    def read(self, row: tuple[str, str] | None = None) -> Contents[Record]:
        """Every solution's records, whole; or those of one (problem, solution), which costs the same in any folder."""
        found, unreadable = list[Found](), list[str]()
        for folder in filter(os.path.isdir, [self._folder_of(*row)]) if row else sorted(self._solution_folders()):
            own, messages = read_folder(Path(folder))
            found += own
            unreadable += messages
        records, others = ([one.record for one in found if one.is_newest == which] for which in (True, False))
        return Contents(by_age(records), tuple(unreadable), by_age(others))

    def history(self, row: tuple[str, str], run: str) -> tuple[list[Record], list[str]]:
        """Every record of one solution, oldest first, even if it was dropped; and a message for each damaged file."""
        records, unreadable = [], []
        for file in sorted(self._folder_of(*row).glob("*.json")):
            try:
                records.append(_record_in(file, file_state(str(file))))
            except _UNREADABLE as error:
                unreadable.append(_passed_over(file, error))
        return [record for record in records if key_of(record).run == run], unreadable

    def stored_at(self, file: Path) -> tuple[tuple[str, str], str] | None:
        """The row and the run of the solution that was judged at this path, for a file that is gone."""
        for pattern in (f"*/*{_folder_name(file.stem)}/*.json", f"{_folder_name(file.stem)}/*/*.json"):  # or paired
            for stored in (self.folder / "records").glob(pattern):
                with suppress(*_UNREADABLE):
                    record = _record_in(stored, file_state(str(stored)))
                    if record.solution_path and os.path.realpath(record.solution_path) == os.path.realpath(file):
                        return record.row, key_of(record).run
        return None

    def signatures(self) -> dict[str, str]:
        """For each solution's folder, a text that changes whenever one of its records does."""
        return {folder: found for folder in self._solution_folders() if (found := _signature(folder))}

    def prepare(self) -> None:
        """Makes the folder one of results, which the sandbox hides from then on. `add` reports a failure to write."""
        with suppress(OSError):
            (self.folder / "records").mkdir(parents=True, exist_ok=True)

    def locked(self) -> FileLock:
        (self.folder / "records").mkdir(parents=True, exist_ok=True)
        return FileLock(self.folder / ".lock")

    def was_published(self) -> bool:
        """Whether the harness has ever written its reports in this folder."""
        return (self.folder / ".lock").exists() or (self.folder / "records").is_dir()

    def _solution_folders(self) -> Iterator[str]:
        return (folder for problem in _subfolders(str(self.folder / "records")) for folder in _subfolders(problem))

    def _folder_of(self, problem: str, solution: str) -> Path:
        return self.folder / "records" / _folder_name(problem) / _folder_name(solution)


def unpublished(results: Path) -> Store:
    """For what `explain` and `compare` judge. It is in the cache, so that they never change a published figure."""
    return Store(cache_dir() / "unpublished" / digest(os.path.realpath(results)))


def _folder_name(name: str) -> str:
    safe = quote(name, safe="", errors="backslashreplace").replace(".", "%2E")
    return safe if 0 < len(safe) <= 200 else f"{safe[:180]}-{digest(name)}"


def _marker(run: str) -> str:
    return f"{_folder_name(run)}.{_DROPPED}" if run else _DROPPED


def _subfolders(folder: str) -> list[str]:
    return [entry.path for entry in _entries(folder) if entry.is_dir()]


def _entries(folder: str | Path) -> list[os.DirEntry[str]]:
    """None where the folder is gone: a user may delete a row at any moment."""
    try:
        with os.scandir(folder) as entries:
            return list(entries)
    except (FileNotFoundError, NotADirectoryError):
        return []


def _signature(folder: str) -> str:
    files = (entry for entry in _entries(folder) if entry.name.endswith((".json", _DROPPED)))
    return "/".join(sorted(f"{file.name!a} {file_state(file.path)}" for file in files))


def read_folder(folder: Path) -> tuple[list[Found], list[str]]:
    """The current records in one solution's folder, which equally named samples of several runs share.

    The second list has a message for each newer file that was passed over.
    """
    found, unreadable = [], list[str]()
    seen: dict[str, dict[str, set[Settings]]] = defaultdict(dict)  # by card, and then by run
    names = {entry.name for entry in _entries(folder)}
    for name in sorted((name for name in names if name.endswith(".json")), reverse=True):
        runs = seen[name.partition(".")[2]]
        try:
            data = _data(folder / name)
            settings = settings_in(data).for_verdict()
            run = run_name(str(data.get("solution")), str(data.get("solution_path", "")))
            if _marker(run) in names or settings in runs.get(run, ()):
                continue
            record = record_from(data)
        except _UNREADABLE as error:
            unreadable += [_passed_over(folder / name, error)] * (not runs)
            continue
        found.append(Found(folder / name, record, is_newest=run not in runs))
        runs.setdefault(run, set()).add(settings)
    return found, unreadable


def whole(result: Result) -> Record:
    if not isinstance(result, Excerpt):
        return result
    try:
        return record_from(_data(Path(result.file)))
    except _UNREADABLE as error:
        raise HarnessError(f"Cannot read {result.file} any more: {error}. Run the command again.") from None


@lru_cache(maxsize=512)  # --watch reads a solution's history on each save
def _record_in(file: Path, state: object) -> Record:
    """`state` is its `file_state`."""
    return record_from(_data(file))


def _passed_over(file: Path, error: Exception) -> str:
    return f"Passed over {shown(file)}: {error}. It was left as it is."


def _data(file: Path) -> Any:
    return json.loads(file.read_bytes())
