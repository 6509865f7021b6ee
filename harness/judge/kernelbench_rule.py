"""What KernelBench's own evaluator would say: one seed, default weights, train mode, and a fixed `allclose`."""

from collections.abc import Iterable

import torch

from harness import sizes
from harness.compare.distance import chunks
from harness.judge.bench import Bench
from harness.judge.examiner import Rejected, during
from harness.judge.remote import Worker
from harness.model.bundle import Bundle
from harness.model.call import Subject
from harness.model.construct import construct
from harness.model.leaves import OUTPUT, Outline
from harness.model.state import LinkedState
from harness.reference.models import call_for, run
from harness.reference.trials import Shape, Trial
from harness.results.record import Failure, KernelBenchVerdict, Verdict
from harness.worker.faults import Cause

_SEED, _TRIALS = 42, 5


def kernelbench_verdict(bench: Bench, worker: Worker) -> KernelBenchVerdict:
    with bench.reference("KernelBench's rule"):
        arguments = bench.problem.init_arguments(_SEED)
        values = arguments.form.bind(arguments.map(torch.clone).tensors)
        model, _ = construct(bench.problem.model_class, values, _SEED, bench.settings, plain=True)
    subject = Subject(model, LinkedState(model, ()), bench.card.device)
    try:
        with during(Failure("construct", "")):
            worker.ask_with(arguments, "construct", seed=_SEED, plain=True, counted=())
        faults: Iterable[str] = (_fault(bench, worker, subject, number) for number in range(_TRIALS))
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


def _fault(bench: Bench, worker: Worker, subject: Subject, number: int) -> str:
    trial = Trial(f"KernelBench's trial {number + 1}", "train", Shape(sizes.DRAWN, number), _SEED + number)
    bench.lock.give_way()
    with bench.reference(trial.name):
        inputs: Bundle = bench.problem.draw(trial).map(torch.clone)
        wanted = run(subject, inputs, trial).get(OUTPUT)  # the solution gets the inputs as the reference left them
    if wanted is None or wanted.kind != "tensor" or wanted.tensor is None:
        return "its rule only takes a single tensor as the output"
    with during(Failure(trial.name, "", trial.mode, shape=inputs.shape)):
        worker.call(call_for(trial.redrawn(0), inputs), inputs)  # it does not reseed between the two models
        outline = worker.ask("outline", dict[str, Outline]).get(OUTPUT)
        if outline != wanted.outline:
            return f"the output is {outline or 'not a tensor'}, expected {wanted.outline}"
        ((_, actual),) = worker.fetch({OUTPUT: outline})
    tolerance = 1e-2 if bench.settings.precision in ("fp16", "bf16") else 1e-4
    if all(torch.allclose(want, got, tolerance, tolerance) for want, got in chunks(wanted.tensor, actual)):
        return ""
    largest = max(float((want.double() - got.double()).abs().max()) for want, got in chunks(wanted.tensor, actual))
    return f"not allclose at {tolerance:g}: the largest difference is {largest:.3g}"
