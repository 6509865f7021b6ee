"""Holds the harness's timing against what is known to be true, on the GPU.

Usage: python -m benchmarks.timing callers [--results results]
       python -m benchmarks.timing itself [--runs 20] [--builds]
       python -m benchmarks.timing live

`callers`: each shipped solution's wall speedup at the nominal shape, as `run_eval.py` has stored it, against a plain
loop in one process. `itself`: references against themselves, so the true speedup is 1.
With `--builds`, compilers run on all cores meanwhile. `live`: the time of a built solution with a running evaluator.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from statistics import median

from harness import Evaluator, Record, Settings
from harness.results.store import Store
from harness.sources.discover import find_jobs
from harness.system.processes import usable_cores

ROOT = Path(__file__).parent.parent
HEADLINE = (ROOT / "problems" / "bn_relu_dilated_conv1d.py").read_text()
SHORT = """
import torch
class Model(torch.nn.Module):
    def forward(self, x):
        return x.relu()
def get_inputs():
    return [torch.randn(2_200_000)]
def get_init_inputs():
    return []
"""
SAME = "class ModelNew(Model):\n    pass\n"
SHARING = 10  # so many runs share a baseline, as the solutions of a problem do
BUILDING = (
    "while echo '#include <regex>\nstd::regex r{\"a\"};' | nice -n 10 g++ -O2 -x c++ -c -o /dev/null -; do :; done"
)


def callers(results: Path) -> None:
    stored = {record.row: record for record in Store(results).read().records if record.device == "cuda"}
    jobs = [job for job in find_jobs(ROOT / "problems", ROOT / "solutions") if job.row in stored]
    files = [path for job in jobs for path in (job.problem.path, job.solution.path)]
    plain = subprocess.run([sys.executable, "-m", "benchmarks.plain_loop", *files], stdout=subprocess.PIPE, check=True)
    print("eager / solution us by the harness; by a plain loop; ratio of the speedups; GPU over wall speedup")
    for job, line in zip(jobs, plain.stdout.splitlines(), strict=True):
        for mode, (eager_us, own_us) in json.loads(line).items():
            record = stored[job.row]
            timing = next(timing for timing in record.timings if timing.mode == mode)
            print(
                f"{'/'.join(job.row)}, {mode}: {timing.eager_wall_us:.1f} / {timing.wall_us:.1f}; "
                f"{eager_us:.1f} / {own_us:.1f}; {timing.eager_wall_us / timing.wall_us / (eager_us / own_us):.3f}; "
                f"{record.gpu_speedups[mode].value / record.wall_speedups[mode].value:.2f}"
            )


def against_itself(evaluator: Evaluator, problem: str, settings: Settings, runs: int) -> list[Record]:
    futures = [evaluator.submit(problem, SAME, replace(settings, seed=run // SHARING)) for run in range(runs)]
    records = [future.result() for future in futures]
    if failed := [record for record in records if record.verdict != "correct"]:
        raise SystemExit(f"{failed[0].verdict}: {failed[0].reason}")
    return records


def report(name: str, records: Sequence[Record]) -> None:
    for clock, found in {
        "wall": [record.wall_speedups["eval"] for record in records],
        "GPU": [record.gpu_speedups["eval"] for record in records],
    }.items():
        print(
            f"{name}, {clock}: speedups {min(s.value for s in found):.4f} to {max(s.value for s in found):.4f}, "
            f"{sum(s.low <= 1 <= s.high for s in found)} of {len(found)} intervals contain 1, "
            f"median half-width {median(s.high / s.value - 1 for s in found):.2%}"
        )


@contextmanager
def builds_on_all_cores() -> Iterator[None]:
    """At the priority that the harness gives its own."""
    with ExitStack() as held:
        for _ in range(usable_cores()):
            compiler = held.enter_context(subprocess.Popen(BUILDING, shell=True, start_new_session=True))
            held.callback(os.killpg, compiler.pid, signal.SIGKILL)
        yield


def itself(runs: int, with_builds: bool) -> list[Record]:
    settings = Settings(device="cuda", mode="eval")
    with Evaluator(settings) as evaluator, builds_on_all_cores() if with_builds else ExitStack():
        print(evaluator.card.name)
        report("headline", headline := against_itself(evaluator, HEADLINE, settings, runs))
        report("5 us kernel", short := against_itself(evaluator, SHORT, settings, runs))
    return headline + short


def live() -> None:
    jobs = {job.row: job for job in find_jobs(ROOT / "problems", ROOT / "solutions")}
    with Evaluator(Settings(device="cuda")) as evaluator:
        for name in ("with its builds and eager's timing", *["again"] * 3):
            started = time.monotonic()
            ((_, record),) = evaluator.run([jobs["bn_relu_dilated_conv1d", "hopper_wgmma"]])
            print(f"{name}: {record.verdict} in {time.monotonic() - started:.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=("callers", "itself", "live"))
    parser.add_argument("--results", type=Path, default=Path("results"))
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--builds", action="store_true")
    args = parser.parse_args()
    if args.part == "callers":
        callers(args.results)
    elif args.part == "live":
        live()
    else:
        itself(args.runs, args.builds)


if __name__ == "__main__":
    main()
