"""The score command: one table for the runs in any number of results folders, and where KernelBench differs."""

import argparse
import math
import os
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from harness.cli import options
from harness.errors import UsageError
from harness.report import parts, wording
from harness.report.as_json import emit
from harness.report.scores import terminal
from harness.report.scores.formats import FORMATS
from harness.report.scores.rows import Row, ks_for, left_out_remark, rows_of, venue_of
from harness.report.screen import Screen
from harness.results.breakdown import breakdown
from harness.results.entrants import Entrant, constant_among, of_run, of_solutions
from harness.results.excerpt import Result
from harness.results.kernelbench.recorded import EVAL_RESULTS, read_eval_results
from harness.results.kernelbench.runs import Run, runs_in
from harness.results.ranking import ranked_by, score
from harness.results.scorecard import THRESHOLDS, Rules
from harness.results.store import Store, is_partial
from harness.settings import RANKS
from harness.sources.discover import find_problems
from harness.system.paths import write_atomically

_SUFFIXES = {".md": "markdown", ".markdown": "markdown", ".tex": "latex", ".csv": "csv"}
_DERIVED_FILES = ("results.csv", "leaderboard.md", "leaderboard.html", EVAL_RESULTS)


def main(argv: list[str]) -> int:
    args = _parser().parse_intermixed_args(argv)
    form, folders = _format(args), _folders(args)
    if args.problems:
        find_problems(args.problems)  # a wrong path would quietly shrink the denominator
    entrants = _entrants(args, folders)
    everyone = [entrant for own in entrants.values() for entrant in own]
    files = _files_by_run(args.against, [one.run for one in everyone if one.run and not one.is_partial])
    recorded = {label: read_eval_results(file) for label, file in files.items()}
    ps, ks = list(dict.fromkeys(args.p)), list(dict.fromkeys(args.k or ks_for(everyone)))
    rows = rows_of(entrants, Rules(ps, ks, args.best_sample, args.fragile_as_miss))
    remarks = list(_remarks(args, everyone))
    breakdowns = [
        breakdown(name, one, venue_of(one), ps, recorded.get(one.run.label) if one.run else None)
        for name, own in entrants.items()
        for one in own
        if (one.run or one.name is None) and not one.is_partial
    ]
    if form:
        _write(args, form, rows, remarks)
    if args.json:
        emit("score", {"scores": breakdowns, "table": rows, "remarks": remarks})
    elif args.output or not form:
        screen = Screen()
        terminal.show_table(screen, rows, remarks)
        for found in breakdowns:
            terminal.show_breakdown(screen, found, alone=len(folders) == 1)
        if args.output:
            screen.verbatim(f"\nTable: {args.output}")
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = options.parser("score", "Score results folders in one table, with a row for each run or model, by level.")
    add = parser.add_argument
    add("folders", nargs="*", type=Path, metavar="RESULTS", help="results folders of earlier runs (default: results)")
    add("--results", type=Path, action="append", default=[], metavar="DIR", help="the same as RESULTS")
    add("--problems", type=Path, metavar="DIR", help="the benchmark, if it has moved since the run")
    add("--level", type=int, metavar="L", help="score only this level")
    add("--p", type=_threshold, nargs="+", default=THRESHOLDS, help="the speedups that fast_p must exceed")
    add("--k", type=_draws, nargs="+", default=(), help="the k of pass@k (default: up to the number of samples)")
    add("--rank", choices=RANKS, help="the clock that scores (default: the one that each run was given)")
    add("--best-sample", action="store_true", help="count each problem by its best sample, not by sample 0")
    add("--fragile-as-miss", action="store_true", help="do not count fragile as correct")
    add("--by-name", action="store_true", help="with several folders too, a row for each solutions/<problem>/<name>.py")
    add("--format", choices=("terminal", *FORMATS), help="print the table in this form, or write it so to --output")
    add("--output", type=Path, metavar="FILE", help="write the table to a .md, .tex or .csv file")
    add(
        "--against", type=Path, nargs="+", action="extend", default=[], metavar="FILE",
        help=f"list the verdicts that differ from KernelBench's {EVAL_RESULTS}; one file for each level",
    )  # fmt: skip
    return parser


def _format(args: argparse.Namespace) -> str | None:
    """One of FORMATS, or None for the terminal alone."""
    form = args.format or (_SUFFIXES.get(args.output.suffix.lower()) if args.output else None)
    if args.output and form not in FORMATS:
        raise UsageError(
            f"{args.output} needs a form. End it in .md, .tex or .csv, or give --format {'|'.join(FORMATS)}."
        )
    if args.output and args.output.is_dir():
        raise UsageError(f"{args.output} is a folder. Give --output a file.")
    if args.output and args.output.name in _DERIVED_FILES and (args.output.parent / "records").is_dir():
        raise UsageError(f"{args.output} is a run's own file, and the next run would replace it. Choose another name.")
    if form in FORMATS and not args.output and (args.json or args.against):
        other = "--json" if args.json else "--against"
        raise UsageError(f"--format {form} and {other} would both be printed. Give --output a file for the table.")
    return form if form in FORMATS else None


