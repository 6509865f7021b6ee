"""The files that a results folder derives from its records."""

from collections.abc import Callable
from pathlib import Path

from harness.report import markdown, parts, spreadsheet
from harness.report.page import assembly
from harness.results.entrants import constant_among, of_run, of_solutions
from harness.results.excerpt import R
from harness.results.index import Index
from harness.results.kernelbench.export import write_runs
from harness.results.kernelbench.runs import runs_in
from harness.results.keys import key_of, newest
from harness.results.ranking import boards
from harness.results.store import Contents, Store
from harness.system.paths import write_if_changed


def publish_store(store: Store) -> tuple[str, ...]:
    """Brings every file that the folder derives from its records up to date. Returns `Contents.unreadable`."""

    def write(index: Index) -> tuple[str, ...]:
        write_reports(store.folder, index.contents, index.part)
        return index.contents.unreadable

    with store.locked():  # another run may share the folder, and the last to write must have seen every record
        return parts.indexed(store, write)


def write_reports(folder: Path, contents: Contents[R], part: Callable[[str], Callable[[R], str]]) -> None:
    """`part` gives, for each kind in `parts.MAKERS`, the function from a result to that text."""
    records, scored = contents.current, contents.to_score
    ranked, runs = boards(records), runs_in(scored)
    entrants = [*map(of_run, runs), *of_solutions(scored, by_name=True)]
    constant = constant_among(entrants)
    entrants = [entrant.without(constant) for entrant in entrants]
    rows = sorted(newest(records), key=lambda record: (record.row, key_of(record).run))
    write_if_changed(folder / "results.csv", "".join([spreadsheet.header(), *map(part("csv"), rows)]))
    write_if_changed(folder / "leaderboard.md", markdown.render(ranked, part("markdown")))
    page = assembly.render(ranked, entrants, constant, part("row"), part("detail"), part("texts"))
    write_if_changed(folder / "leaderboard.html", page)
    write_runs(folder, runs, part("eval_entry"), part("eval_baseline"), constant)
