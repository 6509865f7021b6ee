"""Calls a solution in a worker that compute-sanitizer or a profiler watches."""

import re
import shutil
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress

from harness import sizes
from harness.engine.judge.context.attempt import Attempt
from harness.engine.judge.context.rejection import Stopped
from harness.engine.judge.context.worker_client import WorkerClient
from harness.engine.memory_plan import NeedsWholeCard
from harness.engine.protocol.faults import Cause
from harness.engine.protocol.staging import Staging
from harness.engine.protocol.starting import Tool
from harness.engine.reference.models import call_for
from harness.errors import HarnessError
from harness.record import Verdict
from harness.trial import Shape, Trial

_SHARE = 0.07  # of the card's memory, for each watched worker
_FOUND = 86  # the exit status that compute-sanitizer is asked to use
_REPORT = re.compile(r"^=+ +(?!COMPUTE-SANITIZER|Host Frame|Saved host)(\S.*)$", re.MULTILINE)
_IN_A_KERNEL = re.compile(
    r"^=+ +(?:by thread \(\d|at .*0x|.*(?:Read|Write) (?:access|Thread \(.*\)) at )", re.MULTILINE
)


def profile(attempt: Attempt, tool: Tool) -> str:
    """The tool's output for one call in each mode at the nominal shape, with the card to itself."""
    _build(attempt)
    with attempt.context.lock.exclusive():
        status, output = _watch(attempt, {tool.command: [sizes.NOMINAL]}, tool.variables)[0]
    return f"{output}\nIt exited with status {status}." if status else output


def sanitize(attempt: Attempt) -> tuple[str, str]:
    """compute-sanitizer's first finding, with its source line, or nothing; and its output."""

    def command(check: str) -> tuple[str, ...]:
        return (
            *("compute-sanitizer", "--tool", check, "--error-exitcode", str(_FOUND), "--print-limit", "4"),
            *("--report-api-errors", "no", "--show-backtrace", "device", "--launch-timeout", "0"),
            *("--target-processes", "application-only", "--kernel-name-exclude", "kns=2at6native"),
        )

    _build(attempt)
    shapes = {command("memcheck"): [sizes.NOMINAL, sizes.DRAWN], command("racecheck"): [sizes.SMALL]}
    # torch's allocator would hide an overrun inside its own blocks.
    results = _watch(attempt, shapes, {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"})
    log = "\n".join(output for _, output in results)
    for _, output in results:
        if found := finding(output):
            return found, log
    if any(status or re.search(r"SUMMARY: [1-9]", output) for status, output in results):
        raise HarnessError(f"compute-sanitizer could not run the solution: {log[-600:]}")
    return "", log


def finding(output: str) -> str:
    """The first error that the sanitizer places in a kernel. Its own failures are errors too, but have no place."""
    for report in re.split(r"^=+ *$", output, flags=re.MULTILINE):
        if _IN_A_KERNEL.search(report):
            return " ".join(_REPORT.findall(report)[:3])
    return ""


def _build(attempt: Attempt) -> None:
    """Builds with line numbers, outside the tool, which would watch the compilers too."""
    with WorkerClient(attempt) as worker, suppress(Stopped):
        worker.load(lineinfo=True)


def _watch(
    attempt: Attempt, shapes: dict[tuple[str, ...], list[str]], variables: dict[str, str]
) -> list[tuple[int, str]]:
    """Each command's exit status and output, for calls at its kinds of shape. Starting is slow, so it overlaps."""
    for command in shapes:
        if shutil.which(command[0]) is None:
            raise HarnessError(f"{command[0]} is not on PATH. It comes with the CUDA toolkit.")
    with ExitStack() as held:
        staging = held.enter_context(closing(Staging.on_host()))  # so that the tool meets no memory of another process
        workers = [held.enter_context(WorkerClient(attempt, Tool(command, variables))) for command in shapes]
        return [_run(attempt, worker, staging, kinds) for worker, kinds in zip(workers, shapes.values(), strict=True)]


def _run(attempt: Attempt, worker: WorkerClient, staging: Staging, kinds: Sequence[str]) -> tuple[int, str]:
    failure = ""
    try:
        try:
            _make_calls(attempt, worker, staging, kinds)
        except Stopped as stop:
            if stop.fault.cause == Cause.OUT_OF_MEMORY and attempt.plan.can_take_more_of("cuda"):
                raise NeedsWholeCard from None
            if stop.verdict == Verdict.TIMEOUT:
                raise
            failure = str(stop)
        status = worker.finish().code
    except Stopped:
        limit_s = attempt.settings.timeout_s
        raise HarnessError(f"The tool ran past {limit_s:g} s. Raise --timeout. {worker.end()[-600:]}") from None
    return status or int(bool(failure)), f"{worker.end()}\n{failure}".strip()


def _make_calls(attempt: Attempt, worker: WorkerClient, staging: Staging, kinds: Sequence[str]) -> None:
    guard, seed, settings = attempt.guard, attempt.context.seed, attempt.settings
    inputs = attempt.context.inputs(guard)
    worker.load(lineinfo=True)
    worker.attach(staging, 1.0 if attempt.plan.whole_card else _SHARE)
    with guard.step("drawing inputs"):
        arguments = inputs.init_arguments(seed)
    worker.construct(arguments, seed, reference_modes=attempt.context.built_modes)
    for kind in kinds:
        for mode in settings.modes:
            trial = Trial("watched call", mode, Shape(kind, seed, settings.sizes), seed)
            with guard.step("drawing inputs"):
                drawn = inputs.draw(trial)
            worker.call(call_for(trial, drawn), drawn)
