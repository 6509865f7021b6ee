"""Failures in words."""

from collections.abc import Sequence

from harness import limits
from harness.results.record import Failure

_MOST_NAMED = 4


def reason(failures: Sequence[Failure], seed: int) -> str:
    """Each distinct fault once: a trial that fails in both modes is one."""
    first: dict[str, Failure] = {}
    for failure in failures:
        first.setdefault(failure.trial, failure)
    distinct = list(first.values())
    text = " | ".join(map(_describe, distinct[:_MOST_NAMED]))
    if further := [failure.trial for failure in distinct[_MOST_NAMED:]]:
        text += f" | also fails: {', '.join(further)}"
    repeat = f" (--seed {seed} repeats it)" if any(failure.mode for failure in failures) else ""
    return text[: limits.REASON_CHARACTERS] + repeat


def _describe(failure: Failure) -> str:
    if failure.trial == "load":
        return failure.message
    details = ", ".join(
        filter(None, [failure.mode and f"{failure.mode} mode", failure.shape and f"inputs {failure.shape}"])
    )
    return f"{failure.trial}{f' ({details})' if details else ''}: {failure.message}"
