"""Finds the suites' problems under a folder, and reads each into a `Source` whose `spec` holds its workloads."""

import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from harness.job import DEFINITION, SHAPED, Source, digest
from harness.sources import dataset
from harness.sources.data_files import with_data_version
from harness.sources.dependencies import file_version
from harness.sources.reading import Reader, text_of
from harness.sources.suites import FLASHINFER, SOL_EXECBENCH
from harness.sources.suites.definition import SAFETENSORS, definition_of, workload_of
from harness.sources.suites.fields import Fields, Malformed

_DEFINITION, _WORKLOADS, _REFERENCE, _SHAPES = "definition.json", "workload.jsonl", "reference.py", "shapes.py"
_DEPTH = 8
_NEVER_ENTERED = ("node_modules", "site-packages", "records", "blob")
_Line = tuple[str, Any]  # where it is, and its JSON


class _Unreadable(Exception):
    """With the file, the field and the fix."""


@dataclass(frozen=True)
class SuiteProblem:
    name: str
    path: Path
    form: str
    read: Callable[[], Source]


def problems_under(root: Path) -> list[SuiteProblem]:
    """`root` may also be one problem's file."""
    files = [root] if os.path.isfile(root) else files_under(root)
    workloads_in = cache(_flashinfer_workloads)
    return list(filter(None, (_problem_at(file, workloads_in) for file in files)))


def files_under(root: Path) -> Iterator[Path]:
    for folder, subfolders, names in os.walk(root, followlinks=True):
        is_deep = len(Path(folder).parts) - len(root.parts) >= _DEPTH
        subfolders[:] = sorted(n for n in subfolders if not (is_deep or n[0] in "._" or n in _NEVER_ENTERED))
        yield from (Path(folder, name) for name in sorted(names) if name[0] not in "._")


def is_problem_folder(folder: Path) -> bool:
    """Whether it is one problem's own, so that its Python files are not solutions."""
    return os.path.isfile(folder / _DEFINITION) or all(os.path.isfile(folder / n) for n in (_REFERENCE, _SHAPES))


def trace_root(path: Path) -> Path | None:
    """The FlashInfer trace set among whose definitions `path` lies."""
    return next((folder.parent for folder in (path, *path.parents) if folder.name == "definitions"), None)


def _problem_at(file: Path, workloads_in: Callable[[Path], dict[str, Any]]) -> SuiteProblem | None:
    if file.name == _REFERENCE and os.path.isfile(file.with_name(_SHAPES)):
        return SuiteProblem(file.parent.name, file, SHAPED, partial(_read_shaped, file))
    root = None if file.name == _DEFINITION or file.suffix != ".json" else trace_root(file)
    if not (root or file.name == _DEFINITION):
        return None
    name = file.stem if root else file.parent.name
    try:
        with _reading(file.name):
            given = Fields.parsed(text_of(file))
            name = given.get("name", str)
    except _Unreadable as error:
        if root and not os.path.isdir(root / "workloads"):  # any folder may be called `definitions`
            return None
        return SuiteProblem(name, file, DEFINITION, partial(Source, name, "", str(file), str(error), form=DEFINITION))
    return SuiteProblem(name, file, DEFINITION, partial(_read_definition, file, given, root, workloads_in))


