"""Tells damage to an SQLite file from its other errors, and copies what can still be read."""

import sqlite3
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

_SIGNS_OF_DAMAGE = ("decode", "no such", "malformed", "has no column")
_LONGEST_SKIP = 1 << 40


def is_damage(error: BaseException) -> bool:
    """A full disk, a failed write or a lock is none."""
    if isinstance(error, sqlite3.OperationalError):
        return any(sign in str(error) for sign in _SIGNS_OF_DAMAGE)
    return type(error) in (sqlite3.DatabaseError, sqlite3.IntegrityError, sqlite3.DataError, UnicodeDecodeError)


def copy_rows(old: sqlite3.Connection, new: sqlite3.Connection, table: str) -> None:
    """The table's first column must be its rowid."""
    for row in _readable_rows(old, table):
        with suppress(sqlite3.IntegrityError):
            new.execute(f"INSERT INTO {table} VALUES ({', '.join('?' * len(row))})", row)


def _readable_rows(database: sqlite3.Connection, table: str) -> Iterator[tuple[Any, ...]]:
    """Past a damaged page it goes on, with ever longer skips."""
    last, skip = 0, 0
    while skip < _LONGEST_SKIP:
        try:
            query = f"SELECT * FROM {table} NOT INDEXED WHERE rowid > ? ORDER BY rowid LIMIT 1"
            if (row := database.execute(query, (last + skip,)).fetchone()) is None:
                return
        except (sqlite3.Error, UnicodeDecodeError, MemoryError):
            row = None
        if row and isinstance(row[0], int) and last + skip < row[0] < _LONGEST_SKIP:
            last, skip = row[0], 0
            yield row
        else:
            skip += 1 + skip // 8
