"""A sweep: one problem's solutions, each judged at several shapes and precisions."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from pathlib import Path

from harness.job import digest
from harness.record import Record
from harness.results.keys import Conditions, conditions_of
from harness.sizes import Size

Sizes = tuple[int, ...]

_FACTORS = (1 / 16, 1 / 8, 1 / 4, 1 / 2, 1, 2, 4)


def ladder(jittered: Sequence[Size], vary: int | None = None) -> list[Sizes]:
    """The default shapes: the size at position `vary` in powers of two around its nominal value, the others nominal.

    Without `vary` it is the largest, together with any of the same nominal value, which may be the same dimension.
    """
    largest = max((size.nominal for size in jittered if not size.is_held), default=None)
    moved = [at for at, size in enumerate(jittered) if size.nominal == largest and not size.is_held]
    moved = moved if vary is None else [vary]
    rungs = (
        tuple(size.at_most(int(size.nominal * (factor if at in moved else 1))) for at, size in enumerate(jittered))
        for factor in _FACTORS[: -1 if len(moved) > 1 else None]  # several at 4 times would be 16 or 64 times the work
    )
    return list(dict.fromkeys(rungs))


def folder_of(results: Path, problem: str) -> Path:
    """Apart from the leaderboard's records, since a verdict at one shape says less than a full one."""
    name = re.sub(r"[^\w-]+", "_", problem)
    return results / "sweeps" / (name if name == problem and len(name) < 100 else f"{name[:50]}-{digest(problem)[:6]}")


def common_conditions(record: Record) -> Conditions:
    """What all the cells of one sweep share."""
    own = conditions_of(record)
    return own._replace(settings=replace(own.settings, sizes=(), only_sizes=False, precision=None))


def latest(records: Sequence[Record]) -> list[Record]:
    """Of stored records, oldest first, those that can stand in one sweep with the newest.

    They are from its card, its settings and its version of the problem, and each solution's newest text.
    """
    newest = records[-1]
    alike = [
        record
        for record in records
        if record.problem_hash == newest.problem_hash and common_conditions(record) == common_conditions(newest)
    ]
    texts = {record.solution: record.source for record in alike}
    current = (record for record in alike if record.source == texts[record.solution])
    return list({(r.solution, r.settings.sizes, r.settings.precision): r for r in current}.values())


@dataclass(frozen=True)
class Sweep:
    """Solutions and precisions keep the order of `records`. Shapes go from the smallest to the largest."""

    records: tuple[Record, ...]

    @property
    def problem(self) -> str:
        return self.records[0].problem

    @cached_property
    def solutions(self) -> list[str]:
        return list(dict.fromkeys(record.solution for record in self.records))

    @cached_property
    def precisions(self) -> list[str | None]:
        return list(dict.fromkeys(record.settings.precision for record in self.records))

    @cached_property
    def shapes(self) -> list[Sizes]:
        return sorted({self.sizes_of(record) for record in self.records}, key=lambda sizes: (prod(sizes), sizes))

    @cached_property
    def varied(self) -> list[int]:
        """The positions of the sizes that differ from shape to shape."""
        return [at for at, values in enumerate(zip(*self.shapes, strict=False)) if len(set(values)) > 1]

    def sizes_of(self, record: Record) -> Sizes:
        """Those that it was given and that the problem takes, and then the nominal ones."""
        given = record.settings.sizes
        return given if self._nominal is None else (*given[: len(self._nominal)], *self._nominal[len(given) :])

    def cell(self, solution: str, sizes: Sizes, precision: str | None) -> Record | None:
        return self._cells.get((solution, sizes, precision))

    def in_order(self) -> list[Record]:
        cells = (self.cell(s, sizes, p) for s in self.solutions for p in self.precisions for sizes in self.shapes)
        return list(filter(None, cells))

    @cached_property
    def _nominal(self) -> Sizes | None:
        known = (record.jittered_sizes for record in self.records if record.jittered_sizes is not None)
        return next((tuple(size.at_most(size.nominal) for size in jittered) for jittered in known), None)

    @cached_property
    def _cells(self) -> dict[tuple[str, Sizes, str | None], Record]:
        return {(record.solution, self.sizes_of(record), record.settings.precision): record for record in self.records}
