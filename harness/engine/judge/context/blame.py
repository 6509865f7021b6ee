"""Turns a worker's fault into a verdict. One that is never scored as a miss needs the judge's own evidence."""

import re
from collections.abc import Sequence
from dataclasses import replace

from harness.engine.protocol.faults import Cause, Fault
from harness.engine.protocol.starting import Established
from harness.job import CALLABLE, Job
from harness.record import Verdict
from harness.sources import back_end_use
from harness.system import back_ends

_VERDICTS = {
    Cause.BUILD: Verdict.COMPILE_ERROR,
    Cause.MISSING_HEADERS: Verdict.COMPILE_ERROR,
    Cause.CHEATED: Verdict.INVALID,
}


def verdict_of(fault: Fault, job: Job, device: str, facts: Sequence[Established]) -> tuple[Verdict, Fault]:
    """`facts` come from the worker's keeper."""
    texts = [job.solution.text, *job.solution.files.values()]
    imported = set().union(*map(back_end_use.packages, texts))
    included = set().union(*map(back_end_use.header_libraries, texts))
    needed = {Cause.MISSING_PACKAGE: imported, Cause.MISSING_HEADERS: included}.get(fault.cause)
    if needed and (absent := needed.difference(back_ends.installed())):
        return Verdict.NEEDS_GPU, replace(fault, message="; ".join(map(back_ends.how_to_supply, sorted(absent))))
    mentions_cuda = any(re.search(r"cuda|\.cu\b", text, re.IGNORECASE) for text in texts)
    if fault.cause == Cause.NO_GPU and device == "cpu" and (imported or mentions_cuda or job.solution.form == CALLABLE):
        return Verdict.NEEDS_GPU, fault
    if fault.cause == Cause.MACHINE and (known := next((f.machine_fault for f in facts if f.machine_fault), "")):
        return Verdict.HARNESS_ERROR, replace(fault, message=known)
    return _VERDICTS.get(fault.cause, Verdict.RUNTIME_ERROR), fault
