"""Finds the line of the user's Python file that a line of C++ came from.

Sources may be raw, escaped, formatted or concatenated strings, so lines are matched by their text: the longest run of
equal lines wins, and a line that formatting changed goes to the most similar one.
"""

import ast
import difflib
import functools
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

_IGNORED = re.compile(r"""\\[nt]|[\s\\"'{}]""")  # what escaping and formatting change
_OPENING = re.compile(r"""^[rRfFuU]{0,2}["']""")
_MIN_SIMILARITY = 0.5


@dataclass(frozen=True)
class SourceMap:
    source: str
    filename: str

    @property
    def label(self) -> str:
        return Path(self.filename).name

    def lines(self, text: str) -> list[int]:
        """For each line of `text`, its line in the Python file."""
        lines = text.split("\n")
        wanted = [(index, piece) for index, line in enumerate(lines) for piece in _pieces(line)]
        have = [piece for _, piece in self._literals]
        places = defaultdict(list)
        for place, piece in enumerate(have):
            places[piece].append(place)

        def run_length(at: int, place: int) -> int:
            length = 0
            while at + length < len(wanted) and have[place + length : place + length + 1] == [wanted[at + length][1]]:
                length += 1
            return length

        found: dict[int, int] = {}
        at = following = 0
        while at < len(wanted):
            index, piece = wanted[at]
            if generated := re.match(r'm\.def\("(\w+)"', lines[index]):
                piece = piece if piece in places else generated[1]  # torch wrote it, from the `functions` argument
            options = places.get(piece) or self._similar(piece, following)
            length = 1
            if options:
                place = max(options, key=lambda place: (run_length(at, place), place >= following, -place))
                length = max(1, run_length(at, place))
                for step in range(length):
                    found.setdefault(wanted[at + step][0], self._literals[place + step][0])
                following = place + length
            at += length
        result: list[int] = []
        last = min(found.values(), default=1)
        for index in range(len(lines)):
            last = found.get(index, min(last + 1, self.source.count("\n") + 1) if result else last)
            result.append(last)
        return result

    def _similar(self, piece: str, following: int) -> list[int]:
        have = [text for _, text in self._literals]
        if following < len(have) and difflib.SequenceMatcher(None, piece, have[following]).ratio() > 0.7:
            return [following]
        best = difflib.get_close_matches(piece, have, n=1, cutoff=_MIN_SIMILARITY)
        return [place for place, text in enumerate(have) if text in best]

    @functools.cached_property
    def _literals(self) -> list[tuple[int, str]]:
        """The lines of the file's string literals, in order, each with its line number."""
        try:
            pending: list[ast.AST] = [ast.parse(self.source)]
        except (SyntaxError, ValueError):
            return []
        rows = self.source.encode("utf-8", "replace").splitlines()
        strings = []
        while pending:
            node = pending.pop()
            if isinstance(node, ast.JoinedStr) or (isinstance(node, ast.Constant) and isinstance(node.value, str)):
                strings.append(node)
            else:
                pending.extend(ast.iter_child_nodes(node))
        literals = []
        for node in sorted(strings, key=lambda node: (node.lineno, node.col_offset)):
            for number in range(node.lineno, (node.end_lineno or node.lineno) + 1):
                start = node.col_offset if number == node.lineno else 0
                row = rows[number - 1][start : node.end_col_offset if number == node.end_lineno else None]
                literals += [
                    (number, piece) for piece in _pieces(_OPENING.sub("", row.decode(errors="replace").strip()))
                ]
        return literals


def _pieces(line: str) -> list[str]:
    """A line split at each literal `\\n`, without the characters that escaping and formatting change."""
    return [piece for part in line.split("\\n") if (piece := _IGNORED.sub("", part))]
