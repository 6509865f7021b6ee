"""The fast routes for one source that includes torch's headers.

Planning a route raises `Unsupported` if the result could differ from a stock build's. Otherwise it returns a job
that runs the compilers.
"""

import re
import subprocess
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from harness.build import diagnostics, toolchain, user_errors
from harness.build.commands import CompilerFailed
from harness.build.flags import HostFlags, host_flags
from harness.build.headers import Index, SetUp, native
from harness.build.includes import BINDINGS, FULL, PRECOMPILED, UMBRELLAS, including, is_torch_header
from harness.build.names import MissingNames
from harness.build.objects import Compiler, Object
from harness.build.recipe import Unit
from harness.build.split import Split
from harness.build.syntax import Declaration, Source
from harness.build.tokens import SOURCE_START, Edit, Token, Unsupported, apply

Job = Callable[[], list[Object]]

_MODULE = "PYBIND11_MODULE"
_LIGHT_BINDINGS = {_MODULE, "wrap_pybind_function"}  # what bind.h stands in for
_ALREADY_INCLUDED = {"vector", "string", "tuple", "optional", "cstdint", "ATen/ATen.h", "c10/util/Optional.h"}
_TORCH_MACROS = {"TORCH_EXTENSION_NAME", "TORCH_API_INCLUDE_EXTENSION_H"}


