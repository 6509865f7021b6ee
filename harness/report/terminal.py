"""A run in the terminal: progress while it works, then the table and the reasons."""

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta

from rich.console import Group
from rich.live import Live
from rich.progress import BarColumn, MofNCompleteColumn, SpinnerColumn, TimeElapsedColumn, TimeRemainingColumn
from rich.progress import Progress as Bar
from rich.table import Table
from rich.text import Text

from harness.job import Job
from harness.record import Record, Speedup, Verdict
from harness.record.means import Means, overall, overall_time
from harness.record.reasons import terms_in
from harness.report import figures, wording
from harness.report.screen import Screen, coloured, table
from harness.results.excerpt import Result
from harness.results.keys import key_of
from harness.results.ranking import Board, Entry, boards, score
from harness.results.store import Store, whole

_MOST_ROWS = 200
_MOST_REMARKS = 100
_MOST_STAGES = 8
_NAME_COLUMNS = 32
_MIN_FINISHED_FOR_ESTIMATE = 5

_Section = tuple[Board[Result], tuple[Entry[Record], ...]]  # a board, and those of its entries that are shown


def show(records: Sequence[Result], ranked: Sequence[Board[Result]], store: Store) -> None:
    """`records` are this run's. Each has its place in the folder's tables, `ranked`, as it has in the CSV."""
    screen = Screen()
    if not records:
        screen.say("No results.")
        return
    shown = _shortlist(records, ranked)
    venues = defaultdict(list)
    for board, entries in shown:
        venues[wording.venue(board.conditions)].append((board, entries))
    for venue, sections in venues.items():
        screen.say(f"Speedup over eager PyTorch on {venue}", "bold")
        screen.draw(_table(sections, screen.console.width))
        for line in _legend(sections):
            screen.say(line, "dim")
        screen.say()
    _remarks(screen, shown, store)
    verdicts = Counter(record.verdict for record in records)
    tally = ", ".join(f"{verdicts[verdict]:,} {verdict}" for verdict in Verdict if verdicts[verdict])
    screen.say(f"{wording.count(len(records), 'solution')}: {tally}.", "bold")
    if (rows := sum(len(entries) for _, entries in shown)) < len(records):
        screen.say(f"The table shows {rows:,} of them, the best of each problem first. results.csv has all of them.")
    screen.verbatim(f"Results:     {store.folder / 'results.csv'}\nLeaderboard: {store.folder / 'leaderboard.html'}")


def headline(record: Record) -> Text:
    """`problem/solution: verdict`, with the score where there is one."""
    name, found = wording.one_line(f"{record.problem}/{record.solution}"), score(record)
    speed = f", {wording.with_margin(found)} eager{' on the CPU' * (record.device != 'cuda')}" if found else ""
    return Text.assemble((name, "bold"), ": ", coloured(record.verdict), speed)


def _shortlist(records: Sequence[Result], ranked: Sequence[Board[Result]]) -> list[_Section]:
    """The entries of `records`: all, or as many of each board's best as keep the table readable."""
    waiting = {(key_of(record), record.created): record for record in records}
    placed = {(key_of(entry.record), entry.record.created) for board in ranked for entry in board.entries}
    replaced = [record for key, record in waiting.items() if key not in placed]  # by another run, meanwhile
    sections = []
    for board in (*ranked, *boards(replaced)):
        own = ((entry, waiting.pop((key_of(entry.record), entry.record.created), None)) for entry in board.entries)
        if entries := [replace(entry, record=record) for entry, record in own if record]:
            sections.append((board, entries))
    depth, sections = _MOST_ROWS, sections[:_MOST_ROWS]
    while sum(min(len(entries), depth) for _, entries in sections) > _MOST_ROWS:
        depth -= 1
    return [
        (board, tuple(Entry(whole(e.record), e.score, e.rank, e.tied, e.eager_scale) for e in entries[:depth]))
        for board, entries in sections
    ]


