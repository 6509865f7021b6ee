"""A worker's parent. It runs none of the solution's code, so it may fill the shared build cache for it.

It also holds the worker to its limits, and is the supervisor of its sandbox.
"""

import contextlib
import os
import re
import resource
import shutil
import signal
import socket
import sys
import threading
from pathlib import Path

from harness.build import extension, sharing, toolchain
from harness.build.commands import CompilerFailed
from harness.build.outcome import BuildTimeout, NeedsGpu, ToolMissing
from harness.engine.protocol.building import BuildRefused, BuildWanted, Built, CheckTools, Refusal
from harness.engine.protocol.starting import Done, Established, StartWorker
from harness.engine.sandbox import Sandbox, has_pid_namespace
from harness.errors import HarnessError, UsageError
from harness.system import confinement, disk, usage
from harness.system.channel import Channel, Garbled
from harness.system.processes import adopt_orphans, die_with_parent, end_as

_REQUEST_BYTES = 64 << 20
# A header of the user's that a macro names by its whole path. The worker may be allowed to read it.
_OUT_OF_REACH = re.compile(r"fatal error: /.*: (?:Permission denied|No such file)")
_MORE_TASKS = 16_384  # that its user may have, beyond all that the machine has now


def split_off(sandbox: Sandbox, facts: socket.socket, request: StartWorker) -> tuple[socket.socket, socket.socket]:
    """Forks. The child gets its sockets to the keeper and to the supervisor. The keeper ends as the child does."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if has_pid_namespace(sandbox.level):  # with the worker, so that an id means the same process to both
        confinement.enter_pid_namespace()
    (ours, theirs), (supervising, handover) = socket.socketpair(), socket.socketpair()
    to_the_judge = Channel(facts)
    if sandbox.caches and _has_files(sandbox.caches):
        to_the_judge.send(Established(had_caches=True))
    folders = filter(None, (os.path.dirname(sandbox.scratch), sandbox.caches))
    allowances = {folder: disk.allowance_bytes(folder) for folder in folders}
    if (pid := os.fork()) == 0:
        for unwanted in (ours, supervising, facts):
            unwanted.close()
        die_with_parent()
        adopt_orphans()  # so that they stay among those that it may signal
        _lower(resource.RLIMIT_NPROC, usage.machine_tasks() + _MORE_TASKS)
        if allowances and not request.tool:
            _lower(resource.RLIMIT_FSIZE, min(allowances.values()))
        return theirs, handover
    theirs.close()
    handover.close()
    watcher = usage.Watcher(pid, request.memory_bytes or sys.maxsize, allowances, facts)
    for work, *arguments in (
        (sandbox.supervisor(pid).serve, supervising),
        (_Keeper(sandbox, to_the_judge).serve, Channel(ours, _REQUEST_BYTES)),
        (_end_on_excess, watcher, to_the_judge),
    ):
        threading.Thread(target=work, args=arguments, daemon=True).start()
    end_as(os.waitpid(pid, 0)[1])


def _has_files(caches: str) -> bool:
    return any(path.parent.name != "builds" for path in Path(caches).glob("*/*"))  # that cache finds its own damage


def _lower(limit: int, most: int) -> None:
    """The kernel holds these between two looks of the watcher."""
    soft, _ = resource.getrlimit(limit)
    resource.setrlimit(limit, (most if soft == resource.RLIM_INFINITY else min(soft, most),) * 2)


def _end_on_excess(watcher: usage.Watcher, to_the_judge: Channel) -> None:
    excess = watcher.until_excess()
    with contextlib.suppress(OSError):
        to_the_judge.send(Established(over_limit=excess))
    os.killpg(0, signal.SIGKILL)


class _Keeper:
    def __init__(self, sandbox: Sandbox, to_the_judge: Channel) -> None:
        self._sandbox, self._judge = sandbox, to_the_judge
        self._held = contextlib.ExitStack()  # keeps the worker's libraries from eviction

    def serve(self, worker: Channel) -> None:
        with contextlib.closing(worker), contextlib.suppress(Garbled, OSError):
            while (request := worker.receive((BuildWanted, CheckTools))) is not None:
                worker.send(self._answer(request))  # type: ignore[arg-type]

    def _answer(self, request: BuildWanted | CheckTools) -> object:
        try:
            if isinstance(request, BuildWanted):
                return self._build(request)
            toolchain.require(cuda=request.cuda)
            return Done()
        except CompilerFailed as error:
            why = Refusal.NOT_SHAREABLE if _OUT_OF_REACH.search(str(error)) else Refusal.REJECTED
            return BuildRefused(why, str(error))
        except BuildTimeout as error:
            return BuildRefused(Refusal.TIMEOUT, error.summary, error.log)
        except NeedsGpu as error:
            return BuildRefused(Refusal.NEEDS_GPU, str(error))
        except (ToolMissing, HarnessError, UsageError, OSError) as error:
            self._judge.send(Established(machine_fault=str(error)))
            return BuildRefused(Refusal.NO_NVCC if getattr(error, "cuda", False) else Refusal.MACHINE, str(error))

    def _build(self, request: BuildWanted) -> Built | BuildRefused:
        if not sharing.is_shareable(request.recipe):
            return BuildRefused(Refusal.NOT_SHAREABLE, "")
        build, folder = extension.obtain(request.recipe, request.timeout_s, self._held, self._sandbox.for_compiler)
        if self._sandbox.level == "off":
            return Built(build, str(folder))
        copy = self._sandbox.libraries / build.key  # it may not read the cache, which holds other solutions
        copy.mkdir(parents=True, exist_ok=True)
        if not (library := copy / f"{build.name}.so").exists():
            shutil.copyfile(folder / library.name, library)
        return Built(build, str(copy))
