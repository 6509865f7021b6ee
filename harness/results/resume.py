"""Decides whether a stored result can be reused."""

from dataclasses import replace
from functools import lru_cache

from harness.job import JSON, Job
from harness.record import FORMAT, Verdict
from harness.results.excerpt import Result, has_source
from harness.settings import Settings
from harness.sources.data_files import problem_version
from harness.sources.dependencies import have_changed

ALWAYS_RETRIED = (Verdict.HARNESS_ERROR, Verdict.PROBLEM_ERROR)  # a package or some memory may have been added since


def is_up_to_date(record: Result, job: Job) -> bool:
    """Whether neither the two texts nor anything that they imported or compiled has changed since the record."""
    if record.problem_hash != problem_version(job.problem):
        return False
    if record.solution_hash == job.solution.digest:
        return not have_changed(record.dependencies or ())
    # Some file beside it has changed. That only matters if it was used, or if it may be what a failure lacked.
    is_same_text = has_source(record, job.solution.text) and not job.solution.fault and job.solution.form != JSON
    return (
        is_same_text
        and record.verdict.accepted
        and bool(record.dependencies)
        and not have_changed(record.dependencies or ())
    )


def is_reusable(record: Result, job: Job, settings: Settings, card: str, versions: dict[str, str]) -> bool:
    if record.verdict in ALWAYS_RETRIED or record.format != FORMAT:
        return False
    if not is_up_to_date(record, job):
        return False
    if (record.card, record.versions) != (card, versions) or settings.seed not in (None, record.seed):
        return False
    return _settings_match(record.settings, settings, record.verdict == Verdict.CORRECT)


@lru_cache(maxsize=1024)
def _settings_match(stored: Settings, settings: Settings, is_correct: bool) -> bool:
    """Whether a result that was judged under `stored` can be reused under `settings`."""
    stored = replace(stored, seed=settings.seed)
    if settings.check_only:  # a full result has every check that this needs
        stored = replace(stored, check_only=True)
    return stored.without_limits() == settings.without_limits() if is_correct else stored == settings
