"""`explain`: why a solution failed, or why it is slow."""

import argparse
import json
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.cli import options, parsing
from harness.cli.single import job_at, run_command
from harness.errors import HarnessError, UsageError
from harness.job import Job
from harness.record import Record, Verdict, launches, mismatch
from harness.report.explain import counters, error_map, speed
from harness.results.resume import is_reusable, is_up_to_date
from harness.results.shrinking import Shrunk
from harness.results.store import Store, unpublished
from harness.results.sweep import folder_of
from harness.settings import Settings
from harness.system.paths import shown, write_atomically

if TYPE_CHECKING:
    from harness.schedule.evaluator import Evaluator


def main(argv: list[str]) -> int:
    args = _parser().parse_args(argv)
    job, settings = job_at(args, args.solution), options.settings_from(args)
    options.require_results_folder(args)
    if args.trace and args.trace.is_dir():
        raise UsageError(f"{args.trace} is a folder. Give --trace a file's name, such as {args.trace / 'trace.json'}.")
    if args.ncu:
        parsing.refuse(args, options.BACK_ENDS, "with --ncu, which reads this machine's counters")
    ncu = _require_ncu(settings) if args.ncu else None
    with ExitStack() as held:
        evaluator = cache(lambda: held.enter_context(options.evaluator_from(args, settings)))  # most calls need none
        record, store = _find_stored(args, job, evaluator) or _judge(args, job, evaluator())
        trace = _write_trace(args, record, store)
        if not args.json:
            _show(record, store, trace)  # at once, since the rest may take minutes
        counted, ncu_fault = _read_counters(ncu, evaluator(), job, record) if ncu else ([], "")
        shrunk, shrink_fault = _shrink(evaluator, job, record) if args.shrink else (None, "")
    _show_the_rest(args, record, trace, counted, shrunk)
    if fault := "\n".join(filter(None, (ncu_fault, shrink_fault))):
        raise HarnessError(fault)
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = options.parser(
        "explain", "Show why a solution failed, or why it is slow. Judges it first if it changed.", "FILE"
    )
    add = parser.add_argument
    add("solution", type=Path, metavar="FILE", help="the solution's file")
    add("--shrink", action="store_true", help="find the smallest sizes and the simplest trial that still fail")
    add("--ncu", action="store_true", help="add hardware counters from Nsight Compute")
    add("--trace", type=Path, metavar="FILE", help="where to write the trace (default: by the record)")
    add("--force", action="store_true", help="judge it again even if nothing changed")
    options.add_folders(parser)
    options.add_settings(parser)
    options.add_back_ends(parser)
    return parser


def _find_stored(
    args: argparse.Namespace, job: Job, evaluator: Callable[[], "Evaluator"]
) -> tuple[Record, Store] | None:
    """The newest record of the solution's present text: from any card, unless settings were given."""
    from harness.report.screen import Screen

    if args.force:
        return None
    folders = [
        args.results,
        unpublished(args.results).folder,
        *[folder_of(args.results, job.problem.name)] * args.only_sizes,
    ]
    found = []
    for store in map(Store, folders):
        contents = store.read(job.row)
        for message in contents.unreadable:
            Screen(stderr=True).say(message)
        found += [(record, store) for record in contents.current]
    has_settings = not parsing.given(args).isdisjoint(options.setting_flags())
    for record, store in sorted(found, key=lambda pair: pair[0].created, reverse=True):
        if args.shrink and record.failures and record.failures[0].mode and not record.failures[0].calls:
            continue  # from a version that did not store a failure's calls
        if has_settings:
            if is_reusable(record, job, evaluator().settings, evaluator().card.name, evaluator().versions):
                return record, store
        elif record.verdict.scored and is_up_to_date(record, job):
            return record, store
    return None


def _judge(args: argparse.Namespace, job: Job, evaluator: "Evaluator") -> tuple[Record, Store]:
    from harness.cli.judging import judge_unpublished
    from harness.schedule.selection import require_selection

    require_selection(evaluator, [job])
    return judge_unpublished([job], evaluator, args.results, force=True)[0], unpublished(args.results)


def _write_trace(args: argparse.Namespace, record: Record, store: Store) -> str | None:
    if not record.profiles:
        parsing.warn_if_given(
            args, ["--trace"], "here: only a solution that was accepted and timed on a GPU has a trace"
        )
        return None
    text, path = json.dumps(speed.trace(record)), args.trace or store.log_path(record).with_suffix(".trace")
    try:
        write_atomically(path, text)
    except HarnessError:
        if args.trace:
            raise
        write_atomically(path := unpublished(args.results).log_path(record).with_suffix(".trace"), text)
    return shown(path)


