"""`sweep`: where a solution starts to lose or to fail, over sizes and precisions."""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from harness.cli import options, parsing
from harness.cli.single import run_command
from harness.errors import UsageError
from harness.job import Job, Source
from harness.record import Record, Verdict
from harness.results.resume import is_reusable
from harness.results.store import Store
from harness.results.sweep import Sizes, Sweep, folder_of, ladder, latest
from harness.settings import PRECISIONS, Settings
from harness.sizes import Size
from harness.system.paths import shown, write_atomically

if TYPE_CHECKING:
    from harness.schedule.evaluator import Evaluator

_CHOOSE_CELLS = ("--sizes", "--precision")
_NOTHING_JUDGED = "with --stored, which judges nothing"


def main(argv: list[str]) -> int:
    args = _parser().parse_intermixed_args(argv)
    if args.stored:
        parsing.refuse(args, ["--force", "--vary", *options.setting_flags(without=_CHOOSE_CELLS)], _NOTHING_JUDGED)
        parsing.warn_if_given(args, options.BACK_ENDS, _NOTHING_JUDGED)
    if args.shapes:
        parsing.refuse(args, ["--vary"], "with --sizes, which takes the place of the ladder")
    settings, jobs = options.settings_from(args), options.jobs_from(args, args.targets)
    options.require_results_folder(args)
    options.warn_of_unmatched(args, (job.problem for job in jobs))
    records = _read_sweep(args, jobs) if args.stored else _judge_sweep(args, jobs, settings)
    problems = dict.fromkeys(record.problem for record in records)
    _report(args, [Sweep(tuple(record for record in records if record.problem == name)) for name in problems])
    verdicts = {record.verdict for record in records}
    return int(Verdict.HARNESS_ERROR in verdicts or (args.strict and verdicts != {Verdict.CORRECT}))


def _parser() -> argparse.ArgumentParser:
    parser = options.parser(
        "sweep", "Judge solutions at several sizes and precisions, and plot their times.", "[FILE_OR_FOLDER ...]"
    )
    add = parser.add_argument
    add(
        "targets",
        nargs="+",
        type=Path,
        metavar="SOLUTION",
        help="a solution's file, or a problem's or a folder for all",
    )
    add(
        "--sizes", dest="shapes", type=parsing.sizes, action="append", default=[], metavar="N,N",
        help="one shape's jittered sizes; give it once for each (default: a ladder around the nominal shape)",
    )  # fmt: skip
    add(
        "--precision", dest="precisions", choices=tuple(PRECISIONS), action="append", default=[],
        help="give it once for each (default: the problem's own dtypes)",
    )  # fmt: skip
    add("--vary", type=int, metavar="K", help="the ladder varies the Kth jittered size (default: the largest)")
    add("--stored", action="store_true", help="judge nothing: show and plot the stored results, from any card")
    add("--force", action="store_true", help="judge again even if nothing changed")
    add("--strict", action="store_true", help="exit with 1 unless every cell is correct")
    options.add_folders(parser)
    options.add_settings(parser, without=("sizes", "only_sizes", "precision"))
    options.add_back_ends(parser)
    return parser


def _judge_sweep(args: argparse.Namespace, jobs: Sequence[Job], settings: Settings) -> list[Record]:
    from harness.schedule import jittered_sizes
    from harness.schedule.selection import require_selection

    with options.evaluator_from(args, settings) as evaluator:
        require_selection(evaluator, jobs)
        problems = dict.fromkeys(job.problem for job in jobs)
        jittered = {
            problem: jittered_sizes.jittered_sizes(evaluator, problem, evaluator.settings) for problem in problems
        }
        for sizes in args.shapes:
            jittered_sizes.require_enough_jittered(
                sizes, ((problem.name, found) for problem, found in jittered.items())
            )
        if not args.precisions and all(found == () for found in jittered.values()):
            raise UsageError(
                "There is nothing to sweep: no size is jittered. Have get_inputs take its sizes from "
                "popcorn_pri.jitter_int, or give --precision for each precision to try."
            )
        cells = [
            replace(job, settings=replace(evaluator.settings, sizes=sizes, only_sizes=True, precision=precision))
            for job in jobs
            for precision in dict.fromkeys(args.precisions or [None])
            for sizes in _shapes(args, job.problem, jittered[job.problem])
        ]
        return _judge_cells(args, cells, evaluator)


