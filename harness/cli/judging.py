"""Judges the jobs whose stored results are stale, stores the records, and writes the reports."""

from collections.abc import Sequence
from pathlib import Path

from harness.job import Job
from harness.record import Record
from harness.report import parts, terminal, wording
from harness.report.publish import publish_store
from harness.report.screen import Screen
from harness.results import history
from harness.results.deleted import Covered, deleted
from harness.results.excerpt import Result
from harness.results.index import FEWEST_TO_INDEX
from harness.results.kernelbench.run_names import RunNames
from harness.results.keys import key_of, key_of_job, newest
from harness.results.ranking import Board
from harness.results.resume import is_reusable
from harness.results.store import Store, unpublished, whole
from harness.schedule.evaluator import Evaluator


def judge_unpublished(jobs: Sequence[Job], evaluator: Evaluator, results: Path, *, force: bool) -> list[Record]:
    """A record for each job, in order. It may be a stored one of the results folder, which is left as it is."""
    stores = () if force else (Store(results), unpublished(results))
    stored = [record for store in stores for record in stored_for(jobs, store)]
    return list(map(whole, judge_stale(jobs, evaluator, unpublished(results), stored)))


def judge_and_publish(
    jobs: Sequence[Job], evaluator: Evaluator, store: Store, *, force: bool, covered: Covered | None = None
) -> tuple[list[Result], Sequence[Board[Result]]]:
    """`update_rows` and `judge_stale`, and then the reports, which are written even after Ctrl-C.

    Returns the jobs' results, and the whole folder's tables.
    """
    jobs = run_names(store).applied(jobs)
    update_rows(jobs, store, covered)
    try:
        records = judge_stale(jobs, evaluator, store, [] if force else stored_for(jobs, store))
    except KeyboardInterrupt:
        evaluator.close()
        publish_store(store)
        raise
    boards, unreadable = publish_store(store)
    for message in unreadable:
        Screen(stderr=True).say(message)
    return records, boards


def update_rows(jobs: Sequence[Job], store: Store, covered: Covered | None) -> None:
    """Drops the rows of the solutions that were deleted from `covered`, and restores those of any that are back."""
    for job in jobs:
        store.restore(job.row, key_of_job(job).run)
    gone = deleted(parts.excerpts(store).records, jobs, covered) if covered else []
    for result in gone:
        store.drop(result)
    if gone:
        count = wording.count(len(set(map(key_of, gone))), "deleted solution")
        Screen(stderr=True).say(f"Dropped {count} from the reports. The records are kept.")


def standing_of(record: Record, store: Store) -> history.Standing:
    records, _ = store.history(record.row, key_of(record).run)
    return history.standing(record, history.numbered(records))


def run_names(store: Store) -> RunNames:
    return RunNames(lambda: parts.excerpts(store).records)


def stored_for(jobs: Sequence[Job], store: Store) -> Sequence[Result]:
    """The jobs' newest records on each card. For many jobs these are excerpts, and of the whole folder."""
    if len(jobs) >= FEWEST_TO_INDEX:
        return parts.excerpts(store).records
    return [record for job in jobs for record in store.read(job.row).records]


def judge_stale(jobs: Sequence[Job], evaluator: Evaluator, store: Store, stored: Sequence[Result]) -> list[Result]:
    """A record for each job, in order: a reusable one of `stored`, or a new one, stored as it finishes."""
    rows = {key_of(record): record for record in newest(stored)}
    pending = [
        job
        for job in jobs
        if (record := rows.get(key_of_job(job))) is None
        or not is_reusable(record, job, evaluator.settings, evaluator.card.name, evaluator.versions)
    ]
    if pending:
        store.prepare()
    with terminal.progress(len(pending)) as progress:
        for job, record in evaluator.run(pending, progress.stage):
            store.add(record)
            rows[key_of_job(job)] = record
            progress.finished(job, record)
    return [rows[key_of_job(job)] for job in jobs]
