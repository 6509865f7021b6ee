"""Builds a solution's model and gives it the reference's weights, in each way that they might correspond."""

from collections.abc import Iterator

from harness.engine.compare import matching
from harness.engine.compare.matching import Matching
from harness.engine.judge.context.rejection import during
from harness.engine.judge.context.worker_client import WorkerClient
from harness.engine.memory_plan import LARGE_MODEL_BYTES
from harness.engine.model.state import Entry
from harness.engine.protocol import calling
from harness.engine.reference.oracle import Oracle
from harness.record import CONSTRUCT, Failure


def constructions(oracle: Oracle, worker: WorkerClient) -> Iterator[Matching]:
    """Each step leaves the worker with a new model, under the next matching. The likeliest comes first."""
    with during(Failure(CONSTRUCT, "")):
        is_lazy = oracle.models.is_lazy
        built = _construct(oracle, worker, None, is_lazy)
        if built.is_lazy and not is_lazy:
            built = _construct(oracle, worker, None, is_lazy := True)
    entries = {entry.name: entry for entry in built.entries}
    for number, found in enumerate(matching.matchings(oracle.models.entries, built.entries)):
        with during(Failure(CONSTRUCT, "")):
            if number:
                _construct(oracle, worker, (found, entries), is_lazy)
            worker.ask(calling.SetLinks(found.links))
            values = oracle.initial_values()
            if found.copied:
                worker.assign({name: values[name] for name in found.copied})
        yield found


def _construct(
    oracle: Oracle, worker: WorkerClient, known: tuple[Matching, dict[str, Entry]] | None, is_lazy: bool
) -> calling.Entries:
    models, presets = oracle.models, {}
    if known:
        (found, entries), values = known, oracle.initial_values()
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
    )
