"""Decides whether a fast route's compile error is certainly the user's, so that the stock build can be skipped."""

import functools
import re
from collections.abc import Callable

from harness.build import toolchain
from harness.build.syntax import Source
from harness.record import compiler_errors

# nvcc's and g++'s messages for errors that neither a left-out header nor the host/device split can cause.
_ROUTE_INDEPENDENT = re.compile(
    r"has already been declared|conflicting declaration|redeclaration of|shadows a parameter|duplicate parameter"
    r"|^expected |^expression must |^no operator |^no match for 'operator|^invalid (?:operands|types|conversion)"
    r"|^too (?:few|many) arguments|^macro \S+ (?:passed|requires)|^unrecognized token|^stray |^missing (?:closing|term)"
    r"|is incompatible with parameter|^a (?:value|reference) of type|^cannot convert|^no suitable conversion"
    r"|^assignment of read-only|^'(?:const )?class [\w:]+'.* has no member named|^invalid suffix|^extra text after"
    r"|^user-defined literal operator not found|^attribute .* does not apply|^identifier-list parameters"
)
_UNDEFINED = re.compile(
    r"""^identifier "(\w+)" is undefined|^'(\w+)' (?:was not declared|is not a member of|has not been declared)"""
    r'|^namespace "[\w:]+" has no member "(\w+)"'
)
_DEPENDS_ON_HEADERS = re.compile(r"half|bfloat|complex|std::|harness_|__cuda|pybind|incomplete", re.IGNORECASE)
_OVER_A_LIMIT = re.compile(r"too much (?:shared|local|parameter)")  # from ptxas


def is_user_error(log: str, name: str, source: Source, is_in_headers: Callable[[str], bool]) -> bool:
    """`log` is from a fast route's compile of `name`. `is_in_headers` says whether torch's full header has a word."""
    if (error := compiler_errors.first(log)) is None:
        return False
    file, line, message = error.file, error.line, error.message
    if not file:
        return any(_OVER_A_LIMIT.search(one.message) for one in compiler_errors.read(log))
    if file != name or not 0 < line <= source.text.count("\n") + 1 or _DEPENDS_ON_HEADERS.search(message):
        return False
    if (undefined := _UNDEFINED.search(message)) is None:
        return bool(_ROUTE_INDEPENDENT.search(message))
    word = "".join(undefined.groups(""))
    if word in source.macros or any(word in item.names for item in source.declarations) or word in _nvcc_words():
        return False
    is_a_variable = word.islower() and not re.search(rf"\b{word}\s*(?:[(<]|::|\w)|::\s*{word}\b", source.text)
    return (is_a_variable and not word.endswith("_t") and not word.startswith("std")) or not is_in_headers(word)


@functools.cache
def _nvcc_words() -> frozenset[str]:
    """The functions that nvcc declares by itself, also in host code."""
    home = toolchain.cuda_home()
    headers = (
        (file for pattern in ("crt/*.h*", "device_*.h", "sm_*.h") for file in home.glob(f"include/{pattern}"))
        if home
        else ()
    )
    return frozenset(word for file in headers for word in re.findall(r"(\w+)\s*\(", file.read_text("latin-1")))
