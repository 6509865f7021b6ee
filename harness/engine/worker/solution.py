"""Imports a solution, with its builds going through the cache."""

import os
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch

from harness import sizes
from harness.build import intercept
from harness.engine.model.construct import set_backend_flags
from harness.engine.model.loading import execute, explain
from harness.engine.model.workspace import Workspace, use_import_path
from harness.engine.problem import callables
from harness.engine.protocol.starting import Load
from harness.engine.worker import suite_solution
from harness.engine.worker.diagnosis import NotLoadable
from harness.job import CALLABLE, DEFINITION, JSON, PYTHON, SHAPED, Source
from harness.record import Build
from harness.sources import paired
from harness.system.cards import Card


def load(
    request: Load,
    workspace: Workspace,
    builder: intercept.Builder,
    on_start: Callable[[], None],
    on_end: Callable[[Build | None], None],
) -> tuple[ModuleType, Callable[..., Any]]:
    """The solution's module, and its `ModelNew`. `on_start` and `on_end` bracket each of its builds, now or later."""
    job, settings = request.job, request.settings
    source = job.solution
    try:
        if source.form == PYTHON or (source.form == JSON and source.path.endswith(".py")):
            compile(source.text, source.filename, "exec", dont_inherit=True)
    except paired.UNPARSABLE as error:
        raise NotLoadable(explain(error, source)) from error
    intercept.install(
        source=source.text,
        filename=source.filename,
        arch=request.card.arch,
        stock=settings.stock_build,
        lineinfo=request.lineinfo,
        timeout_s=settings.build_timeout_s,
        on_start=on_start,
        on_end=on_end,
        builder=builder,
    )
    set_backend_flags(settings)
    os.environ["TRITON_INTERPRET"] = str(int(settings.triton_interpret))
    use_import_path(job.problem)
    if source.form == CALLABLE:
        use_import_path(source)
        _borrowed("", job.problem, workspace)
        return ModuleType("solution"), callables.factory(source, settings.device)
    if job.problem.form in (DEFINITION, SHAPED):
        return suite_solution.load(job, workspace, settings, request.card.arch)
    given = _borrowed(source.text, job.problem, workspace)
    module = execute(source, workspace.program(source), "solution", workspace.place(source, "solution"), given)
    if not callable(getattr(module, "ModelNew", None)):
        raise NotLoadable("the file defines no ModelNew: name the solution's class that")
    return module, module.ModelNew


def _borrowed(text: str, source: Source, workspace: Workspace) -> dict[str, Any]:
    """What a solution's text takes from its problem's file. The classes of its arguments are found there too."""
    if source.form == CALLABLE:
        return {}
    statements, names = paired.borrowed(text, source.text)
    problem = vars(execute(source, statements, "problem", workspace.place(source, "problem")))
    problem["__getattr__"] = partial(_from_the_problem, source, problem)
    return {name: problem[name] for name in names if name in problem}


def _from_the_problem(source: Source, known: dict[str, Any], name: str) -> Any:
    """A class or function of the problem, defined once an argument turns out to need it."""
    if not name.startswith("__"):
        before = dict(known)
        with torch.random.fork_rng([]), sizes.steered(sizes.NOMINAL):
            exec(compile(paired.defining(source.text, name), source.filename, "exec", dont_inherit=True), known)
        known |= before  # a class that the solution already has stays the one that arguments are made of
    if name not in known:
        raise AttributeError(name)
    return known[name]


def pretend_gpu(card: Card) -> None:
    """In a process that only builds: let a solution that asks about the GPU take the branch it will take on it."""
    capability = tuple(map(int, card.arch.split(".")))
    answers = {"is_available": True, "get_device_capability": capability, "get_device_name": card.name}
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
