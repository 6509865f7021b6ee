"""Gets a worker's extensions: from the shared cache through its keeper, or else built in its own cache."""

import os
from contextlib import ExitStack
from pathlib import Path

from harness.build import cache, extension, intercept, recipe
from harness.build.commands import CompilerFailed
from harness.build.outcome import BuildTimeout, NeedsGpu, ToolMissing
from harness.build.recipe import Recipe
from harness.engine.protocol.building import BuildRefused, BuildWanted, Built, CheckTools, Refusal
from harness.engine.protocol.starting import Done
from harness.engine.sandbox import Sandbox
from harness.errors import HarnessError
from harness.record import Build
from harness.system import back_ends
from harness.system.channel import Channel

_STEERING = (*back_ends.SEARCH_VARIABLES, *recipe.NVCC_VARIABLES, "CXX", "CC", "CUDA_HOME", "LIBRARY_PATH")


class KeptBuilds(intercept.Builder):
    def __init__(self, keeper: Channel, sandbox: Sandbox) -> None:
        self._keeper = keeper
        self._variables = _steering()
        if sandbox.level != "off":
            cache.use_private(Path(sandbox.caches))

    def require(self, *, cuda: bool) -> None:
        if _steering() == self._variables:
            self._ask(CheckTools(cuda))
        else:  # the solution has chosen its own tools
            super().require(cuda=cuda)

    def obtain(self, recipe: Recipe, timeout_s: float, held: ExitStack) -> tuple[Build, Path]:
        if _steering() == self._variables and isinstance(reply := self._ask(BuildWanted(recipe, timeout_s)), Built):
            return reply.build, Path(reply.folder)
        return extension.obtain(recipe, timeout_s, held)

    def _ask(self, request: object) -> object:
        self._keeper.send(request)
        reply = self._keeper.receive((Done, Built, BuildRefused))
        if reply is None:
            raise RuntimeError("the process that builds extensions has ended")
        if not isinstance(reply, BuildRefused) or reply.why == Refusal.NOT_SHAREABLE:
            return reply
        raise {
            Refusal.REJECTED: CompilerFailed(reply.message),
            Refusal.TIMEOUT: BuildTimeout(reply.message, reply.log),
            Refusal.NEEDS_GPU: NeedsGpu(reply.message),
            Refusal.NO_NVCC: ToolMissing(reply.message, cuda=True),
            Refusal.MACHINE: HarnessError(reply.message),
        }[reply.why]


def _steering() -> list[str | None]:
    return [os.environ.get(name) for name in _STEERING]
