"""One workload's reference, with the memory that it needs on the card.

Whatever can change a verdict is settled while the reference is prepared, before any solution is called.
"""

import gc
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress

import torch

from harness.engine.judge.context.card_access import CardAccess
from harness.engine.judge.context.reference import Reference
from harness.engine.judge.context.reference_guard import ReferenceGuard, watchdog_paused
from harness.engine.memory_plan import KEPT_MODEL_BYTES, SURVEY_SHARES, MemoryPlan, Needs, OutOfMemory, Reservation
from harness.engine.problem.inputs import Inputs
from harness.engine.problem.interface import ProblemError
from harness.engine.reference.oracle import Oracle


class WorkloadContext:
    def __init__(self, inputs: Inputs, seed: int, access: CardAccess) -> None:
        self.inputs, self._seed, self._access = inputs, seed, access
        self.plan = MemoryPlan()  # what the reference needs by itself; every evaluation starts from it
        self.needs: Needs | None = None  # known once the reference has run
        self._wanted = Reservation(1.0, 1.0, 0)
        self._truth_dtypes: set[torch.dtype | None] = set()  # in which the reference has been prepared
        self._oracle: Oracle | None = None
        self._audit: tuple[str, ...] | None = None

    def oracle(self, plan: MemoryPlan, guard: ReferenceGuard) -> Oracle:
        if self._oracle is None or self._oracle.dtype != plan.truth_dtype:
            self._oracle = None
            self._oracle = self._prepared(plan, guard)
            self._truth_dtypes.add(plan.truth_dtype)
            self.needs = self._oracle.needs
            self._access.device.release_memory()
        return self._oracle

    def audit(self, reference: Reference) -> tuple[str, ...]:
        if self._audit is None:
            self._audit = reference.audit()
            self._access.device.release_memory()
        return self._audit

    def remember(self, failed: MemoryPlan, following: MemoryPlan) -> None:
        """Lets later evaluations start from `following`, unless a solution's calls are what narrowed its truth."""
        is_preparation = failed.truth_dtype not in self._truth_dtypes
        if failed == self.plan and (is_preparation or following.truth_dtype == failed.truth_dtype):
            self.plan = following

    @property
    def holds_much(self) -> bool:
        return self._oracle is not None and self._oracle.needs.is_heavy

    def free_memory(self) -> None:
        """Drops the models and answers. They are made again when asked for."""
        self._oracle = None
        self._drop_a_large_model()

    @contextmanager
    def on_the_card(self) -> Iterator[None]:
        """Shares the card. The memory that is reserved within is given back at the end."""
        with ExitStack() as held:
            held.enter_context(self._access.slots.in_use())
            held.enter_context(self._access.lock.shared())
            self._access.device.synchronize()  # which starts CUDA, or says why it cannot
            held.callback(self._drop_a_large_model)
            yield

    def reserve(self, plan: MemoryPlan, guard: ReferenceGuard) -> Reservation:
        """Waits for the memory that `plan` needs. The first time, the reference runs to show how much that is."""
        card = self._access.card
        may_try_more = self.needs is None and plan.can_take_more_of(card.device)
        for share in SURVEY_SHARES if may_try_more else ():
            self._ask_for(plan.reservation(None, card.memory_bytes, share))
            with suppress(OutOfMemory):
                self.oracle(plan, guard)
                break
            self._drop_a_large_model()
        if may_try_more and self.needs is None:
            raise OutOfMemory
        self._ask_for(reserved := plan.reservation(self.needs, card.memory_bytes))
        self.oracle(plan, guard)
        return reserved

    def _prepared(self, plan: MemoryPlan, guard: ReferenceGuard) -> Oracle:
        """Also settles how far the sizes are jittered, by the declared trials alone."""
        device = self._access.device
        while True:
            try:
                with guard.step("building the reference", calls=4):
                    device.take_peak_bytes()
                    oracle = Oracle(
                        self.inputs,
                        self._seed,
                        plan.truth_dtype,
                        allow_tf32=self.inputs.settings.allow_tf32,
                        on_host=self._on_host if self._access.is_gpu else nullcontext,
                        take_peak_bytes=device.take_peak_bytes,
                        before_call=self._give_way,
                    )
                for trial in oracle.jittered_trials():
                    with guard.step(trial.name, trial=trial):
                        oracle.try_call(trial)
                return oracle
            except ProblemError as error:
                if self._truth_dtypes or (calmer := self.inputs.with_less_jitter(str(error))) is None:
                    raise
                self.inputs = calmer

    def _ask_for(self, reserved: Reservation) -> None:
        """If the reference is yet to be built, the wait is put off until its constructor has run on the host."""
        slots, count = self._access.slots, reserved.slots if self._access.is_gpu else 0
        self._wanted = reserved
        if count <= len(slots):
            slots.resize(count)
        elif not (self._oracle and slots.grow_at_once(count)):  # which spares building a large model again
            self._drop_a_large_model()
            with self._access.lock.released():
                slots.resize(count if self._oracle else 0)
        self._access.limit_memory(reserved.judge)

    @contextmanager
    def _on_host(self, weights: list[torch.Tensor]) -> Iterator[None]:
        with ExitStack() as waiting, self._access.lock.released():
            try:
                yield
            finally:
                waiting.enter_context(watchdog_paused())
            wanted = self._wanted
            if self.needs is None:  # or a large model would run out, and be built again with the whole card
                weight_bytes = sum(weight.nbytes for weight in weights if not torch.nn.parameter.is_lazy(weight))
                wanted = wanted.with_room_for(weight_bytes, self._access.card.memory_bytes)
            self._access.slots.resize(wanted.slots)
        self._access.limit_memory(wanted.judge)

    def _give_way(self) -> None:
        """An answer takes several calls. A timing that had to wait for all of them would hold up every other judge."""
        if self._access.lock.is_awaited():
            self._access.device.synchronize()
            with watchdog_paused():
                self._access.lock.give_way()

    def _drop_a_large_model(self) -> None:
        if self._oracle and self._oracle.needs.parameter_bytes > KEPT_MODEL_BYTES:
            self._oracle = None
        gc.collect()
        self._access.device.release_memory()
