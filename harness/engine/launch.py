"""Starts the fork server, in the environment that judges and workers need, and says what to ask it for."""

import contextlib
import json
import os
import signal
import site
import socket
import subprocess
import sys
import threading

from harness.build import toolchain
from harness.engine.protocol.starting import StartJudge, StartWorker, Tool
from harness.engine.sandbox import own_caches
from harness.errors import HarnessError
from harness.job import Job
from harness.plain import to_plain
from harness.settings import Settings
from harness.system import memory, variables
from harness.system.cards import Card
from harness.system.child import Child, Gone
from harness.system.cores import ANYWHERE, Cores
from harness.system.paths import PACKAGE, bytecode_dir, cache_dir
from harness.system.pauses import Pauses
from harness.system.processes import kill_tree, module_command, usable_cores

FORK_SERVER = "harness.engine.fork_server"
_EXIT_S = 30.0


def judge_request(job: Job, settings: Settings, card: Card) -> StartJudge:
    granted = (*settings.allow_read, *filter(None, [job.problem.path]), *job.problem.input_files.values())
    return StartJudge(card, own_caches.owner(job, settings.sandbox)[0], granted)


def worker_request(
    job: Job, settings: Settings, gpu: str, tool: Tool | None = None, *, baseline: bool = False, fresh: bool = False
) -> StartWorker:
    problem, solution = own_caches.owner(job, settings.sandbox)
    files = [os.path.abspath(source.path) for source in (job.solution, job.problem) if source.path]
    return StartWorker(
        gpu,
        tool,
        settings.sandbox,
        problem,
        "" if baseline else solution,
        fresh,
        granted=(*settings.allow_read, *filter(os.path.isfile, files)),
        folders=(*map(os.path.dirname, files), *dict.fromkeys(job.solution.import_path + job.problem.import_path)),
        memory_bytes=memory.solution_limit_bytes(settings),
    )


def environment(inherited: dict[str, str]) -> dict[str, str]:
    caches = {"TRITON_CACHE_DIR": "triton", "TORCHINDUCTOR_CACHE_DIR": "inductor", "TORCH_EXTENSIONS_DIR": "extensions"}
    whole = inherited | toolchain.environment() | {name: str(cache_dir() / to) for name, to in caches.items()}
    whole |= {
        "OMP_WAIT_POLICY": "PASSIVE",  # or the side that waits spins on the cores of the side being timed
        "THP_MEM_ALLOC_ENABLE": "1",  # or page faults take half the time of a large problem on the CPU
        # Left to adapt, these differ between the two sides, and one pays for fresh pages in every call on the CPU.
        "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
        "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "HARNESS_CACHE_DIR": str(cache_dir()),
        "PYTHONUSERBASE": site.getuserbase(),
        "PYTHONUNBUFFERED": "1",
        "PYTHONPATH": os.pathsep.join(filter(None, [str(PACKAGE.parent), os.environ.get("PYTHONPATH")])),
        "PYTHONIOENCODING": "utf-8:backslashreplace",  # as the logs are read
        "KINETO_LOG_LEVEL": "5",
    }
    if sys.getfilesystemencoding() in ("ascii", "utf-8"):  # under any other, paths would come to mean other files
        whole["PYTHONUTF8"] = "1"
    if (cores := usable_cores()) < len(os.sched_getaffinity(0)):  # torch knows nothing of a container's quota
        whole.setdefault("OMP_NUM_THREADS", str(cores))
    if folder := bytecode_dir():
        whole |= {"PYTHONPYCACHEPREFIX": str(folder), "PYTHONDONTWRITEBYTECODE": ""}
    return whole


class ForkServer:
    """Starts on first use, and again if it has died.

    Unless its level is `off`, only the variables that a solution may have ever enter its memory. Under `auto` it holds
    the others in a file that it never reads, for the judge.
    """

    def __init__(self, level: str = "off", granted: tuple[str, ...] = (), cores: Cores = ANYWHERE) -> None:
        self._level, self._granted, self._cores = level, granted, json.dumps(to_plain(cores))
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._closed = False
        self.pauses = Pauses()
        self.variables = dict(os.environ)  # the caller's, as they were at its start

    def start(self) -> None:
        """Has torch imported now, and not by the first `spawn`."""
        with self._lock:
            if self.has_died() and not self._closed:
                self._start()

    def spawn(self, request: StartJudge | StartWorker) -> Child:
        toolchain.cuda_home()  # assembles it again, if the cache was deleted
        failed = None
        for _ in range(2):  # a server that has just been killed may not look dead yet
            with self._lock:
                if self._closed:
                    raise HarnessError("The evaluator is closed.")
                if self.has_died() or self._process is failed:
                    self._start()
                failed, client = self._process, self._client
            with contextlib.suppress(Gone, OSError):
                child = Child(client, request, is_trusted=isinstance(request, StartJudge))
                self.pauses.watch(child.pid)
                return child
        with self._lock:
            log = b"" if self._closed else os.pread(self._log, 1 << 16, 0)
        raise HarnessError(f"The process that imports torch ended. {log.decode(errors='replace')[-1500:]}")

    def has_died(self) -> bool:
        return self._process is None or self._process.poll() is not None

    def close(self) -> None:
        """Ends every judge, worker and compiler."""
        with self._lock:
            self._closed = True
            self._stop()
            self.pauses.close()

    def _start(self) -> None:
        self._stop()
        self.variables = caller = dict(os.environ)
        own = environment(caller if self._level == "off" else variables.kept(caller, self._granted))
        requests, self._client = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._log = memory.memory_file("log")
        command = module_command(FORK_SERVER, "import gc; gc.disable()")  # collecting only slows the import of torch
        with requests, open(memory.memory_file("variables"), "w") as unconfined:
            json.dump(environment(caller) if self._level == "auto" else {}, unconfined)
            unconfined.flush()
            descriptors = requests.fileno(), unconfined.fileno()
            self._process = subprocess.Popen(
                [*command, *map(str, descriptors), self._level, self._cores, *variables.named_paths(caller)],
                stdin=subprocess.PIPE,
                stdout=self._log,
                stderr=self._log,
                pass_fds=descriptors,
                env=own,
                start_new_session=True,  # Ctrl-C is for the run, which then ends the rest in order
            )
        self.pauses.watch(self._process.pid)

    def _stop(self) -> None:
        if self._process is not None:
            self._process.terminate()
            self._process.send_signal(signal.SIGCONT)
            try:
                self._process.communicate(timeout=_EXIT_S)
            except subprocess.TimeoutExpired:
                kill_tree(self._process.pid)
                self._process.wait()
            self._client.close()
            os.close(self._log)
            self._process = None


class ForkServers:
    """One for each level of the sandbox and each choice of granted variables."""

    def __init__(self, cores: Cores = ANYWHERE) -> None:
        self._cores = cores
        self._servers: dict[tuple[str, tuple[str, ...]], ForkServer] = {}
        self._lock, self._closed = threading.Lock(), False

    def of(self, settings: Settings) -> ForkServer:
        key = settings.sandbox, settings.allow_env if settings.sandbox != "off" else ()
        with self._lock:
            if key not in self._servers:
                self._servers[key] = ForkServer(*key, self._cores)
                if self._closed:
                    self._servers[key].close()
            return self._servers[key]

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for server in self._servers.values():
            server.close()
