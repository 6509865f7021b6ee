"""What a build reports: its first error at the user's line, and each kernel's resources."""

import re
import subprocess
from collections.abc import Mapping

from harness.build.locate import SourceMap
from harness.record import KernelResources, compiler_errors

LOCAL_NAMESPACE = "harness_local"  # stands in for an unnamed namespace in a split source

_ENTRY = re.compile(r"Compiling entry function '([^']+)'(.*?Used (\d+) registers[^\n]*)", re.DOTALL)


def summarise(log: str, units: Mapping[str, str], source_map: SourceMap) -> str:
    """The first error as `file.py:LINE: error: ...`. `units` has the text of each source that came from that file."""

    def at(name: str, line: int, message: str) -> str:
        lines = source_map.lines(units[name])
        return f"{source_map.label}:{lines[max(0, min(line, len(lines)) - 1)]}: error: {message}"

    error = compiler_errors.first(log)
    if error and error.file:
        name, line, message = error.file, error.line, error.message
        own = [*units, source_map.label]
        if name not in own and (origin := compiler_errors.origin(log, error, own)):
            message = f"{message} (in {name}:{line})"
            name, line = origin
        return at(name, line, message) if name in units else f"{name}:{line}: error: {message}"
    message = demangle(error.message if error else log.strip().rpartition("\n")[2]).strip()
    if symbol := re.search(r"(?:undefined symbol:|definition of|function) [`']?(?:void )?(?:\w+::)*(\w+)", message):
        if message.startswith("undefined symbol"):
            message += " is declared, but nothing defines it with that signature"
        for name, text in units.items():
            if mention := re.search(rf"\b{symbol[1]}\s*\(", text):
                return at(name, text.count("\n", 0, mention.start()) + 1, message)
    return f"{source_map.label}: error: {message}"


def kernels(log: str) -> list[KernelResources]:
    """Every kernel in the output of `ptxas -v`. With several architectures, the last one counts."""
    entries = _ENTRY.findall(log)
    names = demangle("\n".join(symbol for symbol, _, _ in entries)).split("\n")
    found = {}
    for name, (_, report, registers) in zip(names, entries, strict=False):
        name = name.removeprefix("void ").replace(LOCAL_NAMESPACE, "(anonymous namespace)")
        spilled, shared = (re.search(rf"(\d+) bytes {what}", report) for what in ("spill stores", "smem"))
        found[name] = KernelResources(
            name, int(registers), int(spilled[1]) if spilled else 0, int(shared[1]) if shared else 0
        )
    return [found[name] for name in sorted(found)]


def demangle(text: str) -> str:
    """The text with its C++ symbols made readable."""
    if "_Z" not in text:
        return text
    try:
        return subprocess.check_output(["c++filt"], input=text, encoding="utf-8", errors="replace")
    except (OSError, subprocess.CalledProcessError):
        return text
