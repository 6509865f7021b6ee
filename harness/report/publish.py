"""The files that a results folder derives from its records."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from harness.report import markdown, parts, spreadsheet
from harness.report.page import assembly
from harness.results.entrants import constant_among, of_run, of_solutions
from harness.results.excerpt import R, Result
from harness.results.index import Index
from harness.results.kernelbench.export import write_runs
from harness.results.kernelbench.runs import runs_in
from harness.results.keys import key_of, newest
from harness.results.ranking import Board, boards, entries_of
from harness.results.store import Contents, Store
from harness.results.traces import write_traces
from harness.system.paths import write_if_changed


class Published(NamedTuple):
    boards: Sequence[Board[Result]]
    unreadable: tuple[str, ...]  # as in `Contents`


def publish_store(store: Store) -> Published:
    """Brings every file that the folder derives from its records up to date."""

    def write(index: Index) -> Published:
        return Published(write_reports(store.folder, index.contents, index.part), index.contents.unreadable)

    with store.locked():  # another run may share the folder, and the last to write must have seen every record
        return parts.indexed(store, write)


def write_reports(folder: Path, contents: Contents[R], part: Callable[[str], Callable[[R], str]]) -> list[Board[R]]:
    """`part` gives, for each kind in `parts.MAKERS`, the function from a result to that text."""
    records, scored = contents.current, contents.to_score
    ranked, runs = boards(records), runs_in(scored)
    entrants = [*map(of_run, runs), *of_solutions(scored, by_name=True)]
    constant = constant_among(entrants)
    entrants = [entrant.without(constant) for entrant in entrants]
    rows = sorted(newest(records), key=lambda record: (record.row, key_of(record).run))
    cells = part("csv")
    lines = (spreadsheet.line(cells(entry.record), entry) for entry in entries_of(ranked, rows))
    write_if_changed(folder / "results.csv", "".join([spreadsheet.header(), *lines]))
    write_if_changed(folder / "leaderboard.md", markdown.render(ranked, part("markdown")))
    page = assembly.render(ranked, entrants, constant, part("row"), part("detail"), part("texts"))
    write_if_changed(folder / "leaderboard.html", page)
    write_runs(folder, runs, part("eval_entry"), part("eval_baseline"), constant)
    write_traces(folder, records, part("traces"))
    return ranked
