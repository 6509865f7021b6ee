"""The two stages of a job on one machine: fill the build cache, then have a judge evaluate it."""

import contextlib
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cache

from harness import __version__
from harness.build import toolchain
from harness.build.outcome import Build
from harness.catalog.split import problem_hash
from harness.device.cards import Card, software_versions
from harness.device.lock import Lock
from harness.job import Job
from harness.paths import shown
from harness.plain import from_plain, to_plain
from harness.process.channel import Garbled, Message
from harness.process.child import Child, Gone, Overdue, OverLimit
from harness.process.launch import ForkServer
from harness.results.record import Failure, Record, Verdict
from harness.settings import Settings

_IMPORT_LIMIT_S = 20.0  # of a solution's own code before its builds; past it, they happen when it is judged


def may_build(job: Job) -> bool:
    """Only decides whether building ahead is worth a process. A solution that builds anyway does so when judged."""
    return "cpp_extension" in job.solution.text and not (job.solution.fault or job.problem.fault)


def prebuild(server: ForkServer, job: Job, settings: Settings, card: Card) -> list[Build]:
    """Decides nothing: whatever goes wrong here goes wrong again under the judge, from the cache."""
    builds: list[Build] = []
    worker = server.spawn("worker", "", settings.memory_bytes)
    # On the CPU the compilers and the timed calls want the same cores.
    quiet = Lock(card, "time").shared() if card.device == "cpu" else contextlib.nullcontext()
    with quiet, contextlib.ExitStack() as stack, contextlib.suppress(Gone, Overdue, OverLimit, Garbled, ValueError):
        stack.callback(worker.end)
        deadline = time.monotonic() + settings.build_watchdog_s
        worker.send({"request": "prebuild"} | to_plain({"job": job, "settings": settings, "card": card}))
        limit_s = min(settings.timeout_s, _IMPORT_LIMIT_S)
        message: Message = {"building": False}
        while "building" in message:
            message = worker.receive(min(math.inf if message["building"] else limit_s, deadline - time.monotonic()))
            builds += [from_plain(Build, message["build"])] if message.get("build") else []
    return builds


@dataclass(frozen=True)
class _Death:
    doing: str  # what the reference was doing, if that is when it happened
    stress: bool
    message: str


class Seat:
    """One judge at a time on a card. A judge serves one problem, and is kept while that problem's solutions come."""

    def __init__(self, server: ForkServer, settings: Settings, card: Card, seed: int) -> None:
        self._server, self._settings, self._card, self._seed = server, settings, card, seed
        self._judge: Child | None = None
        self.problem = ""
        self._skipped: list[str] = []
        self._broken: Record | None = None

    def judge(self, job: Job, on_stage: Callable[[str], None], audit_only: bool = False) -> Record:
        started = time.monotonic()
        if problem_key(job) != self.problem:
            self.vacate()
            self.problem, self._skipped, self._broken = problem_key(job), [], None
        if job.solution.fault:
            record = _row(job, Verdict.COMPILE_ERROR, job.solution.fault)
            record = replace(record, failures=(Failure("load", job.solution.fault),))
        else:
            record = self._broken or self._evaluate(job, on_stage, audit_only)
        return stamp(record, job, self._settings, self._card, self._seed, time.monotonic() - started)

    def vacate(self) -> None:
        if self._judge is not None:
            with Lock(self._card, "time").shared():  # a context's end disturbs a timing
                self.abandon()

    def abandon(self) -> None:
        if self._judge is not None:
            self._judge.end()
            self._judge = None

    def _evaluate(self, job: Job, on_stage: Callable[[str], None], audit_only: bool) -> Record:
        retried = False
        while True:
            outcome = self._ask(job, on_stage, audit_only)
            if isinstance(outcome, Record):
                if outcome.verdict != Verdict.HARNESS_ERROR or not self._server.has_died() or retried:
                    return outcome
                outcome = _Death("", False, outcome.reason)
            self.abandon()
            if outcome.stress and outcome.doing not in self._skipped:
                self._skipped.append(outcome.doing)
            elif outcome.doing:
                self._broken = _row(
                    job, Verdict.PROBLEM_ERROR, f"the reference failed ({outcome.doing}): {outcome.message}"
                )
                return self._broken
            elif retried:
                return _row(job, Verdict.HARNESS_ERROR, f"the judge {outcome.message}")
            else:
                retried = True

    def _ask(self, job: Job, on_stage: Callable[[str], None], audit_only: bool) -> Record | _Death:
        judge = self._judge = self._judge or self._server.spawn("judge", self._card.uuid)
        task = {"job": job, "settings": self._settings, "card": self._card, "seed": self._seed}
        busy: Message = {"reference": ""}
        try:
            judge.send(to_plain(task | {"skipped": self._skipped, "audit_only": audit_only}))
            while "record" not in (message := judge.receive(busy.get("limit_s", math.inf))):
                if "stage" in message:
                    on_stage(message["stage"])
                elif "reference" in message:
                    busy = message
                elif "lost" in message:
                    return _Death(busy["reference"], busy.get("stress", False), message["lost"])
                else:
                    self.vacate()
                    return replace(_row(job, Verdict.HARNESS_ERROR, message["error"]), log=message["log"])
        except Overdue:
            return _Death(busy["reference"], busy["stress"], f"it ran past {busy['limit_s']:g} s; raise --timeout")
        except Gone as error:
            from_outside = not str(error) or "signal 9 " in str(error)  # such as the out-of-memory killer
            return _Death(
                "" if from_outside else busy["reference"],
                not from_outside and busy.get("stress", False),
                f"process {str(error) or 'was ended'}",
            )
        return from_plain(Record, message["record"])


def problem_key(job: Job) -> str:
    return f"{job.problem.path}:{job.problem.fault}:{problem_hash(job.problem.text)}"


def stamp(record: Record, job: Job, settings: Settings, card: Card, seed: int, duration_s: float) -> Record:
    """Says what was judged, how, where and when."""
    return replace(
        record,
        problem=job.problem.name,
        solution=job.solution.name,
        device=card.device,
        card=card.name,
        versions=versions(card),
        settings=settings,
        seed=seed,
        problem_hash=problem_hash(job.problem.text),
        solution_hash=job.solution.digest,
        problem_path=shown(job.problem.path),
        solution_path=shown(job.solution.path),
        source=job.solution.text,
        created=datetime.now(UTC).isoformat(timespec="microseconds"),
        duration_s=round(duration_s, 3),
    )


@cache
def versions(card: Card) -> dict[str, str]:
    return {"harness": __version__} | software_versions(card) | toolchain.versions()


def _row(job: Job, verdict: Verdict, reason: str) -> Record:
    return Record(problem=job.problem.name, solution=job.solution.name, verdict=verdict, reason=reason)
