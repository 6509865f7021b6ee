"""A solution's attempts, and how one stands against the earlier ones, for the terminal and for `--json`."""

from collections.abc import Sequence
from typing import Any

from rich.text import Text

from harness.report import changes, figures, wording
from harness.report.as_json import record_summary
from harness.report.failure_place import cause_first
from harness.report.screen import Screen, coloured, table
from harness.results.change import Outcome
from harness.results.history import Attempt, Standing, are_alike
from harness.results.keys import conditions_of
from harness.results.ranking import score, time_of

_REASON_CHARACTERS = 60


def attempt_summary(attempt: Attempt) -> dict[str, Any]:
    return {"attempt": attempt.number} | record_summary(attempt.record)


def standing_summary(standing: Standing | None) -> dict[str, Any]:
    """Every field is null without one."""
    last, best = (standing.last, standing.best) if standing else (None, None)
    return {
        "attempt": standing.number if standing else None,
        "change": last and changes.summary(last.change),
        "best_attempt": best and best.attempt.number,
        "against_best": best and changes.summary(best.change),
    }


def show_standing(screen: Screen, standing: Standing, restore_command: str, *, indent: int = 0) -> None:
    """`restore_command` writes the best attempt back."""
    last, best = standing.last, standing.best
    is_one = last and best and last.attempt.number == best.attempt.number
    against = {"last and best": best} if is_one else {"last": last, "best": best}
    for title, one in against.items():
        if one and one.change.outcome.conclusive:
            which = ", ".join(filter(None, (str(one.attempt.number), wording.ratio(score(one.attempt.record)))))
            screen.say(Text(f"Against the {title} attempt ({which}): ") + changes.sentence(one.change), indent=indent)
    if best and best.change.outcome.regression:
        screen.verbatim(f"To go back: {restore_command}", "dim", indent=indent)
    elif best and best.change.outcome in (Outcome.FASTER, Outcome.BETTER_VERDICT):
        screen.say(f"Attempt {standing.number} is the best so far.", "green", indent=indent)


def show(screen: Screen, attempts: Sequence[Attempt], best: Attempt | None, present: str | None) -> None:
    """`present` is the file's text."""
    usual = (best or attempts[-1]).record
    titles = wording.short_time_title(usual.device, usual.settings), wording.other_title(usual.settings)
    columns = ("attempt", "judged (UTC)", "verdict", "speedup", *titles, "")
    rows = []
    for attempt in attempts:
        record, is_usual = attempt.record, are_alike(attempt.record, usual)
        remarks = (
            "best" * (attempt is best),
            "the file's text" * (record.source == present),
            "another version of the problem" * (record.problem_hash != usual.problem_hash),
            wording.venue(conditions_of(record)) * (conditions_of(record) != conditions_of(usual)),
            wording.one_line(cause_first(record), _REASON_CHARACTERS),
        )
        row = (
            str(attempt.number),
            wording.moment(record.created).removesuffix(" UTC"),
            coloured(record.verdict),
            wording.with_margin(score(record)),
            wording.duration(time_of(record) if is_usual else None),
            wording.ratio(figures.other_score(record) if is_usual else None),
            "; ".join(filter(None, remarks)),
        )
        rows.append(row)
    used = [at for at in range(len(columns)) if any(row[at] for row in rows)]
    words = [place for place, at in enumerate(used) if columns[at] in ("judged (UTC)", "verdict", "")]
    screen.say(wording.one_line(f"{'/'.join(usual.row)} on {wording.venue(conditions_of(usual))}"), "bold")
    screen.draw(table([columns[at] for at in used], ([row[at] for at in used] for row in rows), left=words[::-1]))
