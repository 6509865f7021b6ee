"""The daily loop beside 10,000 stored results of real size, against the same in an empty folder.

The results are a KernelBench run of several models. Each takes its samples, launches and source from one of the
published GPU records, and a third are failures with a compiler's log. The new solution is judged for real.

Usage: python -m benchmarks.store [--results 10000] [--repeats 5] [--keep DIR]
"""

import argparse
import itertools
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.turnaround import PROBLEM, ROOT, seconds
from harness.record import LOAD, Failure, Record, Speedup, Time, Verdict
from harness.results.store import Store
from harness.sources.reading import Reader

_PROBLEMS, _SAMPLES = 100, 10
_SOLUTION = "import torch\nclass ModelNew(torch.nn.Module):\n    def forward(self, x):\n        return x.relu()\n"
_ERROR = 'cuda.cu({0}): error: identifier "stride_{0}" is undefined\n      out[row * stride_{0} + column] = sum;\n\n'
_edits = itertools.count()


class Folder:
    """A benchmark, its runs and their results."""

    def __init__(self, path: Path) -> None:
        self.path, self.store = path, Store(path / "results")
        (path / "kb" / "level1").mkdir(parents=True)
        for number in range(1, _PROBLEMS + 1):
            (path / "kb" / "level1" / f"{number}_Op.py").write_text(PROBLEM.format(torch="x.relu()"))
        self.mine = self.edit(path / "runs" / "mine" / "level_1_problem_1_sample_0_kernel.py")
        self.command = [sys.executable, str(ROOT / "run_eval.py"), "--problems", "kb", "--solutions", "runs"]
        self.command += ["--time-budget", "0.01"]  # or the timing would hide what the folder costs
        self.run()

    def edit(self, file: Path) -> Path:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"{_SOLUTION}# {next(_edits)}\n")
        return file

    def run(self, *arguments: object) -> int:
        """Returns the peak memory of its largest process."""
        process = subprocess.Popen(
            [*self.command, *map(str, arguments)], cwd=self.path, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            raise SystemExit(f"{' '.join(self.command)} failed in {self.path}.")
        return usage.ru_maxrss << 10

    def one_file(self) -> float:
        return seconds(partial(self.run, self.edit(self.mine)))

    def whole_folder(self) -> float:
        self.edit(self.mine)
        return seconds(self.run)

    @contextmanager
    def watching(self, *targets: Path) -> Iterator[Callable[[], float]]:
        """Gives a function that saves the solution, and times the wait for its result."""
        heed_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
        with subprocess.Popen(
            [*self.command, *targets, "--watch"], cwd=self.path, text=True, preexec_fn=heed_ctrl_c,
            stdout=subprocess.DEVNULL, stderr=subprocess.PIPE,
        ) as process:  # fmt: skip

            def result() -> None:
                if not any(line.startswith("Watching") for line in process.stderr or ()):
                    raise SystemExit("--watch ended early.")

            def save() -> float:
                time.sleep(3)
                self.edit(self.mine)
                return seconds(result)

            try:
                result()
                save()  # it imports torch
                yield save
            finally:
                process.send_signal(signal.SIGINT)

    def fill(self, count: int) -> None:
        """Stores results that still stand for their files, as if this machine had judged them."""
        (judged,), draw, reader = self.store.read().records, random.Random(1), Reader()
        real = [record for folder in (ROOT / "results").glob("nvidia-*") for record in Store(folder).read().records]
        real = [record for record in real if record.verdict.accepted]
        for number in range(count):
            problem, rest = number % _PROBLEMS + 1, number // _PROBLEMS
            name = f"model_{rest // _SAMPLES}/level_1_problem_{problem}_sample_{rest % _SAMPLES}_kernel"
            like = draw.choice(real)
            (file := self.path / "runs" / f"{name}.py").parent.mkdir(exist_ok=True)
            file.write_text(f"{like.source}# {number}\n")
            source = reader.read(file)
            record = replace(
                judged, problem=f"{problem}_Op", problem_path=f"kb/level1/{problem}_Op.py", solution=name,
                solution_path=f"runs/{name}.py", solution_hash=source.digest, source=source.text,
            )  # fmt: skip
            self.store.add(_failed(record) if draw.random() < 1 / 3 else _timed(record, like, draw.uniform(0.1, 1)))


def _timed(record: Record, like: Record, factor: float) -> Record:
    speedups = {mode: Speedup(s.value * factor, s.low * factor, s.high * factor) for mode, s in like.speedups.items()}
    times = {mode: Time(t.value_us / factor, t.low_us / factor, t.high_us / factor) for mode, t in like.times.items()}
    parts = {name: getattr(like, name) for name in ("timings", "profiles", "builds")}
    return replace(record, speedups=speedups, times=times, **parts)


def _failed(record: Record) -> Record:
    reason = f'{Path(record.solution_path).name}:20: error: identifier "stride_20" is undefined'
    log = "".join(map(_ERROR.format, range(20, 60)))
    return replace(
        record, verdict=Verdict.COMPILE_ERROR, reason=reason, failures=(Failure(LOAD, reason),), log=log,
        speedups={}, wall_speedups={}, timings=(), profiles=(), cautions=(), own_kernel="", torch_operators=(),
    )  # fmt: skip


def _compare(title: str, empty: Callable[[], float], full: Callable[[], float], repeats: int) -> None:
    """In turns, so that a busy machine slows both alike."""
    empty_s, full_s = map(median, zip(*((empty(), full()) for _ in range(repeats)), strict=True))
    print(
        f"{title}: {full_s:.2f} s against {empty_s:.2f} s in an empty folder, ratio {full_s / empty_s:.2f}", flush=True
    )


def _measure(home: Path, count: int, repeats: int) -> None:
    empty, full = Folder(home / "empty"), Folder(home / "full")
    full.fill(count)
    stored_bytes = sum(file.stat().st_size for file in full.store.folder.glob("records/*/*/*.json"))
    print(f"{count:,} results of {stored_bytes / count / 1e3:.0f} kB each, on {empty.store.read().records[0].card}")
    first_s, peak_bytes = seconds(full.run), full.run()
    rerun_s = median(seconds(full.run) for _ in range(repeats))
    print(f"unchanged rerun: {rerun_s:.1f} s and {peak_bytes / 1e6:.0f} MB", end="")
    print(f" against {first_s:.1f} s without the index, ratio {rerun_s / first_s:.2f}", flush=True)
    _compare("one file", empty.one_file, full.one_file, repeats)
    _compare("the whole folder, with one file changed", empty.whole_folder, full.whole_folder, repeats)
    for title, is_one in (("a save, watching one file", True), ("a save, watching the whole folder", False)):
        with ExitStack() as stack:
            saves = [stack.enter_context(folder.watching(*[folder.mine] * is_one)) for folder in (empty, full)]
            _compare(title, saves[0], saves[1], repeats)
    page_bytes = (full.store.folder / "leaderboard.html").stat().st_size
    print(f"the page: {page_bytes / 1e6:.1f} MB, {page_bytes / stored_bytes:.2f} of the records")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--results", type=int, default=10_000)
    parser.add_argument("--repeats", type=int, default=5, help="each figure is the median of this many")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="work in this new folder, and leave it")
    args = parser.parse_args()
    home = args.keep.absolute() if args.keep else Path(tempfile.mkdtemp())
    os.environ.setdefault("HARNESS_CACHE_DIR", str(home / "cache"))
    try:
        _measure(home, args.results, args.repeats)
    finally:
        if not args.keep:
            shutil.rmtree(home)


if __name__ == "__main__":
    main()
