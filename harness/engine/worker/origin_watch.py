"""Runs a solution's constructor and calls under the Origins mode, and reports what that saw."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness.engine.model.nesting import walk
from harness.engine.protocol.calling import Watched
from harness.engine.worker.origins import Origins

_JIT_COMPILERS = ("numba", "triton.runtime.interpreter", "cupy", "tilelang", "cutlass")


class Watch:
    def __init__(self, *, without_graphs: bool) -> None:
        self._origins, self._without_graphs, self._reaches = Origins(), without_graphs, False

    def around(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def watched(*arguments: Any, **keywords: Any) -> Any:
            given = [value for _, value in walk((arguments, keywords), "")]
            with self._origins.watching(given, without_graphs=self._without_graphs):
                result = function(*arguments, **keywords)
            self._reaches = self._origins.reaches([value for _, value in walk((result, arguments, keywords), "")])
            return result

        return watched

    def report(self, *, has_built: bool) -> Watched:
        seen = self._origins
        has_code = has_built or any(name in sys.modules for name in _JIT_COMPILERS) or _has_loaded_a_library()
        return Watched(self._reaches, has_code, seen.saw_copy, seen.saw_graph, tuple(sorted(seen.operators)))


def _has_loaded_a_library() -> bool:
    """Whether it has loaded a shared library from outside the system and the installed packages."""
    mapped = {line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines() if ".so" in line}
    installed = ("/usr/", "/lib", f"{sys.prefix}/", f"{sys.base_prefix}/")
    return any(
        not path.startswith(installed) and "-packages/" not in path and "inductor" not in path for path in mapped
    )
