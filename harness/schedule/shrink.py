"""Shrinks a failure by replaying simpler and smaller calls, and finds settings under which a run repeats it."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from harness.engine.protocol.evaluating import Order
from harness.errors import HarnessError
from harness.job import Job
from harness.record import Failure, Record, Verdict
from harness.results.shrinking import Shrunk, Sizes, simplest_calls, smallest_sizes, symptom
from harness.schedule.evaluator import Evaluator, run_order
from harness.settings import Settings
from harness.sizes import NOMINAL, Size
from harness.trial import BACKWARD, History, Shape

SEARCH_S = 300.0  # after which the smallest failure so far is the result


def shrink(evaluator: Evaluator, job: Job, record: Record, on_smaller: Callable[[Failure], None]) -> Shrunk:
    """Shrinks the record's first failure, which must name its calls. Raises HarnessError if it does not come again."""
    search = _Search(evaluator, job, record, on_smaller)
    if found := search.by_replays() or search.by_whole_runs():
        return Shrunk(*found, search.tries, search.is_complete)
    raise HarnessError(
        f"The failure did not come again in {search.tries} tries here, so it was not shrunk. It may be a race or "
        "uninitialised memory, which --sanitize finds, or need the card that it was judged on."
    )


class _Search:
    def __init__(self, evaluator: Evaluator, job: Job, record: Record, on_smaller: Callable[[Failure], None]) -> None:
        self._evaluator, self._job, self._on_smaller = evaluator, job, on_smaller
        self._original, self._jittered = record.failures[0], record.jittered_sizes or tuple[Size, ...]()
        self._settings = replace(
            record.settings, device=evaluator.card.device, seed=record.seed, sanitize=False, kernelbench_rule=False,
            compile_baseline=False,
        )  # fmt: skip
        self._replayed: dict[History, Failure | None] = {}
        self._ran: dict[Settings, Failure | None] = {}
        self._deadline, self.is_complete = time.monotonic() + SEARCH_S, True

    @property
    def tries(self) -> int:
        return len(self._replayed) + len(self._ran)

    def by_replays(self) -> tuple[Failure, Settings] | None:
        """The quick way: only the calls in question are made, and one reference serves them all."""
        if not (failure := self._replay(self._original.calls)):
            return None
        calls, before = failure.calls, None
        while calls != before:
            before = calls
            calls = self._up_to_failure(simplest_calls(calls, self._fails))
            for shape in dict.fromkeys(call.shape for call in reversed(calls)):
                calls = self._with_smallest(calls, shape)
        failure = self._replayed[calls] or failure
        for settings in self._settings_to_repeat(failure):
            if again := self._run(settings):
                return (replace(again, calls=failure.calls) if settings.only_sizes else failure), settings
        return None

    def by_whole_runs(self) -> tuple[Failure, Settings] | None:
        """For a failure that no replay shows: in timed calls or random draws, or with one call's exact values."""
        settings = next(filter(self._run, self._settings_to_repeat(self._original)), None)
        if settings is None:
            return None
        if settings.only_sizes:

            def fails(sizes: Sizes) -> bool:
                return self._has_time() and self._report_if_smaller(self._run(replace(settings, sizes=sizes)))

            smallest = smallest_sizes(settings.sizes, self._jittered, fails)
            return self._ran[found := replace(settings, sizes=smallest)] or self._original, found
        return self._ran[settings] or self._original, settings

    def _with_smallest(self, calls: History, shape: Shape) -> History:
        def resized(sizes: Sizes) -> History:
            given = Shape(NOMINAL, shape.seed, sizes)
            return tuple(replace(call, shape=given) if call.shape == shape else call for call in calls)

        if not self._jittered or all(call.shape != shape for call in calls):
            return calls
        failure = self._replayed[calls]
        known = failure.sizes if failure and shape == calls[-1].shape else shape.given
        nominal = tuple(size.at_most(size.nominal) for size in self._jittered)
        for start in [known] if known else [nominal, tuple(size.at_most(0) for size in self._jittered)]:
            if self._fails(resized(start)):
                return self._up_to_failure(
                    resized(smallest_sizes(start, self._jittered, lambda s: self._fails(resized(s))))
                )
        return calls

    def _settings_to_repeat(self, failure: Failure) -> Iterator[Settings]:
        """The settings that may repeat a failure, those with the fewest trials first."""
        whole = replace(self._settings, sizes=failure.sizes, workloads=(failure.workload,) if failure.workload else ())
        modes = {call.mode for call in failure.calls}
        quick = replace(whole, check_only=True, backward=BACKWARD in modes)
        if len({call.shape for call in failure.calls}) == 1 or failure is self._original:
            if len(modes) == 1 and BACKWARD not in modes:
                yield replace(quick, only_sizes=bool(failure.sizes), mode=failure.mode)
            yield replace(quick, only_sizes=bool(failure.sizes))
            yield replace(whole, only_sizes=bool(failure.sizes))
            if failure is not self._original:
                return  # a run at other shapes too would fail there first
        yield from (quick, whole, self._settings)

    def _fails(self, calls: History) -> bool:
        if calls in self._replayed:
            return self._replayed[calls] is not None
        return self._has_time() and self._report_if_smaller(self._replay(calls))

    def _up_to_failure(self, calls: History) -> History:
        """Up to the first call that failed."""
        failure = self._replayed[calls]
        return failure.calls if failure else calls

    def _replay(self, calls: History) -> Failure | None:
        self._replayed[calls] = failure = self._same_failure(self._settings, Order(replay=calls))
        if failure:
            self._replayed[failure.calls] = failure
        return failure

    def _run(self, settings: Settings) -> Failure | None:
        if settings not in self._ran:
            self._ran[settings] = self._same_failure(settings, Order())
        return self._ran[settings]

    def _same_failure(self, settings: Settings, order: Order) -> Failure | None:
        record = run_order(self._evaluator, replace(self._job, settings=settings), order)
        if record.verdict == Verdict.NEEDS_GPU:
            raise HarnessError(f"--shrink runs the solution, which cannot be done here: {record.reason}")
        failures = record.failures if record.verdict.scored else ()  # the reference may not take these sizes
        return next((f for f in failures if f.calls and symptom(f) == symptom(self._original)), None)

    def _report_if_smaller(self, failure: Failure | None) -> bool:
        if failure:
            self._on_smaller(failure)
        return failure is not None

    def _has_time(self) -> bool:
        self.is_complete &= time.monotonic() < self._deadline
        return self.is_complete
