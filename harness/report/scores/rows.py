"""The rows and columns of the score table, which `score` and the leaderboard page share."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from harness.report import wording
from harness.results.entrants import Entrant
from harness.results.intervals import Estimate
from harness.results.ranking import natural
from harness.results.scorecard import Rules, Scorecard, blank, most_samples, scorecard, usual_ks

ALL_SOLUTIONS = "all solutions"
_MOST_NAMED = 20


@dataclass(frozen=True)
class Row:
    results: str  # the folder's name
    run: str | None  # or the model; None for all the solutions that are not KernelBench samples
    level: int | None
    variant: str
    venue: str
    figures: Scorecard


@dataclass(frozen=True)
class Column:
    name: str  # in the CSV
    title: str
    is_rate: bool  # or else a speedup
    cells: list[Estimate | None]


def ks_for(entrants: Iterable[Entrant]) -> list[int]:
    """The usual values of k, and each entrant's own number of samples if there are few such numbers."""
    counts = {most_samples(entrant.records) for entrant in entrants if not entrant.is_partial} - {0}
    return sorted({1, *usual_ks(max(counts, default=1)), *(counts if len(counts) <= 3 else ())})


def rows_of(folders: Mapping[str, Sequence[Entrant]], rules: Rules) -> list[Row]:
    """By level, and within a level in the order given."""
    rows = [
        Row(folder, one.name, one.level, one.run.variant if one.run else "", venue_of(one), scorecard(one, rules))
        for folder, entrants in folders.items()
        for one in sorted(entrants, key=lambda one: one.is_partial)
    ]
    order = {key: place for place, key in enumerate(dict.fromkeys((row.results, row.run) for row in rows))}
    rows += _missing_levels(rows, rules)
    return sorted(rows, key=lambda row: (row.level is None, row.level or 0, row.variant, order[row.results, row.run]))


def venue_of(entrant: Entrant) -> str:
    return wording.venue(entrant.conditions)


def left_out_remark(entrants: Iterable[Entrant]) -> str:
    """Empty if no problem was left out."""
    if not (problems := {problem for entrant in entrants for problem in entrant.left_out}):
        return ""
    names = sorted((wording.one_line(problem.name) for problem in problems), key=natural)
    more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    return (
        "Left out of all scores alike, since the audit found that the answer does not depend on the inputs: "
        f"{', '.join(names[:_MOST_NAMED])}{more}."
    )


def level_of(row: Row) -> str:
    return "" if row.level is None else f"{row.level} {wording.one_line(row.variant)}".strip()


def columns_of(rows: Sequence[Row]) -> list[Column]:
    cards = [row.figures for row in rows]
    ps, ks = (cards[0].fast_p, cards[0].pass_at_k) if cards else ({}, {})
    return [
        Column("compiled", "compiled", True, [card.compiled for card in cards]),
        Column("correct", "correct", True, [card.correct for card in cards]),
        *(Column(name := f"fast_{float(p):g}", name, True, [card.fast_p[p] for card in cards]) for p in ps),
        Column("geometric_mean", "geometric mean", False, [card.geometric_mean for card in cards]),
        *(Column(f"pass@{k}", f"pass@{k}", True, [card.pass_at_k[k] for card in cards]) for k in ks),
        Column("own_kernel", "own kernel", True, [card.own_kernel for card in cards]),
    ]


def _missing_levels(rows: Sequence[Row], rules: Rules) -> Iterator[Row]:
    """Empty rows for the levels that a run lacks, where another run has all of its levels and more."""
    by_run: dict[tuple[str, str | None], dict[tuple[int, str], Row]] = defaultdict(dict)
    for row in rows:
        if row.level is not None:
            by_run[row.results, row.run][row.level, row.variant] = row
    choices = {frozenset(own) for own in by_run.values()}
    for own in by_run.values():
        for level, variant in {level for other in choices if other > own.keys() for level in other - own.keys()}:
            yield replace(next(iter(own.values())), level=level, variant=variant, figures=blank(rules))
