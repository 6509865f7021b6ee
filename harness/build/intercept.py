"""Replaces torch's `load_inline` and `load` with cached versions of the same signature and behaviour.

torch's own functions still assemble the sources and choose the flags. Only compiling and linking are taken over.
"""

import functools
import inspect
import logging
import os
import re
import shlex
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch.utils import cpp_extension

from harness.build import diagnostics, extension, inlining, stock_fallback, toolchain, torch_internals, user_folders
from harness.build.commands import CompilerFailed
from harness.build.locate import SourceMap
from harness.build.outcome import CompileError, HeaderLibraryMissing, NeedsGpu
from harness.build.recipe import Recipe, Unit, local_headers, search_path
from harness.build.tokens import Unsupported
from harness.record import Build, compiler_errors
from harness.system import back_ends

_ARCH_LIST = "TORCH_CUDA_ARCH_LIST"
_build_lock = threading.RLock()  # reading a recipe patches torch's module
_log = logging.getLogger(__name__)
_keys_by_name: dict[str, list[str]] = {}


class Builder:
    """Runs the compilers in this process. A subclass can have another process do that."""

    def require(self, *, cuda: bool) -> None:
        toolchain.require(cuda=cuda)

    def obtain(self, recipe: Recipe, timeout_s: float, held: ExitStack) -> tuple[Build, Path]:
        return extension.obtain(recipe, timeout_s, held)


@dataclass(frozen=True)
class _Settings:
    builder: Builder
    source_map: SourceMap
    arch: str
    default_arch_list: str
    stock: bool
    lineinfo: bool
    timeout_s: float