def _legend(sections: Sequence[_Section]) -> Iterator[str]:
    board = sections[0][0]
    if any(entry.score for _, entries in sections for entry in entries):
        yield f"{wording.time_title(board.device, board.settings)}. All are geometric means over shapes and modes."
    if any(entry.eager_scale != 1 for _, entries in sections for entry in entries):
        yield wording.ONE_EAGER_TIME


def _table(sections: Sequence[_Section], width: int) -> Table:
    rows: list[dict[str, Text]] = []
    has_room = sum(len(entry.record.workloads) for _, entries in sections for entry in entries) <= _MOST_ROWS
    for board, entries in sections:
        rows.append({"solution": Text(wording.one_line(board.problem) + " (older version)" * board.outdated, "bold")})
        for entry in entries:
            rows.append(_cells(entry, alone=len(board.entries) == 1))
            rows += _workload_rows(entry.record) if has_room else []
    widths = {name: max(len(row.get(name, "")) for row in rows) for name in rows[-1]}
    widths["solution"] = min(widths["solution"], _NAME_COLUMNS)
    columns = []
    for name in filter(widths.get, widths):  # in order of importance, while they fit
        width -= max(widths[name], len(name)) + 2
        if width >= -2 or name in ("solution", "verdict", "speedup"):
            columns.append(name)
    return table(columns, ([row.get(name, "") for name in columns] for row in rows), left=(0, 1))


def _cells(entry: Entry[Record], *, alone: bool) -> dict[str, Text]:
    record, rank = entry.record, "" if alone else wording.rank(entry)
    return {
        "solution": Text.assemble((f"{rank:<2} ", "dim"), wording.one_line(record.solution)),
        "verdict": coloured(record.verdict),
        **{name: Text(number) for name, number in _numbers(record, entry.score).items()},
    }


def _workload_rows(record: Record) -> Iterator[dict[str, Text]]:
    for name, part in record.workloads.items() if record.verdict.accepted else ():
        cells = {"solution": f"     {wording.one_line(name)}", "verdict": ""} | _numbers(
            record, overall(part.speedups), part
        )
        yield {title: Text(cell, "dim") for title, cell in cells.items()}


def _numbers(record: Record, speedup: Speedup | None, workload: Means | None = None) -> dict[str, str]:
    """Of the record, or of one of its workloads. Without a `speedup` they are all empty."""
    part = workload or record
    numbers = {
        "speedup": wording.with_margin(speedup),
        wording.short_time_title(record.device, record.settings): wording.duration(overall_time(part.times)),
        wording.other_title(record.settings): wording.ratio(figures.other_score(record, workload)),
        **{mode: wording.ratio(part.speedups.get(mode) if len(part.speedups) > 1 else None) for mode in figures.MODES},
        "vs compile": wording.ratio(overall(part.speedups_vs_compile)),
        "over floor": "" if workload else wording.ratio(figures.times_floor(record)),
    }
    return numbers if speedup else dict.fromkeys(numbers, "")


