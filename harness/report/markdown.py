"""`leaderboard.md`: a table for each board."""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby

from harness.record import Record
from harness.report import figures, wording
from harness.results.excerpt import R
from harness.results.ranking import Board, Entry, time_of

# An underscore between letters is no emphasis, so ordinary names stay as they are. The last two would start a link.
_MARKUP = re.compile(r"[\\`*\[\]|~#$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})
_REASON_CHARACTERS = 300
_COLUMNS = (
    "Rank", "Solution", "Verdict", "Speedup", "{time}", "{other}", *(mode.capitalize() for mode in figures.MODES),
    "Against torch.compile", "Over floor", "Remarks",
)  # fmt: skip
_WORDS = ("Solution", "Verdict", "Remarks")
_UNDER_THE_FLOOR = "Under the floor."
_LEGEND = """\
Speedups are over eager PyTorch, with their 95% intervals. They and the time are geometric means over the timed shapes
and modes, for each call of a loop unless a table says "by GPU time". The GPU speedup leaves out the host's work.
"Over floor" is the GPU time at the nominal shape as a multiple of the card's physical limit. `correct` ranks above
`fragile`, then the shorter time, and `=` marks solutions that the times' intervals cannot order."""


def render(boards: Sequence[Board[R]], cells_of: Callable[[R], str]) -> str:
    """`cells_of` is `cells`, or a cached version of it."""
    lines = ["# Leaderboard", "", _LEGEND if boards else "No results yet."]
    for (device, card), group in groupby(boards, lambda board: (board.device, board.card)):
        lines += ["", f"## {escaped(wording.machine(device, card))}"]
        if device != "cuda":
            lines += ["", "These are CPU times. They say nothing about speed on a GPU."]
        lines += [line for board in group for line in _section(board, cells_of)]
    if any(_UNDER_THE_FLOOR in line for line in lines):
        lines.insert(3, f"\n{wording.UNDER_THE_FLOOR}")
    return "\n".join(lines) + "\n"


def _section(board: Board[R], cells_of: Callable[[R], str]) -> Iterator[str]:
    yield from ("", f"### {escaped(board.problem)}{' (older version)' * board.outdated}", "")
    venue = wording.venue(board.conditions)
    yield f"{escaped(venue)}. Version {escaped(board.problem_hash[:8])}."
    if board.outdated:
        yield "The problem has changed since. Run these solutions again to rank them with the others."
    for finding in board.audit:
        yield from ("", f"> **This problem fails its audit:** {escaped(finding)}")
    rows = [_placed(entry, cells_of(entry.record)) for entry in board.entries]
    titles = {
        "time": wording.short_time_title(board.device, board.settings),
        "other": wording.other_title(board.settings),
    }
    columns = [
        (_capitalised(name.format_map(titles)), "---" if name in _WORDS else "--:", *column)
        for name, column in zip(_COLUMNS, zip(*rows, strict=True), strict=True)
        if any(column)
    ]
    yield ""
    yield from (f"| {' | '.join(line)} |" for line in zip(*columns, strict=True))
    if board.is_on_one_eager_time:
        yield from ("", wording.ONE_EAGER_TIME)


def _capitalised(title: str) -> str:
    return title[0].upper() + title[1:]


def _placed(entry: Entry[R], own_cells: str) -> tuple[str, ...]:
    solution, verdict, *rest = own_cells.split("\t")
    return wording.rank(entry), solution, verdict, wording.with_margin(entry.score), *rest


def cells(record: Record, others: Sequence[Record]) -> str:
    """A record's row but for its rank and its speedup, with a tab between the cells."""
    kinds = ", ".join(dict.fromkeys(caution.kind for caution in record.cautions))
    remarks = (
        wording.one_line(record.reason, _REASON_CHARACTERS),
        f"Caution: {kinds}." if kinds else "",
        "No kernel of its own." * figures.lacks_a_kernel(record),
        wording.one_line(wording.by_workload(record), _REASON_CHARACTERS),
        wording.NO_GPU_TIME * figures.lacks_gpu_time(record),
        _UNDER_THE_FLOOR * figures.is_under_the_floor(record),
    )
    row = (
        escaped(wording.solution_name(record, others)),
        record.verdict.value,
        wording.duration(time_of(record)),
        wording.with_margin(figures.other_score(record)),
        *(wording.with_margin(figures.speedups(record).get(mode)) for mode in figures.MODES),
        wording.with_margin(figures.score_vs_compile(record)),
        wording.ratio(figures.times_floor(record)),
        escaped(" ".join(filter(None, remarks))),
    )
    return "\t".join(row)


def escaped(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", wording.one_line(text)).translate(_ENTITIES)
