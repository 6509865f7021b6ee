"""Reads a C++ or CUDA source as a list of top-level declarations. It raises `Unsupported` on what it cannot read."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from harness.build.tokens import Token, Unsupported, closing, lex, lex_directive

_ATTRIBUTES = {
    *("__launch_bounds__", "__cluster_dims__", "__maxnreg__", "__align__", "__attribute__", "__declspec"),
    *("alignas", "decltype", "noexcept", "requires", "static_assert"),
}
_CLASS_KEYS = ("struct", "class", "union", "enum")


@dataclass(frozen=True, eq=False)
class Declaration:
    tokens: tuple[Token, ...]  # without preprocessor lines
    function: str | None  # the name, if it declares a function
    parameters: int  # where a function's parameters open; otherwise the same as `body`
    body: int  # where the first braces open; otherwise the number of tokens
    nested: bool  # inside a namespace or a linkage block

    @property
    def specifiers(self) -> tuple[Token, ...]:
        return self.tokens[: self.parameters]

    @property
    def is_template(self) -> bool:
        return self.tokens[0].text == "template"

    @functools.cached_property
    def names(self) -> frozenset[str]:
        """What it declares. Nothing for an operator, a `using namespace` or a `static_assert`."""
        if self.function:
            return frozenset({self.function} - {"operator"})
        texts = [token.text for token in self.tokens]
        if texts[:2] == ["using", "namespace"]:
            return frozenset()
        found = {token.text for token in self.tokens[self.body :] if token.kind == "name" and "enum" in texts[:3]}
        in_value = False
        for index in _outermost(self.tokens, 0):
            in_value = texts[index] == "=" or (in_value and texts[index] != ",")
            after = texts[index + 1] if index + 1 < len(texts) else ""
            if texts[index] == "(" and after == "*" and not in_value:  # a function pointer
                found.add(texts[index + 2])
            elif not in_value and (after in (";", "=", "{", "[", ":", ",") or texts[index - 1] in _CLASS_KEYS):
                found.update([texts[index]] if self.tokens[index].kind == "name" else [])
        return frozenset(found - {*_CLASS_KEYS, *_ATTRIBUTES})


class Source:
    """A file's directives, macros and declarations."""

    def __init__(self, text: str) -> None:
        tokens = lex(text)
        self.text = text
        self.code = [token for token in tokens if token.kind != "directive"]
        self.directives = {token: lex_directive(token) for token in tokens if token.kind == "directive"}
        self.includes: dict[Token, str] = {}
        self.macros: dict[str, list[Token]] = {}  # the tokens of every definition of each
        self.conditions: list[Token] = []
        for directive, parts in self.directives.items():
            verb = parts[0].text if parts else ""
            if verb == "include":
                self.includes[directive] = "".join(part.text for part in parts[1:]).strip('<>"')
            elif verb == "define" and len(parts) > 1:
                self.macros.setdefault(parts[1].text, []).extend(parts[2:])
            elif verb in ("if", "ifdef", "ifndef", "elif"):
                self.conditions += parts[1:]
        self.unnamed_namespaces: list[Token] = []

    @functools.cached_property
    def declarations(self) -> list[Declaration]:
        return list(self.read(self.code, nested=False))

    def condition_depth(self, position: int) -> int:
        """How many `#if` blocks are open at this position in the text."""
        verbs = [parts[0].text for directive, parts in self.directives.items() if parts and directive.start < position]
        return sum(verb in ("if", "ifdef", "ifndef") for verb in verbs) - verbs.count("endif")

    def words(self, tokens: Sequence[Token]) -> set[str]:
        """The names in the tokens and in the macros that they use.

        A name that is called also appears as `name(`, and a qualifier as `name::` and `name::member`.
        """
        found: set[str] = set()
        pending = [tokens]
        while pending:
            new = set(_words(pending.pop())) - found
            found |= new
            pending += [self.macros[word] for word in new if word in self.macros]
        return found

    def texts_behind(self, name: str) -> set[str]:
        """Every token in this macro and in those that it uses. Nothing if `name` is no macro."""
        body = self.macros.get(name, [])
        return {token.text for macro in (name, *self.words(body)) for token in self.macros.get(macro, [])}

    def read(self, tokens: Sequence[Token], *, nested: bool) -> Iterator[Declaration]:
        """The declarations in a file, a namespace or a class body."""
        start = 0
        while start < len(tokens):
            texts = [token.text for token in tokens[start : start + 12]]
            if texts[0] == ";" or (texts[0] in ("public", "private", "protected") and texts[1:2] == [":"]):
                start += 1 if texts[0] == ";" else 2
            elif opening := _scope_opening(texts):
                if texts[:2] == ["namespace", "{"]:
                    self.unnamed_namespaces.append(tokens[start])
                end = closing(tokens, start + opening)
                yield from self.read(tokens[start + opening + 1 : end], nested=True)
                start = end + 1
            else:
                declaration = self._declaration(tokens, start, nested)
                yield declaration
                start += len(declaration.tokens)

    def _declaration(self, tokens: Sequence[Token], start: int, nested: bool) -> Declaration:
        function, parameters, body, has_value = None, None, None, False
        for index in _outermost(tokens, start):
            text, before = tokens[index].text, tokens[index - 1]
            undecided = function is None and body is None and not has_value
            if text == "operator" and undecided:
                function, parameters = text, index
            elif text == "=":
                has_value = True
            elif text == "(" and undecided and index > start and tokens[index + 1].text != "*":
                name = before if before.text != ">" else tokens[template_opening(tokens, index - 1) - 1]
                if name.kind == "name" and name.text not in _ATTRIBUTES and name.text not in self.macros:
                    function, parameters = name.text, index
            elif text == "{" and body is None:
                body = index
            end = closing(tokens, index) if text == "{" else index
            goes_on = end + 1 < len(tokens) and tokens[end + 1].text in (",", "{")  # a constructor's initialisers
            if text == ";" or (text == "{" and function and not goes_on):
                body = end + 1 if body is None else body
                return Declaration(
                    tuple(tokens[start : end + 1]), function, (parameters or body) - start, body - start, nested
                )
        raise Unsupported("a declaration does not end")


