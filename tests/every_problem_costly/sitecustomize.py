"""With this folder on PYTHONPATH, every problem counts as costly, so every check tries eager's result first."""

import sys

if "harness.engine.fork_server" in sys.orig_argv:
    from harness.engine import memory_plan

    assert memory_plan.HEAVY_BYTES
    memory_plan.HEAVY_BYTES = 0
