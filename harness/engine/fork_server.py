"""Imports torch once, never starts CUDA, and forks every judge and worker.

A request brings a status socket. The server writes the child's id there, and later its exit status. When the other
end shuts, the child is ended with all its descendants; when standard input shuts, everything is. So nothing outlives
a run, however the run ends.
"""

import contextlib
import gc
import json
import os
import signal
import socket
import sys
import tempfile
import traceback
import warnings
from dataclasses import dataclass, field
from typing import NoReturn

import psutil

from harness.engine import sandbox as sandboxes
from harness.engine.judge import main as judge
from harness.engine.protocol.starting import StartJudge, StartWorker
from harness.engine.sandbox import Sandbox, own_caches
from harness.engine.sandbox.own_caches import OwnCaches
from harness.engine.sandbox.user_files import SCRATCH_PREFIX, Shown
from harness.engine.worker import main as worker
from harness.plain import from_plain
from harness.system import confinement, disk
from harness.system.channel import Channel, Decoder, Garbled, readable
from harness.system.cores import Cores, stay_on
from harness.system.paths import temporary_dir
from harness.system.processes import adopt_orphans, die_with_parent, kill_group

_DESCRIPTORS = 4  # with each request: status, messages, output and facts


@dataclass
class _Child:
    status: socket.socket
    sandbox: Sandbox = field(default_factory=Sandbox)
    shown: Shown = field(default_factory=Shown)
    caches: OwnCaches | None = None
    fault: OSError | None = None  # why it has no sandbox, which it reports itself

    def clear_away(self) -> None:
        if self.sandbox.scratch:
            disk.remove(os.path.dirname(self.sandbox.scratch))
        if self.caches:
            self.caches.release()


