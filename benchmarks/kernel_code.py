"""Finds the CUDA and Triton kernels in a solution's text, and the parts of them that `mutations` changes."""

import ast
import io
import re
import tokenize
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate

from harness.build.tokens import Token, Unsupported, closing, lex

Tokens = list[Token]
FLOAT = re.compile(r"((?:\d+\.\d*|\.\d+)(?:[eE][+-]?\d+)?|\d+[eE][+-]?\d+)([fF]?)")
COMPARISONS = ("<", "<=", ">", ">=")
_ASSIGNMENTS = ("=", "+=", "-=", "*=", "/=")
_OPERATORS = {*_ASSIGNMENTS, *COMPARISONS, "==", "!=", "&&", "||", "++", "--", "<<", ">>", "<<=", ">>="}
_FLOAT_TYPES, _VECTOR_TYPES = ("float", "double", "scalar_t", "acc_t", "accscalar_t", "T"), ("float2", "float4")
_LITERAL = re.compile(r"""#[^\n]*|(\w*)(\"""|'''|"|')((?:\\.|.)*?)\2""", re.DOTALL)
_ESCAPES = {"\\n": " \n", "\\\n": "  ", "\\\\": " \\", '\\"': ' "', "\\'": " '", "\\t": "  "}
_TRITON_DATA = ("load", "zeros", "full", "dot")


@dataclass(frozen=True)
class Value:
    """A floating-point expression that a statement assigns, stores or returns."""

    operator: Token | None  # the assignment's
    tokens: Tokens
    is_stored: bool = False


@dataclass(frozen=True)
class Bound:
    """One comparison of integers."""

    tokens: Tokens
    is_loop: bool = False
    stride: Tokens = field(default_factory=list)  # of a loop from 0, which a bound that moves by 1 would rarely alter


@dataclass
class Kernel:
    """A kernel or a device function. Every token is at its position in the Python file."""

    language: str  # "cuda" or "triton"
    values: list[Value] = field(default_factory=list)
    bounds: list[Bound] = field(default_factory=list)
    loop_starts: list[Tokens] = field(default_factory=list)
    barriers: list[Tokens] = field(default_factory=list)
    pointers: set[str] = field(default_factory=set)


def kernels_in(text: str) -> list[Kernel]:
    """Leaves out a string that is never used, and a function that is never named again."""
    try:
        tree = ast.parse(text)
    except SyntaxError:
        return []
    file = _PythonFile(text)
    found = [one for string in _used_strings(tree) for one in _cuda_kernels(file.cuda_tokens(string))]
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and any(
            re.search(r"\bjit\b", ast.unparse(d)) for d in node.decorator_list
        ):
            found.append((node.name, _triton_kernel(node, file)))
    return [kernel for name, kernel in found if len(re.findall(rf"\b{re.escape(name)}\b", text)) > 1]


def outermost(tokens: Tokens, start: int = 0) -> Iterator[int]:
    """The indices from `start` that are in no further brackets, up to the bracket that encloses `start`."""
    while start < len(tokens) and tokens[start].text not in (")", "]", "}"):
        yield start
        start = closing(tokens, start) + 1 if tokens[start].text in ("(", "[", "{") else start + 1


def split(tokens: Tokens, *separators: str) -> list[Tokens]:
    cuts = [index for index in outermost(tokens) if tokens[index].text in separators]
    return [tokens[start + 1 : end] for start, end in zip([-1, *cuts], [*cuts, len(tokens)], strict=True)]


