"""Tasks, their evaluations and their results, in SQLite. It decides which submissions share an evaluation.

A task is one submission, under its caller's id. An evaluation is one run of the judge, which all tasks with the same
key share, and which goes when the last of them does. A server's ledger is a file that outlives it. An
evaluator's is in memory.

A damaged file is set aside, and a new one gets the rows that can be read. A task whose result is lost has a
`harness_error` for it.
"""

import hashlib
import json
import logging
import os
import sqlite3
import time
import zlib
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import wraps
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

from harness.errors import UsageError
from harness.job import Job
from harness.plain import to_plain
from harness.record import Record, Verdict
from harness.record.formats import record_from
from harness.results.resume import ALWAYS_RETRIED, may_go_better
from harness.schedule import salvage
from harness.schedule.server.messages import is_placeholder
from harness.sources.dependencies import have_changed

P = ParamSpec("P")
T = TypeVar("T")

LOST = Record(
    problem="",
    solution="",
    verdict=Verdict.HARNESS_ERROR,
    reason="the server's file of tasks was damaged, and this one was lost. Post it again",
)
_SCHEMA = """
PRAGMA locking_mode = EXCLUSIVE;
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
BEGIN EXCLUSIVE;
CREATE TABLE IF NOT EXISTS evaluations (
    id INTEGER PRIMARY KEY AUTOINCREMENT, key TEXT NOT NULL, size_bytes INTEGER NOT NULL,
    finished_s REAL, reusable_on TEXT, submission BLOB, record BLOB
);
CREATE TABLE IF NOT EXISTS tasks (
    number INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, key TEXT NOT NULL,
    evaluation INTEGER, submitted_s REAL NOT NULL
);
CREATE INDEX IF NOT EXISTS evaluations_by_key ON evaluations (key);
CREATE INDEX IF NOT EXISTS unfinished ON evaluations (id) WHERE finished_s IS NULL;
CREATE INDEX IF NOT EXISTS tasks_by_evaluation ON tasks (evaluation);
COMMIT;
"""


@dataclass(frozen=True)
class Entry:
    """What is known of one task."""

    task_id: str
    key: str
    evaluation: int | None  # None once it is cancelled
    submitted_s: float
    finished_s: float | None
    packed_record: bytes | None

    @property
    def is_open(self) -> bool:
        return self.evaluation is not None and self.finished_s is None

    def as_lost(self) -> "Entry":
        return replace(self, evaluation=0, finished_s=time.time(), packed_record=pack(LOST)[0])

    @property
    def still_holds(self) -> bool:
        """Whether its result would be the same now: the machine had no share in it, and nothing it used has changed."""
        if (record := self.record()) is None or may_go_better(record):
            return False
        return not have_changed(one for one in record.dependencies or () if not is_placeholder(one.name))

    def record_json(self) -> bytes | None:
        return self.packed_record and zlib.decompress(self.packed_record)

    def record(self) -> Record | None:
        return record_from(json.loads(text)) if (text := self.record_json()) else None


def key_of(job: Job, *conditions: object) -> str:
    """Equal for jobs with the same names, texts and files under the same conditions."""
    files = sorted(job.problem.files.items()), sorted(job.solution.files.items())
    whole = repr((job, job.problem.spec, files, conditions))
    return hashlib.sha256(whole.encode()).hexdigest()


def pack(value: object) -> tuple[bytes, int]:
    """A dataclass as compressed JSON, and its size before that."""
    text = json.dumps(to_plain(value), separators=(",", ":")).encode()
    return zlib.compress(text, 1), len(text)


def unpack(packed: bytes) -> Any:
    return json.loads(zlib.decompress(packed))


def _whole(method: Callable[Concatenate["Ledger", P], T]) -> Callable[Concatenate["Ledger", P], T]:
    @wraps(method)
    def call(ledger: "Ledger", /, *arguments: P.args, **options: P.kwargs) -> T:
        return ledger.atomically(lambda: method(ledger, *arguments, **options))

    return call