def _shapes(args: argparse.Namespace, problem: Source, jittered: tuple[Size, ...] | None) -> list[Sizes]:
    if jittered is None:  # the problem is broken, and one row will say how
        return args.shapes[:1] or [()]
    nominal = tuple(size.at_most(size.nominal) for size in jittered)
    if args.shapes:  # two that come to the same shape are one
        return list({(*sizes, *nominal[len(sizes) :])[: len(nominal)]: sizes for sizes in args.shapes}.values())
    if args.vary is not None and not 1 <= args.vary <= len(jittered):
        fix = f"Give 1 to {len(jittered)}: its nominal sizes are {','.join(map(str, nominal))}" if jittered else ""
        raise UsageError(f"{problem.name} has no jittered size {args.vary}. {fix or 'Leave --vary out'}.")
    return ladder(jittered, args.vary and args.vary - 1)


def _judge_cells(args: argparse.Namespace, cells: Sequence[Job], evaluator: "Evaluator") -> list[Record]:
    """A record for each cell, in order. Each is stored as it finishes, and reused until something changes."""
    from harness.report import terminal

    stored = {row: _read(args, row) for row in dict.fromkeys(cell.row for cell in cells) if not args.force}
    found = {
        cell: record
        for cell in cells
        for record in stored.get(cell.row, ())
        if is_reusable(record, cell, cell.settings or evaluator.settings, evaluator.card.name, evaluator.versions)
        and record.settings.check_only == evaluator.settings.check_only
    }
    pending = [cell for cell in cells if cell not in found]
    with terminal.progress(len(pending)) as progress:
        for cell, record in evaluator.run(pending, lambda cell, text: progress.stage(_labelled(cell), text)):
            Store(folder_of(args.results, record.problem)).add(record)
            found[cell] = record
            progress.finished(label := _labelled(cell), replace(record, solution=label.solution.name))
    return [found[cell] for cell in cells]


def _labelled(cell: Job) -> Job:
    settings = cell.settings or Settings()
    sizes = ",".join(map(str, settings.sizes))
    words = (cell.solution.name, sizes and f"at {sizes}", settings.precision and f"in {settings.precision}")
    return replace(cell, solution=replace(cell.solution, name=" ".join(filter(None, words))))


def _read_sweep(args: argparse.Namespace, jobs: Sequence[Job]) -> list[Record]:
    found = []
    for problem in dict.fromkeys(job.problem.name for job in jobs):
        rows = [job.row for job in jobs if job.problem.name == problem]
        records = sorted((record for row in rows for record in _read(args, row)), key=lambda record: record.created)
        records = [r for r in records if not args.shapes or r.settings.sizes in args.shapes]
        records = [r for r in records if not args.precisions or r.settings.precision in args.precisions]
        precisions = [None, *(args.precisions or PRECISIONS)]
        found += sorted(
            latest(records) if records else (),
            key=lambda record: (rows.index(record.row), precisions.index(record.settings.precision)),
        )
    if not found:
        raise UsageError(f"{args.results} holds no such sweep. Check --results, or leave --stored out to run it.")
    return found


def _read(args: argparse.Namespace, row: tuple[str, str]) -> list[Record]:
    from harness.report.screen import Screen

    contents = Store(folder_of(args.results, row[0])).read(row)
    for message in contents.unreadable:
        Screen(stderr=True).say(message)
    return list(contents.current)


def _report(args: argparse.Namespace, sweeps: Sequence[Sweep]) -> None:
    from harness.report import as_json, drawing, spreadsheet
    from harness.report.screen import Screen
    from harness.report.sweep import grid, plot

    summaries, screen = [], Screen()
    for sweep in sweeps:
        if not args.json:
            grid.show(screen, sweep, partial(_explain_command, args))
        csv, svg = (folder_of(args.results, sweep.problem) / name for name in ("sweep.csv", "sweep.svg"))
        write_atomically(csv, spreadsheet.render(sweep.in_order()))
        if picture := plot.draw(sweep):
            write_atomically(svg, drawing.as_svg(picture))
        else:
            svg.unlink(missing_ok=True)  # an earlier sweep's would pass for this one's
        cells = [
            {"sizes": sweep.sizes_of(r), "precision": r.settings.precision, "result": as_json.record_summary(r)}
            for r in sweep.in_order()
        ]
        summaries.append({"problem": sweep.problem, "csv": shown(csv), "plot": picture and shown(svg), "cells": cells})
        if not args.json:
            screen.verbatim(
                f"\nResults: {shown(csv)}\nPlot:    {shown(svg) if picture else 'none: nothing was timed'}\n"
            )
    if args.json:
        as_json.emit("sweep", {"sweeps": summaries})


def _explain_command(args: argparse.Namespace, record: Record) -> str:
    flags = options.flags_for(replace(record.settings, seed=record.seed))
    return run_command(args, Path(record.solution_path), flags, command="explain")
