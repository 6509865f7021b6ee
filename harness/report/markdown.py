"""`leaderboard.md`: a table for each board."""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby

from harness.record import Record
from harness.report import figures, wording
from harness.results.excerpt import R
from harness.results.ranking import RANKED_MODES, Board, ranked_speedups

# An underscore between letters is no emphasis, so ordinary names stay as they are. The last two would start a link.
_MARKUP = re.compile(r"[\\`*\[\]|~#$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})
_REASON_CHARACTERS = 300
_COLUMNS = (
    "Rank", "Solution", "Verdict", *(mode.capitalize() for mode in figures.MODES), "Against torch.compile",
    "Over floor", "{clock} time", "Eager", "torch.compile", "Floor", "Remarks",
)  # fmt: skip
_WORDS = ("Solution", "Verdict", "Remarks")
_UNDER_THE_FLOOR = "Under the floor."
_LEGEND = """\
Train and eval are speedups over eager PyTorch with their 95% intervals, by geometric mean over the timed shapes.
Times are medians at the nominal shape, as train / eval. "Over floor" is the time as a multiple of the card's physical
limit. `correct` ranks above `fragile`, and `=` marks solutions that the intervals cannot order."""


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
    venue = wording.venue(board.device, board.card, board.settings)
    yield f"{escaped(venue)}. Version {escaped(board.problem_hash[:8])}."
    if board.outdated:
        yield "The problem has changed since. Run these solutions again to rank them with the others."
    for finding in board.audit:
        yield from ("", f"> **This problem fails its audit:** {escaped(finding)}")
    rows = [(wording.rank(entry), *cells_of(entry.record).split("\t")) for entry in board.entries]
    columns = [
        (name.format(clock="GPU" if board.device == "cuda" else "CPU"), "---" if name in _WORDS else "--:", *column)
        for name, column in zip(_COLUMNS, zip(*rows, strict=True), strict=True)
        if any(column)
    ]
    yield ""
    yield from (f"| {' | '.join(line)} |" for line in zip(*columns, strict=True))


def cells(record: Record, others: Sequence[Record]) -> str:
    """A record's row after its rank, with a tab between the cells."""
    nominal = [shape for shape in figures.nominal(record).values() if shape.mode in RANKED_MODES]
    nominal.sort(key=lambda shape: RANKED_MODES.index(shape.mode))

    def times(name: str) -> str:
        return " / ".join(filter(None, (wording.duration(getattr(shape, name)) for shape in nominal)))

    kinds = ", ".join(dict.fromkeys(caution.kind for caution in record.cautions))
    remarks = (
        wording.one_line(record.reason, _REASON_CHARACTERS),
        f"Caution: {kinds}." if kinds else "",
        "No kernel of its own." * figures.lacks_a_kernel(record),
        _UNDER_THE_FLOOR * figures.is_under_the_floor(record),
    )
    row = (
        escaped(wording.solution_name(record, others)),
        record.verdict.value,
        *(wording.with_margin(ranked_speedups(record).get(mode)) for mode in figures.MODES),
        wording.with_margin(figures.score_vs_compile(record)),
        wording.ratio(figures.times_floor(nominal)),
        *map(times, ("time_us", "eager_us", "compile_us", "floor_us")),
        escaped(" ".join(filter(None, remarks))),
    )
    return "\t".join(row)


def escaped(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", wording.one_line(text)).translate(_ENTITIES)
