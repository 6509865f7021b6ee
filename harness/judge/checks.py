"""The order of the checks, and what a failure in each comes to."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace

import torch

from harness import sizes
from harness.judge.bench import OutOfMemory
from harness.judge.examiner import Examiner, Rejected, during, place
from harness.model.bundle import Bundle
from harness.model.call import BACKWARD
from harness.model.construct import derive_seed
from harness.model.leaves import GRADIENT, OUTPUT, Outline, identical
from harness.reference import trials
from harness.reference.answers import Answer, NoTruth
from harness.reference.models import call_for
from harness.reference.problem import ProblemError
from harness.reference.trials import History, Shape, Trial
from harness.results.record import Failure, Verdict
from harness.worker.faults import Cause


def declared(examiner: Examiner) -> None:
    """Raises Rejected, or leaves the solution in the state that all later calls start from."""
    examiner.construct()
    failure = _first_declared_failure(examiner)
    if failure and examiner.copied_random_values:
        # Its weights differed from the reference's and were overwritten. They may have been derived from them instead.
        examiner.construct(copy_random_values=False)
        failure = _first_declared_failure(examiner) and failure
    if failure:
        raise Rejected(Verdict.INCORRECT, failure)
    with during(Failure("saving the state", "")):
        examiner.keep_state()
    for mode in sorted(examiner.own_randomness):
        oracle = examiner.oracle
        history = (
            *oracle.declared,
            Trial("many calls", mode, trials.nominal(oracle.seed), derive_seed(oracle.seed, mode)),
        )
        if failure := examiner.compare_moments(history, examiner.answer(history)):
            raise Rejected(Verdict.INCORRECT, failure)
        examiner.notes[f"It draws its own random numbers in {mode} mode, which is judged by its moments."] = None


def _first_declared_failure(examiner: Examiner) -> Failure | None:
    history = examiner.oracle.declared
    return next(filter(None, (_declared_trial(examiner, history[: n + 1]) for n in range(len(history)))), None)


def _declared_trial(examiner: Examiner, history: History) -> Failure | None:
    trial, answer = history[-1], examiner.answer(history)
    failure = examiner.put(history, answer)
    if failure is None or failure.footprint is None:
        return failure
    with during(place(trial, answer.inputs)):
        if trial.mode not in examiner.own_randomness and examiner.draws_other_numbers(trial, answer):
            examiner.own_randomness.add(trial.mode)
            return examiner.compare(history, answer)
        if _tf32_would_pass(examiner, history, answer):
            return replace(
                failure, message=f"{failure.message}. It is within TF32's precision: --allow-tf32 grants that"
            )
    return failure


def _tf32_would_pass(examiner: Examiner, history: History, answer: Answer) -> bool:
    bench, oracle = examiner.bench, examiner.oracle
    if (
        bench.settings.allow_tf32
        or oracle.is_large
        or "matmul" not in oracle.models.traits(history[-1].mode).tf32_families
    ):
        return False
    near = {
        name: replace(e, allowance=e.scale.times(0.05, 0.05)) if e.allowance else e
        for name, e in answer.expected.items()
    }
    if examiner.mismatches(place(history[-1]), near):
        return False
    try:
        lenient = bench.another_oracle(allow_tf32=True, arguments=oracle.models.arguments)
        with bench.reference("with TF32", steps=len(history)):
            expected = lenient.answer(history).expected
    except (OutOfMemory, NoTruth):
        return False
    return not examiner.mismatches(place(history[-1]), expected)


def stress(examiner: Examiner, skipped: Collection[str]) -> Iterator[Failure]:
    """Every failure, so that the reason names each fault. `skipped` are trials that have killed a judge."""
    for episode in examiner.oracle.stress_episodes():
        try:
            yield from _stress_episode(examiner, episode, skipped)
        except Rejected as rejection:
            ran_out_of_time = rejection.verdict == Verdict.TIMEOUT and not rejection.was_hanging
            needs_room = (
                rejection.fault and rejection.fault.cause == Cause.OUT_OF_MEMORY and not examiner.bench.needs_whole_card
            )
            if ran_out_of_time or needs_room or rejection.verdict in (Verdict.INVALID, Verdict.HARNESS_ERROR):
                raise
            yield rejection.failure
            if rejection.fault and rejection.fault.fatal:
                return


def _stress_episode(examiner: Examiner, episode: History, skipped: Collection[str]) -> Iterator[Failure]:
    """A skipped trial ends its episode, or the solution would be a call behind the reference."""
    with during(place(episode[0])):
        examiner.rewind()
    for length, trial in enumerate(episode, 1):
        history, answer = (*examiner.oracle.declared, *episode[:length]), None
        with suppress(ProblemError, NoTruth):
            answer = None if trial.name in skipped else examiner.answer(history)
        if answer is None or not examiner.oracle.can_take(answer):
            examiner.notes[f"Skipped, since the reference cannot take it: {episode[-1].name} ({trial.mode})."] = None
            return
        if failure := examiner.put(history, answer):
            yield failure


def gradients(examiner: Examiner) -> str:
    """What `Record.gradients` says. Raises Rejected for wrong ones."""
    seed = examiner.oracle.seed
    for number, shape in enumerate((trials.nominal(seed), Shape(sizes.DRAWN, derive_seed(seed, BACKWARD))), 1):
        trial = Trial(f"gradient trial {number}", BACKWARD, shape, derive_seed(seed, BACKWARD, number))
        try:
            with during(place(trial)):
                examiner.rewind()
            history = (*examiner.oracle.declared, trial)
            answer = examiner.answer(history)
            if not any(name.startswith(GRADIENT) for name in answer.expected):
                raise ProblemError("no output depends on an input or a parameter in a differentiable way")
            failure = examiner.put(history, answer)
        except (ProblemError, NoTruth) as error:
            examiner.notes[f"Gradients were not checked: {error}"] = None
            return ""
        except Rejected as rejection:
            if rejection.fault is None or rejection.fault.cause != Cause.NO_BACKWARD:
                raise
            examiner.notes[f"Forward only: {rejection}"] = None
            return "forward_only"
        if failure and failure.tensor.startswith(GRADIENT):
            with during(place(trial)):
                if failure.tensor not in examiner.worker.ask("outline", dict[str, Outline]):
                    examiner.notes[f"Forward only: there is no {failure.tensor}."] = None
                    return "forward_only"
        if failure:
            raise Rejected(Verdict.INCORRECT, failure)
    return "correct"


def without_randomness(examiner: Examiner) -> None:
    """The declared trials again, element by element, with the constructor's dropout rates at zero.

    This builds another model in the worker, so it comes last.
    """
    bench, arguments = examiner.bench, examiner.oracle.models.arguments
    values = arguments.form.bind(arguments.tensors)
    rates = [position for position, value in enumerate(values) if isinstance(value, float) and 0 < value < 1]
    for zeroed in (*([rate] for rate in rates), *([rates] if len(rates) > 1 else [])):
        quiet = Bundle.of([0.0 if i in zeroed else value for i, value in enumerate(values)], bench.card.device)
        try:
            oracle = bench.another_oracle(allow_tf32=bench.settings.allow_tf32, arguments=quiet)
        except (ProblemError, NoTruth):
            continue
        if any(oracle.models.traits(mode).random for mode in bench.settings.modes):
            continue
        second = Examiner(bench, oracle, examiner.worker)
        if _is_repeatable(second, min(examiner.own_randomness)):
            try:
                return declared(second)
            except Rejected as rejection:
                rejection.failure = replace(rejection.failure, trial=f"{rejection.failure.trial} with dropout at 0")
                raise
    examiner.notes["No constructor argument turns its randomness off."] = None
    return None


def _is_repeatable(examiner: Examiner, mode: str) -> bool:
    trial = replace(examiner.oracle.declared[0], mode=mode)
    answer, results = examiner.answer((trial,)), []
    outputs = {
        name: e.outline for name, e in answer.expected.items() if name.startswith(OUTPUT) and e.truth is not None
    }
    try:
        for number in range(2):
            examiner.construct()
            with during(place(trial)):
                examiner.worker.call(call_for(trial.redrawn(number), answer.inputs), answer.inputs)
                results.append([tensor for _, tensor in examiner.worker.fetch(outputs)])
    except Rejected as rejection:  # a rate of 0 is not one that the problem declares
        if rejection.verdict != Verdict.RUNTIME_ERROR:
            raise
        return False
    return all(identical(a, b) or torch.allclose(a, b, rtol=1e-2, atol=1e-3) for a, b in zip(*results, strict=True))
