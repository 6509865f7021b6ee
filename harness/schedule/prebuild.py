"""Fills the build cache ahead of an evaluation, in a worker that has no GPU."""

import contextlib
import math
import time
from dataclasses import replace

from harness.engine.launch import ForkServers, worker_request
from harness.engine.protocol.faults import Fault
from harness.engine.protocol.starting import BuildEnded, BuildStarted, Done, FilesUsed, Load, Proceed
from harness.record import Build
from harness.schedule.task import Task
from harness.system.cards import Card
from harness.system.channel import Garbled
from harness.system.child import Gone, Overdue, OverLimit
from harness.system.lock import Lock

_IMPORT_LIMIT_S = 20.0  # of a solution's own code before its builds; past it, they happen when it is judged


def prebuild(server: ForkServers, task: Task, card: Card) -> list[Build]:
    """The builds that succeeded. Whatever goes wrong here goes wrong again under the judge, which reports it."""
    builds, settings = list[Build](), task.settings
    with contextlib.ExitStack() as held, contextlib.suppress(Gone, Overdue, OverLimit, Garbled):
        if card.device == "cpu":  # the compilers and the timed calls want the same cores
            held.enter_context(Lock(card, "time").shared())
        worker = server.of(settings).spawn(worker_request(task.job, settings, ""))
        held.callback(worker.end)
        held.enter_context(task.running_in(worker))
        deadline = time.monotonic() + settings.build_watchdog_s
        worker.send(Load(task.job, replace(settings, seed=None), card, build_only=True))
        message: object = None
        while not isinstance(message, Done | Fault):
            limit_s = min(settings.timeout_s, _IMPORT_LIMIT_S)
            if isinstance(message, BuildStarted):
                limit_s = settings.build_timeout_s if message.by_jit else math.inf
            message = worker.receive(
                (BuildStarted, BuildEnded, Done, Fault, FilesUsed), min(limit_s, deadline - time.monotonic())
            )
            if isinstance(message, BuildEnded) and message.build:
                builds.append(message.build)
            if isinstance(message, BuildEnded) and message.waits:
                worker.send(Proceed())
    return builds
