"""Calls a solution once in each mode, with nothing else in the process, for a sanitizer or a profiler to watch."""

import json
import sys
from dataclasses import replace
from pathlib import Path

import torch

from harness.device.cards import Card
from harness.job import Job
from harness.model.call import Subject
from harness.model.construct import construct
from harness.model.state import LinkedState
from harness.plain import from_plain
from harness.process.lineage import die_with_parent
from harness.reference.models import run
from harness.reference.problem import Problem
from harness.reference.trials import Shape, Trial
from harness.settings import Settings
from harness.worker import solution


def main(task_path: str) -> None:
    die_with_parent()
    task = json.loads(Path(task_path).read_text())
    job, settings, card = (
        from_plain(Job, task["job"]),
        from_plain(Settings, task["settings"]),
        from_plain(Card, task["card"]),
    )
    settings, seed = replace(settings, device=card.device), settings.seed or 0
    problem = Problem(job.problem, settings)
    module = solution.load(job, settings, card, lambda: None, lambda build: None, lineinfo=True)
    if not task["shapes"]:
        return
    arguments = problem.init_arguments(seed)
    model, _ = construct(module.ModelNew, arguments.form.bind(arguments.tensors), seed, settings)
    subject = Subject(model, LinkedState(model, ()), card.device)
    for kind in task["shapes"]:
        for mode in settings.modes:
            trial = Trial("standalone", mode, Shape(kind, seed, settings.sizes), seed)
            inputs = problem.draw(trial)
            torch.cuda.synchronize()
            with torch.cuda.profiler.profile():
                run(subject, inputs, trial)
                torch.cuda.synchronize()


if __name__ == "__main__":
    main(sys.argv[1])
