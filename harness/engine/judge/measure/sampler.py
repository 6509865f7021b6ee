"""Samples one mode at one shape, by the best clock that works, and holds the worker to the judge's own clock."""

import itertools
import math
import operator
import random
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from statistics import median

from harness.engine.device import health
from harness.engine.device.base import Reading, TracedCall
from harness.engine.device.roofline import rates_of
from harness.engine.judge.checks.solution_checker import SolutionChecker
from harness.engine.judge.context.rejection import Rejected
from harness.engine.judge.measure.timed_calls import EAGER, SOLUTION, TimedCalls
from harness.engine.model.seeds import derive_seed
from harness.engine.timing import outside_clock
from harness.engine.timing.statistics import StoppingRule, best_of_two, sampling_error, speedup, wall_speedup
from harness.record import Timing, Verdict

BLOCK = 16
SHORTEST_SPIN_US = 300.0
_EVENT_OVERHEAD_US = 15.0  # a larger gap between the two clocks is time that the kernels do not account for
_SUSPICIOUS = 0.75  # a call this much faster than every checked one is checked too
_IN_A_ROW_BELOW_US = {"cuda": 150, "cpu": 0}  # on the CPU it would favour the side that need not wake for each call
_SHORT_BLOCK_US = 10_000  # longer calls come in half blocks, of which one is enough if it is tight
_SLOW_CALL_US = 20_000
LONG_CALL_US = 2_000
# By a call's time, of which the host is ever less. With their lead-ins, 8 rounds are within BLOCK calls of the state.
_WALL_BLOCKS = {500: (8, 8), LONG_CALL_US: (8,), _SLOW_CALL_US: (3,), math.inf: (1,)}
_COARSE_ROUNDS, _COARSE_SPREAD = 2, 1.03
_TRIES = 3  # for so few rounds, of which one wait for a core can spoil all
_FAR_BEHIND = ((8.0, 100.0), (3.0, 10_000.0))  # this many times eager's time, in calls this long in microseconds
Sides = list[list[float]]  # the solution's samples, eager's, and torch.compile's


