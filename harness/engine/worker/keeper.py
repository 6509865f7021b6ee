"""A worker's parent. It runs none of the solution's code, so it may fill the shared build cache for it.

It also keeps the solution away from the fork server: one that signals its parent ends only itself.
"""

import contextlib
import os
import resource
import shutil
import signal
import socket
import threading
from pathlib import Path

from harness.build import extension, sharing, toolchain
from harness.build.commands import CompilerFailed
from harness.build.outcome import BuildTimeout, NeedsGpu, ToolMissing
from harness.engine.protocol.building import BuildRefused, BuildWanted, Built, CheckTools, Refusal
from harness.engine.protocol.starting import Done, Established
from harness.engine.sandbox import Sandbox
from harness.errors import HarnessError, UsageError
from harness.system.channel import Channel, Garbled
from harness.system.processes import die_with_parent

_REQUEST_BYTES = 64 << 20


def split_off(sandbox: Sandbox, facts: socket.socket) -> socket.socket:
    """Forks, and returns the child's socket to the keeper. The keeper stays here, and ends as the child does."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ours, theirs = socket.socketpair()
    to_the_judge = Channel(facts)
    cached = Path(sandbox.caches).glob("*/*") if sandbox.caches else ()
    if any(path.parent.name != "builds" for path in cached):  # the build cache finds its own damage
        to_the_judge.send(Established(had_caches=True))
    if (pid := os.fork()) == 0:
        ours.close()
        facts.close()
        die_with_parent()
        return theirs
    theirs.close()
    keeper = _Keeper(sandbox, to_the_judge)
    threading.Thread(target=keeper.serve, args=[Channel(ours, _REQUEST_BYTES)], daemon=True).start()
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    if code < 0:
        with contextlib.suppress(OSError):  # SIGKILL has no handler to reset
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    os._exit(code)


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
            return BuildRefused(Refusal.REJECTED, str(error))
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
        if not self._sandbox.is_strict:
            return Built(build, str(folder))
        copy = self._sandbox.libraries / build.key  # it may not read the cache, which holds other solutions
        copy.mkdir(parents=True, exist_ok=True)
        if not (library := copy / f"{build.name}.so").exists():
            shutil.copyfile(folder / library.name, library)
        return Built(build, str(copy))
