"""The pieces of each report that depend on one record only. The index caches them, and a run only joins them."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import TypeVar

from harness.record import Record
from harness.report import as_json, markdown, spreadsheet, wording
from harness.report.page import content
from harness.report.screen import Screen
from harness.results import traces
from harness.results.excerpt import Excerpt, Result
from harness.results.index import Derivation, Index, with_index
from harness.results.kernelbench import export
from harness.results.store import Contents, Store, whole
from harness.system.paths import PACKAGE

T = TypeVar("T")

_FEWEST_TO_ANNOUNCE = 1_000

MAKERS: Mapping[str, Callable[[Record, Sequence[Record]], str]] = {
    "csv": spreadsheet.own_cells,
    "markdown": markdown.cells,
    "row": content.row,
    "detail": lambda record, _: content.detail(record),
    "texts": lambda record, _: content.texts(record),
    "eval_entry": lambda record, _: export.entry(record),
    "eval_baseline": lambda record, _: export.baseline(record),
    "traces": lambda record, _: traces.part(record),
    "summary": lambda record, _: json.dumps(as_json.own_fields(record)),
}


def indexed(store: Store, work: Callable[[Index], T]) -> T:
    return with_index(store, Derivation(MAKERS, _code_version(), _announce), work)


def excerpts(store: Store) -> Contents[Excerpt]:
    """`Store.read` with an `Excerpt` for each record, at a small part of its time and memory."""
    return indexed(store, lambda index: index.contents)


def summaries(records: Sequence[Result], store: Store) -> list[str]:
    """`as_json.own_fields` of each record as JSON text, also where it is only an excerpt."""
    files = {record.file for record in records if isinstance(record, Excerpt)}

    def kept(index: Index) -> dict[str, str]:
        found, summary = index.contents.records, index.part("summary")
        return {one.file: summary(one) for one in found if one.file in files}

    known = indexed(store, kept) if files else {}
    return [known.get(getattr(record, "file", "")) or MAKERS["summary"](whole(record), ()) for record in records]


@cache
def _code_version() -> str:
    """Any change to the code that makes the parts gives another index."""
    files = [
        *PACKAGE.glob("*.py"),
        *(file for name in ("record", "report", "results") for file in (PACKAGE / name).rglob("*.py")),
    ]
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(files))).hexdigest()[:16]


def _announce(solutions: int) -> None:
    if solutions >= _FEWEST_TO_ANNOUNCE:
        Screen(stderr=True).say(f"Indexing the records of {wording.count(solutions, 'solution')}, once.", "dim")