class Sampler:
    def __init__(self, checker: SolutionChecker, rounds: TimedCalls) -> None:
        self._rounds, self._attempt, self._worker = rounds, checker.attempt, checker.worker
        self._card = checker.attempt.context.card
        self._chooser = random.Random(derive_seed(checker.oracle.seed, "checked", rounds.mode, rounds.shape))
        self._fastest_checked_us = math.inf
        self.was_corrected = False  # the judge's clock stands in for some of the worker's times

    def measure(self) -> Timing:
        rounds, on_gpu = self._rounds, self._card.device == "cuda"
        rounds.rewind()
        warm = rounds.play(rounds.longest_spin_us)
        is_slow = max(reading.time_us for reading in warm) > _SLOW_CALL_US
        if not is_slow:
            warm = rounds.play(rounds.longest_spin_us)
        self._in_a_row = False
        self._block_size = BLOCK // 2 if min(reading.time_us for reading in warm) > _SHORT_BLOCK_US else BLOCK
        taken = self._coarsely() if _is_far_behind([[reading.time_us] for reading in warm]) else None
        if taken is None:
            self._in_a_row = min(r.time_us for r in warm) < _IN_A_ROW_BELOW_US[self._card.device] and not is_slow
            taken = next(filter(None, self._try_clocks(warm)))
        clock, sides = taken
        solution, eager, *compiled = (tuple(round(value, 3) for value in samples) for samples in sides)
        found, walls = speedup(eager, solution, clock, rounds.operators), self._walls(sides) if on_gpu else sides
        return Timing(
            rounds.mode,
            rounds.where.shape,
            clock,
            solution,
            eager,
            found,
            median(walls[SOLUTION]),
            median(walls[EAGER]),
            compiled_us=compiled[0] if compiled else (),
            speedup_vs_compile=speedup(compiled[0], solution, clock, rounds.operators) if compiled else None,
            floor_us=self._floor_us() if on_gpu else None,
            wall_speedup=wall_speedup(walls[EAGER], walls[SOLUTION], eager, solution) if on_gpu else found,
        )

    def _coarsely(self) -> tuple[str, Sides] | None:
        """A few samples of a solution that is far slower than eager. None if they show that it is not."""
        on_gpu = self._card.device == "cuda"
        self._rounds.check()  # each of so few calls is checked, from the round that has just been played
        for _ in range(_TRIES if on_gpu else 1):
            spin_us = self._rounds.longest_spin_us * on_gpu
            played, added_us, is_corrected = self._examined(spin_us, [_COARSE_ROUNDS], first=True)
            sides = [[reading.time_us for reading in side] for side in zip(*played, strict=True)]
            sides[SOLUTION] = list(map(operator.add, sides[SOLUTION], added_us))
            if not is_corrected and all(max(side) < _COARSE_SPREAD * min(side) + _EVENT_OVERHEAD_US for side in sides):
                break
        if _is_far_behind(sides):
            self.was_corrected |= is_corrected
            return "events" if on_gpu else "host", sides
        self._rounds.rewind()
        return None

    def _try_clocks(self, warm: Sequence[Reading]) -> Iterator[tuple[str, Sides] | None]:
        """The clocks, best first. Tracing slows the host, so it only serves where a spin hides the host."""
        longest_us, host_us = self._rounds.longest_spin_us, max(reading.host_us for reading in warm)
        is_long = min(reading.time_us for reading in warm) > LONG_CALL_US  # events then do nearly as well
        if self._card.device == "cpu":
            yield self._sample("host", 0.0)
        if (spin_us := SHORTEST_SPIN_US + 2 * host_us) < longest_us:
            yield self._sample("cupti", spin_us)
        if host_us < (1 if is_long else 3) * longest_us:  # one slow call on a busy host proves nothing
            yield self._sample("cupti", longest_us)
        yield self._sample("events", longest_us)

    def _sample(self, clock: str, spin_us: float) -> tuple[str, Sides] | None:
        """Each side's samples, or None if the clock does not serve."""
        rounds, rule = self._rounds, StoppingRule(self._attempt.settings.time_budget_s)
        sides: dict[int, list[float]] = defaultdict(list)
        started = math.inf
        while True:
            if clock == "cupti":
                rounds.start_trace(attribute=False)
            started = min(started, time.monotonic())  # a process's first trace is slow to start
            blocks = [self._block_size] * (1 + self._in_a_row)
            played, added_us, is_corrected = self._examined(spin_us, blocks, first=not sides)
            self.was_corrected |= is_corrected
            readings = list(zip(*played, strict=True))
            times_us = [[reading.time_us for reading in side] for side in readings]
            if clock == "cupti":
                traces = rounds.stop_trace(len(played))
                if traces is None or not all(map(partial(_accounts_for, spin_us), traces, readings)):
                    rounds.rewind()
                    return None
                times_us = _traced_times(traces)
            times_us[SOLUTION] = list(map(operator.add, times_us[SOLUTION], added_us))
            for side, block_us in enumerate(times_us):
                sides[side] += best_of_two(block_us) if self._in_a_row else block_us
            is_done = rule.is_done(sides[EAGER], sides[SOLUTION], clock, time.monotonic() - started)
            if len(played) < BLOCK and is_corrected:  # it takes a whole block to prove a forgery
                self._block_size, is_done = BLOCK, False
            elif len(sides[EAGER]) < BLOCK:
                is_done = sampling_error(sides[EAGER], sides[SOLUTION]) <= rule.tight
            if is_done or self._worker.is_past_half_time:
                return clock, list(sides.values())
            rounds.rewind()

    def _walls(self, on_the_gpu: Sides) -> Sides:
        """Samples of the time from a call to an idle device. More are taken where they decide the rank."""
        settings, longest_us = self._attempt.settings, max(map(median, on_the_gpu))
        blocks = next(blocks for below_us, blocks in _WALL_BLOCKS.items() if longest_us < below_us)
        self._rounds.wants_lead_in = longest_us < LONG_CALL_US
        self._in_a_row = False  # that would favour eager, whose process need not wake for each call
        rule, started, sides = StoppingRule(settings.time_budget_s), time.monotonic(), Sides([[], []])
        usual_us = [_COARSE_SPREAD * median(side) + LONG_CALL_US / 2 for side in on_the_gpu]
        for turn in itertools.count(1):
            for _ in range(_TRIES):
                self._rounds.rewind()
                played, added_us, is_corrected = self._examined(0.0, blocks, first=False)
                if not is_corrected:
                    break
            self.was_corrected |= is_corrected
            cold = {*itertools.accumulate(blocks, initial=0)} if self._rounds.wants_lead_in else set()  # no lead-in
            for number in sorted({*range(len(played))} - cold):
                sides[SOLUTION].append(played[number][SOLUTION].time_us + added_us[number])
                sides[EAGER].append(played[number][EAGER].time_us)
            is_odd = longest_us > LONG_CALL_US and any(map(operator.gt, map(median, sides), usual_us))
            is_tight = rule.is_done(sides[EAGER], sides[SOLUTION], "events", time.monotonic() - started)
            if (is_tight or settings.rank != "wall" or self._worker.is_past_half_time) and (
                turn >= _TRIES or not is_odd
            ):
                break
        self._rounds.wants_lead_in = False
        return sides

    def _examined(
        self, spin_us: float, blocks: Sequence[int], first: bool
    ) -> tuple[list[list[Reading]], list[float], bool]:
        """Plays blocks of rounds. Also returns what the judge's clock adds to each of the solution's times, and whether
        that is much. Raises Rejected if that clock shows them to be forged.
        """
        rounds, worker, played = self._rounds, self._worker, list[list[Reading]]()
        worker.observations, rounds.overheads_us, waited_before_us = [], [], worker.waited_us()
        for count in blocks:
            if played:
                rounds.rewind()
            played += self._block(count, spin_us, first and not played)
        calls, worker.observations, waited_after_us = worker.observations, None, worker.waited_us()
        is_known = waited_before_us is not None and waited_after_us is not None
        signals = "card" if spin_us and self._card.device == "cuda" else "host"
        examine = partial(outside_clock.examine, calls, signals, median(rounds.overheads_us))
        found = examine(((waited_after_us or 0) - (waited_before_us or 0)) / len(calls) if is_known else None)
        if found.forgery and any(caution.kind == "shared_card" for caution in health.inspect(self._card)):
            found = examine(None)  # it may have waited for the card
        if found.forgery:
            raise Rejected(Verdict.INVALID, replace(rounds.where, trial="timed calls", message=found.forgery))
        added_us = [time_us - call.reported_us for time_us, call in zip(found.times_us, calls, strict=True)]
        return played, added_us, found.is_corrected

    def _block(self, count: int, spin_us: float, first: bool) -> list[list[Reading]]:
        """Plays `count` rounds. It checks the last, some others at random, and any that is suspiciously fast."""
        others = 2 if first else int(count == BLOCK)
        chosen = {count - 1, *self._chooser.sample(range(count - 1), min(others, count - 1))}
        block: list[list[Reading]] = []
        while len(block) < count:
            suspicious_us = _SUSPICIOUS * self._fastest_checked_us
            if self._in_a_row and not self._rounds.is_suspect:
                until_checked = min(number for number in chosen if number >= len(block)) + 1 - len(block)
                block += self._rounds.play_in_a_row(until_checked, spin_us, suspicious_us)
            else:
                block.append(self._rounds.play(spin_us))
            time_us = block[-1][SOLUTION].time_us
            if len(block) - 1 in chosen or time_us < suspicious_us or self._rounds.is_suspect:
                self._rounds.check()
                self._fastest_checked_us = min(self._fastest_checked_us, time_us)
        return block

    def _floor_us(self) -> float:
        with self._attempt.guard.step("counting its work"):
            work = self._rounds.count_work()
            return rates_of(self._card).floor_us(work.read_bytes, work.written_bytes, work.flops)


def _is_far_behind(sides: Sides) -> bool:
    fastest_us = min(sides[SOLUTION])
    return any(fastest_us > max(factor * min(sides[EAGER]), least_us) for factor, least_us in _FAR_BEHIND)


def _traced_times(traces: Sequence[Sequence[TracedCall]]) -> Sides:
    """Each call's time. The gaps in a solution's trace are on its word, so it gets little more off than eager does."""
    times_us = [[call.time_us for call in calls] for calls in traces]
    most_off_us = _EVENT_OVERHEAD_US + 3 * median(call.span_us - call.time_us for call in traces[EAGER])
    times_us[SOLUTION] = [max(call.time_us, call.span_us - most_off_us) for call in traces[SOLUTION]]
    return times_us


def _accounts_for(spin_us: float, calls: Sequence[TracedCall], readings: Sequence[Reading]) -> bool:
    """Whether a trace can be trusted: the host was done within the spin, and its kernels span the two events."""
    if min(call.time_us for call in calls) < 0.01 or median(reading.host_us for reading in readings) > spin_us:
        return False
    unseen_us = median(reading.time_us - call.span_us for call, reading in zip(calls, readings, strict=True))
    return abs(unseen_us) < _EVENT_OVERHEAD_US
