"""Expands the macros that write whole kernels or launchers, so that a source can be read as declarations."""

import json
import re
from collections.abc import Iterator, Sequence

from harness.build.syntax import Source
from harness.build.tokens import Edit, Token, Unsupported, apply, closing

_CUDA_WORDS = {"__global__", "__device__", "__constant__", "__managed__", "<<<"}
_MOST_LEVELS = 8  # of macros that use each other


def with_declarations_expanded(source: Source) -> Source:
    """Each use outside a function or class is replaced on its own line, as the preprocessor would replace it.

    A use that needs more than plain substitution stays as it is.
    """
    for _ in range(_MOST_LEVELS):
        if not (edits := [edit for at in _outer_uses(source) if (edit := _expansion(source, at))]):
            break
        source = Source(apply(source.text, edits))
    return source


def _outer_uses(source: Source) -> Iterator[int]:
    """Where in `source.code` such a macro is named, outside all brackets but a namespace's or a linkage block's."""
    code, at = source.code, 0
    writers = {name for name in source.macros if _writes_cuda_declarations(source, name)}
    while writers and at < len(code):
        before = " ".join(token.text for token in code[max(0, at - 8) : at])
        opens_a_scope = code[at].text == "{" and re.search(r'(?:\bnamespace(?: \w+| ::)*|extern "C")$', before)
        if code[at].text in writers:
            yield at
        at = closing(code, at) + 1 if code[at].text in ("(", "[", "{") and not opens_a_scope else at + 1


def _writes_cuda_declarations(source: Source, name: str) -> bool:
    texts = source.texts_behind(name)
    return bool(texts & _CUDA_WORDS and texts & {"{", ";"})


def _expansion(source: Source, at: int) -> Edit | None:
    code, use = source.code, source.code[at]
    mentions = [(one, parts) for one, parts in source.directives.items() if _texts(parts[1:2]) == [use.text]]
    defined = [
        (one, parts) for one, parts in mentions if one.start < use.start and parts[0].text in ("define", "undef")
    ]
    if not defined or any(source.condition_depth(one.start) for one, _ in defined) or defined[-1][1][0].text == "undef":
        return None
    _, name, *body = defined[-1][1]
    arguments: dict[str, Sequence[Token]] = {}
    last = use
    if body and body[0].text == "(" and body[0].start == name.end:
        if _texts(code[at + 1 : at + 2]) != ["("]:
            return None
        end, body_start = closing(code, at + 1), closing(body, 0)
        parameters, given = _at_commas(body[1:body_start]), _at_commas(code[at + 2 : end])
        is_plain = len(parameters) == len(given) and all(len(parameter) == 1 for parameter in parameters)
        if not (is_plain or parameters == given == [[]]):
            return None
        arguments = {parameter[0].text: value for parameter, value in zip(parameters, given, strict=True) if parameter}
        body, last = body[body_start + 1 :], code[end]
    behind = set().union(*(source.texts_behind(token.text) for token in body))
    names = [token.text for value in arguments.values() for token in value if token.kind == "name"]
    # The preprocessor expands an argument before it hands it on. A macro that pastes it, or splits it, would notice.
    if (names and "#" in behind) or any("," in source.texts_behind(name) for name in names):
        return None
    if use.text in behind | {*_texts(body)}:
        return None
    if any(use.start < directive.start < last.end for directive in source.directives):
        raise Unsupported("a directive is among a macro's arguments")
    return Edit(use.start, last.end, f" {_substituted(body, arguments)} ")


def _substituted(body: Sequence[Token], arguments: dict[str, Sequence[Token]]) -> str:
    text, texts = "", ["", "", *_texts(body)]
    for at, token in enumerate(body):
        is_pasted = texts[at : at + 2] == ["#", "#"]
        if token.text == "#":
            continue
        piece = _spelt(arguments[token.text]) if token.text in arguments else token.text
        if texts[at + 1] == "#" and not is_pasted:
            piece = json.dumps(piece, ensure_ascii=False)
        # The lexer gives `+=` as two marks, so tokens that touched must still touch. An argument never joins them.
        touches = at > 0 and body[at - 1].end == token.start and not {token.text, texts[at + 1]} & {*arguments, "#"}
        text += piece if is_pasted or touches else f" {piece}"
    return text


def _spelt(tokens: Sequence[Token]) -> str:
    """With one space where the source has any gap."""
    return "".join(" " * (at > 0 and tokens[at - 1].end < token.start) + token.text for at, token in enumerate(tokens))


def _at_commas(tokens: Sequence[Token]) -> list[list[Token]]:
    """Only parentheses hide a comma from the preprocessor."""
    pieces: list[list[Token]] = [[]]
    depth = 0
    for token in tokens:
        depth += (token.text == "(") - (token.text == ")")
        if token.text == "," and depth == 0:
            pieces.append([])
        else:
            pieces[-1].append(token)
    return pieces


def _texts(tokens: Sequence[Token]) -> list[str]:
    return [token.text for token in tokens]
