"""What each level of the sandbox lets a worker, its compilers and a judge do. docs/sandbox.md describes the levels."""

import os
import shutil
import site
import stat
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from harness.build import toolchain
from harness.errors import HarnessError
from harness.system import back_ends, confinement
from harness.system.confinement import Policy
from harness.system.paths import PACKAGE, cache_dir

_DEVICES = ("null", "zero", "full", "random", "urandom", "dxg", "nvidia*")
_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/sys", "/proc", "/nix/store", "/opt/nvidia")
_CACHES = {
    "TRITON_CACHE_DIR": "triton",
    "TRITON_HOME": "",
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "TORCH_EXTENSIONS_DIR": "extensions",
    "PYTORCH_KERNEL_CACHE_PATH": "",
    "CUDA_CACHE_PATH": "cuda",
    "CUPY_CACHE_DIR": "cupy",
    "NUMBA_CACHE_DIR": "numba",
    "TILELANG_CACHE_DIR": "tilelang",
    "CUTE_DSL_CACHE_DIR": "cute",
    "CUDA_TILE_CACHE_DIR": "cutile",
    "FLASHINFER_WORKSPACE_BASE": "",
}


@dataclass(frozen=True)
class Sandbox:
    level: str = "off"
    scratch: str = ""  # a folder that goes when the process does
    caches: str = ""  # a folder that stays, and that no other solution can write

    @property
    def is_strict(self) -> bool:
        return self.level == "strict"

    @property
    def is_enforced(self) -> bool:
        return self.level != "off" and not confinement.missing()

    @property
    def libraries(self) -> Path:
        """Where the keeper puts a strict worker's extensions. The worker can only read there."""
        return Path(self.scratch).with_name("libraries")

    def enter(self, *, under_a_tool: bool = False, also_readable: tuple[Path, ...] = ()) -> None:
        """Confines this process, and points its temporary files and caches at its own folders."""
        if self.level == "off":
            return
        if self.is_strict and not self.is_enforced:
            raise HarnessError(f"--sandbox strict needs {confinement.missing()}")
        for folder in (temporary := Path(self.scratch, "tmp"), Path(self.caches), self.libraries):
            folder.mkdir(parents=True, exist_ok=True)
        os.environ.update({name: str(Path(self.caches, folder)) for name, folder in _CACHES.items()})
        os.environ["TMPDIR"] = tempfile.tempdir = str(temporary)
        if self.is_strict:
            os.environ["HOME"] = self.scratch
            os.chdir(self.scratch)
        elif not self.is_enforced:
            return
        # The CUDA driver names its threads through /proc, and a tool runs the worker as its child.
        writable = [Path(self.scratch), Path(self.caches), *_devices(), Path("/proc/self")]
        if under_a_tool and not self.is_strict:
            writable += [Path("/proc"), Path("/tmp/nsight-compute-lock")]
        if not self.is_strict and not any(path.is_relative_to("/dev/shm") for path in (Path.cwd(), cache_dir())):
            writable.append(Path("/dev/shm"))
        readable = (*system_paths(), self.libraries, *also_readable) if self.is_strict else None
        confinement.confine(Policy(tuple(writable), readable, self.is_strict, under_a_tool and not self.is_strict))

    def for_compiler(self, folder: Path, inputs: Sequence[Path]) -> Policy | None:
        """What a compiler may do while it fills one folder of the shared cache from the entries `inputs`."""
        if not self.is_enforced:
            return None
        readable = (*system_paths(), *inputs) if self.is_strict else None
        return Policy((folder, Path("/dev/null")), readable, isolated=self.is_strict)


def _devices() -> list[Path]:
    return [path for pattern in _DEVICES for path in Path("/dev").glob(pattern)]


@cache
def system_paths() -> tuple[Path, ...]:
    """The system, Python with its packages, the harness and the toolkit, less the caller's own folders."""
    roots = [*_SYSTEM, *sysconfig.get_paths().values(), *site.getsitepackages(), site.getusersitepackages()]
    roots += [sys.prefix, sys.base_prefix, sys.pycache_prefix or "", *os.environ.get("LD_LIBRARY_PATH", "").split(":")]
    roots += map(str, back_ends.folders_in_the_environment())
    roots += [folder for folder in sys.path if folder and next(Path(folder).glob("*.dist-info"), None)]
    programs = (shutil.which(name) for name in (toolchain.cxx()[0], "nvcc", "compute-sanitizer", "ninja"))
    roots += [str(Path(program).resolve().parents[1]) for program in programs if program]
    if home := toolchain.cuda_home():
        roots += [str(home), str((home / "bin").resolve().parent)]
    found = {Path(root).resolve() for root in roots if os.path.isabs(root)} - {Path("/"), Path.home()}
    found |= {path for path in Path("/etc").iterdir() if path.exists() and path.stat().st_mode & stat.S_IROTH}
    own = [Path.cwd(), cache_dir(), Path(tempfile.gettempdir())]
    return (*confinement.without(found - set(own), own), PACKAGE, toolchain.torch_root().parent)
