"""The leaves of a solution's last call, with its outputs in the problem's canonical form if there is one."""

from collections.abc import Collection, Iterator

import torch

from harness.engine.compare.values import Expected, Mismatch, compare_outlines
from harness.engine.judge.context.worker_client import WorkerClient
from harness.engine.memory_plan import is_out_of_memory
from harness.engine.model.canonical import Canonicaliser
from harness.engine.model.outputs import OUTPUT, Leaf, Outline


class CallResults:
    """Where the outputs have no canonical form, `fault` says why, and `outlines` leaves them out."""

    def __init__(self, worker: WorkerClient, canonicaliser: Canonicaliser | None) -> None:
        self._worker, self.outlines = worker, worker.outlines()
        self._canonical: dict[str, Leaf] = {}
        self.fault = self._canonicalise(canonicaliser) if canonicaliser else None

    def fetch(self, outlines: dict[str, Outline], on_host: Collection[str] = ()) -> Iterator[tuple[str, torch.Tensor]]:
        for name, leaf in self._canonical.items():
            if name in outlines and leaf.tensor is not None:
                yield name, leaf.tensor
        yield from self._worker.fetch({n: o for n, o in outlines.items() if n not in self._canonical}, on_host)

    def _canonicalise(self, canonicaliser: Canonicaliser) -> tuple[str, Mismatch] | None:
        returned = {name: self.outlines.pop(name) for name in list(self.outlines) if name.startswith(OUTPUT)}
        if found := compare_outlines(returned, {name: Expected(o) for name, o in canonicaliser.outlines.items()}):
            return found
        outputs = dict(self._worker.fetch({name: returned[name] for name in canonicaliser.names}))
        try:
            self._canonical = canonicaliser.leaves(outputs)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            why = f"{type(error).__name__}: {str(error).partition(chr(10))[0][:200]}"
            return OUTPUT, Mismatch(f"is refused by the problem's `canonical`: {why}", is_structural=True)
        self.outlines |= {name: leaf.outline for name, leaf in self._canonical.items()}
        return None
