"""The reference model and cached answers that all solutions of one problem share.

Everything here follows from the problem, the settings and the seed. Nothing that a solution does changes it.
"""

import gc
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import cached_property

import torch

from harness.engine.device import refusals
from harness.engine.device.base import Device
from harness.engine.device.beacon import CardClock, HostClock
from harness.engine.device.driver import DriverError
from harness.engine.device.opening import open_device
from harness.engine.judge.context.reference_guard import ReferenceGuard, watchdog_paused
from harness.engine.memory_plan import KEPT_MODEL_BYTES, SURVEY_SHARES, MemoryPlan, Needs, OutOfMemory, Reservation
from harness.engine.model.workspace import Workspace
from harness.engine.problem.inputs import Inputs
from harness.engine.problem.interface import Problem, ProblemError
from harness.engine.protocol.staging import Staging
from harness.engine.reference.audit import audit
from harness.engine.reference.baseline import Baseline
from harness.engine.reference.oracle import Oracle
from harness.errors import HarnessError
from harness.job import Source
from harness.settings import Settings
from harness.system.cards import Card
from harness.system.lock import Lock


class ProblemContext:
    def __init__(
        self, source: Source, settings: Settings, card: Card, seed: int, server: socket.socket, workspace: Workspace
    ) -> None:
        self._workspace = workspace
        self._source, self._settings = source, settings.for_reference()
        self.card, self.seed, self.server = card, seed, server
        self.lock = Lock(card, "time")  # shared for checking, exclusive for timing
        self._slots, self._wanted = Lock(card, "memory").slots(), Reservation(1.0, 1.0, 0)
        self.plan = MemoryPlan()  # what the reference needs by itself; every evaluation starts from it
        self.needs: Needs | None = None  # known once the reference has run
        self.built_modes: dict[str, bool] = {}  # likewise
        self._truth_dtypes: set[torch.dtype | None] = set()  # in which the reference has been prepared
        self._inputs: Inputs | None = None
        self._oracle: Oracle | None = None
        self._baselines: dict[bool, Baseline] = {}
        self._audit: tuple[str, ...] | None = None

    @cached_property
    def device(self) -> Device:
        try:
            with self.lock.long_step():
                device, self._clocks = open_device(self.card.device), (HostClock(), CardClock())
        except RuntimeError as error:
            raise HarnessError(refusals.refusal("the judge", str(error))) from error
        device.signal_through(*(clock.descriptor for clock in self._clocks))  # so that eager pays for signals too
        return device

    def drain_signals(self) -> None:
        """A signal to a full socket fails at once, and would cost eager less than it costs the solution."""
        self._clocks[0].reset()

    @cached_property
    def staging(self) -> Staging:
        self.device.synchronize()
        if self.card.device == "cuda":
            with suppress(DriverError):
                return Staging.on_card(self.card)
        return Staging.on_host(mapped=self.card.device == "cuda")

    def stage_through_host(self) -> None:
        """For a machine on which a worker cannot open the judge's device memory."""
        self.staging = Staging.on_host(mapped=True)

    def inputs(self, guard: ReferenceGuard) -> Inputs:
        if self._inputs is None:
            with guard.step("loading the problem"):
                self._inputs = Inputs(Problem(self._source, self._settings, self._workspace))
        return self._inputs

    def oracle(self, plan: MemoryPlan, guard: ReferenceGuard) -> Oracle:
        if self._oracle is None or self._oracle.dtype != plan.truth_dtype:
            self._oracle, self._baselines = None, {}
            self._oracle = self._prepared(plan, guard)
            self._truth_dtypes.add(plan.truth_dtype)
            self.needs, self.built_modes = self._oracle.needs, self._oracle.models.built_modes
            self.device.release_memory()
        return self._oracle

    def baseline(self, oracle: Oracle, guard: ReferenceGuard, *, compiled: bool) -> Baseline:
        if compiled not in self._baselines:
            with guard.step("torch.compile" if compiled else "building the baseline", calls=4):
                self._baselines[compiled] = Baseline(oracle, compiled=compiled)
        return self._baselines[compiled]

    def audit(self, oracle: Oracle, guard: ReferenceGuard) -> tuple[str, ...]:
        if self._audit is None:
            self.device.release_memory()
            with guard.step("the audit", calls=4):
                self._audit = audit(oracle)
            self.device.release_memory()
        return self._audit

    def remember(self, failed: MemoryPlan, following: MemoryPlan) -> None:
        """Lets later evaluations start from `following`, unless a solution's calls are what narrowed its truth."""
        is_preparation = failed.truth_dtype not in self._truth_dtypes
        if failed == self.plan and (is_preparation or following.truth_dtype == failed.truth_dtype):
            self.plan = following

    def free_memory(self) -> None:
        """Drops the models and answers. They are made again when asked for."""
        self._oracle, self._baselines = None, {}
        gc.collect()
        self.device.release_memory()

    @contextmanager
    def on_the_card(self) -> Iterator[None]:
        """Shares the card. The memory that is reserved within is given back at the end."""
        with ExitStack() as held:
            held.enter_context(self._slots.in_use())
            held.enter_context(self.lock.shared())
            self.device.synchronize()  # which starts CUDA, or says why it cannot
            held.callback(self._drop_a_large_model)
            yield

    def reserve(self, plan: MemoryPlan, guard: ReferenceGuard) -> Reservation:
        """Waits for the memory that `plan` needs. The first time, the reference runs to show how much that is."""
        may_try_more = self.needs is None and plan.can_take_more_of(self.card.device)
        for share in SURVEY_SHARES if may_try_more else ():
            self._ask_for(plan.reservation(None, self.card.memory_bytes, share))
            with suppress(OutOfMemory):
                self.oracle(plan, guard)
                break
            self.free_memory()
        if may_try_more and self.needs is None:
            raise OutOfMemory
        self._ask_for(reserved := plan.reservation(self.needs, self.card.memory_bytes))
        self.oracle(plan, guard)
        return reserved

    def _prepared(self, plan: MemoryPlan, guard: ReferenceGuard) -> Oracle:
        """Settles how far the sizes are jittered, by the declared trials alone and before any solution is called."""
        while True:
            inputs = self.inputs(guard)
            try:
                with guard.step("building the reference", calls=4):
                    self.device.take_peak_bytes()
                    oracle = Oracle(
                        inputs,
                        self.seed,
                        plan.truth_dtype,
                        allow_tf32=self._settings.allow_tf32,
                        on_host=self._on_host if self.card.device == "cuda" else nullcontext,
                        take_peak_bytes=self.device.take_peak_bytes,
                    )
                for trial in oracle.jittered_trials():
                    with guard.step(trial.name, trial=trial):
                        oracle.try_call(trial)
                return oracle
            except ProblemError as error:
                if self._truth_dtypes or (calmer := inputs.with_less_jitter(str(error))) is None:
                    raise
                self._inputs = calmer

    def _ask_for(self, reserved: Reservation) -> None:
        """If the reference is yet to be built, the wait is put off until its constructor has run on the host."""
        self._wanted, slots = reserved, reserved.slots if self.card.device == "cuda" else 0
        if slots <= len(self._slots):
            self._slots.resize(slots)
        else:
            self._drop_a_large_model()
            with self.lock.released():
                self._slots.resize(slots if self._oracle else 0)
        self.device.limit_memory(reserved.judge)

    @contextmanager
    def _on_host(self, weights: list[torch.Tensor]) -> Iterator[None]:
        with ExitStack() as waiting, self.lock.released():
            try:
                yield
            finally:
                waiting.enter_context(watchdog_paused())
            wanted = self._wanted
            if self.needs is None:  # or a large model would run out, and be built again with the whole card
                weight_bytes = sum(weight.nbytes for weight in weights if not torch.nn.parameter.is_lazy(weight))
                wanted = wanted.with_room_for(weight_bytes, self.card.memory_bytes)
            self._slots.resize(wanted.slots)
        self.device.limit_memory(wanted.judge)

    def _drop_a_large_model(self) -> None:
        if self._oracle and self._oracle.models.parameter_bytes > KEPT_MODEL_BYTES:
            self._oracle, self._baselines = None, {}
        gc.collect()
        self.device.release_memory()
