import os

import pytest

from harness.schedule import shared


@pytest.fixture(autouse=True)
def _one_evaluator(monkeypatch, evaluator):
    monkeypatch.setattr(shared, "_evaluators", {(os.getpid(), "", "auto"): evaluator})
