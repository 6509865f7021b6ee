import pytest

from harness.build.commands import Runner


@pytest.fixture
def commands(monkeypatch):
    """Every compiler command that is run."""
    seen, original = [], Runner.run
    monkeypatch.setattr(
        Runner, "run", lambda self, command, folder: seen.append(command) or original(self, command, folder)
    )
    return seen
