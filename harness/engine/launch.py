"""Starts the fork server, in the environment that judges and workers need."""

import contextlib
import os
import site
import socket
import subprocess
import sys
import tempfile
import threading
from fnmatch import fnmatchcase

from harness.build import recipe, toolchain
from harness.engine.protocol.starting import StartJudge, StartWorker
from harness.errors import HarnessError
from harness.settings import Settings
from harness.system import back_ends
from harness.system.child import Child, Gone
from harness.system.paths import PACKAGE, bytecode_dir, cache_dir
from harness.system.processes import module_command, usable_cores

FORK_SERVER = "harness.engine.fork_server"


# What a strict sandbox keeps of the caller's variables. docs/sandbox.md lists them.
_KEPT = (
    *("PATH", "LANG", "LC_*", "TZ", "TMPDIR", "LD_LIBRARY_PATH", "LD_PRELOAD", "PYTHONPATH", "PYTHONHOME", "CC", "CXX"),
    *(
        "CUDA_HOME",
        "CUDA_PATH",
        "TORCH_CUDA_ARCH_LIST",
        "CUDA_MODULE_LOADING",
        "CUDA_DEVICE_ORDER",
        "NVIDIA_TF32_OVERRIDE",
        "CUBLAS_WORKSPACE_CONFIG",
    ),
    *("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "OMP_NUM_THREADS", "MKL_NUM_THREADS", "HARNESS_CACHE_GIB"),
    *(*back_ends.SEARCH_VARIABLES, *recipe.NVCC_VARIABLES, "LIBRARY_PATH", "POPCORN2_*"),
)


def environment(*, is_strict: bool = False) -> dict[str, str]:
    inherited = {k: v for k, v in os.environ.items() if not is_strict or any(fnmatchcase(k, name) for name in _KEPT)}
    caches = {"TRITON_CACHE_DIR": "triton", "TORCHINDUCTOR_CACHE_DIR": "inductor", "TORCH_EXTENSIONS_DIR": "extensions"}
    variables = inherited | toolchain.environment() | {name: str(cache_dir() / to) for name, to in caches.items()}
    variables |= {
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
        variables["PYTHONUTF8"] = "1"
    if (cores := usable_cores()) < len(os.sched_getaffinity(0)):  # torch knows nothing of a container's quota
        variables.setdefault("OMP_NUM_THREADS", str(cores))
    if folder := bytecode_dir():
        variables |= {"PYTHONPYCACHEPREFIX": str(folder), "PYTHONDONTWRITEBYTECODE": ""}
    return variables


class ForkServer:
    """Starts on first use, and again if it has died. A strict one never has the caller's variables in its memory."""

    def __init__(self, *, is_strict: bool = False) -> None:
        self._is_strict = is_strict
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._closed = False

    def start(self) -> None:
        """Has torch imported now, and not by the first `spawn`."""
        with self._lock:
            if self.has_died() and not self._closed:
                self._start()

    def spawn(self, request: StartJudge | StartWorker, memory_bytes: int | None = None) -> Child:
        failed = None
        for _ in range(2):  # a server that has just been killed may not look dead yet
            with self._lock:
                if self._closed:
                    raise HarnessError("The evaluator is closed.")
                if self.has_died() or self._process is failed:
                    self._start()
                failed, client = self._process, self._client
            with contextlib.suppress(Gone, OSError):
                return Child(client, request, memory_bytes=memory_bytes)
        log = b"" if self._closed else os.pread(self._log.fileno(), 1 << 16, 0)
        raise HarnessError(f"The process that imports torch ended. {log.decode(errors='replace')[-1500:]}")

    def has_died(self) -> bool:
        return self._process is None or self._process.poll() is not None

    def close(self) -> None:
        """Ends every judge, worker and compiler."""
        with self._lock:
            self._closed = True
            self._stop()

    def _start(self) -> None:
        self._stop()
        requests, self._client = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        command = module_command(FORK_SERVER, "import gc; gc.disable()")  # collecting only slows the import of torch
        with requests:
            self._process = subprocess.Popen(
                [*command, str(requests.fileno()), "strict" if self._is_strict else "open"],
                stdin=subprocess.PIPE,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[requests.fileno()],
                env=environment(is_strict=self._is_strict),
                start_new_session=True,  # Ctrl-C is for the run, which then ends the rest in order
            )

    def _stop(self) -> None:
        if self._process is not None:
            self._process.terminate()
            self._process.communicate()
            self._client.close()
            self._log.close()
            self._process = None


class ForkServers:
    """One for the strict sandbox, and one for the other levels."""

    def __init__(self) -> None:
        self._servers = {is_strict: ForkServer(is_strict=is_strict) for is_strict in (False, True)}

    def of(self, settings: Settings) -> ForkServer:
        return self._servers[settings.sandbox == "strict"]

    def close(self) -> None:
        for server in self._servers.values():
            server.close()
