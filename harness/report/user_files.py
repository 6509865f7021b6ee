"""Keeps a run from replacing a user's own file that has the name of a report."""

import re

from harness.errors import UsageError
from harness.results.store import Store

_SIGNS = {  # what each report has near its start, as the harness writes it
    "results.csv": rb"\Aproblem,solution,verdict,.*,problem_hash,solution_hash,",
    "leaderboard.md": rb"(?s)\A# Leaderboard\n\n(No results yet\.\n\Z|.*\. Version \w*\.\n)",
    "leaderboard.html": rb"Content-Security-Policy.*script-src 'sha256-",
    "eval_baseline.json": rb'\A\{"level\d+": \{\n',
}


def require_no_user_files(store: Store) -> None:
    """Raises UsageError. Beside records, the reports are derived from them and may be replaced, even once edited.

    Without records, a report must be one that the harness left in this very folder: a copy cannot be derived again.
    """
    if any(store.folder.glob("records/*/*/*.json")):
        return
    for name, sign in _SIGNS.items():
        if (path := store.folder / name).is_file():
            with path.open("rb") as file:
                is_ours = store.was_published() and re.search(sign, file.read(1 << 14))
            if not is_ours:
                raise UsageError(
                    f"{path} is not from a run in this folder, and this run would replace it. "
                    "Give --results another folder, or move the file."
                )