def _folders(args: argparse.Namespace) -> dict[str, Path]:
    """Each once, by the shortest end of its path that tells it from the others."""
    given = [*args.folders, *args.results] or [Path("results")]
    paths = {Path(os.path.abspath(path)): path for path in {path.resolve(): path for path in given}.values()}
    named = {}
    for path, original in paths.items():
        ends = (path.parts[-depth:] for depth in range(1, len(path.parts) + 1))
        end = next(end for end in ends if sum(other.parts[-len(end) :] == end for other in paths) == 1)
        named[str(Path(*end))] = original
    return named


def _entrants(args: argparse.Namespace, folders: Mapping[str, Path]) -> dict[str, list[Entrant]]:
    found, status = {}, Screen(stderr=True)
    which = "" if args.level is None else f" of level {args.level}"
    for name, folder in folders.items():
        contents = parts.excerpts(Store(folder))
        for message in contents.unreadable:
            status.say(message, "yellow")
        if not contents.records:
            raise UsageError(f"{folder} holds no results to score. Give the --results folder of an earlier run.")
        records = contents.to_score
        if left_out := sum(map(is_partial, records)):
            results = wording.count(left_out, "result")
            status.say(f"Left out {results} from --check-only or --only-sizes in {folder}.", "yellow")
        if args.rank:
            records = tuple(ranked_by(record, args.rank) for record in records)
        found[name] = [of_run(run) for run in runs_in(records, args.problems) if args.level in (None, run.level)]
        if args.level is None:
            found[name] += of_solutions(records, by_name=args.by_name or len(folders) == 1)
        if not found[name] and len(folders) > 1:
            status.say(f"{folder} holds no results{which} to score.", "yellow")
    if all(entrant.is_partial for own in found.values() for entrant in own):
        where = " and ".join(map(str, folders.values()))
        holds = "holds" if len(folders) == 1 else "hold"
        raise UsageError(f"{where} {holds} no results{which} to score. Give the --results folder of an earlier run.")
    constant = constant_among(entrant for own in found.values() for entrant in own)
    return {name: [entrant.without(constant) for entrant in own] for name, own in found.items()}


def _remarks(args: argparse.Namespace, entrants: Sequence[Entrant]) -> Iterator[str]:
    """What a reader of the table must know beside it."""
    if args.best_sample:
        yield "Each problem counts by its best sample."
    if args.fragile_as_miss:
        yield "Fragile counts as a miss."
    wholes = [entrant for entrant in entrants if (entrant.run or entrant.name is None) and not entrant.is_partial]
    records = [record for entrant in wholes for record in entrant.records]
    if any(entrant.run and not entrant.run.level_found for entrant in wholes):
        yield "The benchmark was not found, so problems without a sample are left out. Give --problems."
    if remark := left_out_remark(entrants):
        yield remark
    if unscored := sum(not record.verdict.scored for record in records):
        yield f"{wording.count(unscored, 'solution')} could not be judged, such as for want of a GPU. Each is a miss."
    if untimed := sum(record.verdict.accepted and not score(record) for record in records):
        yield f"There is no such speedup for {wording.count(untimed, 'accepted solution')}."
    versions = defaultdict(set)
    for entrant in wholes:
        for record in entrant.records:
            versions[entrant.level, record.problem].add(record.problem_hash)
    if differing := [problem for (_, problem), found in versions.items() if len(found) > 1]:
        example = wording.one_line(differing[0])
        yield f"The rows solve different versions of {wording.count(len(differing), 'problem')}, such as {example}."


def _write(args: argparse.Namespace, form: str, rows: Sequence[Row], remarks: Sequence[str]) -> None:
    text = FORMATS[form](rows, remarks)
    if args.output:
        write_atomically(args.output, text)
        return
    sys.stdout.flush()
    sys.stdout.buffer.write(text.encode())
    for remark in remarks if form == "csv" else ():
        Screen(stderr=True).say(remark, "yellow")


def _draws(text: str) -> int:
    if not (text.isdecimal() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"{text!r} is no number of samples; give a whole number of at least 1")
    return int(text)


def _threshold(text: str) -> float:
    try:
        if 0 <= (value := float(text)) < math.inf:
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is no speedup; give a number of at least 0, such as 1.5")


def _files_by_run(paths: Sequence[Path], runs: Sequence[Run[Result]]) -> dict[str, Path]:
    """The file names neither its run nor its level, so its folder's name must where the results hold several."""
    files: dict[str, Path] = {}
    for path in paths:
        file = path / EVAL_RESULTS if path.is_dir() else path
        folder = file.absolute().parent
        beside = [run for run in runs if (run.name and folder.match(run.name)) or folder.name == run.label]
        labels = sorted({run.label for run in beside or runs})
        if not labels:
            raise UsageError(
                f"These results hold no level_<L>_problem_<P>_sample_<S>_kernel.py to compare with {file}. "
                "Evaluate the run first, with --problems KernelBench --solutions runs/<run>."
            )
        if len(labels) > 1:
            raise UsageError(
                f"{file} does not say which of these it is for: {', '.join(labels)}. "
                "Choose one with --level, or keep the file in its run's folder."
            )
        if files.setdefault(labels[0], file) != file:
            raise UsageError(f"{files[labels[0]]} and {file} would both be compared with {labels[0]}. Give one.")
    return files
