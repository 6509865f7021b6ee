"""Moves a job's files from one machine to another, and its record's paths back."""

import os
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from harness.build import cache
from harness.job import DEFINITION, Job, Source
from harness.plain import from_plain, to_plain
from harness.record import Record
from harness.sources.companions import with_tensors


def with_inputs(job: Job) -> Job:
    """With the files of its problem's inputs among those that travel. On one machine they stay where they are."""
    problem, files = job.problem, dict(with_tensors(job.problem).files)
    for name, path in problem.input_files.items():
        with suppress(OSError):  # the judge then says that it is missing
            files[name] = Path(path).read_bytes().decode("latin-1")
    return replace(job, problem=replace(problem, files=files, input_files={}))


def unpacked(job: Job, held: ExitStack) -> Job:
    """The job with paths on this machine, which stay until `held` closes."""
    return replace(job, problem=_unpacked(job.problem, held), solution=_unpacked(job.solution, held))


def moved(record: Record, old: Job, new: Job) -> Record:
    """A record of `old`, with the folders of `new` wherever it names those of `old`."""
    data = to_plain(record)
    for before, after in ((old.solution, new.solution), (old.problem, new.problem)):
        if before.path:
            data = _replaced(data, os.path.dirname(before.path), os.path.dirname(after.path))
    return from_plain(Record, data)


def _unpacked(source: Source, held: ExitStack) -> Source:
    if not source.path:
        return source
    name = Path(source.path).name
    files = {name: source.text.encode(errors="backslashreplace")} | {
        path: text.encode("latin-1") for path, text in source.files.items()
    }

    def write(folder: Path) -> None:
        for relative, content in files.items():
            (folder / relative).parent.mkdir(parents=True, exist_ok=True)
            (folder / relative).write_bytes(content)

    key = cache.key_of("source", source.path, {path: content.decode("latin-1") for path, content in files.items()})
    folder = cache.obtain(key, write, held)
    if source.form == DEFINITION:  # whose files are all inputs
        source = replace(source, files={}, input_files={path: str(folder / path) for path in source.files})
    return replace(source, path=str(folder / name))


def _replaced(data: Any, old: str, new: str) -> Any:
    if isinstance(data, dict):
        return {key: _replaced(item, old, new) for key, item in data.items()}
    if isinstance(data, list):
        return [_replaced(item, old, new) for item in data]
    return data.replace(old, new) if isinstance(data, str) else data
