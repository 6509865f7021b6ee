"""The main job: judge what has changed, and publish the results."""

import argparse
import difflib
import sys
from contextlib import redirect_stdout
from pathlib import Path

from harness import __version__
from harness.cli import options, parsing
from harness.cli.main import COMMANDS
from harness.errors import UsageError


def main(argv: list[str]) -> int:
    args = _parser().parse_intermixed_args(argv)
    _require_no_command(args.targets)
    settings, jobs = options.settings_from(args), options.jobs_from(args, args.targets)
    options.require_results_folder(args)
    options.warn_of_unmatched(args, (job.problem for job in jobs))
    if args.watch:
        parsing.warn_if_given(args, ["--strict"], "with --watch, which runs until Ctrl-C and then exits with 0")

    from harness.cli.judging import judge_and_publish, standing_of
    from harness.cli.single import restore_command
    from harness.record import Verdict
    from harness.report import as_json, history, parts, terminal
    from harness.report.screen import Screen
    from harness.report.user_files import require_no_user_files
    from harness.results.deleted import covered_by
    from harness.results.ranking import entries_of
    from harness.results.store import Store, whole
    from harness.schedule.selection import require_selection

    require_no_user_files(store := Store(args.results))
    covered = covered_by(jobs, args.targets, args.problems, args.solutions)
    notices = sys.stderr if args.ray and not args.watch else sys.stdout  # Ray prints a lost node amid the JSON
    with redirect_stdout(notices), options.evaluator_from(args, settings) as evaluator:
        require_selection(evaluator, jobs)
        if args.watch:
            from harness.cli.watch import watch

            return watch(args, evaluator, store, covered)
        records, boards = judge_and_publish(jobs, evaluator, store, force=args.force, covered=covered)
    only = whole(records[0]) if len(records) == 1 else None
    standing = standing_of(only, store) if only else None
    if args.json:
        as_json.emit_results(
            entries_of(boards, records), parts.summaries(records, store), history.standing_summary(standing)
        )
    else:
        terminal.show(records, boards, store)
        if only and standing:
            history.show_standing(Screen(), standing, restore_command(args, only.solution_path))
    verdicts = {record.verdict for record in records}
    return int(Verdict.HARNESS_ERROR in verdicts or (args.strict and verdicts != {Verdict.CORRECT}))


def _require_no_command(targets: list[Path]) -> None:
    """A word that is no file may be a command that was mistyped, or put after an option."""
    for word in (str(target) for target in targets if not target.exists()):
        if word in COMMANDS:
            raise UsageError(f"The command comes before its options: {options.program()} {word} ...")
        if word == "help":
            raise UsageError(f"help is no file. For the commands and options, run {options.program()} --help")
        if close := difflib.get_close_matches(word, COMMANDS, n=1, cutoff=0.75):
            raise UsageError(f"{word} is neither a file nor a command. Did you mean the command {close[0]}?")


def _parser() -> argparse.ArgumentParser:
    parser = options.parser(
        "", "Checks and times solutions, and writes results.csv and the leaderboard.", "[FILE_OR_FOLDER ...]"
    )
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.epilog = "other commands, each with its own --help:\n" + "\n".join(
        f"  {n:9} {t}" for n, t in COMMANDS.items()
    )
    parser.add_argument("targets", nargs="*", type=Path, metavar="FILE_OR_FOLDER", help="default: every solution")
    parser.add_argument("--watch", action="store_true", help="judge a file again on each save")
    parser.add_argument("--force", action="store_true", help="run unchanged solutions again")
    parser.add_argument("--strict", action="store_true", help="exit with 1 unless every solution is correct")
    options.add_folders(parser)
    options.add_settings(parser)
    options.add_back_ends(parser)
    parser.add_argument("--version", action="version", version=__version__)
    return parser
