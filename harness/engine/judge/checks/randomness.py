"""Judges a solution that draws its own random numbers: by their distribution, and again with dropout turned off."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from harness.engine.compare import distribution
from harness.engine.judge.checks import declared
from harness.engine.judge.checks.call_results import CallResults
from harness.engine.judge.checks.notes import Notes
from harness.engine.judge.checks.solution_checker import SolutionChecker
from harness.engine.judge.context.construction import constructions
from harness.engine.judge.context.reference import Reference
from harness.engine.judge.context.rejection import Rejected, during, place
from harness.engine.judge.context.worker_client import WorkerClient
from harness.engine.model.arguments import Arguments
from harness.engine.model.outputs import BUFFER, OUTPUT, identical
from harness.engine.problem.interface import ProblemError
from harness.engine.reference.precisions import NoTruth
from harness.engine.reference.trials import redrawn
from harness.record import Failure, Verdict
from harness.trial import History

_MOST_INPUTS = 2  # a small result is tried on several, since one may leave little to chance
_TESTS = 3 * _MOST_INPUTS  # in train, eval and backward mode
_FEWEST_CALLS = 64


def check_distributions(modes: Collection[str], reference: Reference, worker: WorkerClient, notes: Notes) -> None:
    """Tests each of these modes with many calls. Raises Rejected."""
    for mode in sorted(modes):
        for number in range(_MOST_INPUTS):
            trial = redrawn(reference.trials.one("many calls", mode), number)
            failure, calls = _many_calls(reference.after_declared(trial), reference, worker)
            if failure:
                raise Rejected(Verdict.INCORRECT, failure)
            if calls < distribution.calls_for(0):
                break
        notes.add(f"It draws its own random numbers in {mode} mode, which is judged by its distribution.")


def _many_calls(history: History, reference: Reference, worker: WorkerClient) -> tuple[Failure | None, int]:
    """Compares calls of both models, all on the same inputs and from the same state. Also returns how many."""
    answer = reference.answer(history)
    trial, where = history[-1], place(history, answer.inputs)
    random = {name: e.outline for name, e in answer.expected.items() if e.is_random and not name.startswith(BUFFER)}
    calls = distribution.calls_for(max((torch.Size(outline.shape).numel() for outline in random.values()), default=0))
    while calls > _FEWEST_CALLS and not worker.has_time_for(2 * _TESTS * calls):
        calls //= 2
    ours, theirs = defaultdict[str, list[torch.Tensor]](list), defaultdict[str, list[torch.Tensor]](list)
    with reference.redraws(history, answer.inputs, 2 * calls) as draws:
        for draw in draws if random else ():
            for name in random:
                theirs[name].append(distribution.sample(draw[name].tensor))  # type: ignore[arg-type]
    with during(where):
        for number in range(calls if random else 0):
            worker.rewind()
            worker.call(redrawn(trial, -1 - number), answer.inputs)
            results = CallResults(worker, answer.canonicaliser)
            if any(results.outlines.get(name) != outline for name, outline in random.items()):
                return replace(where, message="the form of the output changes from call to call"), calls
            for name, actual in results.fetch(random):
                ours[name].append(distribution.sample(actual))
    for name in random:
        chance = distribution.CHANCE_OF_DISTRIBUTION_TESTS / _TESTS / len(random)
        if mismatch := distribution.compare_draws(torch.stack(ours[name]), torch.stack(theirs[name]), chance):
            return replace(where, tensor=name, message=f"{name} {mismatch.message}"), calls
    return None, calls


def check_without_dropout(
    modes: Collection[str], reference: Reference, worker: WorkerClient, notes: Notes, device: str
) -> None:
    """The declared trials again, element by element, with the constructor's dropout rates at zero.

    `modes` are those in which it draws its own numbers. This builds another model in the worker, so it comes last.
    """
    if not all(reference.models.traits(mode).only_drops_out for mode in modes):
        return None
    values, nesting = tree_flatten(reference.models.arguments.values)
    rates = [position for position, value in enumerate(values) if isinstance(value, float) and 0 < value < 1]
    for zeroed in (*([rate] for rate in rates), *([rates] if len(rates) > 1 else [])):
        arguments = tree_unflatten([0.0 if at in zeroed else value for at, value in enumerate(values)], nesting)
        try:
            quiet = reference.variant(Arguments.of(arguments, device))
        except (ProblemError, NoTruth):
            continue
        still_draws = any(quiet.models.traits(mode).random for mode in quiet.trials.modes)
        if not still_draws and _is_repeatable(min(modes), quiet, worker):
            try:
                return declared.check(SolutionChecker(quiet, worker, Notes()), quiet, worker)
            except Rejected as rejection:
                rejection.failure = replace(rejection.failure, trial=f"{rejection.failure.trial} with dropout at 0")
                raise
    return notes.add("No constructor argument turns its randomness off.")


def _is_repeatable(mode: str, reference: Reference, worker: WorkerClient) -> bool:
    trial = replace(reference.trials.declared[0], mode=mode)
    answer, results = reference.answer((trial,)), []
    outputs = {n: e.outline for n, e in answer.expected.items() if n.startswith(OUTPUT) and e.truth is not None}
    try:
        for number in range(2):
            next(constructions(reference, worker))
            with during(place((trial,))):
                worker.call(redrawn(trial, number), answer.inputs)
                results.append([tensor for _, tensor in CallResults(worker, answer.canonicaliser).fetch(outputs)])
    except Rejected as rejection:  # a rate of 0 is not one that the problem declares
        if rejection.verdict != Verdict.RUNTIME_ERROR:
            raise
        return False
    return all(identical(a, b) or torch.allclose(a, b, rtol=1e-2, atol=1e-3) for a, b in zip(*results, strict=True))