class _Server:
    def __init__(self, requests: socket.socket, variables: int, level: str, cores: Cores) -> None:
        """A strict server confines every child, whatever it is asked. `variables` is a file for the unconfined ones."""
        self._variables, self._level, self._cores = variables, level, cores
        self._askers: dict[socket.socket, StartJudge | None] = {requests: None}  # the scheduler, and each judge
        self._children: dict[int, _Child] = {}
        self._ending: set[int] = set()
        self._ended: dict[int, tuple[int, set[int]]] = {}  # each one's exit code, and the orphans that it may have left
        self._woken, self._wake = socket.socketpair()

    def serve(self) -> None:
        stay_on(self._cores.general)
        adopt_orphans()
        own_caches.sweep()
        gc.freeze()  # or each child's first collection walks, and so copies, all that torch imported
        gc.enable()
        self._wake.setblocking(False)
        signal.set_wakeup_fd(self._wake.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        ending: list[int] = []  # to exit at once would leave a scratch folder half removed
        signal.signal(signal.SIGTERM, lambda number, _: ending.append(number))
        try:
            while not ending and self._step():
                pass
        finally:
            while children := psutil.Process().children():
                for child in children:
                    kill_group(child.pid)
                with contextlib.suppress(ChildProcessError):
                    os.wait()
            for ours in self._children.values():
                ours.clear_away()

    def _step(self) -> bool:
        watched = {child.status.fileno(): pid for pid, child in self._children.items() if pid not in self._ending}
        askers = {asker.fileno(): asker for asker in self._askers}
        ready = readable([sys.stdin.fileno(), self._woken.fileno(), *askers, *watched], None)
        if sys.stdin.fileno() in ready:
            return False
        for pid in (pid for status, pid in watched.items() if status in ready):
            self._ending.add(pid)
            kill_group(pid)  # its other descendants become ours, and `_reap` ends them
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
            kill_group(orphan)
        self._ended |= {pid: (code, orphans) for pid, code in codes.items() if pid in self._children}
        self._ending |= self._ended.keys()
        for pid, (code, left) in list(self._ended.items()):
            if left.isdisjoint(orphans):
                del self._ended[pid]
                self._ending.remove(pid)
                child = self._children.pop(pid)
                with child.status, contextlib.suppress(OSError):
                    child.status.send(str(code).encode())
                child.clear_away()

    def _hear(self, asker: socket.socket) -> None:
        """A judge may only ask for workers, and only of its own problem. It is cut off if it sends anything else."""
        its_judge, descriptors, request = self._askers[asker], list[int](), None
        with contextlib.suppress(OSError, Garbled):
            data, descriptors, _, _ = socket.recv_fds(asker, 1 << 16, _DESCRIPTORS)
            (decoder := Decoder()).feed(data)
            request = decoder.pop((StartJudge, StartWorker) if its_judge is None else (StartWorker,))
        if isinstance(request, StartJudge | StartWorker) and len(descriptors) == _DESCRIPTORS:
            self._fork(request, its_judge, *descriptors)
        else:
            del self._askers[asker]
            asker.close()
        for descriptor in descriptors:
            os.close(descriptor)

    def _fork(self, request: StartJudge | StartWorker, asker: StartJudge | None, status: int, *inherited: int) -> None:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        child = _Child(socket.socket(fileno=os.dup(status)))
        try:
            self._make_sandbox(child, request, asker)
        except OSError as error:
            child.fault = error
        with warnings.catch_warnings():  # the only other threads are numpy's idle pool
            warnings.simplefilter("ignore")
            pid = os.fork()
        if pid == 0:
            os.close(status)
            ours.close()
            self._become(request, child, theirs, *inherited)
        theirs.close()
        if isinstance(request, StartJudge):
            self._askers[ours] = request
        else:
            ours.close()
        self._children[pid] = child
        with contextlib.suppress(OSError):
            child.status.send(str(pid).encode())

    def _make_sandbox(self, child: _Child, request: StartJudge | StartWorker, asker: StartJudge | None) -> None:
        """Under `strict` a judge runs code that is not trusted, so its workers get no more than it has."""
        of_worker = request if isinstance(request, StartWorker) else None
        if self._level != "strict" and (self._level == "off" or not of_worker or of_worker.sandbox == "off"):
            return
        granted = (asker if asker and self._level == "strict" else request).granted
        solution, fresh = (of_worker.solution, of_worker.fresh) if of_worker else (None, False)
        child.caches = OwnCaches((asker or request).problem, solution, fresh=fresh)
        os.makedirs(temporary_dir(), exist_ok=True)
        scratch = os.path.realpath(tempfile.mkdtemp(prefix=SCRATCH_PREFIX, dir=temporary_dir())) + "/own"
        child.sandbox = Sandbox(self._level, scratch, str(child.caches.folder), granted, confinement.covered())
        child.shown = sandboxes.shown_to(self._level, granted, of_worker.folders if of_worker else ())

    def _become(
        self,
        request: StartJudge | StartWorker,
        child: _Child,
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
            for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT):
                signal.signal(number, signal.SIG_DFL)
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            os.dup2(output, 1)
            os.dup2(output, 2)
            if child.fault:
                raise child.fault
            if child.sandbox.level == "off" and self._level == "auto":
                variables = json.loads(os.pread(self._variables, os.fstat(self._variables).st_size, 0))
                for name in {"HF_HUB_CACHE", "HF_HUB_OFFLINE"} - variables.keys():
                    os.environ.pop(name, None)
                os.environ.update(variables)
            self._close_own_files(child)
            os.environ["CUDA_VISIBLE_DEVICES"] = request.gpu if isinstance(request, StartWorker) else request.card.uuid
            os.environ.pop("PYTORCH_NVML_BASED_CUDA_CHECK", None)  # it would slow every `torch.cuda` call
            if isinstance(request, StartJudge):
                os.close(facts)
                channel = Channel(socket.socket(fileno=connection))
                judge.serve(channel, server, request.card, self._cores, child.sandbox, child.shown)
            else:
                server.close()
                ends = socket.socket(fileno=connection), socket.socket(fileno=facts)
                worker.start(*ends, request, child.sandbox, child.shown)
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    def _close_own_files(self, new: _Child) -> None:
        """In a child. An open folder would lead out of its view."""
        os.close(self._variables)
        for unwanted in (*self._askers, self._woken, self._wake):
            unwanted.close()
        for child in (new, *self._children.values()):
            child.status.close()
            if child.caches:
                os.close(child.caches.lock)


if __name__ == "__main__":
    requests, variables, level, cores, *named_paths = sys.argv[1:]
    if level != "off":
        sandboxes.prepare(named_paths)
    _Server(socket.socket(fileno=int(requests)), int(variables), level, from_plain(Cores, json.loads(cores))).serve()
    os._exit(0)  # tearing torch down takes longer than the rest of a short run's exit
