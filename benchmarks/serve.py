"""A batch's rate through `serve` against the command line's, and a load run with a `kill -9` on the way.

Usage: python -m benchmarks.serve rate [PROBLEMS SOLUTIONS | --made N]
       python -m benchmarks.serve load [--clients 64] [--requests 2000] [--samples 200]
"""

import argparse
import http.client
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from harness.results.store import Store
from harness.sources.discover import find_jobs
from harness.system.cards import gpus
from harness.system.paths import SHIPPED

COMMAND = [sys.executable, str(SHIPPED / "run_eval.py")]
PROBLEMS = 4
PROBLEM = """\
import torch

class Model(torch.nn.Module):
    def forward(self, x):
        return x * {scale} + 1

def get_inputs():
    return [torch.randn({rows}, 1024)]

def get_init_inputs():
    return []
"""
IN_TORCH = """\
import ctypes, time, torch
SAMPLE = {sample}

class ModelNew(torch.nn.Module):
    def forward(self, x):
        {body}
"""
IN_TRITON = """\
import torch, triton, triton.language as tl

@triton.jit
def scale_{sample}(x, out, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, mask=at < count) * {scale} + 1, mask=at < count)

class ModelNew(torch.nn.Module):
    def forward(self, x):
        x = x.contiguous()
        out = torch.empty_like(x)
        scale_{sample}[(triton.cdiv(x.numel(), 1024),)](x, out, x.numel(), BLOCK=1024)
        return out
"""
RIGHT = "return x * {scale} + 1"
KINDS = [  # in each 40 samples
    *[("correct", RIGHT)] * 24,
    *[("incorrect", "return x * {scale}")] * 8,
    *[("runtime_error", "return x @ x[:3]")] * 3,
    *[("compile_error", "return x * * 2")] * 3,
    ("crashed", "ctypes.string_at(0)"),
    ("timeout", "time.sleep(600)"),
]


class Server:
    def __init__(self, results: Path, *flags: str) -> None:
        self._command, self.url = [*COMMAND, "serve", "--results", str(results), *flags], ":0"
        self.start()

    def start(self) -> None:
        """On the same port as before."""
        port = self.url.rpartition(":")[2]
        self.process = subprocess.Popen([*self._command, "--port", port], stdout=subprocess.PIPE, text=True)
        assert self.process.stdout
        if not (line := self.process.stdout.readline()):
            raise SystemExit("The server did not start.")
        self.url = line.split()[1]

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *_: object) -> None:
        self.process.send_signal(signal.SIGINT)
        self.process.wait()


def lay_out(folder: Path, count: int) -> tuple[Path, Path]:
    """Small solutions, in Triton where there is a GPU. They show the server's own cost more than large ones would."""
    (folder / "problems").mkdir(parents=True)
    for sample in range(count):
        scale = 2 + sample % PROBLEMS
        (folder / "problems" / f"times_{scale}.py").write_text(PROBLEM.format(scale=scale, rows=4096 if gpus() else 64))
        (own := folder / "solutions" / f"times_{scale}").mkdir(parents=True, exist_ok=True)
        text = IN_TRITON if gpus() else IN_TORCH
        (own / f"{sample}.py").write_text(text.format(sample=sample, scale=scale, body=RIGHT.format(scale=scale)))
    return folder / "problems", folder / "solutions"


def judge(folders: tuple[Path, Path], results: Path, *flags: str, server: str = "") -> tuple[float, dict[Any, str]]:
    """The seconds that the main job takes, and its verdicts."""
    named = ["--problems", str(folders[0]), "--solutions", str(folders[1]), "--results", str(results), "--seed", "1"]
    started = time.monotonic()
    done = subprocess.run(
        [*COMMAND, *named, *flags], env=os.environ | {"HARNESS_SERVER": server}, capture_output=True, text=True
    )
    spent_s = time.monotonic() - started
    if not (records := Store(results).read().records):
        raise SystemExit(done.stdout + done.stderr)
    return spent_s, {record.row: record.verdict for record in records}


def rate(args: argparse.Namespace, folder: Path) -> None:
    """Both sides start from one state of the cache, with no solution built, and torch not yet imported."""
    folders = lay_out(folder / "made", args.made) if args.made else (args.problems, args.solutions)
    flags = ["--sandbox", args.sandbox] if args.sandbox else []
    os.environ["HARNESS_CACHE_DIR"] = str(cache := folder / "cache")
    if any("cpp_extension" in job.solution.text for job in find_jobs(*folders)):
        subprocess.run([sys.executable, "-m", "harness.build.prepare"], check=True)
    judge(lay_out(folder / "first", 1), folder / "first" / "results")  # fills what a machine's first run fills
    shutil.copytree(cache, folder / "prepared", symlinks=True)
    direct_s, direct = judge(folders, folder / "direct", *flags)
    print(f"From the command line: {len(direct)} solutions in {direct_s:.1f} s", flush=True)
    shutil.rmtree(cache)
    (folder / "prepared").rename(cache)
    with Server(folder / "server", *flags) as server:
        served_s, served = judge(folders, folder / "served", *flags, server=server.url)
        print(f"Through serve:         {len(served)} solutions in {served_s:.1f} s")
        print(f"serve runs at {direct_s / served_s:.0%} of the command line's rate, on {card(server)}", flush=True)
    print(", ".join(f"{count} {verdict}" for verdict, count in Counter(served.values()).most_common()))
    for row in (row for row in direct if direct[row] != served.get(row)):
        print(f"{'/'.join(row)} is {direct[row]} from the command line, and {served.get(row)} through serve")


