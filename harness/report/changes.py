"""Changes between results, for the terminal and for `--json`."""

import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

from rich.text import Text

from harness.record import Record, Verdict
from harness.record.reasons import terms_in
from harness.report import figures, wording
from harness.report.as_json import record_summary
from harness.report.screen import Screen, table
from harness.report.terminal import headline
from harness.results.change import Change, Outcome
from harness.results.store import Store

_MOST_ROWS = 200


def summary(change: Change) -> dict[str, Any]:
    return {
        "outcome": change.outcome,
        "reason": change.reason,
        "ratio": change.ratio,
        "ratios": change.ratios,
        "before": change.before and record_summary(change.before),
        "after": change.after and record_summary(change.after),
    }


def sentence(change: Change) -> Text:
    """`faster: 1.20x ±0.5% the speed (train 1.30x ±0.5%, eval 1.10x ±0.5%)`"""
    modes = ", ".join(f"{mode} {wording.with_margin(ratio)}" for mode, ratio in change.ratios.items())
    speed = f"{wording.with_margin(change.ratio)} the speed" if change.ratio else ""
    speed += f" ({modes})" * (len(change.ratios) > 1)
    detail = "; ".join(filter(None, (speed, change.reason)))
    return Text.assemble(_outcome(change.outcome), f": {wording.one_line(detail)}" if detail else "")


def show_pair(screen: Screen, change: Change) -> None:
    for title, record in (("Before  ", change.before), ("After   ", change.after)):
        if record:
            screen.say(Text(title) + headline(record))
        if record and record.reason:
            screen.say(record.reason, indent=len(title))
    screen.say(Text("Result  ") + sentence(change))


def show_saved(screen: Screen, record: Record, store: Store) -> None:
    """A watched file's new result."""
    screen.say(Text(time.strftime("%H:%M:%S "), "").append(headline(record)))
    for shape in figures.nominal(record):
        times = f"{wording.duration(shape.time_us)} against eager's {wording.duration(shape.eager_us)}"
        screen.say(f"{wording.cell_name(shape.workload, shape.mode)}: {times}, at {shape.shape}", indent=2)
    for remark in filter(
        None, (record.reason, *terms_in(record.reason), *(f"Caution: {caution.advice}" for caution in record.cautions))
    ):
        screen.say(remark, indent=2)
    if record.log and record.verdict != Verdict.CORRECT:
        screen.verbatim(f"Log: {store.log_file(record)}", "dim", indent=2)


def show(screen: Screen, changes: Sequence[Change]) -> None:
    """Regressions come first, since a long list is cut off."""
    ordered = sorted(changes, key=lambda change: (not change.outcome.regression, change.outcome == Outcome.TOO_CLOSE))
    rows = [
        (f"{record.problem}/{record.solution}", _outcome(change.outcome), wording.with_margin(change.ratio))
        for change in ordered[:_MOST_ROWS]
        if (record := change.after or change.before)
    ]
    screen.draw(table(("solution", "outcome", "speed, after over before"), rows, left=(0, 1)))
    screen.say()
    for (outcome, reason), number in Counter((c.outcome, c.reason) for c in ordered).items():
        screen.say(Text.assemble(f"{number:,} ", _outcome(outcome), f": {wording.one_line(reason)}" if reason else ""))
    if len(changes) > _MOST_ROWS:
        screen.say(f"The table shows {_MOST_ROWS} of {len(changes):,}. --json has them all.")


def _outcome(outcome: Outcome) -> Text:
    good = outcome in (Outcome.FASTER, Outcome.BETTER_VERDICT)
    words = "too close to call" if outcome == Outcome.TOO_CLOSE else outcome.replace("_", " ")
    return Text(words, "red" if outcome.regression else "green" if good else "")
