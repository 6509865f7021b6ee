"""A JSON solution, in SOL-ExecBench's dialect or in FlashInfer Trace's, as checked values."""

import re
from dataclasses import dataclass
from pathlib import PurePosixPath

from harness.sources.suites.fields import Fields

PYTHON, TORCH, TVM_FFI = "python", "torch", "tvm-ffi"  # how its entry point is reached
_PYTHON_LANGUAGES = ("python", "pytorch", "triton", "tilelang", "cute_dsl", "cutile", "cudnn_frontend")
_CPP_LANGUAGES = ("cpp", "cuda", "cuda_cpp", "cutlass", "cudnn", "cublas")
_COMPILED = (".cu", ".cpp", ".cc", ".cxx", ".c")


@dataclass(frozen=True)
class Solution:
    name: str
    definition: str
    author: str
    sources: dict[str, str | None]  # by path. None stands for the file of that path beside the JSON.
    entry_file: str
    entry_function: str
    passes_destinations: bool  # the outputs follow the inputs as arguments
    binding: str
    targets: tuple[str, ...]
    compiled: tuple[str, ...]  # the sources that go to a compiler
    is_cuda: bool
    cflags: tuple[str, ...]
    cuda_cflags: tuple[str, ...]
    ld_flags: tuple[str, ...]


def solution_of(given: Fields) -> Solution:
    """Raises Malformed."""
    name, definition, spec = given.get("name", str), given.get("definition", str), given.within("spec")
    sources, is_flashinfers = _sources(given), "language" in spec.data and "languages" not in spec.data
    languages = _languages(spec, "language" if is_flashinfers else "languages")
    is_python = languages[0] in _PYTHON_LANGUAGES
    file, function = _entry_point(spec, sources, is_python)
    binding = spec.choice("binding", (TORCH, TVM_FFI), TVM_FFI if is_flashinfers else TORCH)
    compiled = tuple(path for path in sources if path.endswith(_COMPILED) and (is_flashinfers or "/" not in path))
    if not (is_python or compiled):
        raise given.fault("sources", f"has nothing to compile. Give a file that ends in one of {', '.join(_COMPILED)}")
    is_cuda = languages != ("cpp",) if is_flashinfers else any(path.endswith(".cu") for path in compiled)
    options = spec.within("compile_options", {})
    # SOL-ExecBench's driver gives nvcc the default flags only where the solution has `compile_options`.
    nvcc_flags = ["-O3", "--use_fast_math"] * (spec.data.get("compile_options") is not None)
    libraries = ["-lcuda", "-lcublas"] if binding == TVM_FFI else ["-lcuda"] * (not is_flashinfers)
    return Solution(
        name=name,
        definition=definition,
        author=given.get("author", str, ""),
        sources=sources,
        entry_file=file,
        entry_function=function,
        passes_destinations=spec.get("destination_passing_style", bool, True),
        binding=PYTHON if is_python else binding,
        targets=spec.strings("target_hardware", ()),
        compiled=compiled,
        is_cuda=is_cuda,
        cflags=_without_old_standard(options.strings("cflags", ())),
        cuda_cflags=_without_old_standard(options.strings("cuda_cflags", nvcc_flags)),
        ld_flags=options.strings("ld_flags", libraries * is_cuda),
    )


def _without_old_standard(flags: tuple[str, ...]) -> tuple[str, ...]:
    """torch then gives its own, which is C++17 or, where its headers need that, later."""
    return tuple(flag for flag in flags if not re.fullmatch(r"--?std=c\+\+1[147]", flag))


def _languages(spec: Fields, field: str) -> tuple[str, ...]:
    languages = (spec.get(field, str),) if field == "language" else spec.strings(field)
    known = (*_PYTHON_LANGUAGES, *_CPP_LANGUAGES)
    if not languages or not set(languages) <= set(known):
        raise spec.fault(field, f"has {', '.join(languages) or 'none'}. Choose among: {', '.join(known)}")
    if len({language in _PYTHON_LANGUAGES for language in languages}) > 1:
        raise spec.fault(field, "mixes Python and C++. Keep to one of the two")
    return languages


def _sources(given: Fields) -> dict[str, str | None]:
    sources: dict[str, str | None] = {}
    for source in given.entries("sources"):
        path = PurePosixPath(source.get("path", str))
        if path.is_absolute() or ".." in path.parts or not path.name or "\0" in str(path):
            raise source.fault("path", f"is {str(path)!r}. Give a relative path without `..`")
        if clash := next((o for o in sources if path.is_relative_to(o) or PurePosixPath(o).is_relative_to(path)), ""):
            raise source.fault("path", f"clashes with the earlier {clash!r}. Give each file a path of its own")
        sources[str(path)] = source.get("content", str, None)
    return sources


def _entry_point(spec: Fields, sources: dict[str, str | None], is_python: bool) -> tuple[str, str]:
    file, _, function = spec.get("entry_point", str).partition("::")
    if not function.isidentifier():
        raise spec.fault("entry_point", "must have the form file::function")
    if (file := str(PurePosixPath(file))) not in sources:
        raise spec.fault("entry_point", f"names {file!r}, which is not among `sources`")
    if file.endswith(".py") != is_python:
        raise spec.fault(
            "entry_point", f"names {file!r}, but the language needs a {'.py' if is_python else 'C++'} file"
        )
    return file, function
