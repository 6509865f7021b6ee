"""Judges a solution that draws its own random numbers: by their distribution, and again with dropout turned off."""

from collections import defaultdict
from collections.abc import Collection
from contextlib import closing
from dataclasses import replace

import torch

from harness.engine.compare import distribution
from harness.engine.judge.checks import declared
from harness.engine.judge.checks.solution_checker import SolutionChecker
from harness.engine.judge.context.rejection import Rejected, during, place
from harness.engine.model.arguments import Arguments
from harness.engine.model.outputs import BUFFER, OUTPUT, identical
from harness.engine.model.seeds import derive_seed
from harness.engine.problem.interface import ProblemError
from harness.engine.reference import trials
from harness.engine.reference.models import call_for
from harness.engine.reference.precisions import NoTruth
from harness.record import Failure, Verdict
from harness.trial import History, Trial

_MOST_INPUTS = 2  # a small result is tried on several, since one may leave little to chance
_TESTS = 3 * _MOST_INPUTS  # in train, eval and backward mode
_FEWEST_CALLS = 64


def distributions(checker: SolutionChecker, modes: Collection[str]) -> None:
    """Tests each of these modes with many calls. Raises Rejected."""
    oracle = checker.oracle
    for mode in sorted(modes):
        for number in range(_MOST_INPUTS):
            trial = Trial("many calls", mode, trials.nominal(oracle.seed), derive_seed(oracle.seed, mode, number))
            failure, calls = _many_calls(checker, (*oracle.declared, trial))
            if failure:
                raise Rejected(Verdict.INCORRECT, failure)
            if calls < distribution.calls_for(0):
                break
        checker.notes[f"It draws its own random numbers in {mode} mode, which is judged by its distribution."] = None


def _many_calls(checker: SolutionChecker, history: History) -> tuple[Failure | None, int]:
    """Compares calls of both models, all on the same inputs and from the same state. Also returns how many."""
    answer, worker = checker.answer(history), checker.worker
    trial, where = history[-1], place(history, answer.inputs)
    random = {name: e.outline for name, e in answer.expected.items() if e.is_random and not name.startswith(BUFFER)}
    calls = distribution.calls_for(max((torch.Size(outline.shape).numel() for outline in random.values()), default=0))
    while calls > _FEWEST_CALLS and not worker.has_time_for(2 * _TESTS * calls):
        calls //= 2
    ours, theirs = defaultdict[str, list[torch.Tensor]](list), defaultdict[str, list[torch.Tensor]](list)
    draws = checker.oracle.redraws(history, answer.inputs, 2 * calls)
    with checker.attempt.guard.step(trial.name, calls=_FEWEST_CALLS), closing(draws):
        for draw in draws if random else ():
            for name in random:
                theirs[name].append(distribution.sample(draw[name].tensor))  # type: ignore[arg-type]
    with during(where):
        for number in range(calls if random else 0):
            checker.rewind()
            worker.call(call_for(trials.redrawn(trial, -1 - number), answer.inputs), answer.inputs)
            outlines = worker.outlines()
            if any(outlines.get(name) != outline for name, outline in random.items()):
                return replace(where, message="the form of the output changes from call to call"), calls
            for name, actual in worker.fetch(random):
                ours[name].append(distribution.sample(actual))
    for name in random:
        chance = distribution.CHANCE_OF_DISTRIBUTION_TESTS / _TESTS / len(random)
        if mismatch := distribution.compare_draws(torch.stack(ours[name]), torch.stack(theirs[name]), chance):
            return replace(where, tensor=name, message=f"{name} {mismatch.message}"), calls
    return None, calls


def without_dropout(checker: SolutionChecker) -> None:
    """The declared trials again, element by element, with the constructor's dropout rates at zero.

    This builds another model in the worker, so it comes last.
    """
    attempt, arguments = checker.attempt, checker.oracle.models.arguments
    if not all(checker.oracle.models.traits(mode).only_drops_out for mode in checker.own_randomness):
        return None
    values = arguments.values
    rates = [position for position, value in enumerate(values) if isinstance(value, float) and 0 < value < 1]
    for zeroed in (*([rate] for rate in rates), *([rates] if len(rates) > 1 else [])):
        quiet = Arguments.of([0.0 if i in zeroed else value for i, value in enumerate(values)], attempt.settings.device)
        try:
            oracle = attempt.own_oracle(quiet, allow_tf32=attempt.settings.allow_tf32)
        except (ProblemError, NoTruth):
            continue
        if any(oracle.models.traits(mode).random for mode in attempt.settings.modes):
            continue
        second = SolutionChecker(attempt, oracle, checker.worker)
        if _is_repeatable(second, min(checker.own_randomness)):
            try:
                return declared.declared(second)
            except Rejected as rejection:
                rejection.failure = replace(rejection.failure, trial=f"{rejection.failure.trial} with dropout at 0")
                raise
    checker.notes["No constructor argument turns its randomness off."] = None
    return None


def _is_repeatable(checker: SolutionChecker, mode: str) -> bool:
    trial = replace(checker.oracle.declared[0], mode=mode)
    answer, results = checker.answer((trial,)), []
    outputs = {
        name: e.outline for name, e in answer.expected.items() if name.startswith(OUTPUT) and e.truth is not None
    }
    try:
        for number in range(2):
            next(checker.constructions())
            with during(place((trial,))):
                checker.worker.call(call_for(trials.redrawn(trial, number), answer.inputs), answer.inputs)
                results.append([tensor for _, tensor in checker.worker.fetch(outputs)])
    except Rejected as rejection:  # a rate of 0 is not one that the problem declares
        if rejection.verdict != Verdict.RUNTIME_ERROR:
            raise
        return False
    return all(identical(a, b) or torch.allclose(a, b, rtol=1e-2, atol=1e-3) for a, b in zip(*results, strict=True))
