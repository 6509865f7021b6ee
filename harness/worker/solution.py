"""Imports a solution, with its builds going through the cache."""

from collections.abc import Callable
from types import ModuleType

import torch

from harness.build import intercept
from harness.build.outcome import Build
from harness.catalog import split
from harness.device.cards import Card
from harness.job import Job
from harness.model.construct import set_backend_flags
from harness.model.loading import execute, explain
from harness.settings import Settings
from harness.worker.faults import NotLoadable


def load(
    job: Job,
    settings: Settings,
    card: Card,
    on_start: Callable[[], None],
    on_end: Callable[[Build | None], None],
    *,
    lineinfo: bool = False,
) -> ModuleType:
    source = job.solution
    try:
        compile(source.text, source.filename, "exec", dont_inherit=True)
    except split.UNPARSABLE as error:
        raise NotLoadable(explain(error, source)) from error
    intercept.install(
        source=source.text,
        filename=source.filename,
        arch=card.arch,
        stock=settings.stock_build,
        lineinfo=lineinfo,
        timeout_s=settings.build_timeout_s,
        on_start=on_start,
        on_end=on_end,
    )
    set_backend_flags(settings)
    statements, names = split.borrowed(source.text, job.problem.text)
    problem = vars(execute(job.problem, statements, "problem")) if names else {}
    module = execute(source, source.text, "solution", {name: problem[name] for name in names if name in problem})
    if not callable(getattr(module, "ModelNew", None)):
        raise NotLoadable("the file defines no ModelNew: name the solution's class that")
    return module


def pretend_gpu(card: Card) -> None:
    """In a process that only builds: let a solution that asks about the GPU take the branch it will take on it."""
    capability = tuple(map(int, card.arch.split(".")))
    answers = {"is_available": True, "get_device_capability": capability, "get_device_name": card.name}
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
