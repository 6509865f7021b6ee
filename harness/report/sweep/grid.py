"""A sweep in the terminal: a grid of verdicts and speedups, and where each solution loses or fails."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby

from rich.text import Text

from harness.record import Record, Verdict
from harness.report import figures, wording
from harness.report.screen import GAP, Screen, blocks, coloured, table
from harness.results.ranking import score
from harness.results.sweep import Sizes, Sweep, common_conditions

_NAME_COLUMNS = 28
_INPUTS_COLUMNS = 32


def show(screen: Screen, sweep: Sweep, explain: Callable[[Record], str]) -> None:
    """`explain` returns the command that explains one cell."""
    first = sweep.records[0]
    venue = wording.venue(common_conditions(first))
    what = "verdicts" if first.settings.check_only else "speedup over eager PyTorch"
    for precision in sweep.precisions:
        screen.say(
            wording.one_line(f"{sweep.problem}: {what} on {', '.join(filter(None, (venue, precision)))}"), "bold"
        )
        _grid(screen, sweep, precision)
        screen.say()
    for solution in sweep.solutions:
        _findings(screen, sweep, solution, explain)
    notes = (note for record in sweep.records for note in record.notes if "--only-sizes" not in note)
    remarks = {note: f"Note: {note}" for note in notes if not wording.is_routine(note)}
    remarks["alone"] = "Each cell was checked at its own shape alone, and none goes to the leaderboard."
    for record in reversed(sweep.in_order()):  # cautions of one kind differ only in figures; the first is shown
        where = wording.one_line(f"{record.solution} at {listed(sweep.sizes_of(record))}")
        remarks |= {c.kind: f"Caution ({c.kind}), as for {where}: {c.advice}" for c in record.cautions}
    for remark in remarks.values():
        screen.say(remark, "dim")


def listed(sizes: Sizes) -> str:
    return ",".join(map(str, sizes)) or "nominal"


def _grid(screen: Screen, sweep: Sweep, precision: str | None) -> None:
    """A row for each shape, and a column for each solution. Those that do not fit go into a further table."""
    cells = {name: [sweep.cell(name, sizes, precision) for sizes in sweep.shapes] for name in sweep.solutions}
    labels = [(listed(sizes), _inputs(row)) for sizes, *row in zip(sweep.shapes, *cells.values(), strict=True)]
    room = screen.console.width - sum(
        max(map(len, column)) + GAP for column in zip(*labels, ("sizes", "inputs"), strict=True)
    )
    titled = [(wording.one_line(name, _NAME_COLUMNS), list(map(_cell, records))) for name, records in cells.items()]
    for page in blocks(titled, room):
        titles, columns = zip(*page, strict=True)
        rows = ((*label, *row) for label, *row in zip(labels, *columns, strict=True))
        screen.draw(table(("sizes", "inputs", *titles), rows, left=(1, 0, *range(2, 2 + len(page)))))


def _inputs(row: Sequence[Record | None]) -> str:
    records = list(filter(None, row))
    shapes = [t.shape for r in records for t in r.timings] + [f.shape for r in records for f in r.failures]
    return wording.one_line(next(filter(None, shapes), ""), _INPUTS_COLUMNS)


def _cell(record: Record | None) -> Text:
    if record is None:
        return Text("-", "dim")
    if not (speedup := score(record)):
        return coloured(record.verdict)
    return Text.assemble(coloured(record.verdict), " ", (wording.ratio(speedup.value), "red" * (speedup.high < 1)))


def _findings(screen: Screen, sweep: Sweep, solution: str, explain: Callable[[Record], str]) -> None:
    for precision in sweep.precisions:
        name = wording.one_line(" in ".join(filter(None, (solution, precision))))
        records = list(filter(None, (sweep.cell(solution, sizes, precision) for sizes in sweep.shapes)))
        for loss in _losses(sweep, records):
            screen.say(Text.assemble((name, "bold"), f" loses to eager {loss}."))
        for verdict in dict.fromkeys(record.verdict for record in records if record.verdict != Verdict.CORRECT):
            failed = [record for record in records if record.verdict == verdict]
            screen.say(Text.assemble((name, "bold"), ": ", coloured(verdict), f" {_where(sweep, records, failed)}."))
            screen.say(wording.one_line(failed[0].reason, 400), indent=2)
            if verdict.scored:
                screen.verbatim(explain(failed[0]), "dim", indent=2)


def _losses(sweep: Sweep, records: Sequence[Record]) -> Iterator[str]:
    """Where the whole interval is below 1. Modes that lose at the same shapes are reported together."""
    modes = dict.fromkeys(mode for record in records for mode in figures.speedups(record))
    lost = {m: [r for r in records if (speedup := figures.speedups(r).get(m)) and speedup.high < 1] for m in modes}
    places = {mode: _where(sweep, records, found) if found else "" for mode, found in lost.items()}
    if len(set(places.values())) == 1:
        yield from filter(None, set(places.values()))
    else:
        yield from (f"in {mode} mode {place}" for mode, place in places.items() if place)


def _where(sweep: Sweep, records: Sequence[Record], chosen: Sequence[Record]) -> str:
    if len(chosen) == len(records) > 1:
        return "at every size"
    runs = (list(run) for is_chosen, run in groupby(records, lambda r: any(r is c for c in chosen)) if is_chosen)
    spans = ([listed(sweep.sizes_of(record)) for record in run] for run in runs)
    return " and ".join(f"from {span[0]} to {span[-1]}" if span[2:] else f"at {' and '.join(span)}" for span in spans)
