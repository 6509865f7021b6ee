"""Compiles one text to one object file, once. An edit rebuilds only the texts that it changed."""

from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from harness.build import cache
from harness.build.commands import Rejected, Runner
from harness.build.recipe import Unit, portable, software
from harness.build.tokens import with_origins

_OBJECT, _LOG = "unit.o", "log"


@dataclass(frozen=True)
class Object:
    path: Path
    method: str
    log: str = ""


@dataclass(frozen=True)
class Compiler:
    """The objects that it returns stay in the cache until `held` closes."""

    runner: Runner
    held: ExitStack

    def compile(self, unit: Unit, method: str, *, first_error: bool = False) -> Object:
        """Raises `Rejected`, also when the cache remembers a rejection."""
        flags = [*unit.flags, *(["-Xptxas", "-v"] if unit.cuda else [])]
        if first_error:
            flags += ["-Xcudafe", "--error_limit=1"] if unit.cuda else ["-fmax-errors=1"]
        text = with_origins(unit.text, unit.origins) if unit.origins else unit.text

        def make(folder: Path) -> None:
            (folder / unit.name).write_text(text, "utf-8", "surrogateescape")
            try:
                log = self.runner.run([*unit.compiler, *flags, "-c", unit.name, "-o", _OBJECT], folder)
                if not (folder / _OBJECT).exists():
                    raise Rejected(f"{log}\nerror: these flags produce no object file")
            except Rejected as rejection:
                if not rejection.lasting:
                    raise
                (folder / _OBJECT).unlink(missing_ok=True)
                log = str(rejection)
            (folder / _LOG).write_text(log, "utf-8", "replace")

        key = cache.key_of("object", unit.name, text, portable(flags), unit.local_headers, software(cuda=unit.cuda))
        folder = cache.obtain(key, make, self.held)
        if not (folder / _LOG).exists():
            cache.discard(key)
            folder = cache.obtain(key, make, self.held)
        log = (folder / _LOG).read_text("utf-8")
        if not (folder / _OBJECT).exists():
            raise Rejected(log)
        return Object(folder / _OBJECT, method, log)
