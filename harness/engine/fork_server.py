"""Imports torch once, never starts CUDA, and forks every judge and worker.

A request brings a status socket. The server writes the child's id there, and later its exit status. When the other
end shuts, the child is ended with all its descendants; when standard input shuts, everything is. So nothing outlives
a run, however the run ends.
"""

import contextlib
import gc
import os
import shutil
import signal
import socket
import sys
import tempfile
import traceback
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import psutil

from harness.engine import own_caches
from harness.engine.judge import main as judge
from harness.engine.protocol.starting import StartJudge, StartWorker
from harness.engine.sandbox import Sandbox, system_paths
from harness.engine.worker import main as worker
from harness.system.channel import Channel, Decoder, Garbled, readable
from harness.system.processes import adopt_orphans, die_with_parent, kill_tree

_DESCRIPTORS = 4  # with each request: status, messages, output and facts


@dataclass(frozen=True)
class _Child:
    status: socket.socket
    sandbox: Sandbox


class _Server:
    def __init__(self, requests: socket.socket, is_strict: bool) -> None:
        """A strict server confines every child, whatever it is asked."""
        self._is_strict = is_strict
        self._askers: dict[socket.socket, str | None] = {requests: None}  # the scheduler, and each judge by its problem
        self._children: dict[int, _Child] = {}
        self._ending: set[int] = set()
        self._ended: dict[int, tuple[int, set[int]]] = {}  # each one's exit code, and the orphans that it may have left
        self._woken, self._wake = socket.socketpair()

    def serve(self) -> None:
        adopt_orphans()
        if self._is_strict:
            system_paths()  # once, for all the children
        own_caches.sweep()
        gc.freeze()  # or each child's first collection walks, and so copies, all that torch imported
        gc.enable()
        self._wake.setblocking(False)
        signal.set_wakeup_fd(self._wake.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
        try:
            while self._step():
                pass
        finally:
            while children := psutil.Process().children():
                for child in children:
                    kill_tree(child.pid)
                with contextlib.suppress(ChildProcessError):
                    os.wait()
            for ours in self._children.values():
                _clear_away(ours.sandbox)

    def _step(self) -> bool:
        watched = {child.status.fileno(): pid for pid, child in self._children.items() if pid not in self._ending}
        askers = {asker.fileno(): asker for asker in self._askers}
        ready = readable([sys.stdin.fileno(), self._woken.fileno(), *askers, *watched], None)
        if sys.stdin.fileno() in ready:
            return False
        for pid in (pid for status, pid in watched.items() if status in ready):
            self._ending.add(pid)
            os.kill(pid, signal.SIGKILL)  # its descendants become ours, and `_reap` ends them
        if self._woken.fileno() in ready:
            self._woken.recv(4096)
            self._reap()
        for descriptor in ready & askers.keys():
            self._hear(askers[descriptor])
        return True

    def _reap(self) -> None:
        """Kills orphans, and reports a child's exit once they are gone: their CUDA contexts disturb timings."""
        codes = {}
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                codes[ended[0]] = os.waitstatus_to_exitcode(ended[1])
        orphans = {child.pid for child in psutil.Process().children()} - self._children.keys()
        for orphan in orphans:
            kill_tree(orphan)
        self._ended |= {pid: (code, orphans) for pid, code in codes.items() if pid in self._children}
        self._ending |= self._ended.keys()
        for pid, (code, left) in list(self._ended.items()):
            if left.isdisjoint(orphans):
                del self._ended[pid]
                self._ending.remove(pid)
                child = self._children.pop(pid)
                with child.status, contextlib.suppress(OSError):
                    child.status.send(str(code).encode())
                _clear_away(child.sandbox)

    def _hear(self, asker: socket.socket) -> None:
        """A judge may only ask for workers, and only of its own problem. It is cut off if it sends anything else."""
        problem, descriptors, request = self._askers[asker], list[int](), None
        with contextlib.suppress(OSError, Garbled):
            data, descriptors, _, _ = socket.recv_fds(asker, 1 << 16, _DESCRIPTORS)
            (decoder := Decoder()).feed(data)
            request = decoder.pop((StartJudge, StartWorker) if problem is None else (StartWorker,))
        if isinstance(request, StartJudge | StartWorker) and len(descriptors) == _DESCRIPTORS:
            self._fork(request, problem or request.problem, *descriptors)
        else:
            del self._askers[asker]
            asker.close()
        for descriptor in descriptors:
            os.close(descriptor)

    def _fork(self, request: StartJudge | StartWorker, problem: str, status: int, *inherited: int) -> None:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._askers[ours] = problem
        with self._sandbox(request, problem) as sandbox:
            with warnings.catch_warnings():  # the only other threads are numpy's idle pool
                warnings.simplefilter("ignore")
                pid = os.fork()
            if pid == 0:
                os.close(status)
                self._become(request, sandbox, theirs, *inherited)
        theirs.close()
        self._children[pid] = _Child(socket.socket(fileno=os.dup(status)), sandbox)
        with contextlib.suppress(OSError):
            self._children[pid].status.send(str(pid).encode())

    @contextlib.contextmanager
    def _sandbox(self, request: StartJudge | StartWorker, problem: str) -> Iterator[Sandbox]:
        solution = request.solution if isinstance(request, StartWorker) else None
        level = "strict" if self._is_strict else request.sandbox if isinstance(request, StartWorker) else "off"
        if level == "off":
            yield Sandbox()
            return
        with own_caches.in_use(problem, solution, fresh=isinstance(request, StartWorker) and request.fresh) as caches:
            yield Sandbox(level, os.path.realpath(tempfile.mkdtemp(prefix="kernel-harness-")) + "/own", str(caches))

    def _become(
        self,
        request: StartJudge | StartWorker,
        sandbox: Sandbox,
        server: socket.socket,
        connection: int,
        output: int,
        facts: int,
    ) -> NoReturn:
        try:
            die_with_parent()
            adopt_orphans()  # so that its daemons are not taken for orphans
            os.setpgid(0, 0)
            signal.set_wakeup_fd(-1)
            for number in (signal.SIGCHLD, signal.SIGTERM):
                signal.signal(number, signal.SIG_DFL)
            for unwanted in (*self._askers, self._woken, self._wake, *(c.status for c in self._children.values())):
                unwanted.close()
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            os.dup2(output, 1)
            os.dup2(output, 2)
            os.environ["CUDA_VISIBLE_DEVICES"] = request.gpu if isinstance(request, StartWorker) else request.card.uuid
            os.environ.pop("PYTORCH_NVML_BASED_CUDA_CHECK", None)  # it would slow every `torch.cuda` call
            if isinstance(request, StartJudge):
                os.close(facts)
                judge.serve(Channel(socket.socket(fileno=connection)), server, request.card, sandbox)
            else:
                server.close()
                worker.start(socket.socket(fileno=connection), socket.socket(fileno=facts), sandbox, request.tool)
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)


def _clear_away(sandbox: Sandbox) -> None:
    if sandbox.scratch:
        with contextlib.suppress(RecursionError):
            shutil.rmtree(Path(sandbox.scratch).parent, ignore_errors=True)


if __name__ == "__main__":
    _Server(socket.socket(fileno=int(sys.argv[1])), is_strict=sys.argv[2] == "strict").serve()
    os._exit(0)  # tearing torch down takes longer than the rest of a short run's exit
