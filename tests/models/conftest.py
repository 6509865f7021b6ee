import pytest
import torch


@pytest.fixture(autouse=True)
def _seeded_in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # beside other tests, OpenMP's threads wait for each other in every small operator
    yield
    torch.set_num_threads(threads)
