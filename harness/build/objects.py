"""Compiles one source to a cached object file, so that an edit recompiles only the sources that it changed."""

from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from harness.build import cache
from harness.build.commands import CompilerFailed, Runner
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
        """Raises `CompilerFailed`, also for a cached compile error."""
        flags = [*unit.flags, *(["-Xptxas", "-v"] if unit.cuda else [])]
        if first_error:
            flags += ["-Xcudafe", "--error_limit=1"] if unit.cuda else ["-fmax-errors=1"]
        text = with_origins(unit.text, unit.origins) if unit.origins else unit.text

        def make(folder: Path) -> None:
            (folder / unit.name).write_text(text, "utf-8", "surrogateescape")
            try:
                log = self.runner.run([*unit.compiler, *flags, "-c", unit.name, "-o", _OBJECT], folder)
                if not (folder / _OBJECT).exists():
                    raise CompilerFailed(f"{log}\nerror: these flags produce no object file")
            except CompilerFailed as error:
                if not error.is_cacheable:
                    raise
                (folder / _OBJECT).unlink(missing_ok=True)
                log = str(error)
            (folder / _LOG).write_text(log, "utf-8", "replace")

        key = cache.key_of("object", unit.name, text, portable(flags), unit.local_headers, software(cuda=unit.cuda))
        folder = cache.obtain(key, make, self.held)
        if not (folder / _LOG).exists():
            cache.discard(key)
            folder = cache.obtain(key, make, self.held)
        log = (folder / _LOG).read_text("utf-8")
        if not (folder / _OBJECT).exists():
            raise CompilerFailed(log)
        return Object(folder / _OBJECT, method, log)
