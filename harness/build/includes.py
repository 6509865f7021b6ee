"""Which headers are torch's, and which of them the precompiled header stands in for."""

import re
from collections.abc import Iterable

PRECOMPILED = "torch/types.h"  # what load_inline puts at the top of every .cu file
FULL = ("torch/extension.h", "torch/torch.h")
UMBRELLAS = (PRECOMPILED, *FULL)
# What torch/python.h adds for bindings, without the C++ front end (torch::nn and the rest).
BINDINGS = ("torch/csrc/python_headers.h", "torch/csrc/Exceptions.h", "torch/csrc/utils/pybind.h")
# The cheap C headers that kernels get through torch's, and often rely on.
DEVICE_PRELUDE = (
    "cassert",
    "cfloat",
    "climits",
    "cstddef",
    "cstdint",
    "cstdio",
    "cstring",
    "ctime",
    "math.h",
    "stdlib.h",
)

_TORCH = re.compile(r"(?:torch|ATen|c10|pybind11)/.*|Python\.h")
_DEVICE = re.compile(
    r"(?:cub|cuda|cooperative_groups)/.*"
    r"|(?:mma|cooperative_groups|cuda_pipeline\w*|cuda_awbarrier\w*|curand_kernel|device_\w+|sm_\w+)\.h"
)


def including(headers: Iterable[str]) -> str:
    return "".join(f"#include <{header}>\n" for header in headers)


def is_torch_header(header: str) -> bool:
    return bool(_TORCH.fullmatch(header))


def is_device_header(header: str) -> bool:
    """Whether only nvcc can compile it."""
    return bool(_DEVICE.fullmatch(header))
