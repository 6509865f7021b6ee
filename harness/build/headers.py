"""The one-time set-up behind the fast routes: a precompiled header, the binder, and an index of torch's names.

Each is a cache entry, made by the first build that needs it while the others wait.
"""

import functools
import json
import re
import shutil
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from harness.build import cache, names, toolchain
from harness.build.commands import CompilerFailed, PolicyFor, Runner
from harness.build.flags import HostFlags
from harness.build.includes import BINDINGS, DEVICE_PRELUDE, FULL, PRECOMPILED, including
from harness.build.outcome import BuildTimeout
from harness.build.recipe import portable, software
from harness.build.tokens import Unsupported
from harness.errors import HarnessError

_TIMEOUT_S = 1800.0
_FAILED = "failed.log"
_HEADER_SETS = {
    "device": DEVICE_PRELUDE,
    "types": (PRECOMPILED,),
    "bindings": (PRECOMPILED, *BINDINGS),
    "full": FULL[:1],
}


@dataclass(frozen=True)
class Index:
    """The names of `torch/extension.h` that each smaller set of headers in `_HEADER_SETS` lacks."""

    device: names.MissingNames
    types: names.MissingNames
    bindings: names.MissingNames
    in_global: frozenset[str]
    folder: Path

    def mentions(self, identifiers: set[str]) -> bool:
        """Whether any of them occurs anywhere in the full header, where a macro of that name would replace it."""
        text = (self.folder / "identifiers").read_text("utf-8") if identifiers else ""
        return any(f"\n{identifier}\n" in text for identifier in identifiers)


@functools.cache
def native(name: str) -> str:
    """One of the C++ files that ship with this package."""
    return (Path(__file__).parent / "native" / name).read_text("utf-8")


class SetUp:
    """Each method raises `Unsupported` if its piece cannot be made with this compiler and torch."""

    def __init__(self, held: ExitStack, policy: PolicyFor | None = None) -> None:
        self.runner = Runner(_TIMEOUT_S, policy)
        self._held = held

    def precompiled(self, flags: HostFlags) -> Path:
        """The header to pass to `-include`."""
        level = (
            "-O3" if flags.optimisation in ("-O", "-O1", "-O2") else flags.optimisation
        )  # they define the same macros
        command = _command(flags.standard, level, *flags.code_generation)
        text = including([PRECOMPILED])

        def make(folder: Path) -> None:
            (folder / "torch.h").write_text(text, "utf-8")
            self.runner.run([*command, "-fmax-errors=1", "-x", "c++-header", "torch.h", "-o", "torch.h.gch"], folder)

        # It records where torch's headers are, and only the same compiler binary can read it.
        compiler = Path(shutil.which(command[0]) or command[0]).stat().st_mtime_ns
        return self._obtain(make, text, command, portable(command), compiler) / "torch.h"

    def binder(self, flags: HostFlags) -> Path:
        """The object that every extension with light bindings is linked with."""
        command = _command(flags.standard, "-O1", "-w", "-DHARNESS_BINDER", *flags.bindings_abi)
        text = including(BINDINGS) + native("bind.h") + native("binder.cpp")

        def make(folder: Path) -> None:
            (folder / "binder.cpp").write_text(text, "utf-8")
            self.runner.run([*command, "-fmax-errors=1", "-c", "binder.cpp", "-o", "binder.o"], folder)

        return self._obtain(make, text, portable(command)) / "binder.o"

    def index(self, flags: HostFlags) -> Index:
        command = _command(flags.standard, *flags.code_generation)
        make = functools.partial(self._make_index, command)
        return _read_index(self._obtain(make, _HEADER_SETS, portable(command), Path(names.__file__).read_text("utf-8")))

    def _make_index(self, command: list[str], folder: Path) -> None:
        def files_and_macros(name: str) -> tuple[set[str], set[str]]:
            listing = self.runner.run([*command, "-w", "-E", "-dM", "-H", f"{name}.cpp"], folder)
            return set(re.findall(r"^\.+ (.*)", listing, re.M)), set(re.findall(r"^#define (\w+)", listing, re.M))

        for name, headers in _HEADER_SETS.items():
            (folder / f"{name}.cpp").write_text(including(headers))
        text = self.runner.run([*command, "-w", "-E", "-dD", "full.cpp"], folder)
        files = names.by_file(text)
        macros = set(re.findall(r"^#define (\w+)", text, re.M))
        hidden = {
            name: names.missing(files, macros, *files_and_macros(name)) for name in ("device", "types", "bindings")
        }
        record = {
            "hidden": {
                name: {kind: sorted(found) for kind, found in vars(one).items()} for name, one in hidden.items()
            },
            "in_global": sorted(set().union(*(one.in_global for one in files.values()))),
        }
        (folder / "index.json").write_text(json.dumps(record))
        (folder / "identifiers").write_text("\n".join(["", *set(re.findall(r"\b[A-Za-z_]\w*", text)), ""]), "utf-8")

    def _obtain(self, make: Callable[[Path], None], *inputs: object) -> Path:
        def attempt(folder: Path) -> None:
            try:
                make(folder)
            except CompilerFailed as error:
                (folder / _FAILED).write_text(str(error), "utf-8", "replace")
            except BuildTimeout:
                raise HarnessError(f"Preparing torch's headers took over {_TIMEOUT_S:g} s. Run again.") from None

        if cache.is_private():
            raise Unsupported("the build cannot be shared, and the set-up is too large to repeat for one solution")
        if not toolchain.is_gcc():
            raise Unsupported("the C++ compiler is not GCC")
        folder = cache.obtain(cache.key_of("set-up", inputs, software(cuda=False)), attempt, self._held)
        if (folder / _FAILED).exists():
            raise Unsupported(f"the set-up does not compile: see {folder / _FAILED}")
        return folder


def _command(*flags: str) -> list[str]:
    folders = (*toolchain.torch_includes(), toolchain.python_include())
    search = [part for folder in folders for part in ("-isystem", str(folder))]
    return [*toolchain.cxx(), "-DTORCH_API_INCLUDE_EXTENSION_H", *search, "-fPIC", *flags]


@functools.cache
def _read_index(folder: Path) -> Index:
    record = json.loads((folder / "index.json").read_text())
    hidden = {
        name: names.MissingNames(**{kind: frozenset(found) for kind, found in one.items()})
        for name, one in record["hidden"].items()
    }
    return Index(**hidden, in_global=frozenset(record["in_global"]), folder=folder)
