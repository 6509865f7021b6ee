"""What a judge keeps from one solution of a problem to the next."""

import gc
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property

import torch

from harness.device import host
from harness.device.base import Device, open_device
from harness.device.cards import Card
from harness.device.lock import Lock
from harness.job import Source
from harness.model.bundle import Bundle
from harness.model.loading import explain
from harness.model.runner import Runner
from harness.model.snapshot import Snapshot
from harness.process.staging import Staging
from harness.reference.answers import NoTruth
from harness.reference.oracle import Oracle
from harness.reference.problem import Problem, ProblemError
from harness.settings import Settings

TRUTH_DTYPES = (torch.float64, torch.float32, None)  # tried in this order
# Of a card's memory, while up to four evaluations share it. One that needs more starts again, with the card to itself.
JUDGE_SHARE, WORKER_SHARE = 0.15, 0.07
_COPIES_OF_A_CALL = 3  # its inputs and outputs: the solution's, eager's and the answer's


class OutOfMemory(Exception):
    pass


class ContextLost(Exception):
    """The reference broke the CUDA context, so this judge is of no more use."""


@dataclass
class Bench:
    source: Source
    settings: Settings
    card: Card
    seed: int
    server: socket.socket
    report: Callable[[dict[str, object]], None]  # tells the scheduler what the judge is doing
    needs_whole_card: bool = False
    fallbacks: list[str] = field(default_factory=list)  # why each of the first TRUTH_DTYPES was given up
    audit: tuple[str, ...] | None = None
    _compiled: tuple[Runner, Snapshot | None] | None = None
    _oracle: Oracle | None = None

    @cached_property
    def lock(self) -> Lock:
        """Shared for checking, exclusive for timing."""
        return Lock(self.card, "time")

    @cached_property
    def device(self) -> Device:
        return open_device(self.card.device)

    @cached_property
    def staging(self) -> Staging:
        self.device.synchronize()
        return Staging.create(self.card)

    @cached_property
    def problem(self) -> Problem:
        with self.reference("loading the problem"):
            return Problem(self.source, self.settings)

    @property
    def oracle(self) -> Oracle:
        if self._oracle is None:
            self._oracle = self.another_oracle(allow_tf32=self.settings.allow_tf32)
        return self._oracle

    def another_oracle(self, *, allow_tf32: bool, arguments: Bundle | None = None) -> Oracle:
        problem, dtype = self.problem, TRUTH_DTYPES[len(self.fallbacks)]
        with self.reference("building the reference", steps=4):
            return Oracle(problem, self.seed, dtype, allow_tf32=allow_tf32, arguments=arguments)

    def check_room_for_a_solution(self) -> None:
        """On the CPU the judge's limit does not cover the worker, so what both will need is reckoned beforehand."""
        if self.card.device == "cpu":
            needed = _COPIES_OF_A_CALL * self.oracle.call_bytes + 2 * self.oracle.models.parameter_bytes
            if needed > host.free_bytes():
                raise OutOfMemory

    def compiled_runner(self) -> Runner:
        if self._compiled is None:
            import torch._dynamo  # here, because it takes seconds

            torch._dynamo.config.recompile_limit = 64  # each mode and shape is a graph of its own
            self.oracle.lend(self.oracle.declared)
            twin = self.oracle.models.twin()
            saved = Snapshot(twin.model) if self.oracle.models.is_stateful else None
            twin.forward = torch.compile(twin.model, dynamic=False)
            self._compiled = Runner(twin, self.device), saved
        return self._compiled[0]

    def rewind_compiled(self) -> None:
        if self._compiled is not None and self._compiled[1] is not None:
            self._compiled[1].restore()

    def jitter_less(self, why: str) -> bool:
        return "problem" in vars(self) and self.problem.jitter_less(why)

    def forget(self) -> None:
        self._oracle = self._compiled = None
        gc.collect()
        self.device.release_memory()

    def stage(self, text: str) -> None:
        self.report({"stage": text})

    @contextmanager
    def reference(self, doing: str, *, steps: float = 1, stress: bool = False) -> Iterator[None]:
        """Around the problem's code. If the judge hangs or dies in here, the scheduler knows whose fault that is."""
        self.report({"reference": doing, "stress": stress, "limit_s": steps * max(2 * self.settings.timeout_s, 60)})
        bounded = host.within_free_memory if self.card.device == "cpu" else nullcontext
        try:
            with self.blaming_the_problem(doing), bounded():
                yield
        finally:
            if not isinstance(sys.exception(), ContextLost):
                self.report({"reference": ""})

    @contextmanager
    def blaming_the_problem(self, doing: str) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            self._check_device(error)
            if _is_out_of_memory(error):
                raise OutOfMemory from error
            if isinstance(error, NoTruth | ProblemError):
                raise
            hint = f"; install the package that provides {error.name}" if isinstance(error, ModuleNotFoundError) else ""
            raise ProblemError(f"the reference failed ({doing}): {explain(error, self.source)}{hint}") from error
        self._check_device()

    def _check_device(self, cause: BaseException | None = None) -> None:
        try:
            if "device" in vars(self):
                self.device.synchronize()
        except RuntimeError as error:
            raise ContextLost(explain(cause or error, self.source)) from error


def _is_out_of_memory(error: BaseException | None) -> bool:
    """Only torch's CUDA allocator has an exception type for it."""
    phrases = ("can't allocate memory", "out of memory", "_ALLOC_FAILED", "bad_alloc")
    while error is not None:
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or any(phrase in str(error) for phrase in phrases):
            return True
        error = error.__cause__
    return False
