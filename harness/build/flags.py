"""Derives g++'s flags for a source's host code from the stock command. An unknown flag rules out the fast routes."""

import os
import re
from dataclasses import dataclass

from harness.build import toolchain
from harness.build.recipe import NVCC_VARIABLES, Unit
from harness.build.tokens import Unsupported

_CODE_GENERATION = re.compile(
    r"-m[\w=.+-]+|-g\d?|-pthread|-DNDEBUG|-f(?:no-)?(?:openmp(?:-simd)?|fast-math|unroll-(?:all-)?loops|tree-vectorize"
    r"|math-errno|trapping-math|finite-math-only|unsafe-math-optimizations|strict-aliasing|omit-frame-pointer"
    r"|fp-contract=\w+|inline-functions)"
)
# torch 2.8 passes these, so that an extension's pybind11 agrees with its own.
_BINDINGS_ABI = re.compile(r'-DPYBIND11_(?:COMPILER_TYPE|STDLIB|BUILD_ABI)="\w*"')
_HARMLESS = re.compile(r"-fPIC|-w|-l\w+|-W(?:all|extra|no-[\w-]+)")
_DEVICE_SWITCH = re.compile(
    r"--?(?:use_fast_math|lineinfo|generate-line-info|expt-relaxed-constexpr|(?:expt-)?extended-lambda"
    r"|extra-device-vectorization|restrict|res-usage|resource-usage|Wno-deprecated-gpu-targets"
    r"|allow-unsupported-compiler|disable-warnings|t\d+)"
)
_DEVICE_OPTION = re.compile(
    r"--?(?:gencode|generate-code|arch|gpu-architecture|code|gpu-code|Xptxas|ptxas-options|maxrregcount|ftz|fmad"
    r"|prec-div|prec-sqrt|threads|t|split-compile|diag-suppress|Xfatbin)(=.*)?"
)
SILENCES_A_WARNING = r"--diag_suppress=\w+"  # as an option of nvcc's front end, whose others change the language
_HOST_OPTION = re.compile(r"(?:-Xcompiler|--compiler-options)(?:=(.*))?")


@dataclass(frozen=True)
class HostFlags:
    standard: str
    optimisation: str = "-O0"
    code_generation: tuple[str, ...] = ()  # a precompiled header serves only the flags that it was made with
    macros: tuple[str, ...] = ()
    others: tuple[str, ...] = ()

    @property
    def all(self) -> tuple[str, ...]:
        return (self.standard, "-fPIC", self.optimisation, *self.code_generation, *self.macros, *self.others)

    @property
    def bindings_abi(self) -> tuple[str, ...]:
        return tuple(filter(_BINDINGS_ABI.fullmatch, self.code_generation))

    @property
    def macro_names(self) -> set[str]:
        return {flag[2:].partition("=")[0] for flag in self.macros}


def host_flags(unit: Unit) -> HostFlags:
    """Raises `Unsupported`."""
    added = {flag for name in NVCC_VARIABLES for flag in os.environ.get(name, "").split()}
    if unit.cuda and added - {f"-ccbin={toolchain.cxx()[0]}"}:  # conda-forge's nvcc names the usual compiler
        raise Unsupported("the environment adds to nvcc's flags")
    standard, optimisation = "", "-O0"
    code_generation: list[str] = []
    macros: list[str] = []
    others: list[str] = []
    flags = iter(_for_host(unit.flags) if unit.cuda else unit.flags)
    for flag in flags:
        if flag in ("-D", "-U", "-I"):
            flag += next(flags, "")
        if flag.startswith("-std="):
            standard = flag
        elif re.fullmatch(r"-O(?:[0-3sg]|fast)?", flag):
            optimisation = flag
        elif _CODE_GENERATION.fullmatch(flag) or _BINDINGS_ABI.fullmatch(flag):
            code_generation.append(flag)
        elif flag.startswith(("-D", "-U")) and not flag[2:].startswith(("_GLIBCXX", "PYBIND11", "Py_")):
            macros.append(flag)
        elif flag == "-isystem":
            others += [flag, next(flags, "")]
        elif flag.startswith("-I") or _HARMLESS.fullmatch(flag):
            others.append(flag)
        else:
            raise Unsupported(f"the effect of {flag} on host code is unknown")
    return HostFlags(standard, optimisation, tuple(code_generation), tuple(macros), tuple(others))


def _for_host(nvcc_flags: tuple[str, ...]) -> list[str]:
    """What nvcc passes to its host compiler, in its order: the forwarded options come before its own."""
    forwarded: list[str] = []
    own: list[str] = []
    flags = iter(nvcc_flags)
    for flag in flags:
        if host := _HOST_OPTION.fullmatch(flag):
            forwarded += re.split(r"[, ]+", (host[1] or next(flags, "")).strip())
        elif device := _DEVICE_OPTION.fullmatch(flag):
            if not device[1]:
                next(flags, "")
        elif flag == "--std":
            own.append(f"-std={next(flags, '')}")
        elif flag.partition("=")[0] == "-Xcudafe":
            if not re.fullmatch(SILENCES_A_WARNING, flag.partition("=")[2] or next(flags, "")):
                raise Unsupported("the effect of this -Xcudafe on host code is unknown")
        elif flag == "-ccbin" and os.environ.get("CC"):  # torch adds it, and CXX is then that compiler's other name
            if next(flags, "") != os.environ["CC"]:
                raise Unsupported("-ccbin names another host compiler")
        elif flag.startswith("-D") and "," in flag:
            raise Unsupported("nvcc reads a comma as a list of macros")
        elif not _DEVICE_SWITCH.fullmatch(flag):
            own.append(flag.replace("--std=", "-std="))
    return forwarded + own
