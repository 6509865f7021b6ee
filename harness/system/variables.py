"""Which of the caller's environment variables a confined process gets. docs/sandbox.md lists them."""

import os
import re
from collections.abc import Collection, Iterable, Mapping
from fnmatch import translate
from functools import cache

from harness.settings import Settings

CACHES = {  # each one's folder among a solution's own caches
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
# These differ from shell to shell, and say nothing of how a solution computes.
OF_THE_SESSION = (
    *("PATH", "HOME", "USER", "LOGNAME", "LANG", "LC_*", "TZ", "TMPDIR", "MAX_JOBS", "CONDA_PREFIX"),
    *("CUDA_VISIBLE_DEVICES", "HARNESS_CACHE_GIB", "HARNESS_BUILDS_FOR"),
)
OF_THE_TOOLS = (
    *("PYTHONPATH", "PYTHONHOME", "PYTHONHASHSEED", "PYTHONNOUSERSITE", "LD_LIBRARY_PATH", "LD_PRELOAD"),
    *("CC", "CXX", "CUDACXX", "CUDAHOSTCXX", "CFLAGS", "CXXFLAGS", "CPPFLAGS", "LDFLAGS"),
    *("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH"),
    *("CUDA_*", "NVCC_*", "CUDNN_*", "CUBLAS*", "NVIDIA_TF32_OVERRIDE"),
    *("TORCH_*", "PYTORCH_*", "TORCHINDUCTOR_*", "TORCHDYNAMO_*", "ATEN_CPU_CAPABILITY"),
    *("OMP_*", "KMP_*", "MKL_*", "OPENBLAS_*", "POPCORN2_*"),
    *("TRITON_*", "TILELANG_*", "TVM_*", "CUTE_*", "CUTLASS_*", "HELION_*", "NUMBA_*", "CUPY_*", "FLASHINFER_*"),
    "THUNDERKITTENS_ROOT",
)
NEVER = ("*KEY*", "*TOKEN*", "*SECRET*", "*PASSW*", "*CREDENTIAL*", "*AUTH*", "*URL*")
_THE_CALLERS_CACHES = ("*CACHE_DIR", "*CACHE_PATH", "TORCH_HOME", *CACHES)
_NAME_NO_INPUT = ("HOME", "TMPDIR")
_QUOTED = re.compile(r"""["']([A-Za-z]\w{0,99})\\?["']""", re.ASCII)
_ABSOLUTE_PATH = re.compile(r"(?:^|[\s,=]|(?<!\S)-[A-Za-z]+)(/[^\s,]*)")


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(map(translate, patterns)))


_SESSION, _TOOLS, _DROPPED = _any_of(*OF_THE_SESSION), _any_of(*OF_THE_TOOLS), _any_of(*NEVER, *_THE_CALLERS_CACHES)


def is_listed(name: str) -> bool:
    return bool((_SESSION.match(name) or _TOOLS.match(name)) and not _DROPPED.match(name))


@cache
def steers_tools(name: str) -> bool:
    return is_listed(name) and not _SESSION.match(name)


def reaches(name: str, settings: Settings) -> bool:
    """Whether a solution gets the caller's value."""
    return settings.sandbox == "off" or name in settings.allow_env or is_listed(name)


def named_in(texts: Iterable[str]) -> set[str]:
    """The quoted words that may be variables' names, in those of the texts that read variables at all."""
    readers = (text for text in texts if "environ" in text or "getenv" in text)
    return {word for text in readers for word in _QUOTED.findall(text) if word.isupper() or word in os.environ}


def kept(caller: Mapping[str, str], granted: Collection[str]) -> dict[str, str]:
    """With the place of Hugging Face's models, which follows from variables that would also lead to its token."""
    home = caller.get("HF_HOME") or os.path.join(caller.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    hub = caller.get("HF_HUB_CACHE") or caller.get("HUGGINGFACE_HUB_CACHE") or os.path.join(home, "hub")
    found = {name: value for name, value in caller.items() if name in granted or is_listed(name)}
    return found | {"HF_HUB_CACHE": os.path.abspath(os.path.expanduser(hub)), "HF_HUB_OFFLINE": "1"}


def named_paths(caller: Mapping[str, str]) -> list[str]:
    """In the listed variables: as a whole value, in a search path, or in a flag such as -I/include."""
    found = []
    for name, value in caller.items():
        if is_listed(name) and name not in _NAME_NO_INPUT:
            for part in filter(None, value.split(":")):
                found += [os.path.abspath(part)] if name in ("PYTHONPATH", "CPATH") else [part]
                found += _ABSOLUTE_PATH.findall(part)
    return [path for path in dict.fromkeys(found) if os.path.isabs(path)]
