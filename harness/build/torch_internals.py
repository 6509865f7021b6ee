"""Every use of a private function of `torch.utils.cpp_extension`. Their arguments differ between torch's versions."""

import functools
import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch.utils import cpp_extension

from harness.build import toolchain

STOCK: dict[str, Callable[..., Any]] = {"load_inline": cpp_extension.load_inline, "load": cpp_extension.load}
_EXTRAS = ("extra_cflags", "extra_cuda_cflags", "extra_sycl_cflags", "extra_include_paths")
# What a request may hold. Anything else would be an option that the fast routes ignore.
_REQUEST = {
    *("name", "sources", *_EXTRAS, "extra_ldflags", "build_directory", "verbose", "with_cuda", "with_sycl"),
    *("is_python_module", "is_standalone", "keep_intermediates"),
}


@functools.cache
def is_supported() -> bool:
    """Whether this torch's private functions behave as this module expects. A dry run checks it, with no compiler."""
    try:
        request, written = read_request(STOCK["load_inline"], {"name": "probe", "cpp_sources": "int probe;"})
        flags = ninja_flags("probe", request, cuda=False)
        inspect.signature(cpp_extension._import_module_from_library).bind("probe", "folder", True)
        return (
            request.keys() <= _REQUEST
            and "int probe;" in written[request["sources"][0]]
            and "-DTORCH_EXTENSION_NAME=probe" in flags["cflags"]
            and {"cuda_cflags", "ldflags"} <= flags.keys()
            and is_cuda_file(Path("probe.cu"))
        )
    except Exception:
        return False


def read_request(function: Callable[..., Any], call: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """Runs torch's function up to where it would compile. Returns its arguments there, and the files it would write."""
    signature = inspect.signature(cpp_extension._jit_compile)

    def arguments(*args: Any, **kwargs: Any) -> dict[str, Any]:
        return signature.bind(*args, **kwargs).arguments

    written: dict[str, str] = {}
    call = {**call, "build_directory": os.devnull, **({"use_pch": False} if function is STOCK["load_inline"] else {})}
    with _patched(
        _jit_compile=arguments, _maybe_write=written.__setitem__, remove_extension_h_precompiler_headers=lambda: None
    ):
        return function(**call), written


def ninja_flags(name: str, request: dict[str, Any], *, cuda: bool) -> dict[str, Any]:
    """The variables that torch would write into its ninja file."""
    ninja: dict[str, Any] = {}
    home = toolchain.cuda_home()
    given = {"with_cuda": cuda, "with_sycl": False, "is_standalone": False, "verbose": False}
    with _patched(_write_ninja_file=ninja.update, CUDA_HOME=home and str(home)):
        link_flags = _call(cpp_extension._prepare_ldflags, extra_ldflags=list(request["extra_ldflags"] or []), **given)
        _call(
            cpp_extension._write_ninja_file_to_build_library,
            path=os.devnull,
            name=name,
            sources=request["sources"],
            extra_ldflags=link_flags,
            **{extra: request[extra] or [] for extra in _EXTRAS},
            **given,
        )
    return ninja


def is_cuda_file(path: Path) -> bool:
    return bool(cpp_extension._is_cuda_file(str(path)))


def import_library(name: str, folder: Path, is_python_module: bool) -> Any:
    return cpp_extension._import_module_from_library(name, str(folder), is_python_module)


def _call(function: Callable[..., Any], **offered: object) -> Any:
    """Calls it with those of the arguments that it takes in this version."""
    return function(**{name: offered[name] for name in inspect.signature(function).parameters if name in offered})


@contextmanager
def _patched(**replacements: object) -> Iterator[None]:
    originals = {name: getattr(cpp_extension, name) for name in replacements}
    vars(cpp_extension).update(replacements)
    try:
        yield
    finally:
        vars(cpp_extension).update(originals)