class _PythonFile:
    def __init__(self, text: str) -> None:
        self._text, self._lines = text, text.split("\n")
        self._starts = [0, *accumulate(len(line) + 1 for line in self._lines)]
        kinds = {tokenize.NAME: "name", tokenize.NUMBER: "literal", tokenize.STRING: "literal", tokenize.OP: "mark"}
        self._tokens = [
            Token(
                kinds[one.type], one.string, at := self._starts[one.start[0] - 1] + one.start[1], at + len(one.string)
            )
            for one in tokenize.generate_tokens(io.StringIO(text).readline)
            if one.type in kinds
        ]

    def tokens(self, node: ast.expr | ast.stmt) -> Tokens:
        start, end = self._span(node)
        return _joined([token for token in self._tokens if start <= token.start < end])

    def cuda_tokens(self, string: ast.expr) -> Tokens:
        """Lexes a copy of the literal in which quotes and escapes are undone without moving any character."""
        start, end = self._span(string)
        if not re.search("__global__|__device__", self._text[start:end]):
            return []
        content = ""
        for found in filter(lambda found: found[2], _LITERAL.finditer(self._text, start, end)):
            prefix, piece = found[1].lower(), found[3]
            if "r" not in prefix:
                piece = re.sub(r"\\.", lambda escape: _ESCAPES.get(escape[0], escape[0]), piece, flags=re.DOTALL)
            if "f" in prefix:  # a field becomes a name
                piece = re.sub(r"([{}])\1|\{[^{}]*\}", lambda f: f" {f[1]}" if f[1] else "_" * len(f[0]), piece)
            content = content.ljust(found.start(3)) + piece
        return _joined([token for token in lex(content) if token.kind != "directive"])

    def _span(self, node: ast.expr | ast.stmt) -> tuple[int, int]:
        ends = (node.lineno, node.col_offset), (node.end_lineno or 0, node.end_col_offset)  # columns count bytes
        start, end = (self._starts[n - 1] + len(self._lines[n - 1].encode()[:column].decode()) for n, column in ends)
        return start, end


def _joined(tokens: Tokens) -> Tokens:
    """With one token for each operator, and for each name such as `threadIdx.x` or `std::max`."""
    joined: Tokens = []
    for token in tokens:
        if joined and (last := joined[-1]).end == token.start:
            goes_on = token.text in (".", "::") or (token.kind == "name" and last.text[-1] in ".:")
            if last.text + token.text in _OPERATORS or (last.kind == "name" and goes_on):
                joined[-1] = last._replace(text=last.text + token.text, end=token.end)
                continue
        joined.append(token)
    return joined


