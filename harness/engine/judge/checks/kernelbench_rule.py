"""What KernelBench's own evaluator would say: one seed, default weights, train mode, and a fixed `allclose`."""

from collections.abc import Iterable

import torch

from harness import sizes
from harness.engine.compare.distance import chunks
from harness.engine.judge.context.attempt import Attempt
from harness.engine.judge.context.rejection import Rejected, during
from harness.engine.judge.context.worker_client import WorkerClient
from harness.engine.model.arguments import Arguments
from harness.engine.model.call import ModelCaller
from harness.engine.model.construct import construct
from harness.engine.model.outputs import OUTPUT
from harness.engine.model.state import LinkedState
from harness.engine.problem.interface import ProblemError
from harness.engine.protocol.faults import Cause
from harness.engine.reference import trials
from harness.engine.reference.models import call_for, run
from harness.record import CONSTRUCT, Failure, KernelBenchVerdict, Verdict
from harness.trial import Shape, Trial

_SEED, _TRIALS = 42, 5


def kernelbench_verdict(attempt: Attempt, worker: WorkerClient) -> KernelBenchVerdict:
    inputs = attempt.context.inputs(attempt.guard)
    with attempt.guard.step("KernelBench's rule"):
        arguments = inputs.init_arguments(_SEED)
        values = arguments.map(torch.clone).values
        built = construct(inputs.problem.model_class, values, _SEED, attempt.settings, plain=True)
    caller = ModelCaller(built.model, LinkedState(built.model, ()), attempt.settings.device, built.modes)
    try:
        with during(Failure(CONSTRUCT, "")):
            worker.construct(arguments, _SEED, plain=True)
        faults: Iterable[str] = (_fault(attempt, worker, caller, number) for number in range(_TRIALS))
        reason = next(filter(None, faults), "")
    except Rejected as rejection:
        fault = rejection.fault
        if (
            rejection.verdict != Verdict.RUNTIME_ERROR
            or fault is None
            or fault.fatal
            or fault.cause == Cause.OUT_OF_MEMORY
        ):
            raise
        reason = str(rejection)
    return KernelBenchVerdict(not reason, reason)


def _fault(attempt: Attempt, worker: WorkerClient, caller: ModelCaller, number: int) -> str:
    trial = Trial(f"KernelBench's trial {number + 1}", "train", Shape(sizes.DRAWN, number), _SEED + number)
    attempt.context.lock.give_way()
    problem_inputs = attempt.context.inputs(attempt.guard)
    try:
        with attempt.guard.step(trial.name):
            inputs: Arguments = problem_inputs.draw(trial).map(torch.clone)
            wanted = run(caller, inputs, trial).get(OUTPUT)  # the solution gets the inputs as the reference left them
    except ProblemError:  # at these jittered sizes
        return ""
    if wanted is None or wanted.kind != "tensor" or wanted.tensor is None:
        return "its rule only takes a single tensor as the output"
    with during(Failure(trial.name, "", trial.mode, shape=inputs.shape)):
        worker.call(call_for(trials.redrawn(trial, 0), inputs), inputs)  # it does not reseed between the two models
        outline = worker.outlines().get(OUTPUT)
        if outline != wanted.outline:
            return f"the output is {outline or 'not a tensor'}, expected {wanted.outline}"
        ((_, actual),) = worker.fetch({OUTPUT: outline})
    tolerance = 1e-2 if attempt.settings.precision in ("fp16", "bf16") else 1e-4
    if all(torch.allclose(want, got, tolerance, tolerance) for want, got in chunks(wanted.tensor, actual)):
        return ""
    largest = max(float((want.double() - got.double()).abs().max()) for want, got in chunks(wanted.tensor, actual))
    return f"not allclose at {tolerance:g}: the largest difference is {largest:.3g}"