def template_opening(tokens: Sequence[Token], end: int) -> int:
    """The index of the `<` that the `>` at `end` closes."""
    angles = brackets = 0
    for index in range(end, 0, -1):
        text = tokens[index].text
        brackets += (text in (")", "]")) - (text in ("(", "["))
        angles += 0 if brackets else (text == ">") - (text == "<")
        if angles == 0:
            return index
    raise Unsupported("unbalanced template arguments")


def _scope_opening(texts: list[str]) -> int | None:
    """Where the brace is, if these tokens open a namespace or an `extern "C"` block."""
    if "{" not in texts:
        return None
    head = texts[: texts.index("{")]
    is_namespace = "namespace" in head[:2] and head[0] != "using" and not {"=", ";"} & set(head)
    return len(head) if is_namespace or (len(head) == 2 and head[0] == "extern" and head[1][0] == '"') else None


def _outermost(tokens: Sequence[Token], start: int) -> Iterator[int]:
    """The indices from `start` outside all brackets, the angle brackets of a declaration's head included."""
    index, angles, in_head = start, 0, True
    while index < len(tokens):
        text = tokens[index].text
        if in_head and text in ("<", ">"):
            angles += 1 if text == "<" else -1
        elif angles == 0:
            in_head = in_head and text not in ("=", "operator")
            yield index
        elif text == ";":
            raise Unsupported("unbalanced template arguments")
        index = closing(tokens, index) + 1 if text in ("(", "[", "{") else index + 1


def _words(tokens: Sequence[Token]) -> Iterable[str]:
    texts = ["", *(token.text for token in tokens), "", ""]
    for index, token in enumerate(tokens, 1):
        if token.kind == "name":
            yield token.text
            before, after = texts[index - 1], texts[index + 1]
            if after == "::":
                yield from (f"{token.text}::", f"{token.text}::{texts[index + 2]}")
            elif after == "(" and before not in (".", "->") and (before != "::" or texts[index - 2] != "std"):
                yield f"{token.text}("
            if before == "namespace":
                yield f"{token.text}::" if after == "::" else f"namespace {token.text}"
