"""The rate at which a folder of solutions is judged, with nothing built before, and where the card's time went.

Usage, on a GPU: python -m benchmarks.throughput PROBLEMS SOLUTIONS [--seed N] [--results DIR]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from pathlib import Path
from statistics import fmean

import pynvml

from harness import Evaluator, Settings, Verdict
from harness.job import Job
from harness.results.store import Store
from harness.sources.discover import find_jobs
from harness.system.cards import Card
from harness.system.lock import Lock


class Stages:
    """Adds up the time that evaluations spend in each stage."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._current: dict[tuple[str, str], tuple[str, float]] = {}

    def enter(self, job: Job, stage: str) -> None:
        before, since = self._current.get(job.row, ("", 0.0))
        self._current[job.row] = stage, time.monotonic()
        if before not in ("", "built"):
            self.seconds[before] += time.monotonic() - since


def use_of(locks: dict[str, int]) -> str:
    """What the card is held for now. `locks` has the inodes of its lock for calls and of that for long steps."""
    rows = [line.split() for line in Path("/proc/locks").read_text().splitlines() if "->" not in line]
    held = {(name, row[3]) for row in rows for name, inode in locks.items() if row[5].endswith(f":{inode}")}
    uses = {
        ("calls", "WRITE"): "timing",
        ("long", "WRITE"): "checks, while a timing waits for them",
        ("long", "READ"): "starting CUDA contexts, with any checks",
        ("calls", "READ"): "checks",
    }
    return next((use for hold, use in uses.items() if hold in held), "nothing")


def sample_card(card: Card, percents: list[int], uses: Counter[str], stop: threading.Event) -> None:
    _, calls, _, long = Lock(card, "time").files()
    locks = {"calls": calls.stat().st_ino, "long": long.stat().st_ino}
    while not stop.wait(0.1):
        uses[use_of(locks)] += 1
        if card.uuid:
            percents.append(pynvml.nvmlDeviceGetUtilizationRates(pynvml.nvmlDeviceGetHandleByUUID(card.uuid)).gpu)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", type=Path)
    parser.add_argument("solutions", type=Path)
    parser.add_argument("--seed", type=int)
    parser.add_argument("--results", type=Path, help="keep the records there")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ.setdefault("HARNESS_CACHE_DIR", folder)
        subprocess.run([sys.executable, "-m", "harness.build.prepare"], check=True)
        stages, verdicts, percents, stop = Stages(), Counter[Verdict](), list[int](), threading.Event()
        uses, store, started = Counter[str](), Store(args.results or Path(folder, "results")), time.monotonic()
        with Evaluator(Settings(seed=args.seed)) as evaluator:
            threading.Thread(target=sample_card, args=(evaluator.card, percents, uses, stop), daemon=True).start()
            for job, record in evaluator.run(find_jobs(args.problems, args.solutions), stages.enter):
                stages.enter(job, "")
                store.add(record)
                verdicts[record.verdict] += 1
            total_s = time.monotonic() - started
            stop.set()
    print(f"{evaluator.card.name} and {len(os.sched_getaffinity(0))} cores")
    print(f"{verdicts.total()} solutions in {total_s:.1f} s: {verdicts.total() / total_s * 3600:.0f} an hour")
    print(", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common()))
    if percents:
        print(f"The card was busy for {fmean(percents):.0f}% of that.")
    print("Seconds for which the card was held for:")
    for use, samples in uses.most_common():
        print(f"{total_s * samples / uses.total():8.1f}  {use}")
    print("Seconds in each stage, summed over the evaluations:")
    for stage, seconds in sorted(stages.seconds.items(), key=lambda item: -item[1]):
        print(f"{seconds:8.1f}  {stage}")


if __name__ == "__main__":
    main()
