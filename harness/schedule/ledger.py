"""Tasks, their evaluations and their results, in SQLite. It decides which submissions share an evaluation.

A task is one submission, under its caller's id. An evaluation is one run of the judge, which all tasks with the same
key share, and which goes when the last of them does. A server's ledger is a file that outlives it. An
evaluator's is in memory.
"""

import hashlib
import json
import sqlite3
import time
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.errors import UsageError
from harness.job import Job
from harness.plain import to_plain
from harness.record import Record, Verdict
from harness.record.formats import record_from
from harness.results.resume import ALWAYS_RETRIED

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


class Ledger:
    """For one thread at a time. A change is on disk when its method returns. No other process can open the file."""

    def __init__(self, path: Path | None, kept: int, machine: str = "") -> None:
        """It remembers the latest `kept` tasks and every open one. A result is reused only on the same `machine`."""
        self._kept, self._machine = kept, machine
        try:
            self._db = sqlite3.connect(path or ":memory:", timeout=2, check_same_thread=False)
            self._db.executescript(_SCHEMA)
        except sqlite3.Error as error:
            if path and "locked" in str(error):
                raise UsageError(f"Another server uses {path.parent}. Stop it, or give another --results.") from None
            raise UsageError(f"Cannot use {path}: {error}. Move it away, or give another --results.") from None

    def close(self) -> None:
        self._db.close()

    def entry(self, task_id: str) -> Entry | None:
        row = self._db.execute(
            "SELECT t.id, t.key, evaluation, submitted_s, finished_s, record "
            "FROM tasks t LEFT JOIN evaluations e ON e.id = evaluation WHERE t.id = ?",
            (task_id,),
        ).fetchone()
        return row and Entry(*row)

    def unfinished(self) -> list[tuple[int, int]]:
        """Each one's id and size, oldest first."""
        return self._db.execute(
            "SELECT id, size_bytes FROM evaluations WHERE finished_s IS NULL ORDER BY id"
        ).fetchall()

    def packed_submission(self, evaluation: int) -> bytes:
        return bytes(self._db.execute("SELECT submission FROM evaluations WHERE id = ?", (evaluation,)).fetchone()[0])

    def shared(self, key: str, *, finished_too: bool) -> int | None:
        """The evaluation that a new task with this key can join: the open one, or else the newest finished one."""
        row = self._db.execute(
            "SELECT id FROM evaluations WHERE key = ? AND (finished_s IS NULL OR (? AND reusable_on = ?)) "
            "ORDER BY finished_s IS NULL DESC, id DESC LIMIT 1",
            (key, finished_too, self._machine),
        ).fetchone()
        return row[0] if row else None

    def has(self, evaluation: int) -> bool:
        return bool(self._db.execute("SELECT 1 FROM evaluations WHERE id = ?", (evaluation,)).fetchone())

    def add(self, task_id: str, key: str, packed_submission: bytes = b"", size_bytes: int = 0) -> int:
        """A task with a new evaluation, whose id is returned."""
        with self._db:
            query = "INSERT INTO evaluations (key, size_bytes, submission) VALUES (?, ?, ?)"
            evaluation = self._db.execute(query, (key, size_bytes, packed_submission)).lastrowid or 0
            self._bind(task_id, key, evaluation)
        return evaluation

    def join(self, task_id: str, key: str, evaluation: int | None) -> None:
        """Gives a task an evaluation that exists, or none. One that is left without a task goes."""
        with self._db:
            self._bind(task_id, key, evaluation)

    def finish(self, evaluation: int, packed_record: bytes | None, verdict: Verdict | None) -> None:
        """Both are None if it ended with an exception. A result is not reused if another try may go better."""
        reusable_on = self._machine if verdict and verdict not in ALWAYS_RETRIED else None
        with self._db:
            self._db.execute(
                "UPDATE evaluations SET finished_s = ?, record = ?, reusable_on = ?, submission = NULL WHERE id = ?",
                (time.time(), packed_record, reusable_on, evaluation),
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
