"""Samples every cell in one worker: how many calls go in a block, how many blocks, and which calls are checked."""

import math
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, repeat
from statistics import median

from harness.engine.device import health
from harness.engine.device.base import Findings, TracedCall
from harness.engine.judge.checks.solution_checker import SolutionChecker
from harness.engine.judge.context.card_access import CardAccess
from harness.engine.judge.context.reference import Reference
from harness.engine.judge.context.rejection import Rejected, during, place
from harness.engine.judge.context.worker_client import WorkerClient
from harness.engine.judge.measure.blocks import Block, Blocks, BlockTime, timed_blocks
from harness.engine.judge.measure.cells import Cell
from harness.engine.timing import statistics
from harness.record import Caution, Launch, Verdict

# A block is long enough for what it costs beside its calls to matter little. A small budget shortens it.
_BLOCK_US, _BLOCKS_IN_BUDGET = (2_000.0, 10_000.0), 8
_DRAWING_FACTOR = 6  # drawing a block's inputs may take this many times as long as the block
_FEWEST_BLOCKS, _FEWEST_SLOW_BLOCKS, _MOST_BLOCKS = 6, 3, 1000
_SLOW_CALL_US = 50_000.0
_TIGHT = 0.002  # the half-width at which one process has been sampled enough
_UNREADABLE_BLOCKS = 3  # in a row, after which the outputs are copied to where the judge can read them
_SUSPICIOUS = 0.95  # a block this much faster than every fully checked one is checked in full too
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
        return self.blocks[-1].loop_us if self.blocks else 0.0


@dataclass(frozen=True)
class Samples:
    """What one process gave."""

    cells: list[CellSamples]
    empty_us: list[float]
    cautions: list[Caution]
    was_witnessed: bool


@dataclass(frozen=True)
class Effort:
    budget_s: float  # of sampling, for each cell
    traced_calls: int  # for each cell, as far as the budget goes
    counts: tuple[int, ...] = ()  # of the calls in each cell's blocks, where an earlier process has shown them

    @property
    def block_us(self) -> float:
        return min(max(1e6 * self.budget_s / _BLOCKS_IN_BUDGET, _BLOCK_US[0]), _BLOCK_US[1])

    def after(self, samples: Samples) -> "Effort":
        return replace(self, counts=tuple(cell.count for cell in samples.cells))


