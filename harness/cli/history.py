"""`history`: a solution's attempts, and writing one of them back."""

import argparse
import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path

from harness.cli import options, parsing
from harness.cli.single import job_at, restore_command
from harness.errors import UsageError
from harness.record import Record
from harness.results import history
from harness.results.history import Attempt
from harness.results.keys import key_of_job
from harness.results.store import Store
from harness.sources.dependencies import have_changed
from harness.sources.reading import decoded
from harness.system.paths import shown, write_atomically


def main(argv: list[str]) -> int:
    args = _parser().parse_args(argv)
    options.require_results_folder(args)

    from harness.report import history as report
    from harness.report.as_json import emit
    from harness.report.screen import Screen

    file, screen = args.solution, Screen()
    records, unreadable = _records(args)
    for message in unreadable:
        Screen(stderr=True).say(message)
    if not records:
        raise UsageError(f"{args.results} holds no attempt of {file}. Judge it first, or check --results.")
    best = history.best(attempts := history.numbered(records))
    restored = _chosen(args.restore, attempts, best) if args.restore else None
    kept = _restore(file, restored, attempts) if restored else None
    if args.json:
        fields = {"best": best and best.number, "restored": restored and restored.number, "kept": kept}
        emit("history", {"attempts": list(map(report.attempt_summary, attempts))} | fields)
    elif restored:
        screen.verbatim(f"Wrote attempt {restored.number} back to {shown(file)}.")
        if kept:
            screen.verbatim(f"The text that was there had never been judged, and is kept as {kept}.")
    else:
        report.show(screen, attempts, best, _text_of(file))
        if best and best.record.source != _text_of(file):
            screen.verbatim(f"\nTo go back to the best: {restore_command(args, file)}", "dim")
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = options.parser("history", "List a solution's attempts, or write one back. Judges nothing.", "FILE")
    parser.add_argument("solution", type=Path, metavar="FILE", help="the solution's file, even if it was deleted")
    parser.add_argument("--restore", type=_choice, metavar="best|N", help="write that attempt's text back to the file")
    options.add_folders(parser)
    return parser


def _choice(text: str) -> str:
    if not (text == "best" or text.isdecimal()):
        raise argparse.ArgumentTypeError(f"give best or an attempt's number, not {text!r}")
    return text


def _records(args: argparse.Namespace) -> tuple[list[Record], list[str]]:
    from harness.cli.judging import run_names

    store = Store(args.results)
    if not os.path.exists(args.solution) and (key := store.stored_at(args.solution)):
        return store.history(*key)
    (job,) = run_names(store).applied([job_at(args, args.solution)])
    return store.history(job.row, key_of_job(job).run)


def _chosen(choice: str, attempts: Sequence[Attempt], best: Attempt | None) -> Attempt:
    if choice == "best":
        if best is None:
            raise UsageError(f"No attempt was accepted, so none is the best. Give a number from 1 to {len(attempts)}.")
        return best
    if not 1 <= int(choice) <= len(attempts):
        raise UsageError(f"There is no attempt {choice}. Give best, or a number from 1 to {len(attempts)}.")
    return attempts[int(choice) - 1]


def _restore(file: Path, attempt: Attempt, attempts: Sequence[Attempt]) -> str | None:
    """Returns where the file's own text was kept, if no attempt holds it."""
    record, target, kept = attempt.record, Path(os.path.realpath(file)), None
    if not record.source:
        raise UsageError(f"Attempt {attempt.number} has no text to write back. Choose another.")
    mode = target.stat().st_mode if target.exists() else None
    if mode and _text_of(target) not in {one.record.source for one in attempts}:
        names = (f"{file}.unjudged{f'-{number}' * (number > 1)}" for number in count(1))
        kept = shown(shutil.copy2(target, next(name for name in names if not os.path.lexists(name))))
    write_atomically(target, record.source)
    if mode:
        target.chmod(mode)
    if changed := [one.name for one in record.dependencies or () if not one.is_package and have_changed([one])]:
        parsing.warn(f"Only this file is restored. It also used {', '.join(changed)}, which changed since.")
    if record.problem_hash != attempts[-1].record.problem_hash:
        is_paired = record.problem_path == record.solution_path
        parsing.warn(f"That attempt is for another version of the problem{', which is back with it' * is_paired}.")
    return kept


def _text_of(file: Path) -> str | None:
    """All of it: unlike a solution's text, with whatever surrounds the program in a model's reply."""
    with suppress(OSError, ValueError):
        return decoded(file.read_bytes())
    return None
