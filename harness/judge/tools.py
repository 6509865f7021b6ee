"""Runs a solution by itself under one of NVIDIA's tools. This module does not import torch."""

import contextlib
import json
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from harness import limits, sizes
from harness.device.cards import Card
from harness.errors import HarnessError
from harness.job import Job
from harness.plain import to_plain
from harness.process.launch import environment
from harness.settings import Settings

_FOUND = 86  # the exit status that compute-sanitizer is asked to use
_REPORT = re.compile(r"^=+ +(?!COMPUTE-SANITIZER|Host Frame|Saved host)(\S.*)$", re.MULTILINE)


def run_under(
    tool: Sequence[str],
    job: Job,
    settings: Settings,
    card: Card,
    *,
    shapes: Sequence[str] = (sizes.NOMINAL,),
    variables: dict[str, str] | None = None,
) -> tuple[int, str]:
    """The tool's exit status and output."""
    variables = environment() | {"CUDA_VISIBLE_DEVICES": card.uuid} | (variables or {})
    program = shutil.which(tool[0], path=variables["PATH"])
    if program is None:
        raise HarnessError(f"{tool[0]} is not on PATH. It comes with the CUDA toolkit.")
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "output"), "w+b") as output:
        task = Path(folder, "task.json")
        task.write_text(json.dumps(to_plain({"job": job, "settings": settings, "card": card, "shapes": shapes})))
        command = [program, *tool[1:], sys.executable, "-P", "-m", "harness.worker.standalone", str(task)]
        process = psutil.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=variables)
        limit_s = settings.build_timeout_s + settings.timeout_s
        try:
            status = process.wait(limit_s)
        except psutil.TimeoutExpired:
            raise HarnessError(f"{tool[0]} ran past {limit_s:g} s. Raise --timeout.") from None
        finally:
            with contextlib.suppress(psutil.Error):
                for member in (*process.children(recursive=True), process):
                    member.kill()
        output.seek(0)
        return int(status or 0), output.read(16 * limits.KEPT_LOG_BYTES).decode(errors="replace")


def sanitize(job: Job, settings: Settings, card: Card) -> tuple[str, str]:
    """compute-sanitizer's first finding, with its source line, or nothing; and its output."""

    def check(tool: str, *shapes: str) -> tuple[int, str]:
        command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", str(_FOUND), "--print-limit", "4"]
        command += [
            "--report-api-errors",
            "no",
            "--show-backtrace",
            "device",
            "--kernel-name-exclude",
            "kns=2at6native",
        ]
        # torch's allocator would hide an overrun inside its own blocks
        return run_under(command, job, settings, card, shapes=shapes, variables={"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"})

    with ThreadPoolExecutor() as pool:
        runs = [
            pool.submit(check, "memcheck", sizes.NOMINAL, sizes.DRAWN),
            pool.submit(check, "racecheck", sizes.SMALL),
        ]
    results = [run.result() for run in runs]
    log = "\n".join(output for _, output in results)
    for status, output in results:
        if status == _FOUND or re.search(r"SUMMARY: [1-9]", output):
            return " ".join(_REPORT.findall(output)[:3]), log
    if any(status for status, _ in results):
        raise HarnessError(f"compute-sanitizer could not run the solution: {log[-600:]}")
    return "", log
