"""The labelled cases, each with its job and the verdicts that it may get."""

import csv
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

from harness import Settings
from harness.job import Job
from harness.sources.discover import find_jobs

from texts import ROOT

CASES = ROOT / "tests" / "cases"


@dataclass(frozen=True)
class Case:
    job: Job
    verdicts: tuple[str, ...]
    kind: str
    needs_gpu: bool

    @property
    def name(self):
        return "-".join(self.job.row)

    @property
    def is_accepted(self):
        return set(self.verdicts) <= {"correct", "fragile"}


def _cases(folder):
    jobs = {job.row: job for job in find_jobs(folder / "problems", folder / "solutions")}
    for label in csv.DictReader((folder / "expected.csv").read_text().splitlines()):
        settings = Settings(timeout_s=2 if label["expect"] == "timeout" else 60, time_budget_s=0.01)
        settings = replace(settings, backward=folder.name == "gradient")
        job = replace(jobs[label["problem"], label["solution"]], settings=settings)
        yield Case(job, tuple(label["expect"].split("|")), label["kind"], label["needs"] == "cuda")


_FOLDERS = (CASES, CASES / "modern", CASES / "field", CASES / "gradient")
LABELLED = {case.name: case for folder in _FOLDERS for case in _cases(folder)}


def parameters(cases):
    """The quick tests have the first wrong case of each kind. Of those that are timed they have each folder's first."""
    seen = set()
    for case in cases:
        key = (case.verdicts, Path(case.job.problem.path).parent if case.is_accepted else case.kind)
        is_slow = key in seen or "torch.compile" in case.job.solution.text
        marks = [pytest.mark.gpu] * case.needs_gpu + [pytest.mark.slow] * is_slow
        seen.add(key)
        yield pytest.param(case, id=case.name, marks=marks)
