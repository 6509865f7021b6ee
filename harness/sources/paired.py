"""Splits a paired file, which holds a problem and a solution, and finds the reference's statements."""

import ast
import builtins
import dis
import re
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType

from harness.job import digest

PROBLEM_NAMES = ("Model", "get_inputs", "get_init_inputs")
_OPTIONAL_NAMES = ("WORKLOADS", "WORKLOAD_CALLS", "AUTOCAST", "canonical")
_BINDS_MODEL_NEW = re.compile(r"^[ \t]*(class\s+ModelNew\b|def\s+ModelNew\b|ModelNew\s*[=:])", re.MULTILINE)
_STARTS_A_DEFINITION = re.compile(r"(class |def |@|import |from |\w+ *= )")
UNPARSABLE = (SyntaxError, ValueError, RecursionError, MemoryError)


@dataclass(frozen=True)
class _Statement:
    node: ast.stmt
    binds: frozenset[str]
    reads: frozenset[str]
    changes: frozenset[str]  # as in `table[0] = 1` or `table.update(...)`


def is_paired(text: str) -> bool:
    if "ModelNew" not in text:
        return False
    try:
        return any("ModelNew" in statement.binds for statement in _statements(parse(text)))
    except UNPARSABLE:
        return bool(_BINDS_MODEL_NEW.search(text))


def reference_half(text: str) -> ast.Module:
    """The problem without its solution, with line numbers kept. Raises one of UNPARSABLE."""
    if not is_paired(text):
        return parse(text)
    return _statements_needed_for(_statements(_parse_around_errors(text)), (*PROBLEM_NAMES, *_OPTIONAL_NAMES))


@lru_cache(maxsize=1024)
def problem_hash(text: str) -> str:
    """Of the reference's text. Editing a paired file's solution does not change it."""
    try:
        body = reference_half(text).body
    except UNPARSABLE:
        return digest(text)
    lines = text.split("\n")
    return digest("\n".join(line for node in body for line in lines[_first_line(node) - 1 : node.end_lineno]))


def borrowed(solution: str, problem: str) -> tuple[ast.Module, frozenset[str]]:
    """The names that a solution uses, never binds and finds in its problem, and the statements that make them.

    KernelBench runs both files in one namespace, so solutions written for it rely on the problem's imports and sizes.
    """
    own, theirs = _statements(parse(solution)), _statements(reference_half(problem))
    missing = _union(s.reads for s in own) - _union(s.binds for s in own) - vars(builtins).keys()
    names = missing & _union(s.binds for s in theirs)
    return _statements_needed_for(theirs if names else [], names), names


def defining(problem: str, name: str) -> ast.Module:
    """The statements of a problem that it takes to define one name."""
    return _statements_needed_for(_statements(reference_half(problem)), [name])


def for_inputs_alone(problem: str) -> ast.Module:
    """The statements that `get_inputs` needs, and whose values the model does not. It may ask for their shapes."""
    statements = _statements(reference_half(problem))
    blind = _statements(_WithoutShapes().visit(reference_half(problem)))
    of_the_model = _statements_needed_for(blind, {*PROBLEM_NAMES, *_OPTIONAL_NAMES} - {"get_inputs"}).body
    shared = {at for at, statement in enumerate(blind) if statement.node in of_the_model}
    needed = _statements_needed_for(statements, ["get_inputs"]).body
    others = [statement for at, statement in enumerate(statements) if at not in shared or _is_directive(statement.node)]
    made = _union(s.binds for s in others if s.node in needed and not _is_import(s.node))
    # A call such as `nn.init.normal_(x)` may change whatever it reads.
    return ast.Module([s.node for s in others if s.node in needed or (s.changes and s.reads & made)], [])


class _WithoutShapes(ast.NodeTransformer):
    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        is_shape = node.attr in ("shape", "size", "ndim", "dim", "numel", "dtype") and isinstance(node.value, ast.Name)
        return ast.copy_location(ast.Name("len", node.ctx), node) if is_shape else self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        return node.func if getattr(node.func, "id", "") == "len" else self.generic_visit(node)


def parses(text: str) -> bool:
    try:
        parse(text)
    except UNPARSABLE:
        return False
    return True


