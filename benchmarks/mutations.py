"""The single changes that can be planted in a solution's kernels, and a seeded choice among them."""

import random
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TypeVar

from benchmarks.kernel_code import COMPARISONS, FLOAT, Kernel, Tokens, Value, kernels_in, outermost, split
from harness.build.tokens import Token, closing

KINDS = ("bound", "sign", "constant", "term", "barrier", "precision")
_ABS = {"cuda": "fabsf", "triton": "tl.abs"}
_ROUNDED = {  # in CUDA by the bits, which needs no header
    "cuda": {
        "float16": "__uint_as_float((__float_as_uint({}) + 0x1000u) & 0xffffe000u)",
        "bfloat16": "__uint_as_float((__float_as_uint({}) + 0x8000u) & 0xffff0000u)",
    },
    "triton": {name: f"({{}}).to(tl.{name}).to(tl.float32)" for name in ("float16", "bfloat16")},
}
_OPPOSITE = {"+": "-", "-": "+", "+=": "-=", "-=": "+=", "max": "min", "min": "max"}
_EXTREME = re.compile(r"(?:f|tl\.|std::)?(max|min)(?:f|imum)?")
_NEVER_NEGATIVE = re.compile(r"exp|abs|sqrt|sigmoid|zeros")
_LOADS = ("__ldg", "tl.load")
_HUGE = ("INFINITY", "FLT_MAX", "CUDART_INF_F")
_ENDS_A_TERM = ("+", "-", ",", "?", ":", "&&", "||", "&", "|", "==", "!=", "if", "else", *COMPARISONS)
_Name = TypeVar("_Name")


@dataclass(frozen=True, order=True)
class Change:
    start: int
    end: int
    replacement: str
    kind: str
    description: str

    def applied_to(self, text: str) -> str:
        return text[: self.start] + self.replacement + text[self.end :]

    def line_in(self, text: str) -> int:
        return text.count("\n", 0, self.start) + 1

    def before_and_after(self, text: str) -> tuple[str, str]:
        """The lines that it touches, each time as one."""
        head, tail = text[: self.start].rpartition("\n")[2], text[self.end :].partition("\n")[0]
        before, after = (" ".join(f"{head}{x}{tail}".split()) for x in (text[self.start : self.end], self.replacement))
        return before, after


def changes_in(text: str) -> list[Change]:
    """In the order of the text. No two give the same mutant."""
    found = {change for kernel in kernels_in(text) for change in _Mutator(text, kernel).changes()}
    return list({change.applied_to(text): change for change in sorted(found)}.values())


def choose(texts: Mapping[_Name, str], count: int, seed: int) -> list[tuple[_Name, Change]]:
    """Each next change is of the kind that has the fewest so far, and in the solution that has the fewest."""
    generator = random.Random(seed)
    left: dict[tuple[str, _Name], list[Change]] = {}
    for name, text in texts.items():
        for change in changes_in(text):
            left.setdefault((change.kind, name), []).append(change)
    chosen: list[tuple[_Name, Change]] = []
    kinds, names = Counter[str](), Counter[_Name]()
    while left and len(chosen) < count:
        kind, name = min(left, key=lambda key: (kinds[key[0]], names[key[1]], generator.random()))
        changes = left[kind, name]
        description = generator.choice(sorted({change.description for change in changes}))  # rare ones get their turn
        changes.remove(change := generator.choice([one for one in changes if one.description == description]))
        if not changes:
            del left[kind, name]
        chosen.append((name, change))
        kinds[kind] += 1
        names[name] += 1
    return chosen