def _remarks(screen: Screen, shown: Sequence[_Section], store: Store) -> None:
    """A remark that several solutions share (a caution, a note, a missing GPU) is printed once."""
    records = [entry.record for _, entries in shown for entry in entries]
    failed = [record for record in records if record.reason and record.verdict != Verdict.NEEDS_GPU]
    for record in failed[:_MOST_REMARKS]:
        screen.say(headline(record))
        screen.say(record.reason, indent=2)
        if record.log and record.verdict != Verdict.CORRECT:
            screen.verbatim(f"Log: {store.log_file(record)}", "dim", indent=2)
        screen.say()
    for meaning in terms_in(" ".join(record.reason for record in failed[:_MOST_REMARKS])):
        screen.say(f"{meaning}\n", "dim")
    shared: dict[str, dict[str, None]] = defaultdict(dict)
    warnings: set[str] = set()
    advice: dict[str, str] = {}  # the texts of one kind differ only in their figures, so the first is shown
    for record in records:
        cautions = [f"Caution ({c.kind}): {advice.setdefault(c.kind, c.advice)}" for c in record.cautions]
        warnings.update(cautions)
        for remark in (*cautions, *_shared_remarks(record)):
            shared[remark][f"{record.problem}/{record.solution}"] = None
    for board, _ in shown:
        for finding in board.audit:
            warnings.add(remark := f"The problem fails its audit: {finding}")
            shared[remark][board.problem] = None
    for remark, names in list(shared.items())[:_MOST_REMARKS]:
        first, *others = names
        more = f" and {len(others) - 2:,} more" if len(others) > 2 else ""
        screen.say(remark, "yellow" if remark in warnings else "")
        also = f"; also {', '.join(others[:2])}{more}" if others else ""
        screen.say(wording.one_line(first + also), "dim", indent=2)
    if shared:
        screen.say()
    if hidden := max(0, len(failed) - _MOST_REMARKS) + max(0, len(shared) - _MOST_REMARKS):
        screen.say(f"Not shown: {wording.count(hidden, 'more remark')}. See results.csv.")


def _shared_remarks(record: Record) -> Iterator[str]:
    if record.verdict == Verdict.NEEDS_GPU:
        yield f"{record.verdict}: {record.reason}"
    if figures.lacks_a_kernel(record):
        yield "Note: no kernel of its own computes the output."
    if figures.lacks_gpu_time(record):
        yield f"Note: {wording.NO_GPU_TIME}"
    if figures.is_under_the_floor(record):
        yield f"Note: {wording.UNDER_THE_FLOOR}"
    yield from (f"Note: {note}" for note in record.notes if not wording.is_routine(note))
    if record.gradients:
        yield f"Note: gradients are {record.gradients}."
    if record.kernelbench and record.verdict.scored and record.kernelbench.correct != record.verdict.accepted:
        theirs = record.kernelbench
        yield f"Note: {theirs.suite}'s own rule would {'accept' if theirs.correct else 'reject'} this."


class Progress:
    """On a terminal, a bar and what each solution is doing. In a pipe, a line for each finished solution."""

    def __init__(self, total: int, screen: Screen) -> None:
        self._screen, self._total, self._done = screen, total, 0
        self._started_s = time.monotonic()
        self._stages: dict[tuple[str, str], str] = {}
        self._lock = threading.Lock()
        self._bar = Bar(
            SpinnerColumn(),
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            TimeRemainingColumn(),
            speed_estimate_period=3600,
            console=screen.console,
        )
        self._task = self._bar.add_task("", total=total)

    def stage(self, job: Job, text: str) -> None:
        with self._lock:
            self._stages.pop(job.row, None)  # so that the latest update is listed last
            self._stages[job.row] = text

    def finished(self, job: Job, record: Record) -> None:
        with self._lock:
            self._stages.pop(job.row, None)
            self._done += 1
            done = self._done
        self._bar.advance(self._task)
        left_s = (time.monotonic() - self._started_s) / done * (self._total - done)
        left = (
            f" (about {timedelta(seconds=round(left_s))} to go)"
            if done >= _MIN_FINISHED_FOR_ESTIMATE and left_s >= 1
            else ""
        )
        self._screen.say(Text.assemble((f"[{done}/{self._total}] ", "dim"), headline(record), (left, "dim")))

    def __rich__(self) -> Group:
        with self._lock:
            stages = list(self._stages.items())[-_MOST_STAGES:]
        lines = (wording.one_line(f"  {'/'.join(row)}: {text}") for row, text in stages)
        return Group(self._bar, *(Text(line, "dim", no_wrap=True, overflow="ellipsis") for line in lines))


@contextmanager
def progress(total: int) -> Iterator[Progress]:
    screen = Screen(stderr=True)
    display = Progress(total, screen)
    if not (total and screen.console.is_interactive):
        yield display
        return
    with Live(display, console=screen.console, transient=True, redirect_stdout=False, redirect_stderr=False):
        yield display
