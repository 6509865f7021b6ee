"""`compare`: two solutions, or two results folders, with an exit status for CI."""

import argparse
import math
from pathlib import Path

from harness.cli import options, parsing
from harness.cli.single import job_at
from harness.errors import UsageError
from harness.record import Record
from harness.results.change import Change, change, changes
from harness.results.keys import key_of_job
from harness.results.store import Store

_DESCRIPTION = """Say whether AFTER is faster than BEFORE, slower, or too close to call.
Exits 1 if anything is slower or has a worse verdict, and 2 if nothing could be compared."""
# A script may pass these to every command. The other settings ask for figures that the folders may not hold.
_HOW_TO_RUN = (
    *("--device", "--sandbox", "--allow-read", "--allow-env", "--stock-build", "--seed"),
    *("--timeout", "--build-timeout", "--time-budget", "--memory"),
)


def main(argv: list[str]) -> int:
    parser = options.parser("compare", _DESCRIPTION, "BEFORE AFTER")
    parser.add_argument("before", type=Path, metavar="BEFORE", help="a solution's file, or a results folder")
    parser.add_argument("after", type=Path, metavar="AFTER", help="another of the same kind")
    parser.add_argument(
        "--margin", type=float, default=1.0, metavar="PERCENT", help="the least difference that counts (default: 1)"
    )
    parser.add_argument("--force", action="store_true", help="judge both solutions again even if nothing changed")
    options.add_folders(parser)
    options.add_settings(parser)
    options.add_back_ends(parser)
    args = parser.parse_args(argv)
    if not 0 <= args.margin < math.inf:
        raise UsageError(f"--margin is {args.margin}. Give a percentage of 0 or more.")
    for path in (args.before, args.after):
        if not path.exists():
            raise UsageError(f"{path} does not exist. Give two solutions' files, or two results folders.")
    if args.before.is_dir() != args.after.is_dir():
        raise UsageError("One is a file and one a folder. Give two solutions' files, or two results folders.")
    if args.before.is_dir():
        stored = "with two results folders, which are compared as they are stored"
        parsing.refuse(args, ["--force", "--level", "--id", *options.setting_flags(without=_HOW_TO_RUN)], stored)
        parsing.warn_if_given(
            args, ["--problems", "--solutions", "--results", *options.BACK_ENDS, *_HOW_TO_RUN], stored
        )
        if args.before.samefile(args.after):
            parsing.warn(f"Both are the folder {args.after}, so nothing can differ. Give an earlier copy of it first.")

    from harness.report import changes as report
    from harness.report.as_json import emit
    from harness.report.screen import Screen

    folders = args.before.is_dir()
    found = changes(_read(args.before), _read(args.after), args.margin / 100) if folders else [_of_files(args)]
    outcomes = [each.outcome for each in found]
    status = 1 if any(o.regression for o in outcomes) else 0 if any(o.conclusive for o in outcomes) else 2
    if args.json:
        emit("compare", {"regression": status == 1, "changes": [report.summary(each) for each in found]})
    elif folders:
        report.show(Screen(), found)
    else:
        report.show_pair(Screen(), found[0])
    if status == 2:
        Screen(stderr=True).say("Nothing could be compared. That takes working results from one card and one problem.")
    return status


def _read(folder: Path) -> tuple[Record, ...]:
    from harness.report.screen import Screen

    contents = Store(folder).read()
    for message in contents.unreadable:
        Screen(stderr=True).say(message)
    if not contents.records:
        raise UsageError(f"{folder} holds no results. Give a folder that a run wrote, with records/ inside it.")
    return contents.current


def _of_files(args: argparse.Namespace) -> Change:
    from harness.cli.judging import judge_unpublished
    from harness.schedule.selection import require_selection

    options.require_results_folder(args)
    before, after = job_at(args, args.before), job_at(args, args.after)
    if before.problem.name != after.problem.name:
        raise UsageError(
            f"They solve {before.problem.name} and {after.problem.name}. Give two solutions of one problem."
        )
    if key_of_job(before) == key_of_job(after):
        raise UsageError(f"Both are named {after.solution.name}, so they would share a row. Copy one to another name.")
    with options.evaluator_from(args, options.settings_from(args)) as evaluator:
        require_selection(evaluator, [before, after])
        old, new = judge_unpublished([before, after], evaluator, args.results, force=args.force)
    return change(old, new, args.margin / 100)
