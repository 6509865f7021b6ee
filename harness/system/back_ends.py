"""The packages that solutions write GPU kernels with, besides torch's own extensions."""

from importlib.util import find_spec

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
}


def installed() -> list[str]:
    return [module for module in PACKAGES if find_spec(module.partition(".")[0]) and find_spec(module)]
