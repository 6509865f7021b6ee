"""Checks that a problem can tell a right solution from a lazy one."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from harness.engine.compare.distance import is_inexact, thinned, widened
from harness.engine.compare.values import Expected, compare_values
from harness.engine.model.arguments import Arguments
from harness.engine.model.outputs import INPUT, OUTPUT, Leaf, checksum, identical
from harness.engine.reference.models import input_leaves
from harness.engine.reference.oracle import Oracle
from harness.trial import Trial

_MOST_INPUTS, _REPEATS = 8, 3
_FEWEST_DRAWN = 64


def audit(oracle: Oracle, signed: list[Trial]) -> tuple[str, ...]:
    """What is wrong with the problem. Large tensors are judged by a sample. `signed` are its signed trials."""
    outputs, (first, second) = oracle.first_outputs, oracle.declared[:2]
    if not outputs:
        return ()
    if any(e.is_random and e.truth is not None and e.truth.numel() < _FEWEST_DRAWN for e in outputs.values()):
        return _if_inputs_never_change(oracle)  # anything may be a sampler's one draw, and it is judged by many

    findings = ["the reference overflows on its own inputs"] if oracle.has_overflowed else []
    truths = {name: expected.truth for name, expected in outputs.items() if expected.truth is not None}
    if _passes({name: torch.zeros_like(truth) for name, truth in truths.items()}, outputs):
        findings.append("zeros would pass")
    else:
        other = _samples(oracle.run_after((first,), oracle.inputs.draw(second), second))
        if _passes({name: _constant_like(sample) for name, sample in other.items()}, outputs):
            findings.append("a constant would pass")
        elif _passes(other, outputs):
            findings.append("a stale output would pass")
        elif oracle.models.is_stateful or oracle.models.traits(first.mode).random:
            findings += _if_inputs_never_change(oracle)
    inputs = oracle.inputs.draw(first)
    idle = list(_idle_inputs(oracle, inputs))
    overwritten = oracle.models.traits(first.mode).changed.intersection(idle)  # as an `out=` argument is
    echoed = _echoed_inputs(inputs, outputs) - overwritten
    for trial in signed if echoed else ():
        answer = oracle.answer((trial,))
        echoed &= _echoed_inputs(answer.inputs, {name: answer.expected[name].thinned() for name in outputs})
    findings += [f"{name} itself would pass" for name in sorted(echoed)]
    findings += [f"the output does not depend on {name}" for name in idle if name not in overwritten]
    if not all(_passes(_samples(oracle.run_after((), inputs, first)), outputs) for _ in range(_REPEATS)):
        findings.insert(0, "the reference fails against itself: it is not repeatable under a seed")
    return tuple(findings)


def _samples(leaves: dict[str, Leaf]) -> dict[str, torch.Tensor]:
    outputs = {name: leaf.tensor for name, leaf in leaves.items() if name.startswith(OUTPUT)}
    return {name: thinned(tensor) for name, tensor in outputs.items() if tensor is not None and tensor.numel()}


def _if_inputs_never_change(oracle: Oracle) -> tuple[str, ...]:
    """For an output that only state or random numbers move. A few inputs may be the same by chance."""
    first, second = map(oracle.inputs.draw, oracle.declared[:2])
    is_same = first.form == second.form and all(map(identical, first.memories, second.memories))
    has_many = sum(map(len, first.memories)) >= _FEWEST_DRAWN
    return ("its inputs are the same in every call, so the output does not depend on them",) * (is_same and has_many)


def _echoed_inputs(inputs: Arguments, outputs: dict[str, Expected]) -> set[str]:
    """Those that would pass as every output."""
    return {
        name
        for name, tensor in input_leaves(inputs).items()
        if all(expected.outline.shape == tensor.shape for expected in outputs.values())
        and _passes(dict.fromkeys(outputs, thinned(tensor)), outputs)
    }


def _idle_inputs(oracle: Oracle, inputs: Arguments) -> Iterator[str]:
    """The inputs of the first trial for which another draw's change nothing."""
    fingerprint = _fingerprint(oracle, inputs)
    names = {tensor.untyped_storage().data_ptr(): name for name, tensor in input_leaves(inputs).items()}
    for position, memory in enumerate(inputs.memories[:_MOST_INPUTS]):
        other = oracle.inputs.draw(oracle.declared[1]).memories[position]
        swapped = replace(inputs, memories=(*inputs.memories[:position], other, *inputs.memories[position + 1 :]))
        if not identical(memory, other) and _is_unmoved(oracle, swapped, fingerprint):
            yield names.get(memory.data_ptr(), INPUT)
        del other, swapped


def _passes(candidate: dict[str, torch.Tensor], outputs: dict[str, Expected]) -> bool:
    return all(
        name in candidate
        and expected.truth is not None
        and candidate[name].shape == expected.truth.shape
        and compare_values(candidate[name], expected) is None
        for name, expected in outputs.items()
    )


def _constant_like(tensor: torch.Tensor) -> torch.Tensor:
    return (widened(tensor).mean().to(tensor.dtype) if is_inexact(tensor) else tensor[0]).expand(tensor.shape)


def _fingerprint(oracle: Oracle, inputs: Arguments) -> list[torch.Tensor]:
    """Sums and samples of all that the first declared call gives."""
    trial = oracle.declared[0]
    untouched = oracle.models.traits(trial.mode).untouched
    leaves = oracle.run_after((), inputs, trial)
    results = {n: leaf.tensor for n, leaf in leaves.items() if leaf.tensor is not None and n not in untouched}
    return [*map(checksum, results.values()), *map(thinned, results.values())]


def _is_unmoved(oracle: Oracle, inputs: Arguments, fingerprint: list[torch.Tensor]) -> bool:
    try:
        return all(map(identical, _fingerprint(oracle, inputs), fingerprint))
    except (RuntimeError, IndexError, ValueError):  # inputs of two draws need not fit together
        return False
