"""Compiles one source to a cached object file, so that an edit recompiles only the sources that it changed."""

import json
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from harness.build import cache
from harness.build.commands import CompilerFailed, Runner
from harness.build.recipe import Unit, portable, software
from harness.build.tokens import SOURCE_START, with_origins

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
        file = unit.name
        if unit.original is not None:
            # g++ quotes a line from the file that it cites, so the generated text must not have the user's file name.
            file = f"harness_{unit.name}"
            text = text.replace(SOURCE_START, f"#line 1 {json.dumps(unit.name, ensure_ascii=False)}\n", 1)

        def make(folder: Path) -> None:
            (folder / file).write_text(text, "utf-8", "surrogateescape")
            if unit.original:
                (folder / unit.name).write_text(unit.original, "utf-8", "surrogateescape")
            try:
                log = self.runner.run([*unit.compiler, *flags, "-c", file, "-o", _OBJECT], folder)
                if not (folder / _OBJECT).exists():
                    raise CompilerFailed(f"{log}\nerror: these flags produce no object file")
            except CompilerFailed as error:
                if not error.is_cacheable:
                    raise
                (folder / _OBJECT).unlink(missing_ok=True)
                log = str(error)
            (folder / _LOG).write_text(log, "utf-8", "replace")

        sources = (file, text, unit.original, unit.local_headers)
        key = cache.key_of("object", sources, portable(flags), software(cuda=unit.cuda))
        folder = cache.obtain(key, make, self.held)
        if not (folder / _LOG).exists():
            cache.discard(key)
            folder = cache.obtain(key, make, self.held)
        log = (folder / _LOG).read_text("utf-8")
        if not (folder / _OBJECT).exists():
            raise CompilerFailed(log)
        return Object(folder / _OBJECT, method, log)
