"""Finds the compilers, without importing torch."""

import functools
import hashlib
import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from harness.build.outcome import ToolMissing
from harness.errors import HarnessError
from harness.system.cards import torch_cuda_version
from harness.system.paths import cache_dir

# A toolkit with all of these needs nothing from NVIDIA's wheels. torch's CUDAContext.h includes the first three.
_ESSENTIALS = ("include/cublas_v2.h", "include/cusparse.h", "include/cusolverDn.h", "lib64/libcudart.so")
_CUDA_12_WHEELS = ("cuda_runtime", "cuda_nvrtc", "cublas", "cusparse", "cusolver", "curand", "cufft")
_ASSEMBLED = ".assembled"


def cuda_home() -> Path | None:
    """A toolkit that torch can build with: the installed one, completed from NVIDIA's wheels where it has gaps."""
    toolkit = _find_toolkit(os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"), os.environ.get("PATH"))
    if toolkit is None or (toolkit / _ASSEMBLED).exists() or all((toolkit / file).exists() for file in _ESSENTIALS):
        return toolkit
    major = _nvcc_version(toolkit).partition(".")[0]
    names = _CUDA_12_WHEELS if major == "12" else (f"cu{major}",)
    wheels = [root / name for root in _wheel_roots() for name in names if (root / name).is_dir()]
    has_headers = (toolkit / "include" / "cuda_runtime.h").exists()  # conda-forge's are under targets/
    return _assemble(toolkit, wheels) if wheels or not has_headers else toolkit


def environment() -> dict[str, str]:
    """The variables to set before torch is imported."""
    path = os.environ.get("PATH", os.defpath).split(os.pathsep)
    variables = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}  # or importing torch.utils.cpp_extension starts CUDA
    extra = [sysconfig.get_path("scripts")]  # the ninja wheel's program, in an environment that was never activated
    if home := cuda_home():
        variables["CUDA_HOME"] = str(home)
        extra.append(str(home / "bin"))
    variables["PATH"] = os.pathsep.join(dict.fromkeys([*path, *extra]))
    return variables


def versions() -> dict[str, str]:
    """The version of each compiler that this machine has."""
    home = cuda_home()
    found = {"nvcc": _nvcc_version(home) if home else "", "c++": _output(*cxx(), "--version").partition("\n")[0]}
    return {tool: version for tool, version in found.items() if version}


def cxx() -> tuple[str, ...]:
    """The C++ compiler's command, chosen as torch chooses it."""
    return tuple(shlex.split(os.environ.get("CXX") or "c++"))


def require(*, cuda: bool) -> None:
    """Raise `ToolMissing` unless this machine can compile an extension."""
    if shutil.which(cxx()[0]) is None:
        raise ToolMissing(f"No C++ compiler ({cxx()[0]}) was found. Install one (`apt install g++`) or set CXX.")
    if not (python_include() / "Python.h").exists():
        raise ToolMissing(f"Python.h is not in {python_include()}. Install it (`apt install python3-dev`).")
    if cuda and cuda_home() is None:
        raise ToolMissing(f"No CUDA compiler (nvcc) was found. {how_to_get_nvcc(torch_cuda_version())}", cuda=True)


def how_to_get_nvcc(torch_cuda: str) -> str:
    """The advice for a torch that is built for this CUDA version, or for none."""
    system = f"Install the CUDA {f'{torch_cuda} ' if torch_cuda else ''}toolkit and set CUDA_HOME to it"
    if _has_nvcc_wheels(torch_cuda):
        return f"{system}, or get NVIDIA's wheels with the harness's extra: pip install '.[nvcc]'"
    return f"{system}, or in a conda environment: conda install -c conda-forge cuda-nvcc={torch_cuda}"


def wants_nvcc_wheels() -> bool:
    """Whether `make setup` should install the extra `nvcc`."""
    return cuda_home() is None and _has_nvcc_wheels(torch_cuda_version())


def _has_nvcc_wheels(torch_cuda: str) -> bool:
    """NVIDIA's wheel for CUDA 12 holds ptxas, but no nvcc."""
    return torch_cuda.partition(".")[0] in ("", "13")


def is_gcc() -> bool:
    """Whether the C++ compiler is GCC, whose precompiled headers the fast routes rely on."""
    return "Free Software Foundation" in _output(*cxx(), "--version")


def system_include_folders() -> list[Path]:
    """Where the C++ compiler looks for headers by itself."""
    listing = _output(*cxx(), "-E", "-v", "-xc++", os.devnull).partition("#include <...>")[2].partition("End of")[0]
    return [Path(folder) for folder in re.findall(r"^ (/.*)", listing, re.MULTILINE)]


def system_library_folders() -> set[Path]:
    """Where the C++ compiler has the linker look for libraries by itself, with links resolved."""
    found = re.search(r"^libraries: =(.*)", _output(*cxx(), "-print-search-dirs"), re.MULTILINE)
    return {Path(folder).resolve() for folder in found[1].split(":")} if found else set()


