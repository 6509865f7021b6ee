"""Times solutions as a caller would: a plain loop in one process, with none of the harness's timing code.

Usage: python -m benchmarks.plain_loop PROBLEM SOLUTION [PROBLEM SOLUTION ...]

For each pair it prints a line of JSON: by mode, the microseconds for a call of eager and of the solution.
"""

import json
import runpy
import sys
import time
from pathlib import Path
from statistics import median
from typing import Any

import torch

from harness import sizes
from harness.build import intercept
from harness.sources import paired

INPUT_SETS, ROUNDS, ROUND_S = 16, 7, 0.02


def call_us(model: torch.nn.Module, inputs: list[Any], calls: int) -> float:
    torch.cuda.synchronize()
    started = time.perf_counter()
    for number in range(calls):
        model(*inputs[number % len(inputs)])
    torch.cuda.synchronize()
    return 1e6 * (time.perf_counter() - started) / calls


@torch.no_grad()
def times_us(problem_file: str, solution_file: str) -> dict[str, list[float]]:
    with sizes.steered(sizes.NOMINAL):
        problem = runpy.run_path(problem_file) if problem_file == solution_file else reference(problem_file)
        solution = problem if problem_file == solution_file else runpy.run_path(solution_file)
        models = [kind(*problem["get_init_inputs"]()).cuda() for kind in (problem["Model"], solution["ModelNew"])]
        with torch.device("cuda"):
            inputs = [problem["get_inputs"]() for _ in range(INPUT_SETS)]
    found = {}
    for mode in ("train", "eval"):
        for model in models:
            call_us(model.train(mode == "train"), inputs, INPUT_SETS)
        counts = [max(INPUT_SETS, round(1e6 * ROUND_S / call_us(model, inputs, INPUT_SETS))) for model in models]
        rounds = [[call_us(m, inputs, calls) for m, calls in zip(models, counts, strict=True)] for _ in range(ROUNDS)]
        found[mode] = list(map(median, zip(*rounds, strict=True)))
    return found


def reference(problem_file: str) -> dict[str, Any]:
    names: dict[str, Any] = {}
    exec(compile(paired.reference_half(Path(problem_file).read_text()), problem_file, "exec"), names)
    return names


if __name__ == "__main__":
    arch = ".".join(map(str, torch.cuda.get_device_capability()))
    intercept.install(  # for its cache
        source="",
        filename="",
        arch=arch,
        stock=False,
        lineinfo=False,
        timeout_s=900,
        on_start=lambda: None,
        on_end=lambda _: None,
    )
    for pair in zip(sys.argv[1::2], sys.argv[2::2], strict=True):
        print(json.dumps(times_us(*pair)), flush=True)
