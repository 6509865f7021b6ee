"""Builds a solution's model and gives it the reference's weights, in each way that they might correspond."""

from collections.abc import Iterator

from harness.engine.compare import matching
from harness.engine.compare.matching import Matching
from harness.engine.judge.context.reference import Reference
from harness.engine.judge.context.rejection import during
from harness.engine.judge.context.worker_client import WorkerClient
from harness.engine.memory_plan import LARGE_MODEL_BYTES
from harness.engine.model.state import Entry
from harness.engine.protocol import calling
from harness.record import CONSTRUCT, Failure


def constructions(reference: Reference, worker: WorkerClient, first: int = 0) -> Iterator[tuple[int, Matching]]:
    """Each step leaves the worker with a new model, under the next matching, from the `first`. The likeliest is 0."""
    with during(Failure(CONSTRUCT, "")):
        is_lazy = reference.models.is_lazy
        built = _construct(reference, worker, None, is_lazy)
        if built.is_lazy and not is_lazy:
            built = _construct(reference, worker, None, is_lazy := True)
    entries = {entry.name: entry for entry in built.entries}
    for number, found in list(enumerate(matching.matchings(reference.models.entries, built.entries)))[first:]:
        with during(Failure(CONSTRUCT, "")):
            if number:
                _construct(reference, worker, (found, entries), is_lazy)
            worker.ask(calling.SetLinks(found.links))
            values = reference.initial_values()
            if found.copied:
                worker.assign({name: values[name] for name in found.copied})
            if reference.loads_state_dict:
                worker.load_state_dict()
        yield number, found


def _construct(
    reference: Reference, worker: WorkerClient, known: tuple[Matching, dict[str, Entry]] | None, is_lazy: bool
) -> calling.Entries:
    models, presets = reference.models, {}
    if known:
        (found, entries), values = known, reference.initial_values()
        for link in (link for link in found.links if link.reference.name in found.preset):
            entry = entries[link.name]
            presets[entry.registration] = entry.default, link.arranged(values[link.reference.name])
    counted, first_inputs = matching.counted_defaults(models.entries), models.first_inputs() if is_lazy else None
    return worker.construct(
        models.arguments,
        models.seed,
        counted=counted,
        presets=presets,
        first_inputs=first_inputs,
        is_large=models.parameter_bytes > LARGE_MODEL_BYTES,
        reference_modes=models.built_modes,
        autocast=models.autocast,
    )
