"""What a cluster's workers run. A worker is one process, so what it keeps between calls is this module's state."""

import os
import threading
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil

from harness.build import cache
from harness.catalog.companions import Companions
from harness.device.cards import Card, find_cards, gpus
from harness.job import Job, Source
from harness.plain import from_plain, to_plain
from harness.process.launch import ForkServer
from harness.results.record import Record
from harness.schedule.local import Local
from harness.schedule.stages import prebuild, versions
from harness.settings import Settings

_IDLE_S = 60.0  # a builder's fork server outlives its last build by this, if Ray keeps the worker that long
_BUILDS_FOR = "HARNESS_BUILDS_FOR"

_local: Local | None = None
_idle_server: list[tuple[ForkServer, threading.Timer]] = []
_idle_lock = threading.Lock()


@dataclass(frozen=True)
class Parcel:
    """A job with the files beside its two sources, by their paths from the source's folder."""

    job: Job
    problem_files: dict[str, bytes]
    solution_files: dict[str, bytes]

    @classmethod
    def of(cls, job: Job) -> "Parcel":
        problem, solution = (
            Companions(Path(source.path).parent).contents(source.text) if source.companions else {}
            for source in (job.problem, job.solution)
        )
        return cls(job, problem, solution)

    def unpack(self, held: ExitStack) -> Job:
        """The job with paths on this machine, which stay until `held` closes."""
        return Job(
            _unpack(self.job.problem, self.problem_files, held), _unpack(self.job.solution, self.solution_files, held)
        )


def survey() -> list[tuple[Card, dict[str, str]]]:
    """This node's processor and then its GPUs, each with the versions that a record from it would name."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":  # how Ray may hide the GPUs from a task that asked for none
        del os.environ["CUDA_VISIBLE_DEVICES"]
    return [(card, versions(card)) for card in (*find_cards("cpu"), *gpus())]


def build(parcel: Parcel, settings: Settings, card: Card, run: str) -> bytes:
    """The job's builds, for `judge` on any node."""
    _restore_thread_count()
    with _idle_lock:
        server, timer = _idle_server.pop() if _idle_server else (ForkServer(), None)
    if timer:
        timer.cancel()
    os.environ[_BUILDS_FOR] = run  # marks the fork server for `end_builders`
    try:
        with ExitStack() as held:
            return cache.export_entries([made.key for made in prebuild(server, parcel.unpack(held), settings, card)])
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
                process.terminate()


def start(settings: Settings, seed: int) -> tuple[Card, dict[str, str]]:
    """Makes this worker the judge of the card that Ray has left it in CUDA_VISIBLE_DEVICES."""
    global _local
    _restore_thread_count()
    _local = Local(settings, seed)
    return _local.card, _local.versions


def judge(parcel: Parcel, builds: bytes, audit_only: bool) -> Record:
    """Whatever `builds` lacks is built here, before a seat is taken."""
    assert _local is not None
    if builds:
        cache.import_entries(builds)
    with ExitStack() as held:
        here = parcel.unpack(held)
        record = to_plain(_local.submit(here, lambda _: None, audit_only).result())
    for ours, theirs in ((here.solution, parcel.job.solution), (here.problem, parcel.job.problem)):
        if ours.path:
            record = _replaced(record, os.path.dirname(ours.path), os.path.dirname(theirs.path))
    return from_plain(Record, record)


def ping() -> None:
    """That it returns is the answer."""


def stop() -> None:
    if _local is not None:
        _local.close()


def _unpack(source: Source, files: dict[str, bytes], held: ExitStack) -> Source:
    if not source.path:
        return source
    name = Path(source.path).name
    files = {name: source.text.encode(errors="backslashreplace")} | files

    def write(folder: Path) -> None:
        for relative, content in files.items():
            (folder / relative).parent.mkdir(parents=True, exist_ok=True)
            (folder / relative).write_bytes(content)

    key = cache.key_of("source", source.path, {path: content.decode("latin-1") for path, content in files.items()})
    return replace(source, path=str(cache.obtain(key, write, held) / name))


def _replaced(data: Any, old: str, new: str) -> Any:
    if isinstance(data, dict):
        return {key: _replaced(item, old, new) for key, item in data.items()}
    if isinstance(data, list):
        return [_replaced(item, old, new) for item in data]
    return data.replace(old, new) if isinstance(data, str) else data


def _close_idle_server() -> None:
    with _idle_lock:
        if _idle_server and _idle_server[0][1] is threading.current_thread():
            _idle_server.pop()[0].close()


def _restore_thread_count() -> None:
    """Ray sets OMP_NUM_THREADS to a task's CPUs, which would slow the reference. Only the node's own setting counts."""
    os.environ.pop("OMP_NUM_THREADS", None)
    with suppress(psutil.Error, KeyError):
        os.environ["OMP_NUM_THREADS"] = psutil.Process(os.getppid()).environ()["OMP_NUM_THREADS"]
