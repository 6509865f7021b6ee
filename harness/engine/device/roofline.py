"""Measures a card's bandwidth and arithmetic rate, and gives the least time that a call can take."""

import contextlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from time import sleep

import torch

from harness.engine.device import driver
from harness.errors import HarnessError
from harness.plain import from_plain, to_plain
from harness.system.cards import Card
from harness.system.paths import cache_dir, slug, write_atomically

_PAUSES_S = (0.0, 0.1, 0.1, 0.1)  # before each burst of copies


@dataclass(frozen=True)
class Rates:
    bytes_per_us: float
    flops_per_us: float  # of 16-bit matrix products: the fastest unit with enough precision for an fp32 problem
    l2_bytes: int

    def floor_us(self, read_bytes: int, written_bytes: int, flops: float) -> float:
        """The least time for this work. One L2 of writes is left out, since it need not reach memory in the call."""
        moved_bytes = read_bytes + max(0, written_bytes - self.l2_bytes)
        return max(moved_bytes / self.bytes_per_us, flops / self.flops_per_us)


def cache_file(card: Card) -> Path:
    return cache_dir() / "rates" / f"{slug(card.name)}.json"


@cache
def rates_of(card: Card) -> Rates:
    """Measured once for each model of card. Call it with the card to yourself."""
    path = cache_file(card)
    with contextlib.suppress(OSError, ValueError):
        return from_plain(Rates, json.loads(path.read_text()))
    torch.cuda.empty_cache()  # or the workspace of cuBLAS lands in a cached block of any size, and keeps it for good
    side = 8192
    matrices = torch.randn(4, side, side, dtype=torch.float16, device="cuda")
    rates = Rates(
        matrices.nbytes / _undisturbed_us(lambda: matrices[2:].copy_(matrices[:2])),
        2 * side**3 / _best_us(lambda: torch.mm(matrices[0], matrices[1], out=matrices[2])),
        torch.cuda.get_device_properties(0).L2_cache_size,
    )
    with contextlib.suppress(HarnessError, OSError):  # a confined judge may not write there
        write_atomically(path, json.dumps(to_plain(rates)))
    return rates


def _undisturbed_us(work: Callable[[], object]) -> float:
    """The best of several bursts. Just after gigabytes were freed, an H200 copied a tenth more slowly."""
    times_us = []
    for pause_s in _PAUSES_S:
        sleep(pause_s)
        times_us.append(_best_us(work))
    return min(times_us)


def _best_us(work: Callable[[], object]) -> float:
    events = [driver.Event() for _ in range(8)]
    for event in events:
        work()
        event.record()
    driver.synchronize()
    return min(map(driver.Event.since_us, events[1:], events))
