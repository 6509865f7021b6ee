"""Fetches the leaves of a solution's last call, and compares them with what is expected."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import torch

from harness.engine.compare.values import Expected, Mismatch, compare_outlines, compare_values, difference
from harness.engine.judge.checks.call_results import CallResults
from harness.engine.judge.checks.notes import Notes
from harness.engine.model.outputs import BUFFER, GRADIENT, INCOMING, INPUT, Outline
from harness.engine.model.state import Link


class LeafReader:
    """Knows which of the solution's buffers and parameters stand for the reference's, and in what layout."""

    def __init__(self, links: Sequence[Link], notes: Notes) -> None:
        self._notes = notes
        self._links = {link.reference.name: link for link in links}

    def is_comparable(self, name: str) -> bool:
        """Whether this buffer has a counterpart whose layout is known."""
        link = self._links.get(name.removeprefix(BUFFER))
        return link is not None and link.in_order

    def mismatches(
        self, results: CallResults, expected: dict[str, Expected], only_outlines: Collection[str] = ()
    ) -> dict[str, Mismatch]:
        """The wrong leaves, by name. A wrong shape or dtype is reported alone. Only the expected buffers count."""
        if results.fault:
            return dict([results.fault])
        expected = {name: e for name, e in expected.items() if not name.startswith(BUFFER) or self.is_comparable(name)}
        outlines = {
            n: o for n, o in results.outlines.items() if n in expected or not n.startswith((BUFFER, GRADIENT, INCOMING))
        }
        expected = {name: e for name, e in expected.items() if name in outlines or not name.startswith(INCOMING)}
        for name in [name for name in expected if name.startswith((BUFFER, GRADIENT))]:
            self._adapt(name, outlines, expected)
        if found := compare_outlines(outlines, expected):
            return dict([found])
        wrong: dict[str, Mismatch] = {}
        wanted = {n: e.outline for n, e in expected.items() if e.truth is not None and n not in only_outlines}
        on_host = {name for name, e in expected.items() if e.truth is not None and e.truth.is_cpu}
        for name, actual in results.fetch(wanted, on_host):
            if name.startswith(GRADIENT) and not self._is_in_order(name):
                actual = actual.flatten().sort().values
            if mismatch := compare_values(actual, expected[name]):
                if expected[name].is_estimate:
                    wrong[name] = mismatch
                    continue
                truth = expected[name].truth
                assert truth is not None
                wrong[name] = mismatch if wrong else replace(mismatch, difference=difference(actual, truth))
            del actual
        return wrong

    def _adapt(self, name: str, outlines: dict[str, Outline], expected: dict[str, Expected]) -> None:
        """Relaxes what is expected of a buffer or a gradient, since a solution may use any dtype and layout."""
        wanted, link = expected[name], self._links.get(name.removeprefix(GRADIENT).removeprefix(BUFFER))
        if link is None and name.startswith(f"{GRADIENT}{INPUT}["):
            return
        if link is None or (name not in outlines and name.startswith(BUFFER)):
            self._notes.add(f"No counterpart for {name}.")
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
