"""Checks that a problem can tell a right solution from a lazy one."""

from dataclasses import replace

import torch

from harness.engine.compare.distance import is_inexact, thinned, widened
from harness.engine.compare.leeway import Leeway
from harness.engine.compare.values import Expected, compare_values
from harness.engine.model.arguments import Arguments
from harness.engine.model.outputs import INPUT, OUTPUT, checksum, identical
from harness.engine.reference.estimates import as_expected
from harness.engine.reference.models import input_leaves
from harness.engine.reference.oracle import Oracle
from harness.trial import History

_MOST_INPUTS = 8
_FEWEST_DRAWN = 64


def audit(oracle: Oracle) -> tuple[str, ...]:
    """What is wrong with the problem. Large tensors are judged by a sample of their elements."""
    earlier = _answer(oracle, oracle.declared[:1])[0]
    outputs, inputs = _answer(oracle, oracle.declared[:2])
    if not outputs:
        return ()
    previous = {name: expected.truth for name, expected in earlier.items() if expected.truth is not None}
    samples = {name: (tuple(t.shape), thinned(t)) for name, t in input_leaves(inputs).items()}
    fingerprint = _fingerprint(oracle, inputs)
    if any(e.is_random and e.truth is not None and e.truth.numel() < _FEWEST_DRAWN for e in outputs.values()):
        return ()  # anything may be a sampler's one draw, and it is judged by many

    findings = []
    if _passes({name: torch.zeros_like(t) for name, t in previous.items()}, outputs):
        findings.append("zeros would pass")
    elif _passes({name: _constant_like(t) for name, t in previous.items()}, outputs):
        findings.append("a constant would pass")
    elif _passes(previous, outputs):
        findings.append("a stale output would pass")
    for name, (shape, sample) in samples.items():
        if all(e.outline.shape == shape for e in outputs.values()) and _passes(dict.fromkeys(outputs, sample), outputs):
            findings.append(f"{name} itself would pass")

    names = {tensor.untyped_storage().data_ptr(): name for name, tensor in input_leaves(inputs).items()}
    for position, memory in enumerate(inputs.memories[:_MOST_INPUTS]):
        other = oracle.inputs.draw(oracle.declared[0]).memories[position]
        swapped = replace(inputs, memories=(*inputs.memories[:position], other, *inputs.memories[position + 1 :]))
        if not identical(memory, other) and _is_unmoved(oracle, swapped, fingerprint):
            findings.append(f"the output does not depend on {names.get(memory.data_ptr(), INPUT)}")
        del other, swapped, memory
    del inputs
    again = oracle.run_after((), oracle.inputs.draw(oracle.declared[0]), oracle.declared[0])  # long after the first
    if not _passes({name: thinned(leaf.tensor) for name, leaf in again.items() if leaf.tensor is not None}, earlier):
        findings.insert(0, "the reference fails against itself: it is not repeatable under a seed")
    return tuple(findings)


def _answer(oracle: Oracle, history: History) -> tuple[dict[str, Expected], Arguments]:
    if not oracle.is_heavy or oracle.models.traits(history[-1].mode).random:
        answer = oracle.answer(history)
        return _outputs(answer.expected), answer.inputs
    estimate = oracle.estimate(history)
    outputs = {name: leaf for name, leaf in estimate.leaves.items() if name.startswith(OUTPUT)}
    return _outputs(as_expected(outputs, oracle.first_shares)), estimate.inputs


def _outputs(leaves: dict[str, Expected]) -> dict[str, Expected]:
    return {
        name: _thinned(expected)
        for name, expected in leaves.items()
        if name.startswith(OUTPUT) and expected.truth is not None and expected.truth.numel()
    }


def _thinned(expected: Expected) -> Expected:
    assert expected.truth is not None
    return replace(
        expected,
        truth=thinned(expected.truth),
        bands=None if expected.bands is None else thinned(expected.bands),
        leeway=expected.leeway and Leeway(thinned(expected.leeway.reach), expected.leeway.rms, None),
        selection=None,
        alternatives=tuple(map(thinned, expected.alternatives)),
    )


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
    """Sums and samples of all that the second declared call gives."""
    trial = oracle.declared[1]
    untouched = oracle.models.traits(trial.mode).untouched
    leaves = oracle.run_after(oracle.declared[:1], inputs, trial)
    results = {n: leaf.tensor for n, leaf in leaves.items() if leaf.tensor is not None and n not in untouched}
    return [*map(checksum, results.values()), *map(thinned, results.values())]


def _is_unmoved(oracle: Oracle, inputs: Arguments, fingerprint: list[torch.Tensor]) -> bool:
    try:
        return all(map(identical, _fingerprint(oracle, inputs), fingerprint))
    except (RuntimeError, IndexError, ValueError):  # inputs of two draws need not fit together
        return False
