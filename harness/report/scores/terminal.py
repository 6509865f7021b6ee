"""The score table in a terminal, and each run's breakdown below it."""

from collections import Counter
from collections.abc import Sequence

from rich.cells import cell_len
from rich.text import Text

from harness.record import KernelBenchVerdict
from harness.report import wording
from harness.report.scores.rows import Row
from harness.report.scores.table import DASH, caption, figures, labels
from harness.report.screen import GAP, Screen, blocks, coloured, table
from harness.results.breakdown import Breakdown
from harness.results.kernelbench.differences import Change, Comparison
from harness.results.kernelbench.recorded import EVAL_RESULTS

_KINDS = ("now_rejected", "now_accepted", "now_fragile")
_LABEL_COLUMNS = 32


def show_table(screen: Screen, rows: Sequence[Row], remarks: Sequence[str]) -> None:
    """Each interval stands under its figure. Columns that do not fit go on in another block, under the same labels."""
    names = labels(rows).to_dict("list")
    cells = figures(rows, lambda value, ends: f"{value}\n{'-'.join(ends)}".strip())
    styled = [(title, list(map(_with_dim_interval, column))) for title, column in cells.items()]
    taken = sum(min(_LABEL_COLUMNS, max(map(cell_len, [title, *own]))) + GAP for title, own in names.items())
    for block in blocks(styled, screen.console.width + GAP - taken):
        titles, columns = zip(*block, strict=True)
        lines = zip(*names.values(), *columns, strict=True)
        drawn = table([*names, *titles], lines, left=range(len(names) - 1))
        for column in drawn.columns[: len(names) - 1]:
            column.no_wrap = False
        screen.draw(drawn)
        screen.say()
    screen.say(caption(rows, ()), "dim")
    for remark in remarks:
        screen.say(remark, "yellow")


def _with_dim_interval(cell: str) -> Text:
    text = Text(cell)
    text.highlight_regex(r"\n.*", "dim")
    return text


def show_breakdown(screen: Screen, score: Breakdown, *, alone: bool) -> None:
    """`alone` means a single results folder, which also gets its scores under the other counting rules."""
    summary, is_run = score.summary, score.run is not None
    title = (score.run, score.variant, f"level {score.level}") if is_run else ("Solutions",)
    names = dict.fromkeys(filter(None, ("" if alone else score.results, *title)))
    screen.heading(wording.one_line(f"{', '.join(names)} on {score.venue}"))
    verdicts = ", ".join(f"{number} {verdict}" for verdict, number in summary.verdicts.items())
    screen.say(f"Results for {wording.count(score.problems_with_a_record, 'problem')}: {verdicts}.")
    if summary.without_a_kernel:
        screen.say(f"Accepted with no kernel of their own: {summary.without_a_kernel:,}.", "yellow")
    if alone and (summary.without_fragile or summary.best_sample):
        _show_other_counts(screen, score)
    if score.against:
        _show_changes(screen, f"Against the recorded {EVAL_RESULTS}", score.against)
    if score.kernelbench_rule:
        listed = {change.solution for change in score.against.changes} if score.against else set()
        _show_changes(screen, f"Against {score.kernelbench_rule.suite}'s rule", score.kernelbench_rule, listed)


def _show_other_counts(screen: Screen, score: Breakdown) -> None:
    ways = {
        "best solution" if score.run is None else "sample 0": score.summary.headline,
        "fragile as a miss": score.summary.without_fragile,
        "best sample": score.summary.best_sample,
    }
    lines = []
    for name, found in ways.items():
        if found:
            shares = (DASH if share is None else f"{share:.3f}" for share in found.fast_p.values())
            lines.append([name, str(found.problems or DASH), *shares, wording.ratio(found.geometric_mean) or DASH])
    titles = (f"fast_{float(p):g}" for p in score.summary.headline.fast_p)
    screen.draw(table(["", "problems", *titles, "geometric mean"], lines))


def _show_changes(screen: Screen, title: str, comparison: Comparison, listed: set[str] | None = None) -> None:
    kinds = Counter(change.kind for change in comparison.changes)
    tally = {kind.replace("_", " "): kinds[kind] for kind in _KINDS} | {
        "not scored here": comparison.unscored,
        "not run here": comparison.not_run,
        "not in the file": comparison.not_recorded,
    }
    parts = [f"{comparison.unchanged} unchanged", *(f"{number} {what}" for what, number in tally.items() if number)]
    screen.heading(f"{title}: {', '.join(parts)}")
    for change in sorted(comparison.changes, key=lambda change: _KINDS.index(change.kind)):
        if change.solution not in (listed or ()):
            _show_change(screen, change)


def _show_change(screen: Screen, change: Change) -> None:
    screen.say(wording.one_line(f"{change.problem}  {change.solution}"), indent=2)
    rule = f"{change.kernelbench.suite}'s rule:" if change.kernelbench else ""
    width = max(20, len(rule) + 1)
    for label, theirs in (("recorded:", change.recorded), (rule, change.kernelbench)):
        if theirs:
            screen.say(f"{label:<{width}}{_describe(theirs)}", indent=4)
    ours = Text.assemble(
        f"{'this harness:':<{width}}", coloured(change.verdict), f": {wording.one_line(change.reason)}"
    )
    screen.say(ours, indent=4)


def _describe(verdict: KernelBenchVerdict) -> str:
    return "correct" if verdict.correct else wording.one_line(": ".join(filter(None, ("wrong", verdict.reason))))
