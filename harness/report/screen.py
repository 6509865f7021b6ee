"""Writing to a terminal or a pipe, so that nothing a user wrote is read as markup or as an escape sequence."""

import io
import os
import sys
from collections.abc import Iterable, Iterator, Sequence

from rich import box
from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from harness.record import Verdict
from harness.report.wording import one_line, printable

GAP = 2  # between a table's columns
_PIPE_COLUMNS = 200
Titled = tuple[str, list[Text]]


class Screen:
    def __init__(self, *, stderr: bool = False) -> None:
        stream = sys.stderr if stderr else sys.stdout
        if isinstance(stream, io.TextIOWrapper) and (stream.errors == "strict" or stream.encoding != "utf-8"):
            stream.reconfigure(errors="backslashreplace")
        is_plain = bool(os.environ.get("NO_COLOR"))  # rich 13 would count an empty one too
        self.console = Console(
            stderr=stderr, markup=False, highlight=False, emoji=False, no_color=is_plain,
            color_system=None if is_plain else "auto",
        )  # fmt: skip
        if not self.console.is_terminal:
            self.console.width = _PIPE_COLUMNS

    def say(self, text: str | Text = "", style: str = "", *, indent: int = 0) -> None:
        """Prints prose. It is wrapped in a terminal, and not in a pipe."""
        content = Text(printable(text), style) if isinstance(text, str) else text
        if self.console.is_terminal:
            self.draw(content, indent=indent)
        else:
            self._lines(content.split("\n", allow_blank=True), indent)

    def verbatim(self, text: str, style: str = "", *, indent: int = 0) -> None:
        """Prints a path, a command or a log. It is never wrapped, so that it can be copied."""
        self._lines((Text(line, style) for line in printable(text).split("\n")), indent)

    def heading(self, text: str) -> None:
        self.say()
        self.say(text, "bold")

    def draw(self, picture: RenderableType, *, indent: int = 0) -> None:
        rendered = self.console.render_lines(Padding.indent(picture, indent), pad=False)
        self._lines((Text.assemble(*((part.text, part.style or "") for part in line)) for line in rendered), 0)

    def _lines(self, lines: Iterable[Text], indent: int) -> None:
        shown = [Text(" " * indent) + line for line in lines]
        for line in shown:
            line.rstrip()
        self.console.print(Text("\n").join(shown), soft_wrap=True)


def table(columns: Sequence[str], rows: Iterable[Sequence[str | Text]], *, left: Sequence[int] = (0,)) -> Table:
    """The `left` columns hold words, and the first of them folds when space is short. The others hold numbers."""
    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, name in enumerate(columns):
        result.add_column(name, justify="left" if index in left else "right", no_wrap=index != left[0], overflow="fold")
    for row in rows:
        result.add_row(*(Text(one_line(cell)) if isinstance(cell, str) else cell for cell in row))
    return result


def blocks(columns: Iterable[Titled], room: int) -> Iterator[list[Titled]]:
    """Splits a table's columns into runs that each fit in `room`."""
    block, left = list[Titled](), room
    for title, cells in columns:
        width = GAP + max([len(title), *(len(line) for cell in cells for line in cell.plain.split("\n"))])
        if block and width > left:
            yield block
            block, left = [], room
        block.append((title, cells))
        left -= width
    yield block


def coloured(verdict: Verdict) -> Text:
    colours = {Verdict.CORRECT: "green", Verdict.FRAGILE: "yellow", Verdict.NEEDS_GPU: "cyan"}
    return Text(verdict.value, colours.get(verdict, "red" if verdict.scored else "magenta"))
