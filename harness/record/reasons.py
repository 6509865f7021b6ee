"""Words a list of failures as a record's reason."""

from collections.abc import Sequence

from harness import limits
from harness.record.parts import LOAD, Failure

_MOST_NAMED = 4


def reason(failures: Sequence[Failure], seed: int) -> str:
    """One line that names each failed trial once, even if it failed in both modes."""
    first: dict[tuple[str, str], Failure] = {}
    for failure in failures:
        first.setdefault((failure.workload, failure.trial), failure)
    distinct = list(first.values())
    text = " | ".join(map(_describe, distinct[:_MOST_NAMED]))
    if further := dict.fromkeys(failure.trial for failure in distinct[_MOST_NAMED:]):
        text += f" | also fails: {', '.join(further)}"
    repeat = f" (--seed {seed} repeats it)" if any(failure.mode for failure in failures) else ""
    return text[: limits.REASON_CHARACTERS] + repeat


def circumstances(failure: Failure) -> list[str]:
    """Its workload, its mode and its inputs' shape, as far as it has them."""
    parts = {"workload {}": failure.workload, "{} mode": failure.mode, "inputs {}": failure.shape}
    return [form.format(part) for form, part in parts.items() if part]


def _describe(failure: Failure) -> str:
    if failure.trial == LOAD:
        return failure.message
    details = ", ".join(circumstances(failure))
    return f"{failure.trial}{f' ({details})' if details else ''}: {failure.message}"
