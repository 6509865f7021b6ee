"""Fetches the leaves of a solution's last call, and compares them with what is expected."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

import torch

from harness.engine.compare.distance import Magnitude
from harness.engine.compare.nearness import are_all_near, expected_near, is_near
from harness.engine.compare.values import Expected, Mismatch, compare_outlines, compare_values, difference
from harness.engine.judge.worker_client import WorkerClient
from harness.engine.model.outputs import BUFFER, GRADIENT, INPUT, Leaf, Outline
from harness.engine.model.state import Link

_SMALL_BYTES = 1 << 20


class LeafReader:
    """Knows which of the solution's buffers and parameters stand for the reference's, and in what layout."""

    def __init__(self, worker: WorkerClient, links: Sequence[Link], notes: dict[str, None]) -> None:
        self._worker, self._notes = worker, notes
        self._links = {link.reference.name: link for link in links}

    def is_comparable(self, name: str) -> bool:
        """Whether this buffer has a counterpart whose layout is known."""
        link = self._links.get(name.removeprefix(BUFFER))
        return link is not None and link.in_order

    def mismatches(self, expected: dict[str, Expected], only_outlines: Collection[str] = ()) -> dict[str, Mismatch]:
        """The wrong leaves, by name. A wrong shape or dtype is reported alone."""
        outlines = self._worker.outlines()
        expected = {name: e for name, e in expected.items() if not name.startswith(BUFFER) or self.is_comparable(name)}
        outlines = {n: o for n, o in outlines.items() if n in expected or not n.startswith((BUFFER, GRADIENT))}
        for name in [name for name in expected if name.startswith((BUFFER, GRADIENT))]:
            self._adapt(name, outlines, expected)
        if found := compare_outlines(outlines, expected):
            return dict([found])
        wrong: dict[str, Mismatch] = {}
        wanted = {n: e.outline for n, e in expected.items() if e.truth is not None and n not in only_outlines}
        for name, actual in self._worker.fetch(wanted):
            if name.startswith(GRADIENT) and not self._is_in_order(name):
                actual = actual.flatten().sort().values
            if mismatch := compare_values(actual, expected[name]):
                truth = expected[name].truth
                assert truth is not None
                wrong[name] = mismatch if wrong else replace(mismatch, difference=difference(actual, truth))
            del actual
        return wrong

    def are_near(self, eager: dict[str, Leaf], closeness: Callable[[str], Magnitude | None]) -> bool:
        """Whether the last call gave all that eager did, each leaf within its `closeness`.

        It takes leaves out of `eager` as it goes, the inputs first, so that their memory serves for the rest.
        """
        wanted = {n: leaf.outline for n, leaf in eager.items() if not n.startswith(BUFFER) or self.is_comparable(n)}
        if wanted != {n: o for n, o in self._worker.outlines().items() if n in wanted or not n.startswith(BUFFER)}:
            return False
        filled = {name: o for name, o in wanted.items() if eager[name].tensor is not None and o.size_bytes}
        small = {name: o for name, o in filled.items() if name.startswith(BUFFER) and o.size_bytes < _SMALL_BYTES}
        fetched = [
            (actual, tensor.to(actual.device), closeness(name))
            for name, actual in self._worker.fetch(small)
            if (tensor := eager.pop(name).tensor) is not None
        ]
        return are_all_near(fetched) and all(
            is_near(self._worker.pieces(name, filled[name]), expected_near(eager.pop(name), closeness(name)))
            for name in sorted(filled, key=lambda name: not name.startswith(INPUT))
            if name not in small
        )

    def _adapt(self, name: str, outlines: dict[str, Outline], expected: dict[str, Expected]) -> None:
        """Relaxes what is expected of a buffer or a gradient, since a solution may use any dtype and layout."""
        wanted, link = expected[name], self._links.get(name.removeprefix(GRADIENT).removeprefix(BUFFER))
        if link is None and name.startswith(f"{GRADIENT}{INPUT}["):
            return
        if link is None or (name not in outlines and name.startswith(BUFFER)):
            self._notes[f"No counterpart for {name}."] = None
            outlines.pop(name, None)
            del expected[name]
        elif name not in outlines:
            return
        elif not self._is_in_order(name) and wanted.truth is not None:
            expected[name] = wanted.in_any_order()
            outlines[name] = replace(expected[name].outline, shape=(torch.Size(outlines[name].shape[:16]).numel(),))
        else:
            outlines[name] = replace(outlines[name], dtype=wanted.outline.dtype)

    def _is_in_order(self, name: str) -> bool:
        link = self._links.get(name.removeprefix(GRADIENT).removeprefix(BUFFER))
        return link is None or link.in_order
