"""What a cluster's workers run. A worker is one process, so what it keeps between calls is this module's state."""

import os
import threading
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from harness.build import cache
from harness.engine.launch import ForkServers
from harness.engine.protocol.evaluating import Order
from harness.engine.sandbox import own_caches
from harness.job import Job
from harness.record import Record
from harness.schedule.local import Local
from harness.schedule.moving import moved, unpacked, with_inputs
from harness.schedule.prebuild import prebuild
from harness.schedule.provenance import versions
from harness.schedule.task import Task
from harness.settings import Settings
from harness.sources.dependencies import TOOL_VARIABLES
from harness.system.cards import Card, find_cards, gpus
from harness.system.processes import kill_tree

_IDLE_S = 60.0  # a builder's fork server outlives its last build by this, if Ray keeps the worker that long
_BUILDS_FOR = "HARNESS_BUILDS_FOR"

_local: Local | None = None
_idle_server: list[tuple[ForkServers, threading.Timer]] = []
_idle_lock = threading.Lock()


@dataclass(frozen=True)
class PortableTask:
    """The parts of a task that are sent to a node."""

    job: Job  # with the files beside its two sources
    settings: Settings
    seed: int
    order: Order

    @classmethod
    def of(cls, task: Task) -> "PortableTask":
        return cls(with_inputs(task.job), task.settings, task.seed, task.order)

    def unpack(self, held: ExitStack) -> Task:
        """The task with paths on this machine, which stay until `held` closes."""
        return Task(unpacked(self.job, held), self.settings, self.seed, self.order)


@dataclass(frozen=True)
class Builds:
    """Exports from the shared cache and from the solution's own. Each goes to the same cache on the judge's node."""

    shared: bytes
    own: bytes


NO_BUILDS = Builds(b"", b"")


def survey() -> list[tuple[Card, dict[str, str]]]:
    """This node's processor and then its GPUs, each with the versions that a record from it would name."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":  # how Ray may hide the GPUs from a task that asked for none
        del os.environ["CUDA_VISIBLE_DEVICES"]
    return [(card, versions(card)) for card in (*find_cards("cpu"), *gpus())]


def build(portable: PortableTask, card: Card, run: str) -> Builds:
    """The job's builds, for `judge` on any node."""
    _restore_thread_count()
    with _idle_lock:
        server, timer = _idle_server.pop() if _idle_server else (ForkServers(), None)
    if timer:
        timer.cancel()
    os.environ[_BUILDS_FOR] = run  # marks the fork server for `end_builders`
    try:
        with ExitStack() as held:
            task = portable.unpack(held)
            keys = [made.key for made in prebuild(server, task, card)]
            return Builds(cache.export_entries(keys), cache.export_entries(keys, held.enter_context(_own_cache(task))))
    finally:
        del os.environ[_BUILDS_FOR]
        timer = threading.Timer(_IDLE_S, _close_idle_server)
        timer.daemon = True
        with _idle_lock:
            _idle_server.append((server, timer))
        timer.start()


def end_builders(run: str) -> None:
    """Ends the fork servers that `build` left in this node's other workers, since no task can be sent to a worker."""
    for process in psutil.Process(os.getppid()).children(recursive=True):
        with suppress(psutil.Error):
            if process.environ().get(_BUILDS_FOR) == run:
                kill_tree(process.pid)


def start(device: str) -> tuple[Card, dict[str, str]]:
    """Makes this worker the judge of the card that Ray has assigned to it in CUDA_VISIBLE_DEVICES."""
    global _local
    _restore_thread_count()
    _local = Local(device)
    return _local.card, _local.versions


def judge(portable: PortableTask, builds: Builds) -> Record:
    """Evaluates one task on this worker's card. Whatever `builds` lacks is built here first."""
    assert _local is not None
    _restore_thread_count()  # older versions of Ray set it for every call
    with ExitStack() as held:
        task = portable.unpack(held)
        if builds != NO_BUILDS:
            cache.import_entries(builds.shared)
            cache.import_entries(builds.own, held.enter_context(_own_cache(task)))
        _local.submit(task)
        record = task.future.result()
        own = record.dependencies and tuple(one for one in record.dependencies if one.name != TOOL_VARIABLES)
        return moved(replace(record, dependencies=own), task.job, portable.job)  # the caller's variables are others


def has_failed() -> bool:
    """Whether this worker's card fails even a solution that is known to be right."""
    assert _local is not None
    return all(card.has_failed for card in _local.card_states())


def ping() -> None:
    """Does nothing. A reply shows that the node is alive."""


def stop() -> None:
    if _local is not None:
        _local.close()


def _own_cache(task: Task) -> AbstractContextManager[Path]:
    return own_caches.in_use(*own_caches.owner(task.job, task.settings.sandbox))


def _close_idle_server() -> None:
    with _idle_lock:
        if _idle_server and _idle_server[0][1] is threading.current_thread():
            _idle_server.pop()[0].close()


def _restore_thread_count() -> None:
    """Ray sets OMP_NUM_THREADS to a task's CPUs, which would slow the reference. Only the node's own setting counts."""
    os.environ.pop("OMP_NUM_THREADS", None)
    with suppress(psutil.Error, KeyError):
        os.environ["OMP_NUM_THREADS"] = psutil.Process(os.getppid()).environ()["OMP_NUM_THREADS"]
