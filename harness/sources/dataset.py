"""KernelBench's data set, saved as Parquet or JSON Lines: one row a problem."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from harness.errors import UsageError
from harness.sources.reading import decoded

SUFFIXES = (".parquet", ".jsonl", ".ndjson", ".json")
_COLUMNS = ("code", "level", "name", "problem_id")


def read_problems(files: Iterable[Path]) -> dict[Path, str]:
    """Each problem's code, under the path it would have if its file were a folder: `<file>/level1/19_ReLU.py`."""
    problems: dict[Path, str] = {}
    seen: dict[tuple[int, str], tuple[str, str]] = {}
    for file in files:
        for where, row in _rows(file):
            level, stem, code = _checked(row, where)
            first_where, first_code = seen.setdefault((level, stem), (where, code))
            if first_code != code:
                raise UsageError(
                    f"{first_where} and {where} give different code for level {level}'s {stem}. "
                    "Keep one version of the data set."
                )
            if first_where == where:
                problems[file / f"level{level}" / f"{stem}.py"] = code
    return problems


def _rows(file: Path) -> Iterator[tuple[str, Any]]:
    try:
        if file.suffix.lower() == ".parquet":
            rows = _parquet_rows(file)
        elif (text := decoded(file.read_bytes())).lstrip().startswith("["):
            rows = json.loads(text)
        else:
            yield from json_lines(text, file)
            return
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(f"Cannot read the data set {file}: {error}. Save it again as Parquet or JSON Lines.") from None
    yield from ((f"{file}, row {number}", row) for number, row in enumerate(rows, 1))


def json_lines(text: str, file: Path) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
        try:
            if line := line.lstrip("\ufeff").strip():
                yield f"{file}, line {number}", json.loads(line)
        except json.JSONDecodeError as error:
            raise ValueError(f"line {number} is not one JSON object ({error.msg})") from None


def _parquet_rows(file: Path) -> list[Any]:
    try:
        from pyarrow import parquet
    except ImportError:
        raise UsageError(f"Reading {file} needs pyarrow. Run `pip install pyarrow`, or use JSON Lines.") from None
    with file.open("rb") as stream:
        return list(parquet.ParquetFile(stream).read().to_pylist())


def _checked(row: Any, where: str) -> tuple[int, str, str]:
    missing = [column for column in _COLUMNS if not isinstance(row, dict) or row.get(column) is None]
    if missing:
        raise UsageError(f"{where} has no {', '.join(missing)}. Each problem needs {', '.join(_COLUMNS)}.")
    for column in ("code", "name"):
        if not isinstance(row[column], str):
            raise UsageError(f"{where}: {column} is {row[column]!r:.60}. Give a string.")
    level, number = _whole(row, "level", where), _whole(row, "problem_id", where)
    name = re.sub(r"[/\0]", "_", row["name"].strip().removesuffix(".py"))
    return level, name if re.match(rf"0*{number}_", name) else f"{number}_{name}", row["code"]


def _whole(row: dict[str, Any], column: str, where: str) -> int:
    if match := re.fullmatch(r"(?:level_?)?([0-9]{1,18})(?:\.0+)?", str(row[column]).strip()):
        return int(match[1])
    raise UsageError(f"{where}: {column} is {row[column]!r:.60}. Give a whole number.")
