"""Decides which builds may go into the cache that all solutions share.

A shared build must depend on nothing but what its cache key covers. So its flags may run no program, write no
file and name no folder but those of torch, Python and the toolkit.
"""

import os
import re
from collections.abc import Sequence

from harness.build import toolchain, user_folders
from harness.build.flags import SILENCES_A_WARNING
from harness.build.recipe import Recipe, Unit, stock_name

_VALUE = r"[\w+,=-]*(?:\.\d+)?"
_HOST = (
    rf'-O\w*|-g\d?|-w|-pthread|-std=[\w+]+|-U\w+|-D\w+(?:=(?:[\w.+-]*|"\w*"))?|-W(?![lap],){_VALUE}|-m{_VALUE}'
    rf"|-f(?!plugin|profile|dump|module|auto-profile|compare|opt-info|stack-usage|use-ld){_VALUE}"
)
_DEVICE = (
    r"--?(?:use[_-]fast[_-]math|expt-[\w-]+|extended-lambda|lineinfo|generate-line-info|restrict|std=[\w+]+|G"
    r"|extra-device-vectorization|allow-unsupported-compiler|Wno-[\w-]+|res-usage|resource-usage"
    r"|disable-warnings|t\d+|lcuda|lcudart|lcublas\w*)"
)
_WITH_A_VALUE = (
    r"--?(?:gencode|generate-code|arch|gpu-architecture|code|gpu-code|maxrregcount|ftz|prec-div|prec-sqrt|fmad"
    r"|threads|t|split-compile|diag-suppress|std)"
)
_PTXAS = (
    r"-v|-O\d|--?(?:verbose|warn-[\w-]+|(?:dlcm|dscm|def-(?:load|store)-cache|maxrregcount|opt-level"
    r"|register-usage-level|allow-expensive-optimizations)=\w+)"
)
_PASSED_ON = {  # nvcc's options that hand a list of flags to another tool, and the flags that are safe there
    **dict.fromkeys(("-Xcompiler", "--compiler-options"), _HOST),
    **dict.fromkeys(("-Xptxas", "--ptxas-options"), _PTXAS),
    "-Xcudafe": SILENCES_A_WARNING,
    "-Xfatbin": r"-compress-all",
}
_LINK = r"-shared|-pthread|-fopenmp|-l[\w+-]+|-Wl,--(?:no-)?as-needed"
_NAME = r"\w[\w.-]*\.(?:cu|cpp|cc|cxx|c)"


def is_shareable(recipe: Recipe) -> bool:
    links = all(re.fullmatch(_LINK, flag) or _is_stock(flag, "-L") for flag in recipe.link_flags)
    return bool(re.fullmatch(r"\w+", recipe.name, re.ASCII)) and links and all(map(_is_safe, recipe.units))


def _is_safe(unit: Unit) -> bool:
    compiler = (f"{toolchain.cuda_home()}/bin/nvcc",) if unit.cuda else toolchain.cxx()
    has_safe_name = re.fullmatch(_NAME, unit.name, re.ASCII)
    return bool(has_safe_name) and unit.compiler == compiler and not unit.local_headers and _are_safe(unit.flags)


def _are_safe(flags: Sequence[str]) -> bool:
    remaining = iter(flags)
    for flag in remaining:
        name, equals, value = flag.partition("=")
        if flag == "-isystem":
            is_safe = _is_stock(next(remaining, ""), "")
        elif flag == "-ccbin":  # torch adds the machine's CC
            is_safe = next(remaining, "") == os.environ.get("CC")
        elif flag in ("-D", "-U"):
            is_safe = bool(re.fullmatch(_HOST, flag + next(remaining, ""), re.ASCII))
        elif name in _PASSED_ON:
            pattern, parts = _PASSED_ON[name], value if equals else next(remaining, "")
            is_safe = all(re.fullmatch(pattern, part, re.ASCII) for part in parts.strip("'").split(","))
        elif re.fullmatch(_WITH_A_VALUE, name):
            is_safe = bool(
                re.fullmatch(r"\w[\w=,+]*(?:\[[\w,]+\])?", value if equals else next(remaining, ""), re.ASCII)
            )
        else:
            is_safe = _is_stock(flag, "-I") or bool(re.fullmatch(f"{_HOST}|{_DEVICE}", flag, re.ASCII))
        if not is_safe:
            return False
    return True


def _is_stock(flag: str, prefix: str) -> bool:
    """No solution has run in this process, so its environment is the machine's."""
    folder = flag.removeprefix(prefix)
    return flag.startswith(prefix) and (stock_name(folder) is not None or folder in user_folders.added_by_torch())