def _read_definition(
    file: Path, given: Fields, root: Path | None, workloads_in: Callable[[Path], dict[str, Any]]
) -> Source:
    """Its text is the reference. `root` is None in SOL-ExecBench."""
    source, workloads = Source(given.data["name"], "", str(file), form=DEFINITION), []
    try:
        with _reading(file.name):
            definition = definition_of(given, reference := given.get("reference", str))
        lines = workloads_in(root).get(definition.name, []) if root else _lines_of(file.with_name(_WORKLOADS))
        if isinstance(lines, _Unreadable):
            raise lines
        if not lines:
            place = f"workloads/{definition.op_type}/{definition.name}.jsonl" if root else _WORKLOADS
            raise _Unreadable(f"The definition has no workloads. Add them to {place}.")
        for where, line in lines:
            with _reading(where):
                workloads.append(
                    workload_of(Fields.of(line).within("workload") if root else Fields.of(line), definition)
                )
    except _Unreadable as error:
        return replace(source, fault=str(error))
    stated = {one.path for workload in workloads for one in workload.inputs.values() if one.kind == SAFETENSORS}
    found = {path: real for path in sorted(stated) if (real := _data_file(path, root or file.parent))}
    names = {path: f"{digest(path + file_version(real))}.safetensors" for path, real in found.items()}
    spec = {
        "suite": FLASHINFER if root else SOL_EXECBENCH,
        "definition": {key: value for key, value in given.data.items() if key != "reference"},
        "workloads": [workload.as_given for workload in workloads],
        "data": names,
    }
    input_files = {names[path]: real for path, real in found.items()}
    return replace(source, text=reference, spec=json.dumps(spec), input_files=input_files)


def _data_file(stated: str, home: Path) -> str | None:
    """As SOL-ExecBench seeks it, by ever shorter tails of the path. A whole path may also start further up."""
    roots = [home, *map(Path, filter(None, [os.environ.get("FLASHINFER_TRACE_DIR")]))]
    parts = Path(stated).parts
    whole = (folder / stated for folder in (*roots, *home.parents))
    tails = (folder.joinpath(*parts[start:]) for folder in roots for start in range(1, len(parts)))
    found = (path for path in (*whole, *tails) if path.suffix == ".safetensors" and os.path.isfile(path))
    return next(map(os.path.realpath, found), None)


def _flashinfer_workloads(root: Path) -> dict[str, Any]:
    """Each definition's lines. A file that cannot be read spoils only the definition that it is named after."""
    lines, faults = defaultdict[str, list[_Line]](list), {}
    for file in (file for file in files_under(root / "workloads") if file.suffix == ".jsonl"):
        try:
            for where, line in _lines_of(file):
                with _reading(where):
                    lines[Fields.of(line).get("definition", str)].append((where, line))
        except _Unreadable as error:
            faults[file.stem] = error
    return lines | faults


def _lines_of(file: Path) -> list[_Line]:
    with _reading(file.name):
        return list(dataset.json_lines(text_of(file), Path(file.name)))


def _read_shaped(file: Path) -> Source:
    source = replace(with_data_version(Reader().read(file, file.parent.name)), form=SHAPED)
    try:
        with _reading(_SHAPES):
            shapes = text_of(file.with_name(_SHAPES))
        with _reading("problem.yaml"):
            rule = _rule_in(file.with_name("problem.yaml"))
    except _Unreadable as error:
        return replace(source, fault=str(error))
    return replace(source, spec=json.dumps({"shapes": shapes} | rule))


def _rule_in(file: Path) -> dict[str, Any]:
    """What KernelBench-Hard's own rule takes from `problem.yaml`."""
    import yaml

    try:
        given = Fields.of((yaml.safe_load(text_of(file)) if os.path.lexists(file) else None) or {})
    except yaml.YAMLError as error:
        raise Malformed(f"it is not valid YAML ({' '.join(str(error).split())[:200]})") from None
    stated, tolerances = given.within("tolerance", {}), {}
    for dtype, value in stated.data.items():
        bounds = (value.get("atol", 0), value.get("rtol", 0)) if isinstance(value, dict) else (value, value)
        try:
            tolerances[str(dtype).removeprefix("torch.")] = list(map(float, bounds))  # YAML takes 5e-2 for a string
        except (TypeError, ValueError):
            raise stated.fault(dtype, f"is {value!r}. Give a number, or atol and rtol") from None
    return {"tolerances": tolerances, "forbidden": given.strings("forbidden", ())}


@contextmanager
def _reading(where: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, RecursionError) as error:
        raise _Unreadable(f"Cannot read {where}: {getattr(error, 'strerror', None) or error}.") from None
