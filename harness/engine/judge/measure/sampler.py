"""Samples every cell in one worker: how many calls go in a block, how many blocks, and which calls are checked."""

import math
import random
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from itertools import chain, repeat
from statistics import median

from harness import sizes
from harness.engine.device import health
from harness.engine.device.base import Findings, TracedCall
from harness.engine.judge.checks.solution_checker import SolutionChecker
from harness.engine.judge.context.card_access import CardAccess
from harness.engine.judge.context.reference import Reference
from harness.engine.judge.context.rejection import Rejected, during, place
from harness.engine.judge.context.worker_client import WorkerClient
from harness.engine.judge.measure.blocks import Block, Blocks, BlockTime, sharing_the_card, timed_blocks
from harness.engine.judge.measure.cells import Cell
from harness.engine.timing import statistics
from harness.record import Caution, Launch, Verdict

# A block is long enough for what it costs beside its calls to matter little. A small budget shortens it.
_BLOCK_US, _BLOCKS_IN_BUDGET = (2_000.0, 16_000.0), 15
_DRAWING_FACTOR = 8  # drawing a block's inputs may take this many times as long as the block
_FEWEST_BLOCKS, _FEWEST_FURTHER_BLOCKS, _FEWEST_SLOW_BLOCKS = 6, 4, 3  # further: where other processes give more
_SPARE_BUDGETS = 2  # for the cells of a process together, since few cells average out less noise
_SLOW_CALL_US, _SLOW_FURTHER_CALL_US = 250_000.0, 50_000.0
_TIGHT_FOR_1_S = 0.015  # the half-width at which one process has been sampled enough, under that budget
_CHECKING_SHARE = 0.4  # of the budget, within which every witnessed call is checked
_LONG_CHECK_S = 0.3  # of one call. Others may use the card during such checks, though getting it back takes a while.
_UNREADABLE_BLOCKS = 3  # in a row, after which the outputs are copied to where the judge can read them
_SUSPICIOUS = 0.92  # a block this much faster than is usual, or than any that was checked, is checked in full
_EMPTY_BLOCKS = 7
_TRACED_CALLS, _TRACES, _TRACE_SPIN_US = 8, 3, 2000.0


@dataclass
class CellSamples:
    blocks: list[BlockTime] = field(default_factory=list)
    gpu_us: list[float] = field(default_factory=list)  # of single calls
    launches: tuple[Launch, ...] = ()
    findings: Findings = field(default_factory=Findings)
    count: int = 1  # of the calls in a block
    copies_outputs: bool = False

    @property
    def loop_us(self) -> float:
        return min((block.loop_us for block in self.blocks), default=0.0)

    def call_us(self, overhead_us: float, usual_reading_us: float) -> tuple[float, ...]:
        return tuple(
            statistics.undisturbed([b.call_us(overhead_us, usual_reading_us) for b in self.blocks], self.count)
        )


@dataclass(frozen=True)
class Samples:
    """What one process gave."""

    cells: list[CellSamples]
    empty_us: list[float]
    cautions: list[Caution]
    was_witnessed: bool
    cpu_drawing_s: float  # it counts against the budget for further processes
    check_s: float  # the least that checking one call took
    checked_calls: int


@dataclass(frozen=True)
class Effort:
    budget_s: float  # for each cell
    traced_calls: int  # for each cell, as far as the budget goes
    counts: tuple[int, ...] = ()  # of the calls in each cell's blocks, where an earlier process has shown them
    check_s: float = 0.0  # likewise

    @property
    def block_us(self) -> float:
        return min(max(1e6 * self.budget_s / _BLOCKS_IN_BUDGET, _BLOCK_US[0]), _BLOCK_US[1])

    def after(self, samples: Samples) -> "Effort":
        return replace(self, counts=tuple(cell.count for cell in samples.cells), check_s=samples.check_s)


