"""Decides whether a stored result can be reused."""

import errno
import os
import re
from dataclasses import replace
from functools import lru_cache

from harness.job import JSON, Job
from harness.record import FORMAT, Verdict
from harness.results.excerpt import Result, has_source
from harness.settings import Settings
from harness.sources.data_files import problem_version
from harness.sources.dependencies import have_changed
from harness.system.child import FROM_OUTSIDE

ALWAYS_RETRIED = (Verdict.HARNESS_ERROR, Verdict.PROBLEM_ERROR)  # a package or some memory may have been added since
OUT_OF_SPACE = re.compile("|".join(map(os.strerror, (errno.ENOSPC, errno.EDQUOT))))
OVER_ITS_LIMIT = re.compile("files on disk; write less")  # which depends on the space that was free
_SIGNALLED = re.compile(rf"by signal (?:{'|'.join(str(number.value) for number in FROM_OUTSIDE)})\b")


def may_go_better(record: Result) -> bool:
    """Whether the machine may be the cause, though that could not be shown. Such a result is never reused."""
    if record.verdict in ALWAYS_RETRIED:
        return True
    return any(pattern.search(record.reason) for pattern in (OUT_OF_SPACE, OVER_ITS_LIMIT, _SIGNALLED))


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
    if may_go_better(record) or record.format != FORMAT:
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
