"""What KernelBench's own evaluator would say: one seed, default weights, train mode, and a fixed `allclose`."""

from collections.abc import Iterable

import torch

from harness import sizes
from harness.engine.compare.distance import chunks
from harness.engine.judge.context.reference import Reference
from harness.engine.judge.context.rejection import Rejected, during
from harness.engine.judge.context.worker_client import WorkerClient
from harness.engine.model.call import ModelCaller
from harness.engine.model.construct import construct
from harness.engine.model.outputs import OUTPUT
from harness.engine.model.state import LinkedState
from harness.engine.problem.inputs import Inputs
from harness.engine.problem.interface import ProblemError
from harness.engine.protocol.faults import Cause
from harness.engine.reference import trials
from harness.engine.reference.models import run
from harness.record import CONSTRUCT, Failure, KernelBenchVerdict, Verdict
from harness.trial import Shape, Trial

_SEED, _TRIALS = 42, 5


def kernelbench_verdict(inputs: Inputs, reference: Reference, worker: WorkerClient) -> KernelBenchVerdict:
    with reference.step("KernelBench's rule"):
        arguments = inputs.init_arguments(_SEED)
        built = construct(inputs.problem.build, arguments.map(torch.clone).values, _SEED, inputs.settings, plain=True)
    caller = ModelCaller(built.model, LinkedState(built.model, ()), inputs.settings.device, built.modes)
    tolerance = 1e-2 if inputs.settings.precision in ("fp16", "bf16") else 1e-4
    try:
        with during(Failure(CONSTRUCT, "")):
            worker.construct(arguments, _SEED, plain=True)
        faults: Iterable[str] = (_fault(number, tolerance, caller, reference, worker) for number in range(_TRIALS))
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


def _fault(number: int, tolerance: float, caller: ModelCaller, reference: Reference, worker: WorkerClient) -> str:
    trial = Trial(f"KernelBench's trial {number + 1}", "train", Shape(sizes.DRAWN, number), _SEED + number)
    try:
        inputs = reference.draw(trial).map(torch.clone)
        with reference.step(trial.name):
            wanted = run(caller, inputs, trial).get(OUTPUT)  # the solution gets the inputs as the reference left them
    except ProblemError:  # at these jittered sizes
        return ""
    if wanted is None or wanted.kind != "tensor" or wanted.tensor is None:
        return "its rule only takes a single tensor as the output"
    with during(Failure(trial.name, "", trial.mode, shape=inputs.shape)):
        worker.call(trials.redrawn(trial, 0), inputs)  # it does not reseed between the two models
        outline = worker.outlines().get(OUTPUT)
        if outline != wanted.outline:
            return f"the output is {outline or 'not a tensor'}, expected {wanted.outline}"
        ((_, actual),) = worker.fetch({OUTPUT: outline})
    if all(torch.allclose(want, got, tolerance, tolerance) for want, got in chunks(wanted.tensor, actual)):
        return ""
    largest = max(float((want.double() - got.double()).abs().max()) for want, got in chunks(wanted.tensor, actual))
    return f"not allclose at {tolerance:g}: the largest difference is {largest:.3g}"