def _require_ncu(settings: Settings) -> str:
    from harness.schedule.evaluator import server_url
    from harness.system.cards import find_cards

    if server_url():
        raise UsageError("--ncu reads this machine's counters, and HARNESS_SERVER names another. Unset it for --ncu.")
    if settings.sandbox == "strict":
        raise UsageError("--ncu cannot run under --sandbox strict. Use --sandbox auto, or leave --ncu out.")
    if find_cards(settings.device)[0].device != "cuda":
        raise UsageError("--ncu reads a GPU's counters, and this run has no GPU. Leave it out.")
    if not (ncu := counters.find_ncu()):
        raise UsageError("--ncu needs Nsight Compute, and ncu is not on PATH. Install it, or leave --ncu out.")
    return ncu


def _read_counters(
    ncu: str, evaluator: "Evaluator", job: Job, record: Record
) -> tuple[list[counters.LaunchCounters], str]:
    """The counters, or why there are none."""
    from harness.engine.protocol.evaluating import Order
    from harness.engine.protocol.starting import Tool
    from harness.schedule.evaluator import run_order

    if not (record.verdict.accepted or record.verdict == Verdict.INCORRECT):
        return [], f"--ncu needs a solution that runs, and this one is {record.verdict}."
    if record.settings.sandbox == "strict":
        return (
            [],
            "This result is from --sandbox strict, under which --ncu cannot run. Add --force to judge it under auto.",
        )
    job = replace(job, settings=replace(record.settings, device="cuda", seed=record.seed))
    watched = run_order(evaluator, job, Order(tool=Tool(tuple(counters.command(ncu)), {}, reads_counters=True)))
    output = watched.reason or watched.log
    counted = counters.parse(output)
    return counted, "" if counted else counters.describe_failure(output)


def _shrink(evaluator: Callable[[], "Evaluator"], job: Job, record: Record) -> tuple[Shrunk | None, str]:
    """The smallest form of its first failure, or why the search for one failed."""
    from harness.report.explain.shrunk import progress
    from harness.schedule.shrink import shrink

    if not _can_be_replayed(record):
        why = ", and its failure is in no single call" if record.verdict.scored and record.failures else ""
        parsing.warn(f"There is nothing to shrink: the solution is {record.verdict}{why}.")
        return None, ""
    try:
        return shrink(evaluator(), job, record, progress()), ""
    except HarnessError as error:
        return None, str(error)


def _can_be_replayed(record: Record) -> bool:
    return bool(record.verdict.scored and record.failures and record.failures[0].calls)


def _show(record: Record, store: Store, trace: str | None) -> None:
    from harness.report.explain import display
    from harness.report.screen import Screen

    display.show(screen := Screen(), record, store)
    if trace:
        screen.heading("The trace, to open in Perfetto (ui.perfetto.dev)")
        screen.verbatim(trace, indent=2)


def _show_the_rest(
    args: argparse.Namespace,
    record: Record,
    trace: str | None,
    counted: list[counters.LaunchCounters],
    shrunk: Shrunk | None,
) -> None:
    from harness.report.as_json import emit
    from harness.report.explain import display
    from harness.report.explain import shrunk as smallest
    from harness.report.screen import Screen

    settings = shrunk.settings if shrunk else replace(record.settings, seed=record.seed)
    repeat = run_command(args, args.solution, [*options.flags_for(settings), "--force"])
    if args.json:
        found = shrunk and smallest.summary(shrunk)
        emit("explain", _payload(record) | {"trace": trace, "repeat": repeat, "counters": counted, "shrunk": found})
        return
    display.show_counters(screen := Screen(), counted)
    if shrunk:
        smallest.show(screen, shrunk)
    elif not args.shrink and _can_be_replayed(record):
        screen.say("\nAdd --shrink for the smallest sizes and the simplest trial that still fail.", "dim")
    screen.heading("To repeat it" if shrunk else "To repeat the same trials")
    screen.verbatim(repeat, indent=2)


def _payload(record: Record) -> dict[str, Any]:
    from harness.report.as_json import record_summary

    return {
        "result": record_summary(record),
        "mismatches": [
            {"failure": index, "reading": mismatch.read(found), "picture": error_map.picture(found)}
            for index, failure in enumerate(record.failures)
            if (found := failure.footprint)
        ],
        "profiles": [
            {
                "workload": profile.workload,
                "mode": profile.mode,
                "kernels": launches.kernels(profile.launches),
                "eager_kernels": launches.kernels(profile.eager_launches),
                "peak_bytes": profile.peak_bytes,
                "eager_peak_bytes": profile.eager_peak_bytes,
            }
            for profile in record.profiles
        ],
        "resources": [kernel for build in record.builds for kernel in build.kernels],
        "findings": speed.findings(record),
        "log": record.log,
    }
