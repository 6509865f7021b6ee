"""Decides how a large problem is fitted into memory: who gets how much, what is kept, and what is given up."""

import math
from dataclasses import dataclass, replace

import torch

from harness.engine.model.arguments import dtype_name
from harness.settings import Settings
from harness.system import memory
from harness.system.cards import Card
from harness.system.lock import SLOTS

_TRUTH_DTYPES = (torch.float64, torch.float32, None)  # tried in this order; None is the reference's own
_RESERVABLE_SHARE = 0.82  # of a card; the rest is for each judge's context, staging buffer and kept answers
SURVEY_SHARES = (0.2, 1.0)  # tried in turn for a reference whose needs are not known yet
_COPIES_OF_WEIGHTS = 4  # while the float64 model is made: the reference's, a copy, and that one at twice the width
_CONTEXT_BYTES = 1 << 30  # of a worker, with its libraries
_COPIES_OF_A_CALL = 3  # of its inputs and outputs: the solution's, eager's and the answer's
_COPIES_BESIDE_AN_ANSWER = 2  # of a call: the estimate that was missed, and the solution's results
_COPIES_OF_A_STATE = 12  # that come after the first answer: twins of the model, and snapshots of each
_SECOND_TRY = 2.5  # times the first reservation. To wait for the whole card would stop all other evaluations.

HEAVY_BYTES = 16 << 20  # of a call or a model. From here on, a result close to eager's needs no float64 run,
HEAVY_FLOPS = 2e9  # and likewise from this much work
LARGE_CALL_BYTES = 1 << 30  # from here on, judge and worker hand cached memory back around a float64 run
LARGE_TENSOR_BYTES = 256 << 20  # from here on, a result is not copied, and its truth is kept in float32
LARGE_MODEL_BYTES = 64 << 20  # above this, a second model is a copy, and building one does not hold the card
KEPT_MODEL_BYTES = 1 << 30  # of parameters; a larger model is not kept on the card between evaluations
KEPT_BYTES = 512 << 20  # of answers, for a problem's other solutions
KEPT_ANSWER_BYTES = KEPT_BYTES // 32
ARENA_BYTES = {"cuda": 4 << 30, "cpu": 64 << 20}  # of the inputs of a timed block, and of its outputs
CPU_PANEL_BYTES = 16 << 20  # of inputs; beyond it a CPU times the nominal shape alone


class OutOfMemory(Exception):
    """The judge ran out of memory."""


class NeedsMoreMemory(Exception):
    """The solution ran out of its share of the card's memory."""


@dataclass(frozen=True)
class Needs:
    """What a reference was seen to take. The peaks are only known on a card."""

    eager_bytes: int  # at the peak of one call, with its inputs and weights
    truth_bytes: int  # at the peak of working out one answer
    call_bytes: int
    is_jittered: bool
    state_bytes: int = 0  # of a model whose calls change it
    input_bytes: int = 0
    parameter_bytes: int = 0
    flops: float = 0.0

    @property
    def is_heavy(self) -> bool:
        """Whether a true answer costs so much that eager's result is tried first. That changes no verdict."""
        return max(self.call_bytes, self.parameter_bytes) > HEAVY_BYTES or self.flops > HEAVY_FLOPS

    @property
    def is_large(self) -> bool:
        """Whether judge and worker must hand cached memory back and forth."""
        return self.call_bytes >= LARGE_CALL_BYTES


@dataclass(frozen=True)
class Reservation:
    """Shares of a card's memory, and the slots of its lock that stand for them."""

    judge: float
    worker: float
    slots: int

    def with_room_for(self, weight_bytes: int, card_bytes: int) -> "Reservation":
        """For a reference's first run, once its constructor has shown how large its weights are."""
        return MemoryPlan().reservation(None, card_bytes, self.judge + _COPIES_OF_WEIGHTS * weight_bytes / card_bytes)


