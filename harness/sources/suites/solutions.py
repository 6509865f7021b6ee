"""Finds the suites' solutions under a folder, and says which problem each is for."""

import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from harness.job import DEFINITION, SHAPED
from harness.sources.reading import text_of
from harness.sources.suites.fields import Fields
from harness.sources.suites.problems import trace_root

_SOLUTIONS_KEY = re.compile(r'"(definition|author|spec|entry_point|sources)"\s*:')  # other JSON may have one of them
_DEFINITIONS_KEY = re.compile(r'"definition"\s*:\s*"([^"\\]+)"')
_RUN = re.compile(r"(.+)_solution\.py(?:\.txt)?")  # as KernelBench-Hard publishes them


@dataclass(frozen=True)
class SuiteSolution:
    name: str  # empty for `<problem>/solution.py`
    path: Path
    form: str  # of its problem
    problem: str  # empty where a malformed file does not say
    parts: tuple[Path, ...] = ()  # the files beside it that it lists


def solutions_among(files: Iterable[Path], shaped: Collection[str]) -> Iterator[SuiteSolution]:
    """`shaped` are the names of KernelBench-Hard's problems. Its solutions say theirs only by their run's name."""
    for file in files:
        if found := _json_solution(file) if file.suffix == ".json" else _of_a_run(file, shaped):
            yield found


def _json_solution(file: Path) -> SuiteSolution | None:
    """A malformed one is found too, so that its row can say what is wrong."""
    text = ""
    with suppress(OSError, ValueError):
        text = text_of(file)
    is_a_definition = file.name == "definition.json" or (trace_root(file) and '"axes"' in text)
    if is_a_definition or not (len(set(_SOLUTIONS_KEY.findall(text))) > 1 or file.name.startswith("solution")):
        return None
    name, parts = f"{file.parent.name}_{file.stem}" if file.stem == "solution" else file.stem, []
    definition = found[1] if (found := _DEFINITIONS_KEY.search(text)) else ""
    with suppress(ValueError):
        name = (given := Fields.parsed(text)).get("name", str)
        definition = given.get("definition", str)
        parts = [file.parent / source.get("path", str) for source in given.entries("sources")]
    return SuiteSolution(name, file, DEFINITION, definition, tuple(parts))


def _of_a_run(file: Path, shaped: Collection[str]) -> SuiteSolution | None:
    """`<run>_solution.py.txt`, `<run>/solution.py` or `<run>/<problem>/solution.py`. A run ends in its problem."""
    if published := _RUN.fullmatch(file.name):
        run = published[1]
    elif file.name == "solution.py":
        run = file.parent.name
    else:
        return None
    if not (problem := max((name for name in shaped if f"_{run}".endswith(f"_{name}")), key=len, default="")):
        return None
    return SuiteSolution("" if run == problem and not published else run, file, SHAPED, problem)