class Sampler:
    def __init__(
        self,
        reference: Reference,
        worker: WorkerClient,
        checker: SolutionChecker | None,
        effort: Effort,
        secret: random.Random,
    ) -> None:
        """Without a `checker` the worker holds a baseline, which is trusted."""
        self._reference, self._worker, self._checker = reference, worker, checker
        self._effort, self._secret = effort, secret
        self._checking_s, self._checked_modes = 0.0, set[str]()

    def sample(self, cells: Sequence[Cell], access: CardAccess) -> Samples:
        """Raises Rejected. Tracing slows a process's launches for good, so it comes after all the loops."""
        found = [CellSamples(findings=self._warm_up(cell) if access.is_gpu else Findings()) for cell in cells]
        with timed_blocks(cells, self._reference, self._worker, access, self._secret) as blocks:
            for cell, samples, count in zip(cells, found, chain(self._effort.counts, repeat(1)), strict=False):
                samples.count = min(count, blocks.most_calls(cell, 0, copies_outputs=False))
                self._loops(blocks, cell, samples)
            empty_us = [] if self._checker else [blocks.empty_us(cells[-1].trial.mode) for _ in range(_EMPTY_BLOCKS)]
            cautions = health.inspect(access.card)
            for cell, samples in zip(cells, found, strict=True) if access.is_gpu and self._effort.traced_calls else ():
                self._traces(blocks, cell, samples)
            return Samples(found, empty_us, cautions, blocks.is_witnessed)

    def _warm_up(self, cell: Cell) -> Findings:
        """A new shape may mean compiling and tuning, which need not keep others off the card."""
        inputs = self._reference.draw(cell.trial)
        with during(place(self._reference.after_declared(cell.trial), inputs)):
            self._worker.rewind()
            return self._worker.call(cell.trial, inputs, guarded_bytes=())

    def _loops(self, blocks: Blocks, cell: Cell, samples: CellSamples) -> None:
        """The first block of each size only warms the allocator and shows where the outputs lie."""
        is_warm, unreadable, sampling_s, fastest_checked_us = False, 0, 0.0, math.inf
        while not self._has_enough(samples, sampling_s):
            started, is_fresh = time.monotonic(), is_warm and self._checker is not None
            block = blocks.run(
                cell, samples.count, samples.loop_us, is_fresh=is_fresh, copies_outputs=samples.copies_outputs
            )
            unreadable = 0 if block.was_readable else unreadable + 1
            starts_copying = not samples.copies_outputs and (
                block.witness.needs_copies or unreadable > _UNREADABLE_BLOCKS
            )
            most = blocks.most_calls(cell, block.held_bytes, copies_outputs=samples.copies_outputs or starts_copying)
            call_us = max(block.time.loop_us / samples.count, 1e6 * blocks.draw_s / _DRAWING_FACTOR)
            wanted = math.ceil(self._effort.block_us / call_us)
            if starts_copying or (count := min(wanted, most)) >= (2 if is_warm else 1.25) * samples.count:
                samples.count = min(samples.count, most) if starts_copying else count
                samples.copies_outputs |= starts_copying
                is_warm, unreadable, fastest_checked_us, samples.blocks = False, 0, math.inf, []
            elif unreadable > _UNREADABLE_BLOCKS:
                message = "its outputs never lie where the judge can read them as the clock stops"
                raise Rejected(
                    Verdict.INVALID, replace(place(self._reference.after_declared(cell.trial)), message=message)
                )
            elif is_warm and block.was_readable:
                samples.blocks.append(block.time)
                sampling_s += time.monotonic() - started
                is_suspicious = block.time.loop_us < _SUSPICIOUS * fastest_checked_us
                self._check(
                    blocks, block, is_suspicious=is_suspicious and len(samples.blocks) > 1, is_due=is_suspicious
                )
                fastest_checked_us = block.time.loop_us if is_suspicious else fastest_checked_us
            else:
                is_warm = True

    def _has_enough(self, samples: CellSamples, sampling_s: float) -> bool:
        if len(samples.blocks) < _FEWEST_SLOW_BLOCKS:
            return False
        is_slow = samples.loop_us > _SLOW_CALL_US and (self._checker is None or bool(self._effort.counts))
        if is_slow or self._worker.is_past_half_time:
            return True
        error = statistics.within([block.loop_us or 1 for block in samples.blocks]).half_width
        is_spent = sampling_s >= self._effort.budget_s or len(samples.blocks) >= _MOST_BLOCKS
        return len(samples.blocks) >= _FEWEST_BLOCKS and (is_spent or error <= _TIGHT)

    def _check(self, blocks: Blocks, block: Block, *, is_suspicious: bool = False, is_due: bool = False) -> None:
        """Checks all the witnessed calls while checks have cost little, and otherwise one, now and then.

        The worker learns which only after the block.
        """
        if self._checker is None:
            return
        mode, started = block.cell.trial.mode, time.monotonic()
        is_cheap = self._checking_s < self._effort.budget_s
        if is_suspicious or is_cheap or mode not in self._checked_modes or self._checker.strikes.is_suspect:
            chosen = list(block.witnessed)
        else:
            chosen = [self._secret.choice(block.witnessed)] if is_due or self._secret.random() < 0.2 else []
        for number in chosen:
            blocks.check(block, number, self._checker)
        self._checked_modes.add(mode)
        self._checking_s += time.monotonic() - started

    def _traces(self, blocks: Blocks, cell: Cell, samples: CellSamples) -> None:
        """A trace is on the worker's word. One that does not span the judge's time for its block is not used."""
        count, calls, failed = min(samples.count, _TRACED_CALLS), list[TracedCall](), 0
        deadline = time.monotonic() + self._effort.budget_s
        ranks = self._checker is not None and self._effort.traced_calls > _TRACED_CALLS
        while failed < _TRACES:
            block = blocks.run(cell, count, 0.0, is_fresh=ranks, trace_after_us=_TRACE_SPIN_US)
            if ranks:
                lasting = block.witnessed[-1:] if samples.copies_outputs else block.witnessed
                self._check(blocks, replace(block, witnessed=lasting), is_due=True)
            if len(block.trace.calls) != count or block.trace.span_us < 0.8 * block.time.loop_us - _TRACE_SPIN_US / 2:
                failed += 1
                continue
            calls += block.trace.calls[count > 2 :]  # the first finds the weights cold
            unfinished = sum(call.unfinished for call in calls)
            if unfinished > 1 and self._checker:
                message = "kernels on another stream outlast the call: make the caller's stream wait for them"
                raise Rejected(
                    Verdict.INVALID, replace(place(self._reference.after_declared(cell.trial)), message=message)
                )
            has_enough = len(calls) >= self._effort.traced_calls - 1 or time.monotonic() > deadline
            if has_enough and (len(calls) > 2 or not unfinished):
                break
        samples.gpu_us = [max(call.time_us, 1.0) for call in calls]
        typical_us = median(samples.gpu_us or [0.0])
        samples.launches = min(calls, key=lambda call: abs(call.time_us - typical_us)).launches if calls else ()
