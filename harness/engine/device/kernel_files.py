"""Tells a solution's own GPU kernels from a library's, by the file that holds each.

CUPTI gives only a kernel's name. A library registers its kernels by name, so the name is among its constants.
"""

import gc
import re
import struct
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch

_LIBRARIES = re.compile(r"/lib(torch_cuda|cu(blas|dnn|sparse|solver|rand))[^/]*\.so[^/]*$")
# What a library makes as it runs, or keeps compressed, is in no file under its name. The namespaces save a search.
_MADE_BY_A_LIBRARY = re.compile(
    r"^Mem(cpy|set) |^triton_((poi|red|per|tem|for|spl|unk)_\w+)?$|^(nvjet|cutlass3x|cudnn_generated)_\w+$"
    r"|^\w+_cu(blas|dnn)$|\bat::native::|cudnn::"
)
_MANGLED = re.compile(rb"_Z\w+")
_is_own: dict[str, bool] = {}


def own_among(names: Iterable[str]) -> set[str]:
    """Of the names of kernels that no PyTorch operator launched. One that is found nowhere, as NVRTC's are, is own."""
    names = set(names)
    if new := names - _is_own.keys():
        in_triton = _own_triton_kernels()
        for name in new:
            is_known = name in in_triton or any(_holds(file, name) for file in own())
            _is_own[name] = is_known or not _is_a_librarys(name)
    return {name for name in names if _is_own[name]}


def own() -> list[str]:
    """The shared libraries that this process has loaded from outside the system and the installed packages."""
    installed = ("/usr/", "/lib", f"{sys.prefix}/", f"{sys.base_prefix}/")
    return [
        file
        for file in _loaded()
        if not (file.startswith(installed) or "-packages/" in file or "inductor" in file or _LIBRARIES.search(file))
    ]


def _is_a_librarys(name: str) -> bool:
    files = filter(_LIBRARIES.search, _loaded())
    return bool(_MADE_BY_A_LIBRARY.search(name)) or any(_holds(file, name) for file in files)


def _own_triton_kernels() -> set[str]:
    """Inductor's kernels are in modules under `torch`."""
    if (kind := getattr(sys.modules.get("triton.runtime.jit"), "JITFunction", None)) is None:
        return set()
    kernels = (vars(found) for found in gc.get_objects() if issubclass(type(found), kind))
    return {str(one.get("__name__")) for one in kernels if not str(one.get("__module__")).startswith("torch.")}


def _loaded() -> list[str]:
    lines = Path("/proc/self/maps").read_text(errors="surrogateescape").splitlines()
    return list(dict.fromkeys(line.split(maxsplit=5)[-1] for line in lines if ".so" in line))


def _holds(file: str, name: str) -> bool:
    """A name without a signature is that of an `extern "C"` kernel."""
    with suppress(Exception):  # a file that is gone, or is no ELF file, must not fail a timed call
        if "(" in name or name.startswith("_Z"):  # a very long name stays mangled
            return name in _demangled(file)
        if _LIBRARIES.search(file):  # theirs have a tile's size, which tells them from any other word in the file
            return bool(re.search(r"\dx\d", name)) and f"\0{name}\0".encode() in _constants(file)
        return f"{name}\0".encode() in _constants(file)
    return False


@cache
def _demangled(file: str) -> frozenset[str]:
    return frozenset(torch._C._demangle(name.decode()) for name in set(_MANGLED.findall(_constants(file))))


def _constants(file: str) -> bytes:
    """The section `.rodata` of a 64-bit ELF file. The rest of a vendor's library is ten times as large."""
    with open(file, "rb") as elf:

        def at(offset: int, size_bytes: int) -> bytes:
            elf.seek(offset)
            return elf.read(size_bytes)

        table, count, with_names = struct.unpack("<Q12xHH", at(0x28, 24))
        sections = list(struct.iter_unpack("<I20xQQ24x", at(table, 64 * count)))
        names = at(*sections[with_names][1:])
        return b"".join(at(*place) for name, *place in sections if names.startswith(b".rodata\0", name))
