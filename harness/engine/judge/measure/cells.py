"""The modes and shapes that are timed, with what a block of calls needs to know of each."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from harness.engine.judge.checks.notes import Notes
from harness.engine.judge.context.reference import Reference
from harness.engine.memory_plan import CPU_PANEL_BYTES
from harness.engine.model.arguments import Layout, dtype_name
from harness.engine.model.outputs import BUFFER, OUTPUT
from harness.engine.problem.interface import ProblemError
from harness.engine.protocol.shared_buffer import aligned
from harness.engine.protocol.timing import Reseeding, Result
from harness.engine.reference import trials
from harness.engine.reference.models import input_leaves
from harness.settings import Settings
from harness.trial import Trial

_MOST_CALLS = 128
_MOST_CALLS_WITH_STATE = 24  # with the declared trials, the 32 calls that a model with state must take
_MOST_RESULTS = 4  # that are read as the clock stops: the largest


@dataclass(frozen=True)
class Cell:
    """One mode at one shape."""

    trial: Trial  # each timed call is this one under another seed
    label: str
    layout: Layout
    results: tuple[Result, ...]
    lasting: frozenset[str]  # the outputs that the reference's later calls leave alone
    is_stateful: bool
    keeps_inputs: bool
    most_calls: int  # in a block
    reseeding: Reseeding

    @property
    def output_bytes(self) -> int:
        return sum(aligned(result.size_bytes) for result in self.results if result.name.startswith(OUTPUT))

    def outlasts_later_calls(self, leaf: str) -> bool:
        return leaf in self.lasting or not leaf.startswith((OUTPUT, BUFFER))


def panel(reference: Reference, modes: Sequence[str], settings: Settings, notes: Notes) -> dict[str, list[Cell]]:
    """Each mode's cells, the nominal shape first. An odd shape at which the reference raises is left out."""
    is_small = settings.device == "cuda" or reference.needs.input_bytes <= CPU_PANEL_BYTES
    cells: dict[str, list[Cell]] = {mode: [] for mode in modes}
    for number, shape in enumerate(trials.panel(settings.sizes, reference.needs.is_jittered and is_small)):
        try:
            row = [_cell(reference.trials.one("timed calls", mode, shape), reference) for mode in modes]
        except ProblemError as error:
            if not number:
                raise
            notes.add(f"Not timed at one of the odd shapes, where {error}")
            continue
        for cell in row:
            cells[cell.trial.mode].append(cell)
    return cells


def _cell(trial: Trial, reference: Reference) -> Cell:
    traits = reference.models.traits(trial.mode)
    calls = tuple(trials.redrawn(trial, number) for number in range(_MOST_CALLS_WITH_STATE if traits.stateful else 2))
    lasting, inputs = reference.lasting_outputs(reference.trials.declared, calls), reference.draw(trial)
    results = [Result(name, o.dtype, o.shape) for name, o in lasting.items() if o.kind == "tensor"]
    written = {name: tensor for name, tensor in input_leaves(inputs).items() if name in traits.changed}
    results += [Result(name, dtype_name(tensor.dtype), tuple(tensor.shape)) for name, tensor in written.items()]
    largest = sorted((r for r in results if torch.Size(r.shape).numel()), key=lambda result: -result.size_bytes)
    return Cell(
        trial,
        inputs.shape,
        inputs.form.layout,
        tuple(largest[:_MOST_RESULTS]),
        frozenset(lasting),
        traits.stateful,
        not written,
        _MOST_CALLS_WITH_STATE if traits.stateful else _MOST_CALLS,
        Reseeding.ALL if traits.draws_on_host else Reseeding.TORCH if traits.random else Reseeding.NONE,
    )
