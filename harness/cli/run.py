"""The main job: judge what has changed, and publish the results."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING

from harness import __version__
from harness.cli import options
from harness.cli.main import COMMANDS
from harness.errors import UsageError

if TYPE_CHECKING:
    from harness.job import Job
    from harness.results.record import Record
    from harness.results.store import Store
    from harness.schedule.evaluator import Evaluator


def main(argv: list[str]) -> int:
    args = _parser().parse_intermixed_args(argv)
    settings, jobs = options.settings_from(args), options.jobs_from(args, args.targets)
    if args.results.exists() and not args.results.is_dir():
        raise UsageError(f"{args.results} is a file. Give --results a folder.")

    from harness.report import as_json, terminal
    from harness.results.record import Verdict
    from harness.results.store import Store
    from harness.schedule.evaluator import Evaluator

    store = Store(args.results)
    notices = sys.stderr if args.ray and not args.watch else sys.stdout  # Ray prints a lost node amid the JSON
    with redirect_stdout(notices), Evaluator(settings, ray=args.ray) as evaluator:
        if args.watch:
            from harness.cli.watch import watch

            return watch(args, evaluator, store)
        records = judge_all(jobs, evaluator, store, force=args.force)
    if args.json:
        as_json.emit("run", {"results": [as_json.record_summary(record) for record in records]})
    else:
        terminal.show(records, store)
    verdicts = {record.verdict for record in records}
    return int(Verdict.HARNESS_ERROR in verdicts or (args.strict and verdicts != {Verdict.CORRECT}))


def judge_all(jobs: Sequence[Job], evaluator: Evaluator, store: Store, *, force: bool) -> list[Record]:
    """A record for each job, in order. Each is stored as it finishes, and the reports are written even after Ctrl-C."""
    from harness.report import terminal
    from harness.report.screen import Screen
    from harness.results.resume import still_stands
    from harness.results.store import newest

    contents = store.read()
    for message in contents.unreadable:
        Screen(stderr=True).say(message)
    rows = {record.row: record for record in newest(contents.records)}
    pending = [
        job
        for job in jobs
        if force
        or (stored := rows.get(job.row)) is None
        or not still_stands(stored, job, evaluator.settings, evaluator.card.name, evaluator.versions)
    ]
    try:
        with terminal.progress(len(pending)) as progress:
            for job, record in evaluator.run(pending, progress.stage):
                store.add(record)
                rows[job.row] = record
                progress.finished(job, record)
    except KeyboardInterrupt:
        evaluator.close()
        _publish(store)
        raise
    _publish(store)
    return [rows[job.row] for job in jobs]


def _publish(store: Store) -> None:
    from harness.kernelbench.export import write_eval_results
    from harness.report.publish import publish

    with store.locked():  # another run may share the folder, and the last to write must have seen every record
        records = store.read().records
        publish(store.folder, records)
        write_eval_results(store.folder, records)


def _parser() -> argparse.ArgumentParser:
    parser = options.parser("", "Checks and times solutions, and writes results.csv and the leaderboard.")
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.epilog = "other commands, each with its own --help:\n" + "\n".join(
        f"  {n:9} {t}" for n, t in COMMANDS.items()
    )
    parser.add_argument("targets", nargs="*", type=Path, metavar="FILE_OR_FOLDER", help="default: every solution")
    parser.add_argument("--version", action="version", version=__version__)
    parser.add_argument("--strict", action="store_true", help="exit with 1 unless every solution is correct")
    parser.add_argument("--force", action="store_true", help="run unchanged solutions again")
    parser.add_argument("--watch", action="store_true", help="judge a file again on each save")
    parser.add_argument("--ray", metavar="ADDRESS", help="run on a Ray cluster")
    options.add_folders(parser)
    options.add_settings(parser)
    return parser