class Sampler:
    def __init__(
        self,
        reference: Reference,
        worker: WorkerClient,
        checker: SolutionChecker | None,
        access: CardAccess,
        effort: Effort,
        secret: random.Random,
    ) -> None:
        """Without a `checker` the worker holds a baseline, which is trusted."""
        self._reference, self._worker, self._checker = reference, worker, checker
        self._access, self._effort, self._secret = access, effort, secret
        self._checking_s, self._check_s, self._checked_modes = 0.0, effort.check_s, set[str]()
        self._checked_calls = 0

    def sample(self, cells: Sequence[Cell]) -> Samples:
        """Raises Rejected. Tracing slows a process's launches for good, so it comes after all the loops."""
        access = self._access
        found = [CellSamples(findings=self._warm_up(cell) if access.is_gpu else Findings()) for cell in cells]
        with timed_blocks(cells, self._reference, self._worker, access, self._secret) as blocks:
            for cell, samples, count in zip(cells, found, chain(self._effort.counts, repeat(1)), strict=False):
                samples.count = min(count, blocks.most_calls(cell, 0, copies_outputs=False))
                self._loops(blocks, cell, samples, self._effort.budget_s * (1 + _SPARE_BUDGETS / len(cells)))
            empty_us = [] if self._checker else [blocks.empty_us(cells[-1].trial.mode) for _ in range(_EMPTY_BLOCKS)]
            cautions = health.inspect(access.card)
            for cell, samples in zip(cells, found, strict=True) if access.is_gpu and self._effort.traced_calls else ():
                self._traces(blocks, cell, samples)
            costs = blocks.cpu_drawing_s, self._check_s, self._checked_calls
            return Samples(found, empty_us, cautions, blocks.is_witnessed, *costs)

    def _warm_up(self, cell: Cell) -> Findings:
        """A new shape may mean compiling and tuning, which need not keep others off the card."""
        inputs = self._reference.draw(cell.trial)
        with during(place(self._reference.after_declared(cell.trial), inputs)):
            self._worker.rewind()
            is_profiled = cell.trial.shape.kind == sizes.NOMINAL and not self._effort.counts
            return self._worker.call(cell.trial, inputs, guarded_bytes=() if is_profiled else None)

    def _loops(self, blocks: Blocks, cell: Cell, samples: CellSamples, budget_s: float) -> None:
        """The first block of each size only warms the allocator and shows where the outputs lie."""
        is_warm, unreadable, fastest_checked_us = False, 0, math.inf
        deadline = time.monotonic() + budget_s
        while not self._has_enough(samples.blocks, is_late=time.monotonic() > deadline):
            block = blocks.run(
                cell, samples.count, samples.loop_us, is_fresh=is_warm, copies_outputs=samples.copies_outputs
            )
            unreadable = 0 if block.was_readable else unreadable + 1
            if self._resize(samples, block, blocks, is_warm=is_warm, is_unreadable=unreadable > _UNREADABLE_BLOCKS):
                is_warm, unreadable, fastest_checked_us, samples.blocks = False, 0, math.inf, []
            elif unreadable > _UNREADABLE_BLOCKS:
                self._reject(cell, "its outputs never lie where the judge can read them as the clock stops")
            elif is_warm and block.was_readable:
                usual_us = median([earlier.loop_us for earlier in samples.blocks] or [0.0])
                is_fastest = block.time.loop_us < _SUSPICIOUS * fastest_checked_us
                is_suspicious = block.time.loop_us < _SUSPICIOUS * usual_us or (is_fastest and bool(samples.blocks))
                self._check(blocks, block, is_suspicious=is_suspicious, is_due=is_fastest)
                fastest_checked_us = block.time.loop_us if is_fastest else fastest_checked_us
                samples.blocks.append(block.time)
            else:
                is_warm = True

    def _resize(
        self, samples: CellSamples, block: Block, blocks: Blocks, *, is_warm: bool, is_unreadable: bool
    ) -> bool:
        """Whether this block has shown that the next ones need more calls, or copies of their outputs."""
        starts_copying = not samples.copies_outputs and (block.witness.needs_copies or is_unreadable)
        samples.copies_outputs |= starts_copying
        most = blocks.most_calls(block.cell, block.held_bytes, copies_outputs=samples.copies_outputs)
        call_us = max(block.time.loop_us / samples.count, 1e6 * blocks.draw_s / _DRAWING_FACTOR)
        block_us = (
            _BLOCK_US[1] if block.cell.is_stateful else self._effort.block_us
        )  # a state is checked over a long run
        count = min(math.ceil(block_us / call_us), most)
        if starts_copying or count >= (2 if is_warm else 1.25) * samples.count:
            samples.count = count
            return True
        return False

    def _has_enough(self, blocks: Sequence[BlockTime], *, is_late: bool) -> bool:
        times_us = [block.loop_us or 1 for block in blocks]
        if len(times_us) < _FEWEST_SLOW_BLOCKS:
            return False
        has_other_processes = self._checker is None or bool(self._effort.counts)
        is_slow = min(times_us) > (_SLOW_FURTHER_CALL_US if has_other_processes else _SLOW_CALL_US)
        if is_slow or self._worker.is_past_half_time:
            return True
        is_calm = len(statistics.undisturbed(times_us, blocks[0].count)) >= _FEWEST_FURTHER_BLOCKS
        is_tight = statistics.within(times_us).half_width <= _TIGHT_FOR_1_S / math.sqrt(self._effort.budget_s)
        fewest = _FEWEST_FURTHER_BLOCKS if has_other_processes else _FEWEST_BLOCKS
        return len(times_us) >= fewest and (is_late or (is_calm and is_tight))

    def _reject(self, cell: Cell, message: str) -> None:
        raise Rejected(Verdict.INVALID, replace(place(self._reference.after_declared(cell.trial)), message=message))

    def _check(self, blocks: Blocks, block: Block, *, is_suspicious: bool = False, is_due: bool = False) -> None:
        """Checks all the witnessed calls while checks have cost little, and otherwise one, now and then.

        The worker learns which only after the block.
        """
        if self._checker is None:
            return
        mode, started = block.cell.trial.mode, time.monotonic()
        is_cheap = self._checking_s < _CHECKING_SHARE * self._effort.budget_s
        if is_suspicious or is_cheap or mode not in self._checked_modes or self._checker.strikes.is_suspect:
            chosen = list(block.witnessed)
        else:
            chosen = [self._secret.choice(block.witnessed)] if is_due or self._secret.random() < 0.2 else []
        with ExitStack() as sharing:
            for number in chosen:
                if self._check_s > _LONG_CHECK_S and self._access.lock.is_exclusive:
                    sharing.enter_context(sharing_the_card(self._worker, self._access))
                before = time.monotonic()
                blocks.check(block, number, self._checker)
                self._check_s = min(self._check_s or math.inf, time.monotonic() - before)
        self._checked_modes.add(mode)
        self._checked_calls += len(chosen)
        self._checking_s += time.monotonic() - started

    def _traces(self, blocks: Blocks, cell: Cell, samples: CellSamples) -> None:
        """A trace is on the worker's word. One that does not span the judge's time for its block is not used."""
        count, calls, failed = min(samples.count, _TRACED_CALLS), list[TracedCall](), 0
        deadline = time.monotonic() + self._effort.budget_s
        ranks = self._checker is not None and self._effort.traced_calls > _TRACED_CALLS
        while failed < _TRACES:
            block = blocks.run(cell, count, 0.0, is_fresh=True, trace_after_us=_TRACE_SPIN_US)
            if ranks:
                lasting = block.witnessed[-1:] if samples.copies_outputs else block.witnessed
                self._check(blocks, replace(block, witnessed=lasting), is_due=True)
            if len(block.trace.calls) != count or block.trace.span_us < 0.8 * block.time.loop_us - _TRACE_SPIN_US / 2:
                failed += 1
                continue
            calls += block.trace.calls[count > 2 :]  # the first finds the weights cold
            unfinished = sum(call.unfinished for call in calls)
            if unfinished > 1 and self._checker:
                self._reject(cell, "kernels on another stream outlast the call: make the caller's stream wait for them")
            has_enough = len(calls) >= self._effort.traced_calls - 1 or time.monotonic() > deadline
            if has_enough and (len(calls) > 2 or not unfinished):
                break
        samples.gpu_us = [max(call.time_us, 1.0) for call in calls]
        typical_us = median(samples.gpu_us or [0.0])
        samples.launches = min(calls, key=lambda call: abs(call.time_us - typical_us)).launches if calls else ()
