"""Speed and memory, as ratios measured in one run. Run each with `python -m benchmarks.NAME`."""
