"""With this folder on PYTHONPATH, `perf_counter_ns` moves only when a model calls `time.spend_us`.

The fork server imports it, so a judge and its workers share one clock.
"""

import mmap
import time

_now_ns = memoryview(mmap.mmap(-1, 8)).cast("q")


def _spend_us(time_us):
    _now_ns[0] += round(time_us * 1e3)


time.perf_counter_ns, time.spend_us = lambda: _now_ns[0], _spend_us
