import pytest
import torch


@pytest.fixture(autouse=True)
def _seeded_in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
