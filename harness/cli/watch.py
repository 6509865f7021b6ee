"""`--watch`: judge each file again when it is saved, and show what changed."""

import argparse
import os
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

from harness.cli import options
from harness.cli.judging import judge_stale, run_names, standing_of, stored_for, update_rows
from harness.cli.single import restore_command
from harness.errors import UsageError
from harness.job import Job
from harness.record import Record
from harness.report import changes, history, wording
from harness.report.as_json import emit, record_summary
from harness.report.publish import publish_store
from harness.report.publisher import Publisher
from harness.report.screen import Screen
from harness.results.deleted import Covered
from harness.results.excerpt import Excerpt
from harness.results.store import Store, whole
from harness.schedule.evaluator import Evaluator
from harness.sources.watching import Row, WatchedJobs

_POLL_S = 0.15
_QUICK_S = 0.15  # reports that take less are written before the result is shown
_MOST_UNCHANGED = 200  # that are shown one by one at the start


def watch(args: argparse.Namespace, evaluator: Evaluator, store: Store, covered: Covered | None) -> int:
    """Runs until Ctrl-C. Solutions that were deleted from `covered` lose their rows at the start."""
    screen, status = Screen(), Screen(stderr=True)
    said: set[str] = set()
    force, is_quick, names = args.force, True, run_names(store)
    with closing(Publisher(store)) as publisher:
        try:
            for saved in saves(lambda: options.jobs_from(args, args.targets), status.say, partial(_jobs_at, args)):
                jobs = names.applied(saved)
                update_rows(jobs, store, covered)
                stored = stored_for(jobs, store)
                reused = set(map(id, stored))
                records = judge_stale(jobs, evaluator, store, [] if force else stored)
                if is_quick:
                    is_quick = _publish_now(store, said) < _QUICK_S
                else:
                    publisher.request()
                unchanged = sum(isinstance(record, Excerpt) for record in records)
                if unchanged > _MOST_UNCHANGED and not args.json:
                    screen.say(f"{wording.count(unchanged, 'stored result')} are up to date.")
                    records = [record for record in records if not isinstance(record, Excerpt)]
                for record in records:
                    _report(args, screen, whole(record), store, is_new=id(record) not in reused)
                force, covered = False, None
                status.say("Watching for changes. Ctrl-C stops.", "dim")
        except KeyboardInterrupt:
            evaluator.close()
        finally:
            publisher.request()  # a batch that was cut short may have stored some records
    return 0


def _publish_now(store: Store, said: set[str]) -> float:
    """Returns the CPU time that it took, in seconds. It names each unreadable record that is not in `said` yet."""
    started_s = time.process_time()
    for message in sorted(set(publish_store(store).unreadable) - said):
        said.add(message)
        Screen(stderr=True).say(message)
    return time.process_time() - started_s


def saves(
    find_jobs: Callable[[], list[Job]],
    complain: Callable[[str], None],
    jobs_at: Callable[[Path], list[Job]] = lambda _: [],
) -> Iterator[list[Job]]:
    """Every job, then for ever those whose text has changed.

    A change counts once two polls in a row agree, so that half a file is not judged.
    """
    watched, fault = WatchedJobs(find_jobs, jobs_at), ""
    watched.poll()
    judged = watched.versions
    seen: dict[Row, tuple[str, str]] | None = judged
    yield list(watched.jobs.values())
    while True:
        time.sleep(_POLL_S)
        try:
            watched.poll()
        except UsageError as error:  # an editor may remove a file for a moment
            if seen is None and fault != str(error):
                complain(fault := str(error))
            seen = None
            continue
        previous, seen, fault = seen, watched.versions, ""
        if seen == previous and (changed := [job for row, job in watched.jobs.items() if seen[row] != judged.get(row)]):
            judged = seen
            yield changed


def _jobs_at(args: argparse.Namespace, file: Path) -> list[Job]:
    """The job of a new file in the solutions folder, if it lies in a part of it that is watched."""
    solutions, *targets = (Path(os.path.abspath(path)) for path in (args.solutions, *args.targets))
    is_watched = file.is_relative_to(solutions) and (not targets or any(map(file.is_relative_to, targets)))
    return options.jobs_from(args, [file]) if is_watched else []


def _report(args: argparse.Namespace, screen: Screen, record: Record, store: Store, *, is_new: bool) -> None:
    standing = standing_of(record, store) if is_new else None
    if args.json:
        emit("watch", {"result": record_summary(record)} | history.standing_summary(standing))
        return
    changes.show_saved(screen, record, store)
    if standing:
        history.show_standing(screen, standing, restore_command(args, record.solution_path), indent=2)
