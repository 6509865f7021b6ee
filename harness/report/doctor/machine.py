"""Collects each tool's version, and tests the compilers. torch is imported in a child, since a broken one may crash."""

import fcntl
import json
import os
import platform
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
import pynvml

from harness.build import toolchain
from harness.errors import HarnessError
from harness.plain import from_plain
from harness.record import compiler_errors
from harness.report.explain.counters import find_ncu
from harness.system import cards, confinement
from harness.system.paths import cache_dir
from harness.system.processes import python_command

_LIMIT_S = 180
_ASK_TORCH = """
import json, torch
from importlib import metadata
found = {"version": str(torch.__version__), "cuda": torch.version.cuda or ""}
found |= {"triton": package.version for package in metadata.distributions(name="triton")}
try:
    (torch.ones(8, device="cuda") * 2).sum().item()
except Exception as error:
    found["cuda_error"] = str(error).strip().partition("\\n")[0] or type(error).__name__
print("\\n" + json.dumps(found))
"""
_CXX_SAMPLE = "#include <optional>\nstd::optional<int> answer;\n"
_CUDA_SAMPLE = "#include <cuda_runtime.h>\n__global__ void fill(float* x) { x[threadIdx.x] = 1; }\n"


@dataclass(frozen=True)
class Torch:
    version: str = ""
    cuda: str = ""  # empty for a build without CUDA
    triton: str = ""
    import_error: str = ""
    cuda_error: str = ""  # from launching one kernel


@dataclass(frozen=True)
class Driver:
    version: str
    cuda: str  # the newest that it supports
    cards: tuple[str, ...]


@dataclass(frozen=True)
class Tool:
    name: str
    version: str = ""  # empty if it is missing, or does not run
    error: str = ""  # from compiling a few lines


@dataclass(frozen=True)
class Machine:
    python: str
    python_headers: bool
    torch: Torch
    driver: Driver | None
    visible_devices: str | None
    arch: str
    cxx: Tool
    nvcc: Tool
    ninja: Tool
    ncu: str
    sanitizer: str
    cache: str
    cache_error: str
    cache_free_bytes: int
    gpu_fault: str = ""  # why a run would refuse this machine's GPU
    cache_locks_locally: bool = False  # on a network file system whose locks other machines do not see
    sandbox_lacks: str = ""
    sandbox: confinement.Means | None = None


def survey() -> Machine:
    cache_error, cache_free_bytes = _cache()
    try:
        environment, home = os.environ | toolchain.environment(), toolchain.cuda_home()
        versions, ncu = toolchain.versions(), find_ncu()
    except HarnessError:  # the toolkit has to be completed in the cache, and that fault is reported
        environment, home, versions, ncu = dict(os.environ), None, {}, None
    arch = cards.find_cards("cpu")[0].arch
    with ThreadPoolExecutor() as pool:
        torch = pool.submit(_torch)
        cxx = Tool(" ".join(toolchain.cxx()), versions.get("c++", ""))
        if cxx.version:
            cxx = replace(cxx, error=_compile([*toolchain.cxx(), "-std=c++20"], "sample.cpp", _CXX_SAMPLE, environment))
        nvcc = Tool(f"{home}/bin/nvcc" if home else "nvcc", versions.get("nvcc", ""))
        if nvcc.version:
            host = ["-ccbin", os.environ["CC"]] if os.environ.get("CC") else []  # as torch passes it
            command = [nvcc.name, f"-arch=sm_{arch.replace('.', '')}", *host]
            nvcc = replace(nvcc, error=_compile(command, "sample.cu", _CUDA_SAMPLE, environment))
    status, ninja = _run(["ninja", "--version"], environment)
    return Machine(
        python=platform.python_version(),
        python_headers=(toolchain.python_include() / "Python.h").exists(),
        torch=torch.result(),
        driver=_driver(),
        visible_devices=os.environ.get("CUDA_VISIBLE_DEVICES"),
        arch=arch,
        cxx=cxx,
        nvcc=nvcc,
        ninja=Tool("ninja", "" if status else ninja),
        ncu=ncu or "",
        sanitizer=shutil.which("compute-sanitizer", path=environment.get("PATH")) or "",
        cache=str(cache_dir()),
        cache_error=cache_error,
        cache_free_bytes=cache_free_bytes,
        gpu_fault=search.why_none if (search := cards.search_for_gpus()).is_fault else "",
        cache_locks_locally=_locks_locally(cache_dir().resolve()),
        sandbox_lacks=confinement.missing(),
        sandbox=confinement.means(),
    )


def _run(command: list[str], environment: dict[str, str] | None = None) -> tuple[int, str]:
    try:
        done = subprocess.run(
            command, env=environment, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
            text=True, errors="replace", timeout=_LIMIT_S,
        )  # fmt: skip
    except (OSError, subprocess.TimeoutExpired) as error:
        return 1, str(error)
    return done.returncode, done.stdout.strip()


def _torch() -> Torch:
    status, output = _run(python_command(_ASK_TORCH))
    for line in reversed(output.splitlines()):
        if line.startswith('{"version"'):
            return from_plain(Torch, json.loads(line))
    return Torch(import_error=output.rpartition("\n")[2] or f"Python ended with status {status}")


def _driver() -> Driver | None:
    try:
        pynvml.nvmlInit()
        cuda = pynvml.nvmlSystemGetCudaDriverVersion()
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        names = tuple(map(pynvml.nvmlDeviceGetName, handles))
        return Driver(pynvml.nvmlSystemGetDriverVersion(), f"{cuda // 1000}.{cuda % 1000 // 10}", names)
    except pynvml.NVMLError:
        return None


def _compile(command: list[str], name: str, source: str, environment: dict[str, str]) -> str:
    """The compiler's first error, or nothing."""
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder) / name).write_text(source)
        status, output = _run([*command, "-c", str(file), "-o", str(file.with_suffix(".o"))], environment)
    error, lines = compiler_errors.first(output), output.split("\n")
    return "" if status == 0 else lines[error.log_lines.start if error else 0].strip() or f"exit status {status}"


def _cache() -> tuple[str, int]:
    try:
        cache_dir().mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=cache_dir()) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            return "", shutil.disk_usage(cache_dir()).free
    except OSError as error:
        return error.strerror or str(error), 0


def _locks_locally(folder: Path) -> bool:
    above = [mount for mount in psutil.disk_partitions(all=True) if folder.is_relative_to(mount.mountpoint)]
    options = max(reversed(above), key=lambda mount: len(mount.mountpoint)).opts.split(",") if above else []
    return not {"nolock", "local_lock=all", "local_lock=flock", "localflock"}.isdisjoint(options)