class Ledger:
    """For one thread at a time. A change is on disk when its method returns. No other process can open the file."""

    def __init__(self, path: Path | None, kept: int, machine: str = "") -> None:
        """It remembers the latest `kept` tasks and every open one. A result is reused only on the same `machine`."""
        self._path, self._kept, self._machine = path, kept, machine
        self._is_in_a_change, self._newest = False, 0
        self._failure: sqlite3.Error | None = None
        self._tried_bytes = 0  # by the last change
        try:
            self._db = _connected(path)
            self.atomically(self._prepare)
        except sqlite3.Error as error:
            if path and "locked" in str(error):
                raise UsageError(f"Another server uses {path.parent}. Stop it, or give another --results.") from None
            raise UsageError(f"Cannot use {path}: {error}. Move it away, or give another --results.") from None

    def close(self) -> None:
        self._db.close()

    def atomically(self, work: Callable[[], T]) -> T:
        """All of its changes are made, or none if it raises. It is run again if it meets damage."""
        if self._is_in_a_change:
            return work()
        self._is_in_a_change = True
        try:
            try:
                with self._db:
                    return work()
            except (sqlite3.Error, UnicodeDecodeError) as error:
                if not salvage.is_damage(error):
                    raise
                self._rebuild(error)
            with self._db:
                return work()
        except sqlite3.Error as error:
            self._failure = error
            raise
        finally:
            self._is_in_a_change = False

    def failure(self) -> sqlite3.Error | None:
        """The last one, for as long as a change of that size still fails."""
        if self._failure:
            with suppress(sqlite3.Error):
                self.atomically(self._try_a_change)
                self._failure = None
        return self._failure

    @_whole
    def entry(self, task_id: str) -> Entry | None:
        row = self._db.execute(
            "SELECT t.id, t.key, evaluation, submitted_s, finished_s, record, e.key, submission IS NULL "
            "FROM tasks t LEFT JOIN evaluations e ON e.id = evaluation WHERE t.id = ?",
            (task_id,),
        ).fetchone()
        if row is None:
            return None
        entry, (its_key, has_ended) = Entry(*row[:-2]), row[-2:]
        is_sound = entry.evaluation is None or (its_key == entry.key and entry.is_open != has_ended)
        if is_sound and _is_a_time(entry.submitted_s) and self._has_a_readable_result(entry):
            return entry
        return Entry(task_id, "", 0, time.time(), None, None).as_lost()

    @_whole
    def unfinished(self) -> list[tuple[int, int]]:
        """Each one's id and size, oldest first."""
        return self._db.execute(
            "SELECT id, max(0, CAST(size_bytes AS INTEGER)) FROM evaluations WHERE finished_s IS NULL ORDER BY id"
        ).fetchall()

    @_whole
    def packed_submission(self, evaluation: int) -> Any:
        """Bytes, unless it is damaged."""
        row = self._db.execute("SELECT submission FROM evaluations WHERE id = ?", (evaluation,)).fetchone()
        return row and row[0]

    @_whole
    def shared(self, key: str, *, finished_too: bool) -> int | None:
        """The evaluation that a new task with this key can join: the open one, or else the newest finished one."""
        row = self._db.execute(
            "SELECT id, finished_s, record FROM evaluations WHERE key = ? "
            "AND ((finished_s IS NULL AND submission IS NOT NULL) OR (? AND reusable_on = ?)) "
            "ORDER BY finished_s IS NULL DESC, id DESC LIMIT 1",
            (key, finished_too, self._machine),
        ).fetchone()
        entry = row and Entry("", key, row[0], 0.0, *row[1:])
        is_usable = entry and self._has_a_readable_result(entry) and (entry.is_open or entry.still_holds)
        return row[0] if is_usable else None

    @_whole
    def has(self, evaluation: int) -> bool:
        return bool(self._db.execute("SELECT 1 FROM evaluations WHERE id = ?", (evaluation,)).fetchone())

    @_whole
    def add(self, task_id: str, key: str, packed_submission: bytes = b"", size_bytes: int = 0) -> int:
        """A task with a new evaluation, whose id is returned."""
        self._tried_bytes = len(packed_submission)
        query = "INSERT INTO evaluations (key, size_bytes, submission) VALUES (?, ?, ?)"
        self._newest = self._db.execute(query, (key, size_bytes, packed_submission)).lastrowid or 0
        self._bind(task_id, key, self._newest)
        return self._newest

    @_whole
    def join(self, task_id: str, key: str, evaluation: int | None) -> None:
        """Gives a task an evaluation that exists, or none. One that is left without a task goes."""
        self._bind(task_id, key, evaluation)

    @_whole
    def finish(self, evaluation: int, packed_record: bytes | None, verdict: Verdict | None) -> None:
        """Both are None if it ended with an exception. A result is not reused if another try may go better."""
        reusable_on = self._machine if verdict and verdict not in ALWAYS_RETRIED else None
        self._tried_bytes = len(packed_record or b"")
        self._db.execute(
            "UPDATE evaluations SET finished_s = ?, record = ?, reusable_on = ?, submission = NULL WHERE id = ?",
            (time.time(), packed_record, reusable_on, evaluation),
        )

    def _has_a_readable_result(self, entry: Entry) -> bool:
        """Or needs none. zlib's checksum shows any change to a record."""
        if entry.finished_s is None or (entry.packed_record is None and not self._path):
            return entry.packed_record is None
        with suppress(zlib.error, TypeError):
            return _is_a_time(entry.finished_s) and bool(entry.record_json())
        return False

    def _prepare(self) -> None:
        self._db.executescript(_SCHEMA)
        if (finding := self._db.execute("PRAGMA integrity_check(1)").fetchone()[0]) != "ok":
            raise sqlite3.DatabaseError(" ".join(finding.split()))
        self._newest = self._db.execute("SELECT max(id) FROM evaluations").fetchone()[0] or 0
        self._db.execute("SELECT id, key, evaluation, submitted_s, number FROM tasks LIMIT 1")  # the columns' names
        self._db.execute("SELECT key, size_bytes, finished_s, reusable_on, submission, record FROM evaluations LIMIT 1")

    def _try_a_change(self) -> None:
        query = "INSERT INTO evaluations (key, size_bytes, submission) VALUES ('', 0, randomblob(?))"
        made = self._db.execute(query, (self._tried_bytes,)).lastrowid
        self._db.execute("UPDATE evaluations SET finished_s = 0 WHERE id = ?", (made,))
        self._db.commit()
        self._db.execute("DELETE FROM evaluations WHERE key = ''")

    def _rebuild(self, error: Exception) -> None:
        """A file that was never a database may be the user's, and is left alone."""
        if self._path is None or (not self._newest and "not a database" in str(error)):
            raise error
        draft, aside = (
            self._path.with_name(f"{self._path.name}.{end}") for end in ("new", f"damaged-{time.time_ns()}")
        )
        try:
            draft.unlink(missing_ok=True)
            with closing(_connected(draft)) as new:
                new.executescript(_SCHEMA)
                for table in ("evaluations", "tasks"):
                    salvage.copy_rows(self._db, new, table)
                # No later evaluation may get the id of one that was lost.
                query = "SELECT max(CAST(evaluation AS INTEGER)) FROM tasks WHERE evaluation < 1 << 40"
                newest = max(self._newest, new.execute(query).fetchone()[0] or 0)
                new.execute("DELETE FROM sqlite_sequence WHERE name = 'evaluations'")
                new.execute("INSERT INTO sqlite_sequence VALUES ('evaluations', ?)", (newest,))
                new.commit()
            self._db.close()
            for end in ("", "-wal"):
                with suppress(FileNotFoundError):
                    os.rename(f"{self._path}{end}", f"{aside}{end}")
            draft.rename(self._path)
        except OSError as failure:
            raise sqlite3.OperationalError(str(failure)) from error
        self._db = _connected(self._path)
        self._db.executescript(_SCHEMA)
        logging.getLogger("harness").warning(
            f"{self._path} was damaged ({error}). What could be read is kept, and the old file is {aside.name}."
        )

    def _bind(self, task_id: str, key: str, evaluation: int | None) -> None:
        left = self._db.execute("SELECT evaluation FROM tasks WHERE id = ?", (task_id,)).fetchall()
        number = self._db.execute(
            "REPLACE INTO tasks (id, key, evaluation, submitted_s) VALUES (?, ?, ?, ?)",
            (task_id, key, evaluation, time.time()),
        ).lastrowid
        old = (
            "FROM tasks WHERE number <= ? AND NOT EXISTS "
            "(SELECT 1 FROM evaluations e WHERE e.id = evaluation AND finished_s IS NULL)"
        )
        newest_to_go = ((number or 0) - self._kept,)
        left += self._db.execute(f"SELECT evaluation {old}", newest_to_go).fetchall()
        self._db.execute(f"DELETE {old}", newest_to_go)
        self._db.executemany(
            "DELETE FROM evaluations WHERE id = ? "
            "AND NOT EXISTS (SELECT 1 FROM tasks WHERE evaluation = evaluations.id)",
            left,
        )


def _connected(path: Path | None) -> sqlite3.Connection:
    return sqlite3.connect(path or ":memory:", timeout=2, check_same_thread=False)


def _is_a_time(value: object) -> bool:
    return isinstance(value, float) and 0 <= value < 1e10
