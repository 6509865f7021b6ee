"""Words a list of failures as a record's reason."""

from collections.abc import Sequence

from harness import limits
from harness.record.parts import LOAD, Failure

_MOST_NAMED = 4
_TERMS = {
    "declared trial": "A declared trial is an ordinary call, on inputs from the problem's get_inputs.",
    "torch.randn for": "An input from torch.rand is not promised to be positive, so it is drawn with signs too.",
    "outsize elements": "Outsize elements are those far larger than the rest of a tensor, with their own tolerance.",
}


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


def terms_in(text: str) -> list[str]:
    """A sentence for each of the harness's own terms that `text` uses."""
    return [meaning for term, meaning in _TERMS.items() if term in text]