def card(server: Server) -> str:
    return f"{call(server.url + '/judge')['card']['name']} and {len(os.sched_getaffinity(0))} cores"


def call(url: str, body: object = None) -> Any:
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=1800) as reply:
        return json.loads(reply.read() or "null")


class Clients:
    """Each posts and polls as KernelGYM's does. A post that it cannot deliver is sent again."""

    def __init__(self, url: str) -> None:
        self._url = url
        self.broken: list[str] = []  # posts that were cut off, which KernelGYM's own client would not repeat
        self.answers: dict[str, Any] = {}

    def ask(self, body: dict[str, Any]) -> None:
        task_id = body["task_id"]
        while True:
            try:
                call(f"{self._url}/evaluate", body)
                break
            except (OSError, http.client.HTTPException) as error:
                if not isinstance(getattr(error, "reason", None), ConnectionRefusedError):
                    self.broken.append(task_id)
                time.sleep(1)
        while True:
            with suppress(OSError, http.client.HTTPException):
                if call(f"{self._url}/status/{task_id}")["status"] not in ("pending", "processing"):
                    self.answers[task_id] = call(f"{self._url}/results/{task_id}")
                    return
            time.sleep(1)


def requests(count: int, samples: int) -> list[tuple[dict[str, Any], str]]:
    """Each with its right verdict. New samples keep coming until the end, among repeats of the recent ones."""
    draw, made = random.Random(0), []
    kinds = draw.sample(KINDS, len(KINDS))
    for number, sample in enumerate(sorted((n % samples for n in range(count)), key=lambda s: s + 40 * draw.random())):
        (verdict, body), scale = kinds[sample % len(kinds)], 2 + sample * PROBLEMS // samples
        request = {
            "task_id": f"task_{number}",
            "reference_code": PROBLEM.format(scale=scale, rows=64),
            "kernel_code": IN_TORCH.format(sample=sample, body=body.format(scale=scale)),
            "timeout": 10,
        }
        made.append((request, verdict))
    return made


def load(args: argparse.Namespace, folder: Path) -> None:
    asked, started = requests(args.requests, args.samples), time.monotonic()
    resident: list[list[float]] = [[]]  # MiB at each twentieth of the answers, for each life of the server
    with Server(folder, "--time-budget", "0.01") as server, ThreadPoolExecutor(args.clients) as pool:
        clients = Clients(server.url)
        futures = [pool.submit(clients.ask, request) for request, _ in asked]
        for twentieth in range(1, 21):
            while sum(future.done() for future in futures) * 20 < twentieth * len(asked):
                time.sleep(0.05)
            resident[-1].append(psutil.Process(server.process.pid).memory_info().rss / 2**20)
            if twentieth == 8:
                server.process.kill()
                server.process.wait()
                server.start()
                resident.append([])
        spent_s = time.monotonic() - started
        changed = sum(call(f"{server.url}/results/{name}") != answer for name, answer in clients.answers.items())
        print(f"{args.clients} clients, {len(asked)} requests, {args.samples} samples, on {card(server)}")
    got = {name: answer["metadata"]["verdict"] for name, answer in clients.answers.items()}
    wrong = [(name, right) for request, right in asked if got.get(name := request["task_id"]) != right]
    print(f"{len(asked) - len(wrong)} right answers in {spent_s:.0f} s; {changed} differed when asked for again")
    print(f"{len(list(folder.glob('records/*/*/*.json')))} evaluations; the kill cut off {len(clients.broken)} posts")
    for life, sizes in zip(("before the kill", "after it"), resident, strict=True):
        print(f"The server's memory in MiB, {life}: {' '.join(f'{size:.1f}' for size in sizes)}")
    for name, right in wrong[:10]:
        print(f"{name} should be {right}: {clients.answers.get(name)}")
    raise SystemExit(bool(wrong or changed))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    (rating := commands.add_parser("rate")).set_defaults(measure=rate)
    rating.add_argument("problems", type=Path, nargs="?", default=SHIPPED / "problems")
    rating.add_argument("solutions", type=Path, nargs="?", default=SHIPPED / "solutions")
    rating.add_argument("--made", type=int, metavar="N", help="instead, N small solutions of its own making")
    rating.add_argument("--sandbox", help="for both sides; by default each has its own default")
    (loading := commands.add_parser("load")).set_defaults(measure=load)
    for name, default in (("clients", 64), ("requests", 2000), ("samples", 200)):
        loading.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    os.environ.pop("HARNESS_TOKEN", None)
    with tempfile.TemporaryDirectory() as folder:
        args.measure(args, Path(folder))


if __name__ == "__main__":
    main()
