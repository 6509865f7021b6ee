"""Speed and memory as ratios in one run, and what the checks catch. Run each with `python -m benchmarks.NAME`."""
