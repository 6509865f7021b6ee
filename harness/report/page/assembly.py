"""Puts the page together, and keeps it under its size limit."""

import base64
import hashlib
import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence, Set
from pathlib import Path
from statistics import median_low
from typing import Any

import jinja2

from harness.record import Verdict
from harness.report import wording
from harness.report.page.content import embedded, interval
from harness.report.scores.rows import ALL_SOLUTIONS, columns_of, ks_for, left_out_remark, level_of, rows_of, venue_of
from harness.report.scores.table import COUNTS
from harness.results import scoring
from harness.results.constant_answers import ProblemId, id_of
from harness.results.entrants import Entrant
from harness.results.excerpt import R, Result
from harness.results.intervals import Estimate
from harness.results.ranking import Board, Entry
from harness.results.scorecard import Rules, was_timed

MOST_BYTES = 29_000_000
_DETAILS_SHARE = 0.75  # of the bytes left after the rows, so that the best rows always keep their sources
_NOTICE_BYTES = 1_000
_TEMPLATES = Path(__file__).with_name("templates")
_SCRIPTS = ("elements", "address", "overview", "solutions", "models", "detail", "start")
_CURVE_STEPS = 64

Piece = Callable[[R], str]


def render(
    boards: Sequence[Board[R]],
    entrants: Sequence[Entrant],
    constant: Set[ProblemId],
    row: Piece[R],
    detail: Piece[R],
    texts: Piece[R],
) -> str:
    """`row`, `detail` and `texts` are the functions of those names in `content`, or cached versions of them.

    The problems in `constant` are in no total. Every row is included.
    Details, and then logs and sources, are added best row first until the size limit is reached.
    """
    venues: dict[str, list[Board[R]]] = defaultdict(list)
    for board in boards:
        venues[wording.venue(board.conditions)].append(board)
    scored = defaultdict(list)
    for entrant in entrants:
        scored[venue_of(entrant)].append(entrant)
    ordered = [board for group in venues.values() for board in group]
    records = _best_first(ordered)
    places = {id(record): place for place, record in enumerate(records)}

    def placed(entry: Entry[R]) -> str:
        score = f'"score":{embedded(interval(entry.score))},' if entry.score else ""
        return f'{{"place":{places[id(entry.record)]},"rank":"{wording.rank(entry)}",{score}{row(entry.record)[1:]}'

    data = {
        "verdicts": list(Verdict),
        "underTheFloor": wording.UNDER_THE_FLOOR,
        "widestInterval": wording.WIDEST_INTERVAL,
        "oneEagerTime": wording.ONE_EAGER_TIME,
        "venues": [_venue(name, group, scored[name], constant) for name, group in venues.items()],
    }
    script = "\n".join((_TEMPLATES / f"{name}.js").read_text("utf-8") for name in _SCRIPTS)
    fixed: dict[str, Any] = {
        "data": embedded(data),
        "rows": f"[{','.join('[' + ','.join(map(placed, board.entries)) + ']' for board in ordered)}]",
        "style": (_TEMPLATES / "leaderboard.css").read_text("utf-8"),
        "total": len(records),
        "count": wording.count,
        "script": script,
        "script_hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    }
    environment = jinja2.Environment(loader=jinja2.FileSystemLoader(_TEMPLATES))
    template = environment.get_template("leaderboard.html.j2")
    room = MOST_BYTES - _NOTICE_BYTES - len(template.render(fixed, details=(), texts=()).encode())
    details = _as_many_as_fit(map(detail, records), int(_DETAILS_SHARE * room))
    room -= sum(map(len, details)) + len(details)
    return template.render(fixed, details=details, texts=_as_many_as_fit(map(texts, records[: len(details)]), room))


def _best_first(boards: Sequence[Board[R]]) -> list[R]:
    """Each problem's best, then each problem's second, and so on; then the unranked, and last the older versions."""
    keyed = (
        ((board.outdated, entry.rank is None, position), entry.record)
        for board in boards
        for position, entry in enumerate(board.entries)
    )
    return [record for _, record in sorted(keyed, key=lambda pair: pair[0])]


def _as_many_as_fit(lines: Iterable[str], room: int) -> list[str]:
    kept = []
    for line in lines:
        if (room := room - len(line) - 1) < 0:
            break
        kept.append(line)
    return kept


def _venue(
    name: str, boards: Sequence[Board[R]], entrants: Sequence[Entrant], constant: Set[ProblemId]
) -> dict[str, Any]:
    """Boards that were measured alike."""
    current = [entry.record for board in boards if not board.outdated for entry in board.entries]
    current = [record for record in current if id_of(record) not in constant]
    return {
        "name": name,
        "cpu": boards[0].device != "cuda",
        "timeTitle": wording.time_title(boards[0].device, boards[0].settings),
        "shortTimeTitle": wording.short_time_title(boards[0].device, boards[0].settings),
        "otherTitle": wording.other_title(boards[0].settings),
        "updated": wording.moment(max(entry.record.created for board in boards for entry in board.entries)),
        "best": scoring.geometric_mean_speedup(current),
        "curve": [] if boards[0].settings.check_only else _curve(current),
        "scores": _scores(entrants),
        "leftOut": left_out_remark(entrants),
        "boards": [
            {
                "problem": wording.one_line(board.problem),
                "version": wording.one_line(board.problem_hash[:8]),
                "outdated": board.outdated,
                "onOneEagerTime": board.is_on_one_eager_time,
                "audit": [wording.one_line(finding) for finding in board.audit],
            }
            for board in boards
        ],
    }


def _curve(records: Sequence[Result]) -> list[tuple[float, float]]:
    """fast_p at 0, at 1 and at its steps, up to a power of two that ignores a few outliers."""
    if not was_timed(records):
        return []
    best = sorted(scoring.best_speedups(records))
    steps, typical = [0.0] * (scoring.problems_scored(records) - len(best)) + best, median_low(best or [1])
    end = 2 ** math.ceil(math.log2(max(min(steps[len(steps) * 19 // 20], 4 * typical), 2)))
    sampled = steps[:: -math.ceil(len(steps) / _CURVE_STEPS)]
    return [(p, 1 - bisect_right(steps, p) / len(steps)) for p in sorted({0, 1, end, *sampled}) if p <= end]


def _scores(entrants: Sequence[Entrant]) -> dict[str, Any]:
    rows = rows_of({"": entrants}, Rules(ks=ks_for(entrants)))
    columns = columns_of(rows)
    sizes = {(one.name, one.level, one.run.variant if one.run else ""): one.problems for one in entrants}
    whole = "other solutions" if any(entrant.run for entrant in entrants) else ALL_SOLUTIONS
    return {
        "columns": [{"name": column.name, "title": column.title, "isRate": column.is_rate} for column in columns],
        "rows": [
            {
                "model": whole if row.run is None else wording.one_line(row.run),
                "isWhole": row.run is None,
                "level": level_of(row),
                "problems": row.figures.problems or sizes.get((row.run, row.level, row.variant), 0),
                **{name: getattr(row.figures, name) for name in COUNTS},
                "cells": [_cell(column.cells[number]) for column in columns],
            }
            for number, row in enumerate(rows)
        ],
    }


def _cell(figure: Estimate | None) -> list[float] | None:
    return [end for end in (figure.value, figure.low, figure.high) if end is not None] if figure else None