class Planner:
    """Plan on one thread: it may wait for the one-time set-up. The jobs can run on any."""

    def __init__(self, unit: Unit, source: Source, compiler: Compiler) -> None:
        self._unit, self._source, self._compiler = unit, source, compiler
        self._flags = host_flags(unit)
        self._set_up = SetUp(compiler.held, compiler.runner.policy)
        self._full = any(header in FULL for header in source.includes.values())
        headers = set(source.includes.values())
        if headers.isdisjoint(UMBRELLAS) or unit.local_headers:
            raise Unsupported(
                "it includes neither torch/extension.h nor torch/types.h, or has headers that cannot be inlined"
            )
        if any(not re.search(r'include\s*[<"]', directive.text) for directive in source.includes):
            raise Unsupported("a macro names a header")
        self._original = unit.original or unit.text
        self._macros_before = self._check_order()

    def precompiled(self, *, light: bool) -> Job:
        """A C++ source with the precompiled header. If `light`, the binder replaces pybind11's headers."""
        words = self._source.words([*self._source.code, *self._source.conditions])
        text = apply(self._source.text, self._without(UMBRELLAS))
        compile_ = self._host_compiler(words, "pch", light=light)
        return partial(compile_, SOURCE_START + text, self._original)

    def split(self, *, light: bool, main: "Planner | None" = None) -> Job:
        """A .cu source in two halves. With `main`, the host half also holds that file's bindings."""
        split, source = self._split, self._source
        if any(is_torch_header(header) and header.endswith(".cuh") for header in source.includes.values()):
            raise Unsupported("it includes torch's device headers")
        prelude = native("host.h")
        if main:
            if _MODULE in split.host_words:
                raise Unsupported("both sources define a module")
            prelude = main._bindings_for(self) + prelude
        conditions = source.words(source.conditions)
        compile_host = self._host_compiler(split.host_words | conditions, "split", light=light, binds=main is not None)
        self._require_none(
            self._missing_names_used(self._index.device, split.device_words | conditions, split.device_declarations)
        )

        def host() -> list[Object]:
            try:
                return compile_host(prelude + split.host, "")
            except CompilerFailed as error:
                if not self.is_user_error(error):
                    raise
            return compile_host(prelude + split.numbered_host, self._original)  # for the error at its true line

        def device(instances: list[str]) -> list[Object]:
            # Since CUDA 12.8 the function that launches a template kernel is private to its file by default.
            public = ["-static-global-template-stub=false"] if instances and toolchain.nvcc_release() >= (12, 8) else []
            unit = replace(self._unit, text=split.device(instances), flags=(*self._unit.flags, *public), original="")
            return [self._compiler.compile(unit, "split")]

        def job() -> list[Object]:
            if split.template_names:
                on_host = host()
                instances = _kernel_symbols(on_host[0].path, split.template_names)
                on_device = device(sorted(name for name in instances.values() if name.startswith("void ")))
            else:
                on_host, on_device = self._compiler.runner.in_parallel(host, partial(device, []))
            wanted, defined = (_kernel_symbols(one[0].path, split.kernel_names) for one in (on_host, on_device))
            if lacking := wanted.keys() - defined.keys():
                raise Unsupported(f"nvcc did not define {min(lacking)}")
            return [*on_device, *on_host]  # in this order, so that nvcc's template kernels are the ones linked

        return job

    def trimmed(self) -> Job:
        """A whole .cu source under nvcc, with `torch/types.h` for `torch/extension.h`."""
        if not self._full:
            raise Unsupported("it does not include torch/extension.h")
        self._check_macros()
        words = self._source.words([*self._source.code, *self._source.conditions])
        self._require_none(self._missing_names_used(self._index.types, words, self._source.declarations))
        text = apply(self._source.text, self._without(FULL, f"#include <{PRECOMPILED}>"))
        return lambda: [self._compiler.compile(replace(self._unit, text=text), "trimmed", first_error=True)]

    def is_user_error(self, error: Exception) -> bool:
        """Whether a fast route's failure is an error that the stock command would report too."""
        is_in_headers = lambda word: self._index.mentions({word})  # noqa: E731
        return isinstance(error, CompilerFailed) and user_errors.is_user_error(
            str(error), self._unit.name, self._source, is_in_headers
        )

    @cached_property
    def _split(self) -> Split:
        return Split(self._source)

    @cached_property
    def _index(self) -> Index:
        with self._compiler.runner.paused():
            return self._set_up.index(self._flags)

    def _wait_for_set_up(self, *, binds: bool) -> None:
        pieces: list[Callable[[HostFlags], object]] = [self._set_up.precompiled, self._set_up.index]
        pieces += [self._set_up.binder] if binds else []
        with self._compiler.runner.paused():
            self._set_up.runner.in_parallel(*(partial(piece, self._flags) for piece in pieces))

    def _host_compiler(
        self, words: set[str], method: str, *, light: bool, binds: bool = False
    ) -> Callable[[str, str], list[Object]]:
        """A function that compiles host code which uses `words`, given its text and its `Unit.original`."""
        source, flags = self._source, self._flags
        binds = light and (binds or (self._full and _MODULE in words))
        self._wait_for_set_up(binds=binds)
        self._check_macros()
        prelude = native("bind.h") if binds else ""
        if self._full and light:
            touched = self._missing_names_used(self._index.types, words, source.declarations)
            self._require_none(touched - _LIGHT_BINDINGS if binds else touched)
        elif self._full:
            prelude = including(
                FULL[:1] if self._missing_names_used(self._index.bindings, words, source.declarations) else BINDINGS
            )
        elif not light:
            raise Unsupported("it does not include the bindings' headers")
        if binds and any(re.match(r"pybind11/|torch/", name) for name in {*source.includes.values()} - {*UMBRELLAS}):
            raise Unsupported("it includes more of the bindings' headers")
        command = [*flags.all, "-include", str(self._set_up.precompiled(flags)), "-x", "c++"]
        if self._unit.cuda:  # the folder that nvcc adds by itself
            command += ["-isystem", f"{toolchain.cuda_home()}/include/cccl"]
        linked = [Object(self._set_up.binder(flags), method)] if binds else []

        def compile_(text: str, original: str) -> list[Object]:
            unit = Unit(self._unit.name, prelude + text, False, toolchain.cxx(), tuple(command), "", original=original)
            return [self._compiler.compile(unit, method, first_error=True), *linked]

        return compile_

    def _bindings_for(self, cuda: "Planner") -> str:
        """This main.cpp, if it only declares and binds functions of the .cu source, in a form that can precede that.

        It saves reading the precompiled header twice. The prototypes move inside the module's function, where the .cu
        source cannot see them, just as it cannot in a stock build.
        """
        source, mine, theirs = self._source, self._flags, cuda._flags
        if not source.declarations or source.declarations[-1].function != _MODULE or not self._full:
            raise Unsupported("the C++ source does not end with PYBIND11_MODULE")
        *prototypes, module = source.declarations
        if source.directives.keys() != source.includes.keys():
            raise Unsupported("it has directives")
        if not {*source.includes.values()} <= {*UMBRELLAS, *_ALREADY_INCLUDED}:
            raise Unsupported("it has headers of its own")
        if mine.standard != theirs.standard or not {*mine.all} - {mine.optimisation} <= {*theirs.all}:
            raise Unsupported("the two sources have different flags")
        if source.words(source.code) & theirs.macro_names - mine.macro_names:
            raise Unsupported("it uses a macro that only nvcc is given")
        cuda._wait_for_set_up(binds=True)
        index = cuda._index
        self._require_none(
            self._missing_names_used(index.types, source.words(source.code), prototypes) - _LIGHT_BINDINGS
        )
        for item in prototypes:
            name = item.function or ""
            plain = item.body == len(item.tokens) and not item.nested and item.tokens[item.parameters - 2].text != "::"
            if not plain or name in index.in_global or not cuda._split.defines_for_linking(name):
                raise Unsupported(f"{name} is more than a prototype of a function in the .cu source")
        pieces = [source.text[item.tokens[0].start : item.tokens[-1].end] for item in prototypes]
        opening = module.tokens[module.body].end
        head, body = source.text[module.tokens[0].start : opening], source.text[opening : module.tokens[-1].end]
        return "\n".join([head, *pieces, body, f"#undef {_MODULE}", ""])

    def _check_order(self) -> set[str]:
        """Checks that moving torch's headers to the top changes nothing. Returns the macros that they move past."""
        source = self._source
        first = min(directive.start for directive, header in source.includes.items() if header in UMBRELLAS)
        last = min((directive.start for directive, header in source.includes.items() if header in FULL), default=first)
        if source.code and source.code[0].start < last:
            raise Unsupported("code precedes torch's headers")
        macros = set()
        for directive, parts in source.directives.items():
            if directive.start < last and directive not in source.includes and not _is_line_directive(parts):
                if directive.start < first or len(parts) < 2 or parts[0].text != "define":
                    raise Unsupported("a directive precedes torch's headers")
                macros.add(parts[1].text)
        return macros

    def _check_macros(self) -> None:
        if self._full and self._index.mentions((self._flags.macro_names | self._macros_before) - _TORCH_MACROS):
            raise Unsupported("a macro would change torch's headers")

    def _missing_names_used(
        self, hidden: MissingNames, words: set[str], declarations: Iterable[Declaration]
    ) -> set[str]:
        redefined = self._source.macros.keys() - self._source.words(self._source.conditions)
        return hidden.used_by(words, declarations, redefined | self._flags.macro_names)

    def _require_none(self, names: set[str]) -> None:
        if names:
            raise Unsupported(f"{min(names)} belongs to headers that this route leaves out")

    def _without(self, headers: tuple[str, ...], replacement: str = "") -> list[Edit]:
        found = self._source.includes.items()
        return [Edit(directive.start, directive.end, replacement) for directive, header in found if header in headers]


def _is_line_directive(parts: Sequence[Token]) -> bool:
    return bool(parts) and parts[0].text == "line"


def _kernel_symbols(path: Path, names: set[str]) -> dict[str, str]:
    """The mangled and readable names of an object's functions, defined or wanted, that are called one of `names`."""
    try:
        listing = subprocess.check_output(["nm", "-g", "-P", str(path)], encoding="utf-8", errors="replace")
    except (OSError, subprocess.CalledProcessError) as error:
        raise Unsupported(f"nm failed: {error}") from error
    symbols = [line.split()[0] for line in listing.splitlines() if any(name in line for name in names)]
    readable = diagnostics.demangle("\n".join(symbols)).split("\n")
    pattern = re.compile(r"(?:void )?((?:\w+::)*)(\w+)(?:[<(].*)?")
    found = ((symbol, name, pattern.fullmatch(name)) for symbol, name in zip(symbols, readable, strict=False))
    return {
        symbol: name
        for symbol, name, match in found
        if match and match[2] in names and not re.match(r"(?:at|c10|torch|std)::", match[1])
    }
