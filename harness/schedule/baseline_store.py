"""Keeps the baselines' times for all the judges of one evaluator, so that a problem's solutions share them."""

import threading
from collections import OrderedDict

from harness.engine.protocol.evaluating import Baseline

_MOST_KEPT = 2048


class BaselineStore:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._kept: OrderedDict[str, Baseline] = OrderedDict()
        self._claimed: set[str] = set()

    def find_or_claim(self, key: str) -> Baseline | None:
        """Waits while another judge takes it. After None, the caller must `settle` it."""
        with self._changed:
            self._changed.wait_for(lambda: key not in self._claimed)
            if key in self._kept:
                self._kept.move_to_end(key)
                return self._kept[key]
            self._claimed.add(key)
            return None

    def settle(self, key: str, baseline: Baseline | None) -> None:
        """Without a baseline, the next judge that wants it takes it."""
        with self._changed:
            self._claimed.discard(key)
            if baseline is not None:
                self._kept[key] = baseline
                while len(self._kept) > _MOST_KEPT:
                    self._kept.popitem(last=False)
            self._changed.notify_all()