def parse(text: str) -> ast.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.parse(text)


def _parse_around_errors(text: str) -> ast.Module:
    """Blank the top-level blocks that do not parse, so that a half-typed solution leaves its problem whole."""
    lines = text.split("\n")
    first_error = None
    for _ in range(200):
        try:
            tree = parse("\n".join(lines))
        except SyntaxError as error:
            first_error = first_error or error
            at = min(error.lineno or len(lines), len(lines)) - 1
            starts = [number for number, line in enumerate(lines) if _STARTS_A_DEFINITION.match(line)]
            start = max((number for number in starts if number <= at), default=0)
            stop = min((number for number in starts if number > at), default=len(lines))
            lines[start:stop] = [""] * (stop - start)
            continue
        if first_error and not _union(s.binds for s in _statements(tree)).issuperset(PROBLEM_NAMES):
            break
        return tree
    assert first_error is not None
    raise first_error


def _statements_needed_for(statements: list[_Statement], roots: Iterable[str]) -> ast.Module:
    imported = _union(s.binds for s in statements if _is_import(s.node))
    needed, kept = set(roots), set[int]()
    while True:
        found = {i for i, s in enumerate(statements) if s.binds & needed or (s.changes - imported) & needed}
        if found <= kept:
            break
        kept |= found
        needed |= _union(statements[i].reads for i in kept)
    # A setting such as `torch.set_default_dtype(...)` is the problem's if it stands before the solution begins.
    solution_begins = min(
        (i for i, s in enumerate(statements) if i not in kept and s.binds - imported), default=len(statements)
    )
    kept |= {
        i
        for i, s in enumerate(statements)
        if _is_directive(s.node) or (i < min(solution_begins, max(kept, default=0)) and s.changes and s.reads <= needed)
    }
    return ast.Module([statements[i].node for i in sorted(kept)], [])


def _statements(tree: ast.Module) -> list[_Statement]:
    return [_analyse(node) for node in tree.body if not is_main_block(node)]


def _analyse(node: ast.stmt) -> _Statement:
    """The global names that a statement binds, reads and changes, as Python's compiler sees them."""
    binds, reads = set[str](), set[str]()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            top = compile(ast.Module([node], []), "", "exec", dont_inherit=True)
    except SyntaxError:  # parses but does not compile: whichever half reaches it reports that
        return _Statement(node, frozenset([getattr(node, "name", "")]), frozenset(), frozenset())
    for code in _code_objects(top):
        for step in dis.get_instructions(code):
            if step.opname in ("LOAD_NAME", "LOAD_GLOBAL"):
                reads.add(step.argval)
            elif step.opname == "STORE_GLOBAL" or (step.opname == "STORE_NAME" and code is top):
                binds.add(step.argval)
    binds.discard("__doc__")
    return _Statement(node, frozenset(binds), frozenset(reads - {"__name__"}), frozenset(_changed(node, reads)))


def _code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _code_objects(constant)


def _changed(node: ast.AST, reads: set[str]) -> Iterator[str]:
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.Lambda):
        return
    target: ast.expr | None = None
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        target = node.value.func
    elif isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
        target = node
    while isinstance(target, ast.Attribute | ast.Subscript):
        target = target.value
    if isinstance(target, ast.Name) and target.id in reads and target.id not in vars(builtins):
        yield target.id
    for child in ast.iter_child_nodes(node):
        yield from _changed(child, reads)


def _is_import(node: ast.AST) -> bool:
    return isinstance(node, ast.Import | ast.ImportFrom) or (isinstance(node, ast.Try) and _is_import(node.body[0]))


def _is_directive(node: ast.stmt) -> bool:
    return isinstance(node, ast.ImportFrom) and (node.module == "__future__" or node.names[0].name == "*")


def is_main_block(node: ast.stmt) -> bool:
    return isinstance(node, ast.If) and not node.orelse and ast.unparse(node.test) == "__name__ == '__main__'"


def _first_line(node: ast.stmt) -> int:
    return min([node.lineno, *(decorator.lineno for decorator in getattr(node, "decorator_list", ()))])


def _union(sets: Iterable[frozenset[str]]) -> frozenset[str]:
    return frozenset().union(*sets)
