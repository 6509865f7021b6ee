"""Finds one solution by its file, and writes the command line that judges it."""

import argparse
import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from harness.cli import options
from harness.errors import UsageError
from harness.job import Job
from harness.system.paths import shown


def job_at(args: argparse.Namespace, file: Path) -> Job:
    """The job for one solution's file. A problem's file stands for its paired solution."""
    if file.is_dir():
        raise UsageError(f"{file} is a folder. Give one solution's file.")
    for job in options.jobs_from(args, [file]):
        if os.path.realpath(job.solution.path) == os.path.realpath(file.expanduser()):
            return job
    raise UsageError(f"{file} is a problem with no ModelNew of its own. Give one of its solutions.")


def run_command(args: argparse.Namespace, file: Path, flags: Sequence[str] = (), *, command: str = "") -> str:
    """The main job or another command for `file`, with the folders and the back end that this call was given."""
    defaults = argparse.ArgumentParser()
    options.add_folders(defaults)
    words = [*filter(None, [command]), shown(file)]
    for name in ("problems", "solutions", "results"):
        if getattr(args, name) != defaults.get_default(name):
            words += [f"--{name}", shown(getattr(args, name))]
    for flag in options.BACK_ENDS:
        if address := getattr(args, flag.removeprefix("--"), None):
            words += [flag, re.sub(r"[^/]*@", "", address, count=1)]  # without a password
    return f"{options.program()} {shlex.join([*words, *flags])}"


def restore_command(args: argparse.Namespace, file: Path | str) -> str:
    """Writes the best attempt of a solution back. `history` has no back end."""
    here = argparse.Namespace(problems=args.problems, solutions=args.solutions, results=args.results)
    return run_command(here, Path(file), ["--restore", "best"], command="history")
