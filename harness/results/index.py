"""A cache of what is derived from each record, so that a run reads only the records that are new to it.

It is an SQLite file for each results folder, in the cache folder. Every use holds it against the records' names, sizes
and times, so it may be deleted or left behind at any moment. Each row has a checksum, since SQLite notices only
damage to its own structure.
"""

import os
import sqlite3
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from filelock import FileLock

from harness.job import digest
from harness.record import Record
from harness.results import excerpt
from harness.results.excerpt import Excerpt
from harness.results.keys import by_age
from harness.results.store import Contents, Store, read_folder
from harness.system.paths import cache_dir

T = TypeVar("T")

FEWEST_TO_INDEX = 32  # solutions; fewer are read at once, and leave no file behind
_FOLDERS_PER_COMMIT = 500  # so that an interrupted first run is not lost


@dataclass(frozen=True)
class Derivation:
    """Texts to keep for each record. A maker gets the record and all the current ones of its solution."""

    makers: Mapping[str, Callable[[Record, Sequence[Record]], str]]
    version: str  # of the code that makes them
    announce: Callable[[int], None]  # is told how many solutions are about to be read


class Index:
    """`contents` is what `Store.read` gives, with an `Excerpt` for each record."""

    def __init__(self, database: sqlite3.Connection, signatures: Mapping[str, str], derivation: Derivation) -> None:
        self._database, self._derivation = database, derivation
        self._unreadable: list[str] = []
        columns = "number INTEGER PRIMARY KEY, folder, signature, is_newest, count, text, sum"
        database.execute(f"CREATE TABLE IF NOT EXISTS excerpts ({columns})")
        for kind in derivation.makers:
            database.execute(f"CREATE TABLE IF NOT EXISTS part_{kind} (number INTEGER PRIMARY KEY, text, sum)")
        self.contents = self._update(signatures)

    def part(self, kind: str) -> Callable[[Excerpt], str]:
        """Gives the text of one kind for any record of `contents`."""
        query, execute = f"SELECT text, sum FROM part_{kind} WHERE number = ?", self._database.execute

        def of(record: Excerpt) -> str:
            if (found := execute(query, (record.number,)).fetchone()) is None or found[1] != _sum(
                kind, record.number, found[0]
            ):
                raise sqlite3.DatabaseError("the index is damaged")
            return str(found[0])

        return of

    def _update(self, signatures: Mapping[str, str]) -> Contents[Excerpt]:
        kept, gone, lacking = [], [], dict[str, int]()
        for number, *values, checksum in self._database.execute("SELECT * FROM excerpts"):
            if checksum != _sum(number, *values):
                raise sqlite3.DatabaseError("the index is damaged")
            name, signature, is_newest, count, text = values
            if signatures.get(folder := os.fsdecode(name)) == signature:
                kept.append((folder, is_newest, excerpt.decoded(text, folder, number)))
                lacking[folder] = lacking.get(folder, count) - 1
            else:
                gone.append((number,))
        if any(lacking.values()):
            raise sqlite3.DatabaseError("the index is incomplete")
        self._last_number = max([0, *(number for (number,) in gone), *(record.number for _, _, record in kept)])
        for table in ("excerpts", *(f"part_{kind}" for kind in self._derivation.makers)):
            self._database.executemany(f"DELETE FROM {table} WHERE number = ?", gone)
        missing = sorted(signatures.keys() - {folder for folder, _, _ in kept})
        self._derivation.announce(len(missing))
        for count, folder in enumerate(missing, 1):
            kept += self._add(folder, signatures[folder])
            if count % _FOLDERS_PER_COMMIT == 0:
                self._database.commit()
        self._database.commit()
        self._database.execute("BEGIN")  # or each reading of a part would lock the file anew
        kept.sort(key=lambda entry: entry[0])  # records of one moment keep their order, whenever each was indexed
        newest, others = ([record for _, is_newest, record in kept if is_newest == which] for which in (True, False))
        return Contents(by_age(newest), tuple(self._unreadable), by_age(others))

    def _add(self, folder: str, signature: str) -> list[tuple[str, bool, Excerpt]]:
        found, unreadable = read_folder(Path(folder))
        self._unreadable += unreadable
        records, added = [one.record for one in found], []
        for one in found:
            text = excerpt.encoded(one.record, one.file.name)
            number = self._last_number = self._last_number + 1
            # With an empty signature, it is tried again each time.
            values = (
                number,
                os.fsencode(folder),
                "" if unreadable else signature,
                int(one.is_newest),
                len(found),
                text,
            )
            self._database.execute("INSERT INTO excerpts VALUES (?, ?, ?, ?, ?, ?, ?)", (*values, _sum(*values)))
            for kind, make in self._derivation.makers.items():
                part = (number, make(one.record, records))
                self._database.execute(f"INSERT INTO part_{kind} VALUES (?, ?, ?)", (*part, _sum(kind, *part)))
            added.append((folder, one.is_newest, excerpt.decoded(text, folder, number)))
        return added


def with_index(store: Store, derivation: Derivation, work: Callable[[Index], T]) -> T:
    """Brings the store's index up to date, and gives it to `work`, which may be run again if the index is damaged."""
    signatures = Store(store.folder.resolve()).signatures()

    def run(file: Path | str) -> T:
        with closing(sqlite3.connect(file)) as database:
            return work(Index(database, signatures, derivation))

    if len(signatures) >= FEWEST_TO_INDEX:
        home = cache_dir() / "index" / digest(str(store.folder.resolve()))
        file = home / f"{derivation.version}.sqlite"
        with suppress(OSError, sqlite3.Error), _locked(home):  # a cache that cannot be written only costs time
            if file.exists():
                with suppress(sqlite3.DatabaseError, UnicodeDecodeError, MemoryError):
                    return run(file)
            _remove_stale_indexes(home, store.folder.resolve())
            return run(file)
    return run(":memory:")


def _sum(*values: object) -> int:
    """The last value is the long one."""
    *others, text = values
    return zlib.crc32(str(text).encode(errors="surrogatepass"), zlib.crc32(repr((others, type(text))).encode()))


def _locked(home: Path) -> FileLock:
    home.mkdir(parents=True, exist_ok=True)
    return FileLock(home / "lock")


def _remove_stale_indexes(home: Path, results: Path) -> None:
    """Removes this folder's earlier indexes, and those of results folders that are gone."""
    (home / "folder").write_bytes(os.fsencode(results))
    for note in home.parent.glob("*/folder"):
        if note.parent == home or not os.path.isdir(note.read_bytes()):
            for file in note.parent.glob("*.sqlite*"):
                file.unlink(missing_ok=True)
