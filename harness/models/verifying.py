"""`verify`: whether a whole model is still right with solutions in it, and how much faster it is."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median

import torch
from torch import nn

from harness.engine.timing import statistics
from harness.errors import UsageError
from harness.models import replaying
from harness.models.calls import device_of
from harness.models.comparing import NoAnswer, compare
from harness.record import Speedup, Verdict

Switch = Callable[[bool], None]  # puts the solutions in, or takes them out

_FEWEST_ROUNDS, _MOST_ROUNDS = 7, 200
_LEAST_SIDE_S = 0.02  # a shorter run is repeated within its round


@dataclass(frozen=True)
class Outcome:
    verdict: Verdict  # `correct`, `incorrect`, `runtime_error`, or `problem_error` if the model gives nothing to go by
    reason: str = ""
    speedup: Speedup | None = None  # of `run()`, end to end. Only a correct model is timed.
    time_us: float | None = None  # of one `run()` with the solutions,
    reference_us: float | None = None  # and without them
    device: str = "cpu"
    notes: tuple[str, ...] = ()  # where the check was weaker than usual

    def __repr__(self) -> str:
        lines = [f"{self.verdict} on {self.device}", self.reason, *self.notes]
        if (speedup := self.speedup) and self.time_us and self.reference_us:
            times = f"{self.reference_us / 1e3:,.2f} ms to {self.time_us / 1e3:,.2f} ms"
            lines[1] = f"{speedup.value:.3f}x ({speedup.low:.3f} to {speedup.high:.3f}), from {times}"
        return "<Outcome " + "\n  ".join(filter(None, lines)) + ">"


def verify(
    model: nn.Module, run: Callable[[], object], switch: Switch, require_called: Callable[[], None], budget_s: float
) -> Outcome:
    """Leaves the model's buffers and attributes, and the random generators, as they were."""
    if not 0 < budget_s < math.inf:
        raise UsageError(f"time_budget_s is {budget_s}. Give a positive number.")
    device, found, notes = device_of(model), replaying.state_of(model), dict[str, None]()

    def seeded() -> None:
        """Every run draws the same numbers, so that a sampled text is as long on both sides."""
        torch.default_generator.manual_seed(0)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(0)
        run()

    def ended(verdict: Verdict, reason: str) -> Outcome:
        return Outcome(verdict, reason, device=device.type, notes=tuple(notes))

    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        try:
            switch(False)
            calls, count = replaying.record(model, seeded)
            last = replaying.state_of(model)
            try:
                if fault := compare(model, calls, switch, notes.setdefault):
                    return ended(*fault)
            except NoAnswer as error:
                return ended(Verdict.PROBLEM_ERROR, str(error))
            del calls
            last.restore()
            switch(True)
            try:
                if (other := replaying.count_calls(model, seeded)) != count:
                    notes[f"The run calls the model {other} times with the solutions, and {count} without."] = None
                require_called()
            except UsageError:
                raise
            except Exception as error:
                return ended(Verdict.RUNTIME_ERROR, f"`run` raised {type(error).__name__}: {error}")
            speedup, times_us = _timed(seeded, switch, device, budget_s)
            return Outcome(Verdict.CORRECT, "", speedup, times_us[True], times_us[False], device.type, tuple(notes))
        finally:
            found.restore()


def _timed(
    run: Callable[[], None], switch: Switch, device: torch.device, budget_s: float
) -> tuple[Speedup, dict[bool, float]]:
    """The median of the rounds' ratios. Each round times both sides, and they take turns in going first."""

    def side_us(is_on: bool, repeats: int) -> float:
        switch(is_on)
        _wait_for(device)
        started = time.perf_counter()
        for _ in range(repeats):
            run()
        _wait_for(device)
        return 1e6 * (time.perf_counter() - started) / repeats

    repeats = math.ceil(1e6 * _LEAST_SIDE_S / min(side_us(is_on, 1) for is_on in (True, False)))
    rounds, deadline = list[dict[bool, float]](), time.monotonic() + budget_s
    while len(rounds) < _FEWEST_ROUNDS or (time.monotonic() < deadline and len(rounds) < _MOST_ROUNDS):
        rounds.append({is_on: side_us(is_on, repeats) for is_on in (len(rounds) % 2 == 0, len(rounds) % 2 == 1)})
    ratios = [times[False] / times[True] for times in rounds]
    value, factor = median(ratios), math.exp(statistics.within(ratios).half_width)
    times_us = {is_on: median(times[is_on] for times in rounds) for is_on in (True, False)}
    return Speedup(value, value / factor, value * factor), times_us


def _wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
