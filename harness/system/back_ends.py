"""The packages and header libraries that solutions write GPU kernels with, besides torch's own extensions."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

PACKAGES = {  # by the module that a solution imports
    "triton": "triton",
    "tilelang": "tilelang",
    "cutlass": "nvidia-cutlass-dsl",
    "cuda": "cuda-python",
    "cuda.core": "cuda-core",
    "cuda.tile": "cuda-tile",
    "cupy": "cupy",
    "numba": "numba",
    "helion": "helion",
    "tvm_ffi": "apache-tvm-ffi",
    "cudnn": "nvidia-cudnn-frontend",
}


@dataclass(frozen=True)
class HeaderLibrary:
    prefixes: tuple[str, ...]  # of its headers' names
    probe: str  # a header that every version has
    title: str
    folder: str  # the one to search, in words

    def is_in(self, folders: Iterable[Path]) -> bool:
        return any(os.path.exists(folder / self.probe) for folder in folders)


HEADER_LIBRARIES = {  # a header belongs to the first whose prefix it has
    "cutlass_util.h": HeaderLibrary(
        ("cutlass/util/",), "cutlass/util/host_tensor.h", "CUTLASS's utilities",
        "tools/util/include of github.com/NVIDIA/cutlass",
    ),
    "cutlass.h": HeaderLibrary(
        ("cutlass/", "cute/"), "cutlass/cutlass.h", "CUTLASS", "the include folder of github.com/NVIDIA/cutlass"
    ),
    "kittens.cuh": HeaderLibrary(
        ("kittens.cuh",), "kittens.cuh", "ThunderKittens",
        "the include folder of github.com/HazyResearch/ThunderKittens"
    ),
    "cudnn_frontend.h": HeaderLibrary(
        ("cudnn_frontend",), "cudnn_frontend.h", "cuDNN's front end",
        "the include folder of github.com/NVIDIA/cudnn-frontend",
    ),
    "cudnn.h": HeaderLibrary(("cudnn",), "cudnn.h", "cuDNN", "the include folder of NVIDIA's cuDNN"),
    "cublasdx.hpp": HeaderLibrary(("cublasdx",), "cublasdx.hpp", "cuBLASDx", "the include folder of NVIDIA's MathDx"),
    "cufftdx.hpp": HeaderLibrary(("cufftdx",), "cufftdx.hpp", "cuFFTDx", "the include folder of NVIDIA's MathDx"),
}  # fmt: skip
SEARCH_VARIABLES = ("CPATH", "CPLUS_INCLUDE_PATH")
_USUAL_FOLDERS = ("/usr/include", "/usr/local/include", "/usr/local/cuda/include")


def installed() -> list[str]:
    """The keys of PACKAGES and of HEADER_LIBRARIES that a solution finds without naming a folder."""
    folders = [*folders_in_the_environment(), *map(Path, _USUAL_FOLDERS)]
    return [
        *(module for module in PACKAGES if find_spec(module.partition(".")[0]) and find_spec(module)),
        *(name for name, library in HEADER_LIBRARIES.items() if library.is_in(folders)),
    ]


def folders_in_the_environment() -> list[Path]:
    return [Path(folder) for name in SEARCH_VARIABLES for folder in os.environ.get(name, "").split(":") if folder]


def library_of(header: str) -> str | None:
    """Its key in HEADER_LIBRARIES."""
    return next((name for name, library in HEADER_LIBRARIES.items() if header.startswith(library.prefixes)), None)


def how_to_supply(name: str) -> str:
    """The reason for a solution that needs this absent package or header library."""
    if library := HEADER_LIBRARIES.get(name):
        return f"needs a missing header library, {library.title}: add {library.folder} to CPATH"
    return f"needs a missing package: pip install {PACKAGES[name]}"