def install(
    *,
    source: str,
    filename: str,
    arch: str,
    stock: bool,
    lineinfo: bool,
    timeout_s: float,
    on_start: Callable[[], None],
    on_end: Callable[[Build | None], None],
    builder: Builder | None = None,
) -> None:
    """Route this process's builds through the cache. CUDA is never initialised.

    `source` and `filename` are the user's Python file, where errors are located. `on_start` and `on_end` bracket every
    call; `on_end` gets None when nothing was built.
    """
    # With the inherited value out of the environment, any value that is there later was set by the solution.
    arch_list = _default_arch_list(arch, os.environ.pop(_ARCH_LIST, ""))
    settings = _Settings(builder or Builder(), SourceMap(source, filename), arch, arch_list, stock, lineinfo, timeout_s)

    def cached(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            with _build_lock:
                built: list[Build] = []
                on_start()
                try:
                    return _build_and_load(function, args, kwargs, settings, built.append)
                finally:
                    on_end(built[0] if built else None)

        return call

    for name, function in torch_internals.STOCK.items():
        setattr(cpp_extension, name, cached(function))


def _build_and_load(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    settings: _Settings,
    report: Callable[[Build], None],
) -> Any:
    inline = function is torch_internals.STOCK["load_inline"]
    try:
        call = inspect.signature(function).bind(*args, **kwargs).arguments
    except TypeError:
        return function(*args, **kwargs)  # raises Python's own TypeError
    if call.get("is_standalone") or call.get("with_sycl") or call.get("sycl_sources"):
        with _arch_list(settings):
            return function(*args, **kwargs)
    if not torch_internals.is_supported():
        return _build_with_torch(function, call, settings, report)

    request, sources = _read_request(function, call, inline)
    recipe = _recipe(request["name"], request, sources, settings, inline)
    # pybind11 remembers modules by name, so a second extension of one name gets a suffix, as it does in torch.
    keys = _keys_by_name.setdefault(recipe.name, [])
    key = recipe.key
    if version := keys.index(key) if key in keys else len(keys):
        recipe = _recipe(f"{recipe.name}_v{version}", request, sources, settings, inline)

    def failure(log: str) -> CompileError:
        units = {unit.name: unit.original or unit.text for unit in recipe.units} if inline else {}
        return _error_type(log, call)(diagnostics.summarise(log, units, settings.source_map), log)

    with ExitStack() as held:
        try:
            build, folder = settings.builder.obtain(recipe, settings.timeout_s, held)
        except CompilerFailed as error:
            raise failure(str(error)) from None
        report(build)
        if key not in keys:
            keys.append(key)
        with _load_errors(failure):
            return torch_internals.import_library(recipe.name, folder, request["is_python_module"])


def _build_with_torch(
    function: Callable[..., Any], call: dict[str, Any], settings: _Settings, report: Callable[[Build], None]
) -> Any:
    def failure(log: str) -> CompileError:
        return _error_type(log, call)(diagnostics.summarise(log, {}, settings.source_map), log)

    files = [call["sources"]] if isinstance(call.get("sources"), str) else call.get("sources", ())
    cuda = bool(call.get("with_cuda") or call.get("cuda_sources") or any(str(file).endswith(".cu") for file in files))
    settings.builder.require(cuda=cuda)
    try:
        with _arch_list(settings), _load_errors(failure):
            loaded, build = stock_fallback.build(function, call, cuda=cuda)
    except CompilerFailed as error:
        extension.require_cuda_libraries(compiler_errors.missing_libraries(str(error)))
        raise failure(str(error)) from None
    report(build)
    return loaded


def _error_type(log: str, call: dict[str, Any]) -> type[CompileError]:
    """A wrong name for a header of a library that the build can see is an ordinary compile error."""
    flags = " ".join([*(call.get("extra_cflags") or ()), *(call.get("extra_cuda_cflags") or ())]).split()
    folders = [*search_path(flags), *map(Path, call.get("extra_include_paths") or ())]
    name = back_ends.library_of(compiler_errors.missing_header(log))
    return HeaderLibraryMissing if name and not back_ends.HEADER_LIBRARIES[name].is_in(folders) else CompileError


@contextmanager
def _load_errors(failure: Callable[[str], CompileError]) -> Iterator[None]:
    """Turns a failure to load into `NeedsGpu` if the driver is missing, or a compile error if a symbol is."""
    try:
        yield
    except (ImportError, OSError) as error:
        message = str(error.__cause__ or error)
        if re.search(r"libcuda\.so|undefined symbol: cu[A-Z]", message) and not extension.has_driver():
            raise NeedsGpu("It compiles, but loading it needs the NVIDIA driver (libcuda).") from error
        if "undefined symbol" in message or "does not define module export function" in message:
            raise failure(diagnostics.demangle(message)) from None
        raise


def _read_request(
    function: Callable[..., Any], call: dict[str, Any], inline: bool
) -> tuple[dict[str, Any], list[tuple[Path, str, Path | None]]]:
    """Run torch's function up to where it would compile: its arguments, and each source's path, text and folder."""
    chosen = Path(call["build_directory"]).absolute() if call.get("build_directory") else None
    request, written = torch_internals.read_request(function, call)
    if inline:
        return request, [(Path(path), written[path], chosen) for path in request["sources"]]
    paths = [Path(path).absolute() for path in request["sources"]]
    try:
        return request, [(path, path.read_text("utf-8", "surrogateescape"), path.parent) for path in paths]
    except OSError as error:
        raise CompileError(f"error: cannot read {error.filename}: {error.strerror}", str(error)) from None


def _recipe(
    name: str, request: dict[str, Any], sources: list[tuple[Path, str, Path | None]], settings: _Settings, inline: bool
) -> Recipe:
    if not re.fullmatch(r"\w+", str(name)):
        problem = f"error: the extension's name {name!r} may hold only letters, digits and underscores"
        raise CompileError(f"{settings.source_map.label}: {problem}", problem)
    cuda = request["with_cuda"]
    if cuda is None:
        cuda = any(torch_internals.is_cuda_file(path) for path, _, _ in sources)
    settings.builder.require(cuda=cuda)
    cxx_flags, nvcc_flags, link_flags = _stock_flags(name, request, cuda, settings)
    units = []
    for path, text, folder in sources:
        is_cuda = bool(cuda and torch_internals.is_cuda_file(path))
        compiler = (f"{toolchain.cuda_home()}/bin/nvcc",) if is_cuda else toolchain.cxx()
        unit = Unit(
            path.name, text, is_cuda, compiler, user_folders.normalised(nvcc_flags if is_cuda else cxx_flags), ""
        )
        unit = _with_own_headers(unit, folder, may_inline=not (settings.stock or (is_cuda and settings.lineinfo)))
        if is_cuda and settings.lineinfo:
            origins = [(str(path), number + 1) for number in range(text.count("\n") + 1)]
            if inline:
                origins = [(settings.source_map.filename, line) for line in settings.source_map.lines(text)]
            unit = replace(unit, flags=(*unit.flags, "-lineinfo"), origins=tuple(origins))
        units.append(unit)
    return Recipe(name, tuple(units), user_folders.link_flags(link_flags), bool(cuda), settings.stock)


def _with_own_headers(unit: Unit, folder: Path | None, *, may_inline: bool) -> Unit:
    """The unit without the user's folders where it can do without them, and otherwise with its headers' digest."""
    alone = replace(unit, flags=user_folders.without_include_folders(unit.flags))
    if not (digest := local_headers(unit.text, folder, unit.flags)):
        return alone
    if may_inline:
        try:
            text = inlining.inlined(unit.name, unit.text, folder, unit.flags)
            if not local_headers(text, folder, unit.flags):
                return replace(alone, text=text, original=unit.text)
        except (Unsupported, IndexError, RecursionError) as reason:  # the last two: a malformed or circular #include
            _log.debug("%s: %r", unit.name, reason)
    # The source is compiled in the cache, away from its neighbours.
    return replace(unit, flags=(f"-I{folder}", *unit.flags) if folder else unit.flags, local_headers=digest)


def _stock_flags(name: str, request: dict[str, Any], cuda: bool, settings: _Settings) -> list[tuple[str, ...]]:
    """The flags that torch would write into its ninja file: for C++, for nvcc and for the link."""
    with _arch_list(settings):
        ninja = torch_internals.ninja_flags(name, request, cuda=cuda)
    # torch leaves its own -L folders unquoted.
    ninja["ldflags"] = [
        shlex.quote(flag) if flag.startswith("-L") and os.path.isdir(flag[2:]) else flag for flag in ninja["ldflags"]
    ]
    try:
        cxx, nvcc, link = (shlex.split(" ".join(ninja[kind] or [])) for kind in ("cflags", "cuda_cflags", "ldflags"))
    except ValueError as error:
        problem = f"error: cannot read the compiler flags: {error}"
        raise CompileError(f"{settings.source_map.label}: {problem}", problem) from None
    # nvcc would ask the card, which a build must not need.
    target = "sm_" + settings.arch.replace(".", "")
    nvcc = shlex.split(re.sub(r"(-arch|--gpu-architecture)[= ]native\b", rf"\1={target}", shlex.join(nvcc)))
    own = " ".join(request["extra_cuda_cflags"] or []).split()
    if any(f"{target}a" in flag for flag in own):  # torch 2.8 adds the plain target, which refuses wgmma and the like
        plain = f"-gencode=arch={target.replace('sm', 'compute')},"
        nvcc = [flag for flag in nvcc if flag in own or not flag.startswith(plain)]
    if cuda and torch.version.cuda is None:  # a CPU-only torch ships its CUDA headers without their generated part
        cxx, nvcc = ([*flags, "-DC10_CUDA_NO_CMAKE_CONFIGURE_FILE"] for flags in (cxx, nvcc))
    return [tuple(cxx), tuple(nvcc), tuple(link)]


def _default_arch_list(arch: str, inherited: str) -> str:
    """What torch would pick with the card in view, unless the inherited list has the card's own `a` target."""
    specific = (target for target in re.split(r"[;\s]+", inherited) if target.removesuffix("+PTX") == f"{arch}a")
    return next(specific, f"{arch}+PTX")


@contextmanager
def _arch_list(settings: _Settings) -> Iterator[None]:
    """Sets the default targets, unless the solution has set its own."""
    before = os.environ.get(_ARCH_LIST)
    if before in (None, "", "native"):
        os.environ[_ARCH_LIST] = settings.default_arch_list
    try:
        yield
    finally:
        if before is None:
            del os.environ[_ARCH_LIST]
        else:
            os.environ[_ARCH_LIST] = before
