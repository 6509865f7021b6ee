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
from dataclasses import replace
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
_START_S = 20.0  # for importing torch under a tool
_REPORT = re.compile(r"^=+ +(?!COMPUTE-SANITIZER|Host Frame|Saved host)(\S.*)$", re.MULTILINE)


def run_under(tool: Sequence[str], job: Job, settings: Settings, card: Card) -> tuple[int, str]:
    """The tool's exit status and output, for one call in each mode at the nominal shape."""
    _build(job, settings, card)
    return _run(tool, job, settings, card, [sizes.NOMINAL], {})


def sanitize(job: Job, settings: Settings, card: Card) -> tuple[str, str]:
    """compute-sanitizer's first finding, with its source line, or nothing; and its output."""

    def check(tool: str, *shapes: str) -> tuple[int, str]:
        command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", str(_FOUND), "--print-limit", "4"]
        command += ["--report-api-errors", "no", "--show-backtrace", "device", "--launch-timeout", "0"]
        command += ["--target-processes", "application-only", "--kernel-name-exclude", "kns=2at6native"]
        # torch's allocator would hide an overrun inside its own blocks
        return _run(command, job, settings, card, shapes, {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"})

    _build(job, settings, card)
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


def _build(job: Job, settings: Settings, card: Card) -> None:
    """With line numbers, and outside the tool, which would watch the compilers too."""
    _run(["env"], job, replace(settings, timeout_s=settings.timeout_s + settings.build_timeout_s), card, [], {})


def _run(
    tool: Sequence[str], job: Job, settings: Settings, card: Card, shapes: Sequence[str], extra: dict[str, str]
) -> tuple[int, str]:
    variables = environment() | {"CUDA_VISIBLE_DEVICES": card.uuid} | extra
    program = shutil.which(tool[0], path=variables["PATH"])
    if program is None:
        raise HarnessError(f"{tool[0]} is not on PATH. It comes with the CUDA toolkit.")
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "output"), "w+b") as output:
        task = Path(folder, "task.json")
        task.write_text(json.dumps(to_plain({"job": job, "settings": settings, "card": card, "shapes": shapes})))
        command = [program, *tool[1:], sys.executable, "-P", "-m", "harness.worker.standalone", str(task)]
        process = psutil.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=variables)
        try:
            status = process.wait(settings.timeout_s + _START_S)
        except psutil.TimeoutExpired:
            status = None
        finally:
            with contextlib.suppress(psutil.Error):
                for member in (*process.children(recursive=True), process):
                    member.kill()
        output.seek(0)
        text = output.read(16 * limits.KEPT_LOG_BYTES).decode(errors="replace")
    if status is None:
        raise HarnessError(f"{tool[0]} ran past {settings.timeout_s:g} s. Raise --timeout. {text[-600:]}")
    return int(status), text
