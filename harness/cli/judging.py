"""Judges the jobs whose stored results are stale, stores the records, and writes the reports."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from harness.job import Job
from harness.record import Record
from harness.report import parts, terminal, wording
from harness.report.publish import publish_store
from harness.report.screen import Screen
from harness.results.excerpt import Result
from harness.results.index import FEWEST_TO_INDEX
from harness.results.kernelbench.runs import run_name
from harness.results.resume import is_reusable
from harness.results.store import Store, newest, unpublished, whole
from harness.schedule.evaluator import Evaluator
from harness.sources.naming import sample_of


def judge_unpublished(jobs: Sequence[Job], evaluator: Evaluator, results: Path, *, force: bool) -> list[Record]:
    """A record for each job, in order. It may be a stored one of the results folder, which is left as it is."""
    stores = () if force else (Store(results), unpublished(results))
    stored = [record for store in stores for record in stored_for(jobs, store)]
    return list(map(whole, judge_stale(jobs, evaluator, unpublished(results), stored)))


def judge_and_publish(jobs: Sequence[Job], evaluator: Evaluator, store: Store, *, force: bool) -> list[Result]:
    """`judge_stale`, and then the reports, which are written even after Ctrl-C."""
    try:
        records = judge_stale(jobs, evaluator, store, [] if force else stored_for(jobs, store))
    except KeyboardInterrupt:
        evaluator.close()
        publish_store(store)
        raise
    for message in publish_store(store):
        Screen(stderr=True).say(message)
    return records


def stored_for(jobs: Sequence[Job], store: Store) -> Sequence[Result]:
    """The jobs' newest records on each card. For many jobs these are excerpts, and of the whole folder."""
    if len(jobs) >= FEWEST_TO_INDEX:
        return parts.excerpts(store).records
    return [record for job in jobs for record in store.read(job.row).records]


def judge_stale(jobs: Sequence[Job], evaluator: Evaluator, store: Store, stored: Sequence[Result]) -> list[Result]:
    """A record for each job, in order: a reusable one of `stored`, or a new one, stored as it finishes."""
    rows = {record.row: record for record in newest(stored)}
    pending = [
        job
        for job in jobs
        if (record := rows.get(job.row)) is None
        or not is_reusable(record, job, evaluator.settings, evaluator.card.name, evaluator.versions)
    ]
    _warn_of_another_run(pending, rows)
    with terminal.progress(len(pending)) as progress:
        for job, record in evaluator.run(pending, progress.stage):
            store.add(record)
            rows[job.row] = record
            progress.finished(job, record)
    return [rows[job.row] for job in jobs]


def _warn_of_another_run(jobs: Sequence[Job], rows: Mapping[tuple[str, str], Result]) -> None:
    """The samples of two KernelBench runs share their names, unless `--solutions` is the folder above both."""
    replaced = [
        run_name(record)
        for job in jobs
        if (record := rows.get(job.row)) and sample_of(record.solution) and "/" not in record.solution
        if run_name(record) != os.path.basename(os.path.dirname(job.solution.path))
    ]
    if replaced:
        Screen(stderr=True).say(
            f"These samples take the place of {wording.count(len(replaced), 'row')} of the run "
            f"{wording.one_line(replaced[0])}. To keep both runs, give each its own --results, "
            "or give --solutions the folder that holds both.",
            "yellow",
        )
