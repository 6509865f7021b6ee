"""Calls a solution in a worker that compute-sanitizer or a profiler watches."""

import re
import shutil
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import replace

from harness import sizes
from harness.engine.judge.context.reference import Reference
from harness.engine.judge.context.rejection import Stopped
from harness.engine.judge.context.worker_client import WorkerClient
from harness.engine.memory_plan import MemoryPlan, NeedsMoreMemory
from harness.engine.protocol.faults import Cause
from harness.engine.protocol.shared_buffer import SharedBuffer
from harness.engine.protocol.staging import Staging, staging_bytes
from harness.engine.protocol.starting import Tool
from harness.errors import HarnessError
from harness.record import Verdict
from harness.settings import Settings
from harness.system.lock import Lock

_SHARE = 0.07  # of the card's memory, for each watched worker
_FOUND = 86  # the exit status that compute-sanitizer is asked to use
_REPORT = re.compile(r"^=+ +(?!COMPUTE-SANITIZER|Host Frame|Saved host)(\S.*)$", re.MULTILINE)
_IN_A_KERNEL = re.compile(
    r"^=+ +(?:by thread \(\d|at .*0x|.*(?:Read|Write) (?:access|Thread \(.*\)) at )", re.MULTILINE
)


class Tools:
    def __init__(
        self,
        reference: Reference,
        new_worker: Callable[[Tool | None], WorkerClient],
        settings: Settings,
        plan: MemoryPlan,
        lock: Lock,
    ) -> None:
        self._reference, self._new_worker, self._settings = reference, new_worker, settings
        self._plan, self._lock = plan, lock

    def profile(self, tool: Tool) -> str:
        """The tool's output for one call in each mode at the nominal shape, with the card to itself."""
        self._build()
        with self._lock.exclusive():
            status, output = self._watch({tool.command: [sizes.NOMINAL]}, tool)[0]
        return f"{output}\nIt exited with status {status}." if status else output

    def sanitize(self) -> tuple[str, str]:
        """compute-sanitizer's first finding, with its source line, or nothing; and its output."""
        self._build()
        shapes = {_sanitizer("memcheck"): [sizes.NOMINAL, sizes.DRAWN], _sanitizer("racecheck"): [sizes.SMALL]}
        # torch's allocator would hide an overrun inside its own blocks.
        results = self._watch(shapes, Tool((), {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}))
        log = "\n".join(output for _, output in results)
        for _, output in results:
            if found := finding(output):
                return found, log
        if any(status or re.search(r"SUMMARY: [1-9]", output) for status, output in results):
            raise HarnessError(f"compute-sanitizer could not run the solution: {log[-600:]}")
        return "", log

    def _build(self) -> None:
        """Builds with line numbers, outside the tool, which would watch the compilers too."""
        with self._new_worker(None) as worker, suppress(Stopped):
            worker.load(lineinfo=True)

    def _watch(self, shapes: dict[tuple[str, ...], list[str]], tool: Tool) -> list[tuple[int, str]]:
        """Each command's exit status and output, for calls at its kinds of shape. Starting is slow, so it overlaps."""
        for command in shapes:
            if shutil.which(command[0]) is None:
                raise HarnessError(f"{command[0]} is not on PATH. It comes with the CUDA toolkit.")
        staging = Staging(SharedBuffer.on_host(staging_bytes()))  # so that the tool meets no memory of another process
        with ExitStack() as held:
            workers = [held.enter_context(self._new_worker(replace(tool, command=command))) for command in shapes]
            return [self._run(worker, staging, kinds) for worker, kinds in zip(workers, shapes.values(), strict=True)]

    def _run(self, worker: WorkerClient, staging: Staging, kinds: Sequence[str]) -> tuple[int, str]:
        failure = ""
        try:
            try:
                self._make_calls(worker, staging, kinds)
            except Stopped as stop:
                if stop.fault.cause == Cause.OUT_OF_MEMORY and not self._plan.whole_card:
                    raise NeedsMoreMemory from None
                if stop.verdict == Verdict.TIMEOUT:
                    raise
                failure = str(stop)
            status = worker.finish().code
        except Stopped:
            limit_s = self._settings.timeout_s
            raise HarnessError(f"The tool ran past {limit_s:g} s. Raise --timeout. {worker.end()[-600:]}") from None
        return status or int(bool(failure)), f"{worker.end()}\n{failure}".strip()

    def _make_calls(self, worker: WorkerClient, staging: Staging, kinds: Sequence[str]) -> None:
        models, trials = self._reference.models, self._reference.trials
        is_profiled = self._lock.is_exclusive
        with nullcontext() if is_profiled else self._lock.released():  # under a tool, importing torch takes long
            worker.load(lineinfo=True)
        with nullcontext() if is_profiled else self._lock.long_step():
            worker.attach(staging, 1.0 if self._plan.whole_card else _SHARE * self._plan.growth)
        worker.construct(models.arguments, models.seed, reference_modes=models.built_modes, autocast=models.autocast)
        for kind in kinds:
            for mode in trials.modes:
                trial = trials.one("watched call", mode, replace(trials.odd(1), kind=kind, given=self._settings.sizes))
                worker.call(trial, self._reference.draw(trial))


def _sanitizer(check: str) -> tuple[str, ...]:
    return (
        *("compute-sanitizer", "--tool", check, "--error-exitcode", str(_FOUND), "--print-limit", "4"),
        *("--report-api-errors", "no", "--show-backtrace", "device", "--launch-timeout", "0"),
        *("--target-processes", "application-only", "--kernel-name-exclude", "kns=2at6native"),
    )


def finding(output: str) -> str:
    """The first error that the sanitizer places in a kernel. Its own failures are errors too, but have no place."""
    for report in re.split(r"^=+ *$", output, flags=re.MULTILINE):
        if _IN_A_KERNEL.search(report):
            return " ".join(_REPORT.findall(report)[:3])
    return ""
