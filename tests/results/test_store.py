"""Records on disk."""

import os

import pytest

from harness import HarnessError, Record, Verdict
from harness.results.store import Store


def test_a_full_disk_is_a_clear_error_and_keeps_the_old_record(tmp_path, monkeypatch):
    store, record = Store(tmp_path), Record(problem="p", solution="s", verdict=Verdict.CORRECT)
    store.add(record)
    with open("/dev/full", "wb", buffering=0) as full, pytest.raises(HarnessError, match="No space left"):
        monkeypatch.setattr(os, "fsync", lambda _: full.write(b"x"))
        store.add(Record(problem="p", solution="s", verdict=Verdict.INCORRECT))
    assert Store(tmp_path).read().records == (record,)
    assert len([path for path in tmp_path.rglob("*") if path.is_file()]) == 1


def test_a_damaged_or_newer_record_is_named_and_left_alone(tmp_path):
    store = Store(tmp_path)
    store.add(Record(problem="../p", solution="..", verdict=Verdict.CORRECT, card="c"))
    (path,) = tmp_path.glob("records/*/*/*.json")
    path.with_name("9.c.json").write_text('{"format": 99}')
    path.with_name("8.c.json").write_text("{")
    contents = Store(tmp_path).read()
    assert [record.problem for record in contents.records] == ["../p"]
    assert len(contents.unreadable) == 2 and "upgrade" in contents.unreadable[0]
