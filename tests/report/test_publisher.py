import subprocess

import pytest

from harness.report.publisher import Publisher
from harness.results.store import Store

from made_records import record
from texts import wait_for


@pytest.fixture
def started(monkeypatch):
    """The publisher's processes."""
    processes, start = [], subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda *a, **k: processes.append(start(*a, **k)) or processes[-1])
    return processes


def test_requests_during_a_pause_are_served_as_one_at_the_end(tmp_path, started):
    store, table = Store(tmp_path), tmp_path / "results.csv"
    publisher = Publisher(store, least_pause_s=3600)
    store.add(record("first"))
    publisher.request()
    wait_for(lambda: started and started[0].returncode == 0)
    for name in ("second", "third"):
        store.add(record(name))
        publisher.request()
    assert "first" in table.read_text() and "second" not in table.read_text()
    publisher.close()
    assert "second" in table.read_text() and "third" in table.read_text() and len(started) == 2


def test_a_failure_is_reported_and_tried_again_at_the_end(tmp_path, started, capfd):
    store, table = Store(tmp_path), tmp_path / "results.csv"
    store.add(record("first"))
    table.mkdir()
    publisher = Publisher(store)
    publisher.request()
    wait_for(lambda: publisher._has_failed)
    table.rmdir()
    publisher.close()
    assert "were not updated" in capfd.readouterr().err and "first" in table.read_text()


def test_aborting_ends_the_process_and_drops_what_was_requested(tmp_path, started):
    publisher = Publisher(store := Store(tmp_path))
    with store.locked():  # which holds the process up
        publisher.request()
        wait_for(lambda: started)
        publisher.request()
        publisher.abort()
        publisher.close()
    assert [process.returncode for process in started] == [-9] and not (tmp_path / "results.csv").exists()
