"""The rates behind the floor."""

from types import SimpleNamespace

import pytest
import torch

from harness.engine.device import roofline
from harness.system.cards import Card


@pytest.mark.parametrize(("since_s", "until_s"), [(0, 0), (0, 0.05), (0, 0.25), (0.05, 9)])
def test_a_passing_disturbance_does_not_set_the_bandwidth(monkeypatch, tmp_path, since_s, until_s):
    """The figure is kept for good, so a low one would put honest solutions under the floor."""
    slept_s = []
    monkeypatch.setenv("HARNESS_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(roofline, "sleep", slept_s.append)
    monkeypatch.setattr(roofline, "_best_us", lambda _: 142.0 if since_s <= sum(slept_s) < until_s else 128.0)
    monkeypatch.setattr(torch, "randn", lambda *shape, dtype, device: torch.empty(shape, dtype=dtype, device="meta"))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(L2_cache_size=1))
    assert roofline.rates_of.__wrapped__(Card("cuda", "stand-in", "9.0")).bytes_per_us == 2**29 / 128