@dataclass(frozen=True)
class MemoryPlan:
    """An evaluation that does not fit starts again: with more memory, the whole card, and then a narrower truth."""

    growth: float = 1.0  # of its reservation
    whole_card: bool = False
    given_up: tuple[str, ...] = ()  # why each of the wider dtypes is not used

    @property
    def truth_dtype(self) -> torch.dtype | None:
        return _TRUTH_DTYPES[len(self.given_up)]

    @property
    def notes(self) -> tuple[str, ...]:
        instead = f"in {dtype_name(self.truth_dtype)} without TF32" if self.truth_dtype else "in its own precision"
        return tuple(
            f"The reference cannot run in float64 ({why}), so it was run {instead}." for why in self.given_up[:1]
        )

    def reservation(self, needs: Needs | None, card_bytes: int, survey_share: float = SURVEY_SHARES[0]) -> Reservation:
        """The solution gets twice what eager took. Jittered sizes may be tripled under stress."""
        judge, worker = survey_share, 0.0
        if needs is not None and card_bytes:
            growth = 3.2 if needs.is_jittered else 1.1
            most_bytes = max(needs.truth_bytes, needs.eager_bytes) + _COPIES_BESIDE_AN_ANSWER * needs.call_bytes
            judge = (growth * most_bytes + _COPIES_OF_A_STATE * needs.state_bytes + 2 * KEPT_BYTES) / card_bytes
            worker = (growth * 2 * needs.eager_bytes + _CONTEXT_BYTES) / card_bytes
        context = _CONTEXT_BYTES / (card_bytes or math.inf)
        slots = math.ceil((self.growth * (judge + worker) + context) / _RESERVABLE_SHARE * SLOTS)
        if self.whole_card or slots >= SLOTS:
            return Reservation(1.0, 1.0, SLOTS)
        to_fill_them = (slots / SLOTS * _RESERVABLE_SHARE - context) / (judge + worker) if worker else 1.0
        return Reservation(judge * to_fill_them, worker * to_fill_them, slots)

    def can_take_more_of(self, device: str) -> bool:
        return device == "cuda" and not self.whole_card

    def with_more_memory(self, needs: Needs | None, card_bytes: int) -> "MemoryPlan":
        grown = replace(self, growth=_SECOND_TRY)
        leaves_room = needs is not None and grown.reservation(needs, card_bytes).slots < SLOTS
        return grown if leaves_room and grown != self else replace(self, whole_card=True)

    def narrowed(self, why: str) -> "MemoryPlan":
        return replace(self, given_up=(*self.given_up, why))

    def after_running_out(self, needs: Needs | None, card: Card) -> "MemoryPlan | None":
        """The plan to try once the judge has run out of memory under this one, or None if none is left."""
        if self.can_take_more_of(card.device):
            return self.with_more_memory(needs, card.memory_bytes)
        return self.narrowed("it does not fit in memory") if self.truth_dtype else None


def unfair_share(needs: Needs | None, card_bytes: int, free_bytes: int, judge_bytes: int) -> str:
    """Why running out of a card's memory was not the solution's fault. Empty if it was.

    `free_bytes` is what it could have had. That must be half the card, and no less than the reference took.
    """
    if free_bytes >= max(card_bytes / 2, (needs.eager_bytes if needs else 0) + _CONTEXT_BYTES):
        return ""
    others_bytes = card_bytes - free_bytes - judge_bytes
    fix = "End those" if others_bytes > judge_bytes else "Use a larger card or smaller sizes"
    return (
        f"out of GPU memory, with only {free_bytes / 2**30:.1f} GiB left for the solution: "
        f"the judge holds {judge_bytes / 2**30:.1f} GiB, and other processes {others_bytes / 2**30:.1f}. {fix}"
    )


def check_room_on_host(settings: Settings, needs: Needs) -> None:
    """Raises OutOfMemory unless a worker fits beside the judge. On the CPU, the judge's limit does not cover it."""
    needed_bytes = _COPIES_OF_A_CALL * needs.call_bytes + 2 * needs.parameter_bytes
    if settings.device == "cpu" and needed_bytes > memory.free_bytes():
        raise OutOfMemory


def check_room_in_worker(settings: Settings, call_bytes: int) -> None:
    """Raises OutOfMemory unless a call on the CPU, with its intermediates, stays within the solution's own limit."""
    if settings.device == "cpu" and _COPIES_OF_A_CALL * call_bytes > min(
        memory.solution_limit_bytes(settings), memory.free_bytes()
    ):
        raise OutOfMemory


def arena_room_bytes(device: str) -> int:
    """For a timing, which has the card to itself. It holds the inputs twice, and the outputs once or twice."""
    free_bytes = torch.cuda.mem_get_info()[0] if device == "cuda" else memory.free_bytes()
    return min(ARENA_BYTES[device], free_bytes // 6)


def is_out_of_memory(error: BaseException | None) -> bool:
    """Only torch's CUDA allocator has an exception type for it. The other allocators are known by their messages."""
    phrases = ("can't allocate memory", "out of memory", "_ALLOC_FAILED", "bad_alloc")
    while error is not None:
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or any(phrase in str(error) for phrase in phrases):
            return True
        error = error.__cause__
    return False
