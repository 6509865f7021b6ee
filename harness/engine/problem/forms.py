"""Loads a problem by the implementation that fits its source."""

from harness.engine.model.construct import set_backend_flags
from harness.engine.model.workspace import Workspace, use_import_path
from harness.engine.problem.callables import Callables
from harness.engine.problem.definition import DefinitionProblem
from harness.engine.problem.interface import Problem
from harness.engine.problem.model_file import ModelFile
from harness.engine.problem.shaped import ShapedProblem
from harness.job import CALLABLE, DEFINITION, SHAPED, Source
from harness.settings import Settings


def load_problem(source: Source, settings: Settings, workspace: Workspace) -> Problem:
    """In the judge, and in each worker that times a baseline."""
    set_backend_flags(settings)
    if source.form == CALLABLE:
        use_import_path(source)
        return Callables(source, settings.device)
    file = workspace.place(source, "problem")
    if source.form == DEFINITION:
        return DefinitionProblem(source, file, settings)
    return ShapedProblem(source, file) if source.form == SHAPED else ModelFile(source, file)
