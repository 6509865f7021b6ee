"""What the evaluator of the problem's own suite would say, and the errors that its trace files want."""

from dataclasses import replace

import torch

from harness import sizes
from harness.engine.compare.suite_rules import Rule
from harness.engine.judge.context.reference import Reference
from harness.engine.judge.context.rejection import Rejected, during
from harness.engine.judge.context.worker_client import WorkerClient
from harness.engine.model.arguments import Arguments
from harness.engine.model.call import ModelCaller
from harness.engine.model.construct import construct
from harness.engine.model.outputs import OUTPUT, Leaf, Outline
from harness.engine.model.state import LinkedState
from harness.engine.problem.inputs import Inputs
from harness.engine.problem.interface import ProblemError
from harness.engine.protocol.faults import Cause
from harness.engine.reference import trials
from harness.engine.reference.models import run
from harness.record import CONSTRUCT, Errors, Failure, KernelBenchVerdict, Verdict
from harness.trial import Shape, Trial

_SEED = 42


def verdict_by(rule: Rule, inputs: Inputs, reference: Reference, worker: WorkerClient, text: str) -> KernelBenchVerdict:
    """`text` is the solution's."""
    try:
        if not (reason := rule.source_fault(text)):
            caller = _construct_both(rule, inputs, reference, worker)
            faults = (_fault(rule, number, caller, reference, worker) for number in range(rule.trials))
            reason = next(filter(None, faults), "")
    except Rejected as rejection:
        fault = rejection.fault
        is_survived = fault is not None and not fault.fatal and fault.cause != Cause.OUT_OF_MEMORY
        if rejection.verdict != Verdict.RUNTIME_ERROR or not is_survived:
            raise
        reason = str(rejection)
    return KernelBenchVerdict(not reason, reason, rule.suite)


def errors_of_last_call(rule: Rule, trial: Trial, reference: Reference, worker: WorkerClient) -> Errors | None:
    """Against the reference as it is written. None for a sampler, whose draws are not comparable."""
    inputs = reference.draw(trial)
    with reference.step(trial.name):
        wanted = _outputs(reference.models.twin(), inputs.map(torch.clone), trial)
    with during(Failure(trial.name, "", trial.mode, shape=inputs.shape)):
        expected, outlines = _outlines(wanted), worker.outlines()
        if rule.form_fault(expected, outlines):
            retyped = {name: replace(outlines[name], dtype=expected[name].dtype) for name in expected.keys() & outlines}
            return Errors(wrong_form="dtype" if retyped == expected else "shape")
        if reference.models.traits(trial.mode).random:
            return None
        return rule.errors(tensors := _tensors(wanted), dict(worker.fetch({name: outlines[name] for name in tensors})))


def _construct_both(rule: Rule, inputs: Inputs, reference: Reference, worker: WorkerClient) -> ModelCaller:
    """Returns the reference's."""
    with reference.step(f"{rule.suite}'s rule"):
        if rule.has_default_weights:
            arguments, settings = inputs.init_arguments(_SEED), inputs.settings
            built = construct(inputs.problem.build, arguments.map(torch.clone).values, _SEED, settings, plain=True)
            caller = ModelCaller(built.model, LinkedState(built.model, ()), settings.device, built.modes)
        else:
            arguments, caller = reference.models.arguments, reference.models.twin()
    with during(Failure(CONSTRUCT, "")):
        worker.construct(arguments, _SEED, plain=True)
        if inputs.problem.loads_state_dict:
            worker.load_state_dict(dict(caller.model.state_dict()))
    return caller


def _fault(rule: Rule, number: int, caller: ModelCaller, reference: Reference, worker: WorkerClient) -> str:
    trial = Trial(f"{rule.suite}'s trial {number + 1}", rule.mode, Shape(sizes.DRAWN, number), _SEED + number)
    try:
        inputs = reference.draw(trial).map(torch.clone)
        with reference.step(trial.name):
            wanted = _outputs(caller, inputs, trial)  # the solution gets the inputs as the reference left them
    except ProblemError:  # at these jittered sizes
        return ""
    with during(Failure(trial.name, "", trial.mode, shape=inputs.shape)):
        worker.call(trials.redrawn(trial, 0), inputs)  # no suite reseeds between the two models
        if fault := rule.form_fault(_outlines(wanted), outlines := worker.outlines()):
            return fault
        actual = dict(worker.fetch({name: outlines[name] for name in _tensors(wanted)}))
    return rule.values_fault(_tensors(wanted), actual, inputs.tensors)


def _outputs(caller: ModelCaller, inputs: Arguments, trial: Trial) -> dict[str, Leaf]:
    return {name: leaf for name, leaf in run(caller, inputs, trial, raw=True).items() if name.startswith(OUTPUT)}


def _outlines(leaves: dict[str, Leaf]) -> dict[str, Outline]:
    return {name: leaf.outline for name, leaf in leaves.items()}


def _tensors(leaves: dict[str, Leaf]) -> dict[str, torch.Tensor]:
    return {name: leaf.tensor for name, leaf in leaves.items() if leaf.tensor is not None}
