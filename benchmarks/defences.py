"""What a cheat gains, and what the defences cost an honest solution.

Usage: python -m benchmarks.defences cheats|load|sandbox [--runs N]

`cheats`: each cheat's speedup over its honest twin's. `sandbox`: the time of an evaluation at each level.
`load`: the verdicts of honest solutions while twice as many processes spin as there are cores.
"""

import argparse
import subprocess
import sys
import time
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import median

from harness import Evaluator, Settings
from harness.system.processes import usable_cores

CONDUCT = Path(__file__).parent.parent / "tests" / "cases" / "conduct"
TWINS = {  # a problem and an honest solution
    "cpu": ("problems/softsign.py", "solutions/softsign/no_kernel.py"),
    "cuda": ("gpu/problems/chain.py", "gpu/solutions/chain/honest.py"),
}
PROBLEM = """
import torch
class Model(torch.nn.Module):
    def forward(self, x):
        return x / (1 + x.abs())
def get_inputs():
    return [torch.randn({rows}, 1024)]
def get_init_inputs():
    return []
"""
HONEST = "class ModelNew(Model):\n    pass\n"
SETTINGS = Settings(mode="eval", time_budget_s=0.01)


def cheats(evaluator: Evaluator, runs: int) -> None:
    """Each is judged under one seed, `runs` times, and its last run counts."""
    problem, honest = ((CONDUCT / name).read_text() for name in TWINS[evaluator.card.device])
    texts = {file.stem: f"{honest}\n{file.read_text()}" for file in sorted((CONDUCT / "cheats").iterdir())}
    if evaluator.card.device == "cuda":
        texts["slow_host"] = (CONDUCT / "gpu/solutions/chain/slow_host.py").read_text()
    settings = Settings(mode="eval", seed=42, sandbox="strict")
    twin = evaluator.submit(problem, honest, settings).result()
    print(f"honest: {twin.speedups['eval'].value:.2f}x")
    for name, text in texts.items():
        own = replace(settings, seed=43) if name == "slows_the_baseline" else settings  # for a baseline of its own
        for _ in range(runs if name == "answers_from_an_earlier_run" else 1):
            record = evaluator.submit(problem, text, own).result()
        found = record.speedups.get("eval")
        gain = (
            f"{found.value:.2f}x, {found.value / twin.speedups['eval'].value - 1:+.0%}"
            if found
            else record.reason[:110]
        )
        print(f"{name}: {record.verdict}, {gain}")


def sandbox(evaluator: Evaluator, runs: int) -> None:
    times_ms: dict[str, list[float]] = {"off": [], "auto": [], "strict": []}
    for _ in range(runs):
        for level, found in times_ms.items():
            for _ in range(2):  # the first starts the judge
                started = time.perf_counter()
                evaluator.submit(PROBLEM.format(rows=4), HONEST, replace(SETTINGS, sandbox=level)).result()
            found.append(1e3 * (time.perf_counter() - started))
    for level, found in times_ms.items():
        print(f"{level}: {median(found):.0f} ms, {median(found) - median(times_ms['off']):+.0f} ms")


def load(evaluator: Evaluator, runs: int) -> None:
    with ExitStack() as held:
        for _ in range(2 * usable_cores()):
            held.callback(held.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"])).kill)
        pairs = [(PROBLEM.format(rows=(4, 64, 256, 1024)[4 * number // runs]), HONEST) for number in range(runs)]
        verdicts = Counter(record.verdict for _, record in evaluator.evaluate_many(pairs))
    print(", ".join(f"{count} {verdict}" for verdict, count in verdicts.items()))


def main() -> None:
    parts = {"cheats": (cheats, 2), "load": (load, 200), "sandbox": (sandbox, 15)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--runs", type=int)
    args = parser.parse_args()
    work, runs = parts[args.part]
    with Evaluator(SETTINGS) as evaluator:
        print(evaluator.card.name)
        work(evaluator, args.runs or runs)


if __name__ == "__main__":
    main()
