"""What a record says about checks that were weaker than usual, or other than usual."""

from collections.abc import Iterator, Sequence


class Notes:
    """Each once, in the order in which they first came."""

    def __init__(self) -> None:
        self._texts: dict[str, None] = {}

    def add(self, text: str) -> None:
        self._texts[text] = None

    def __iter__(self) -> Iterator[str]:
        return iter(self._texts)


def some(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