def nvcc_release() -> tuple[int, ...]:
    """`(13, 0)` for CUDA 13.0."""
    return tuple(int(part) for part in versions().get("nvcc", "0.0").split(".")[:2])


@functools.cache
def torch_root() -> Path:
    """The folder of the torch package."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise HarnessError("PyTorch is not installed. Install it with `pip install torch`.")
    return Path(spec.origin).parent


def torch_includes() -> list[Path]:
    """The folders of torch's headers and pybind11's, in the order that torch searches them."""
    roots = [*filter(None, [_conda_include()]), torch_root() / "include"]
    return [*roots, *(root / "torch/csrc/api/include" for root in roots)]


def stock_folders() -> dict[str, Path]:
    """Where torch, Python and the toolkit keep their headers and libraries, by names that hold on any machine."""
    conda = _conda_include()
    roots = {"torch": torch_root(), "python": python_include(), "cuda": cuda_home(), "conda": conda}
    roots["conda-cuda"] = conda and conda.with_name("targets")
    return {name: root for name, root in roots.items() if root}


def _conda_include() -> Path | None:
    """conda-forge's torch keeps its headers among those of the environment, outside its package."""
    prefix = Path(sysconfig.get_config_var("prefix"))
    is_condas = (prefix / "conda-meta").is_dir() and not (torch_root() / "include" / "pybind11").is_dir()
    return prefix / "include" if is_condas else None


def python_include() -> Path:
    """The folder of `Python.h`."""
    return Path(sysconfig.get_path("include", scheme="posix_prefix"))


@functools.cache
def _output(*command: str) -> str:
    """What a tool prints, or nothing if it does not run."""
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, env={**os.environ, "LC_ALL": "C"})
    except OSError:
        return ""
    return os.fsdecode(done.stdout + done.stderr) if done.returncode == 0 else ""


def _nvcc_version(toolkit: Path) -> str:
    found = re.search(r"\bV(\d+\.\d+\.\d+)", _output(os.path.realpath(toolkit / "bin" / "nvcc"), "--version"))
    return found[1] if found else ""


def _wheel_roots() -> list[Path]:
    return [root for folder in dict.fromkeys(sys.path) if folder and (root := Path(folder) / "nvidia").is_dir()]


@functools.cache
def _find_toolkit(chosen: str | None, path: str | None) -> Path | None:
    on_path = shutil.which("nvcc", path=path)
    candidates = [Path(chosen) / "bin" / "nvcc"] if chosen else []
    candidates += [Path(on_path)] if on_path else []
    candidates += [Path("/usr/local/cuda/bin/nvcc")]
    candidates += [nvcc for root in _wheel_roots() for nvcc in sorted(root.glob("cu[0-9]*/bin/nvcc"), reverse=True)]
    for nvcc in filter(Path.exists, candidates):
        if (nvcc.parents[1] / "include" / "cuda_runtime.h").exists():
            return nvcc.parents[1].absolute()
        # A wrapper script or a link: nvcc itself knows where it lives.
        if here := re.search(r"^#\$ _HERE_=(.+)$", _output(str(nvcc.resolve()), "-dryrun", "-E", "x.cu"), re.MULTILINE):
            return Path(here[1]).resolve().parent
    return None


def _assemble(toolkit: Path, wheels: list[Path]) -> Path:
    """A folder of links in the cache: the toolkit's own files first, then what only the wheels have."""
    roots = [toolkit, *sorted(toolkit.glob("targets/*")), *wheels]
    folders = {
        "include": [root / "include" for root in roots],
        "lib64": [root / lib for root in roots for lib in ("lib64", "lib")],
    }
    stamps = [(folder, folder.stat().st_mtime_ns) for group in folders.values() for folder in group if folder.is_dir()]
    home = cache_dir() / "toolkits" / hashlib.sha256(repr(stamps).encode()).hexdigest()[:16]
    if home.exists():
        return home
    links = {"bin": toolkit / "bin"}
    for name, group in folders.items():
        for file in (file for folder in group if folder.is_dir() for file in sorted(folder.iterdir())):
            links.setdefault(f"{name}/{file.name}", file)
            if versioned := re.fullmatch(r"(lib.+\.so)\.\d+", file.name):  # wheels lack the name that -l looks for
                links.setdefault(f"{name}/{versioned[1]}", file)
    try:
        home.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=home.parent) as scratch:
            draft = Path(scratch) / "toolkit"
            for name in folders:
                (draft / name).mkdir(parents=True)
            for name, target in links.items():
                (draft / name).symlink_to(target)
            (draft / _ASSEMBLED).touch()
            draft.rename(home)
    except OSError as error:
        if not home.exists():  # else another process got there first
            raise HarnessError(
                f"Cannot write {home}: {error.strerror}. Free some space or set HARNESS_CACHE_DIR."
            ) from error
    return home