def _used_strings(tree: ast.Module) -> Iterator[ast.expr]:
    read = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
    read |= {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    for parent in ast.walk(tree):
        is_unread = isinstance(parent, ast.Assign) and all(
            isinstance(target, ast.Name) and target.id not in read for target in parent.targets
        )
        if not (is_unread or isinstance(parent, ast.Expr | ast.JoinedStr | ast.FormattedValue)):
            for node in ast.iter_child_nodes(parent):
                if isinstance(node, ast.JoinedStr) or (isinstance(node, ast.Constant) and isinstance(node.value, str)):
                    yield node


def _cuda_kernels(tokens: Tokens) -> Iterator[tuple[str, Kernel]]:
    for start in (index for index, token in enumerate(tokens) if token.text in ("__global__", "__device__")):
        try:
            parameters = 0
            for index in outermost(tokens, start):
                if tokens[index].text == "(":
                    parameters = index
                elif tokens[index].text in ("{", ";", "="):
                    if tokens[index].text == "{" and parameters:
                        function = tokens[start : closing(tokens, index) + 1]
                        yield tokens[parameters - 1].text, _cuda_kernel(function, parameters - start, index - start)
                    break
        except Unsupported:  # the rest of the function is in another string
            continue


def _cuda_kernel(tokens: Tokens, parameters: int, body: int) -> Kernel:
    kernel, texts = Kernel("cuda"), [token.text for token in tokens]
    floats, vectors = set[str](), set[str]()
    for index in (index for index, text in enumerate(texts) if text in (*_FLOAT_TYPES, *_VECTOR_TYPES)):
        name = index + 1
        while texts[name] in ("*", "&", "const", "__restrict__", "__restrict"):
            name += 1
        if tokens[name].kind == "name":
            (floats if texts[index] in _FLOAT_TYPES else vectors).add(texts[name])
            if "*" in texts[index:name] or texts[name + 1] == "[":
                kernel.pointers.add(texts[name])
    floats |= {f"{vector}.{member}" for vector in vectors for member in "xyzw"}

    def comparisons(condition: Tokens) -> Iterator[Tokens]:
        for clause in filter(None, split(condition, "&&", "||")):
            if clause[0].text == "(" and closing(clause, 0) == len(clause) - 1:
                yield from comparisons(clause[1:-1])
            elif len(split(clause, *COMPARISONS)) == 2 and not any(
                token.text in floats or FLOAT.fullmatch(token.text) for token in clause
            ):
                yield clause

    index = body
    while (index := index + 1) < len(tokens):
        if texts[index] in ("if", "while", "for") and texts[index + 1] == "(":
            end = closing(tokens, index + 1)
            parts = split(tokens[index + 2 : end], ";")
            stride: Tokens = []
            if len(parts) == 3 and len(assigned := split(parts[0], "=", ",")) == 2:
                kernel.loop_starts.append(start := assigned[1])
                if [token.text for token in start] == ["0"] and len(step := split(parts[2], "+=", ",")) == 2:
                    stride = step[1] if parts[2][1].text == "+=" else []
            tests = comparisons(parts[1] if len(parts) == 3 else parts[0])
            kernel.bounds += [Bound(test, texts[index] != "if", stride) for test in tests]
            index = end
        elif texts[index : index + 3] == ["__syncthreads", "(", ")"]:
            kernel.barriers.append(tokens[index : index + 3])
        elif texts[index] in (*_ASSIGNMENTS, "return") and texts[index + 1] not in ("{", ";"):
            end = next((at for at in outermost(tokens, index) if texts[at] in (";", ",")), 0)
            target = index - 1
            while texts[target] == "]":
                target = (
                    next(at for at in range(target, 0, -1) if texts[at] == "[" and closing(tokens, at) == target) - 1
                )
            if texts[index] == "return":
                if end and set(texts[:parameters]) & set(_FLOAT_TYPES) and "*" not in texts[:parameters]:
                    kernel.values.append(Value(None, tokens[index + 1 : end]))
            elif end and texts[target] in floats and (texts[target] in kernel.pointers) == (target < index - 1):
                kernel.values.append(Value(tokens[index], tokens[index + 1 : end], is_stored=target < index - 1))
    return kernel


def _triton_kernel(function: ast.FunctionDef, file: _PythonFile) -> Kernel:
    """A name counts as floating-point once it is computed from a load, an accumulator or a float."""
    kernel, floats = Kernel("triton"), set[str]()

    def is_float(expression: ast.expr) -> bool:
        return any(
            (isinstance(node, ast.Name) and node.id in floats)
            or (isinstance(node, ast.Attribute) and node.attr in _TRITON_DATA)
            or (isinstance(node, ast.Constant) and isinstance(node.value, float))
            for node in ast.walk(expression)
        )

    nodes = [node for statement in function.body for node in ast.walk(statement)]
    for node in sorted(nodes, key=lambda node: getattr(node, "lineno", 0)):
        if isinstance(node, ast.Assign | ast.AugAssign) and is_float(node.value):
            target, *assigned = split(tokens := file.tokens(node), *_ASSIGNMENTS)
            floats.update(token.text for token in target if token.kind == "name")
            if len(target) == len(assigned) == 1:
                kernel.values.append(Value(tokens[1], assigned[0]))
        elif isinstance(node, ast.Return) and node.value and not isinstance(node.value, ast.Tuple):
            kernel.values += [Value(None, file.tokens(node.value))] * is_float(node.value)
        elif isinstance(node, ast.Compare) and not is_float(node):
            kernel.bounds += [Bound(tokens)] if len(split(tokens := file.tokens(node), *COMPARISONS)) == 2 else []
        elif isinstance(node, ast.Call):
            name = ast.unparse(node.func).rpartition(".")[2]
            if name == "store" and len(node.args) > 1 and is_float(node.args[1]):
                kernel.values.append(Value(None, file.tokens(node.args[1]), is_stored=True))
            elif name in ("range", "static_range") and len(node.args) > 1:
                kernel.loop_starts.append(file.tokens(node.args[0]))
            elif name == "debug_barrier":
                kernel.barriers.append(file.tokens(node))
    return kernel