class _Mutator:
    """Leaves out changes that usually alter nothing, such as a wider guard or another epsilon, or that never end."""

    def __init__(self, text: str, kernel: Kernel) -> None:
        self._text, self._kernel = text, kernel

    def changes(self) -> Iterator[Change]:
        yield from self._bounds()
        for barrier in self._kernel.barriers:
            yield self._change(barrier, "pass" * (self._kernel.language == "triton"), "barrier", "barrier dropped")
        for value in self._kernel.values:
            yield from self._of_statement(value)
            for index in self._arithmetic(value.tokens):
                yield from self._of_token(value.tokens, index)

    def _change(self, tokens: Tokens, form: str, kind: str, description: str) -> Change:
        """In `form`, {} stands for what was there."""
        return Change(tokens[0].start, tokens[-1].end, form.replace("{}", self._source(tokens)), kind, description)

    def _source(self, tokens: Tokens) -> str:
        return self._text[tokens[0].start : tokens[-1].end]

    def _raised(self, tokens: Tokens, description: str, step: str = "1") -> Change:
        source = self._source(tokens)
        form = f"({{}}) + {step}" if len(split(tokens, "?", "<<", ">>", "&", "|")) > 1 else f"{{}} + {step}"
        is_number = source.isdecimal() and step == "1"
        return self._change(tokens, str(int(source) + 1) if is_number else form, "bound", description)

    def _bounds(self) -> Iterator[Change]:
        for start in self._kernel.loop_starts:
            yield self._raised(start, "loop starts late")
        for bound in self._kernel.bounds:
            left, right = split(bound.tokens, *COMPARISONS)
            operator, description = bound.tokens[len(left)], "loop ends early" if bound.is_loop else "guard off by one"
            if operator.text == "<=" or (operator.text == ">=" and (bound.is_loop or right[0].text == "0")):
                yield self._change([operator], operator.text[0], "bound", description)
            elif operator.text == ">":
                yield self._raised(right, description)
            else:  # `i >= n` outside a loop usually guards a return, so this narrows it too
                yield self._raised(left, description, self._source(bound.stride) if bound.stride else "1")
            if bound.is_loop and operator.text == "<":
                yield self._change([operator], "<=", "bound", "loop ends late")

    def _of_statement(self, value: Value) -> Iterator[Change]:
        tokens, language = value.tokens, self._kernel.language
        texts, operator = [token.text for token in tokens], value.operator.text if value.operator else ""
        if not any(token.kind == "name" and token.text not in _HUGE for token in tokens):
            return
        is_load = not {*_LOADS, "tl.dot", *self._kernel.pointers}.isdisjoint(texts)
        if is_load or value.is_stored:
            for name, form in _ROUNDED[language].items():
                yield self._change(tokens, form, "precision", f"rounded to {name}'s precision")
        is_square = texts == [texts[0], "*", texts[0]]
        if (operator == "+=" or is_load) and not (is_square or any(map(_NEVER_NEGATIVE.search, texts))):
            yield self._change(tokens, f"{_ABS[language]}({{}})", "sign", "absolute value taken")
        if value.operator and operator in ("+=", "-="):
            yield self._change([value.operator], _OPPOSITE[operator], "sign", "plus and minus swapped")
            yield self._change([value.operator], "=", "term", "sum overwritten")
        if operator not in ("", "="):
            yield self._change(tokens, "0" if operator in ("+=", "-=") else "1", "term", "update dropped")

    def _arithmetic(self, tokens: Tokens) -> Iterator[int]:
        """The indices outside subscripts, loads and addresses."""
        texts, index = ["", *(token.text for token in tokens), "", ""], 0
        while index < len(tokens):
            before, text, first, second = texts[index : index + 4]
            is_address = before in _LOADS or (first in self._kernel.pointers and second != "[")
            if text == "[" or (text == "(" and is_address):
                index = closing(tokens, index)
            else:
                yield index
            index += 1

    def _of_token(self, tokens: Tokens, index: int) -> Iterator[Change]:
        token, following = tokens[index], tokens[index + 1].text if index + 1 < len(tokens) else ""
        if token.text in ("+", "-", "*", "/") and index and _ends_an_operand(tokens[index - 1]):
            if following not in ("", ")", ">"):  # or it is the star of a pointer type
                yield from self._of_operator(tokens, index)
        elif token.text == "-" and _is_huge(following):
            zero = "0.0f" if self._kernel.language == "cuda" else "0.0"
            yield self._change(tokens[index : index + 2], zero, "constant", "lowest value made 0")
        elif token.text == "-" and not following.isdecimal():  # an integer is usually an axis
            yield self._change([token], "", "sign", "negation dropped")
        elif (extreme := _EXTREME.fullmatch(token.text)) and following == "(":
            swapped = token.text.replace(extreme[1], _OPPOSITE[extreme[1]])
            yield self._change([token], swapped, "sign", "max and min swapped")
            end = closing(tokens, index + 1)
            first, *others = split(tokens[index + 2 : end], ",")
            if others and FLOAT.fullmatch(others[0][-1].text):
                yield self._change(tokens[index : end + 1], f"({self._source(first)})", "term", "clamp dropped")
        elif (number := FLOAT.fullmatch(token.text)) and not _is_huge(token.text):
            if (size := float(number[1])) == 0:
                yield self._change([token], f"1.0{number[2]}", "constant", "0 made 1")
            elif size >= 1e-3:
                yield self._change([token], f"{float(f'{size * 1.1:.9g}')}{number[2]}", "constant", "a tenth larger")

    def _of_operator(self, tokens: Tokens, index: int) -> Iterator[Change]:
        operator = tokens[index]
        is_sum = operator.text in _OPPOSITE
        if is_sum:
            yield self._change([operator], _OPPOSITE[operator.text], "sign", "plus and minus swapped")
        end = tokens[index + 1].end
        for at in outermost(tokens, index + 1):
            is_operator = _ends_an_operand(tokens[at - 1])
            if is_operator and (tokens[at].text in _ENDS_A_TERM or (not is_sum and tokens[at].text in ("*", "/"))):
                break
            end = tokens[closing(tokens, at) if tokens[at].text in ("(", "[") else at].end
        yield Change(tokens[index - 1].end, end, "", "term", "term dropped" if is_sum else "factor dropped")


def _ends_an_operand(token: Token) -> bool:
    return token.kind != "mark" or token.text in (")", "]")


def _is_huge(text: str) -> bool:
    number = FLOAT.fullmatch(text)
    return float(number[1]) >= 1e6 if number else text in _HUGE
