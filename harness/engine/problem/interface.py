"""Loads a problem's `Model`, `get_inputs` and `get_init_inputs`."""

from harness.engine.model.construct import set_backend_flags
from harness.engine.model.loading import execute
from harness.engine.model.workspace import Workspace
from harness.engine.sandbox import Sandbox
from harness.job import Source
from harness.settings import Settings
from harness.sources import paired, requirements


class ProblemError(Exception):
    """The problem cannot judge any solution."""


class Problem:
    def __init__(self, source: Source, settings: Settings, workspace: Workspace | None = None) -> None:
        if fault := source.fault or requirements.unmet(source.text):
            raise ProblemError(fault)
        set_backend_flags(settings)
        file = (workspace or Workspace(Sandbox())).place(source, "problem")
        names = vars(execute(source, paired.reference_half(source.text), "problem", file))
        if missing := [name for name in paired.PROBLEM_NAMES if not callable(names.get(name))]:
            raise ProblemError(f"the problem defines no {' and no '.join(missing)}")
        self.model_class, self.get_inputs, self.get_init_inputs = (names[name] for name in paired.PROBLEM_NAMES)
        self.settings = settings
