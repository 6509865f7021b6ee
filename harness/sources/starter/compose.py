"""Joins a copy of a problem's `Model` to a small kernel."""

import ast
import re
from collections.abc import Iterator
from pathlib import Path

from harness.errors import UsageError
from harness.job import Source
from harness.sources.paired import UNPARSABLE, borrowed

BACKENDS = ("cuda", "triton")

_DOCSTRING = '''\
"""ModelNew starts as a copy of the reference, and its result passes through one kernel that changes nothing.

Move the work into that kernel a step at a time, starting with the last operation, and judge each step.
"""'''
_SUBCLASS = """\
class ModelNew(Model):
    def forward(self, *args, **kwargs):
        return {function}(super().forward(*args, **kwargs))"""
_DEFINITIONS = (ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)
_TEMPLATE_NAMES = re.compile(r"\b(my_kernels?|_launch|_extension|_CPP_SOURCE|_CUDA_SOURCE|tl)\b")


def starter(problem: Source, backend: str) -> str:
    """The text of a solution that gives the reference's results, bit for bit."""
    statements = _model_statements(problem)
    taken = set(re.findall(r"\w+", "\n".join(text for _, text in statements)))

    def unused(name: str) -> str:
        return unused(f"{name}_") if name in taken else name

    template = Path(__file__).with_name(f"{backend}.py.txt").read_text("utf-8")
    own_imports, _, kernel = _TEMPLATE_NAMES.sub(lambda name: unused(name[0]), template).partition("\n\n")
    leading = next(i for i, (node, _) in enumerate(statements) if not isinstance(node, ast.Import | ast.ImportFrom))
    imports = dict.fromkeys([*(text for _, text in statements[:leading]), *own_imports.split("\n")])
    copy = ""
    for node, text in statements[leading:]:
        copy = f"{copy.rstrip()}\n\n\n{text}\n\n\n" if isinstance(node, _DEFINITIONS) else f"{copy}{text}\n"
    function = unused("my_kernels")
    model = _as_model_new(copy, function) or f"{copy.rstrip()}\n\n\n{_SUBCLASS.format(function=function)}"
    return "\n\n".join((_DOCSTRING, "\n".join(imports), f"{kernel.rstrip()}\n", model.strip())) + "\n"


def _model_statements(problem: Source) -> list[tuple[ast.stmt, str]]:
    """The class, and all that it needs from its file."""
    if problem.fault:
        raise UsageError(problem.fault)
    try:
        reached, names = borrowed("Model", problem.text)
    except UNPARSABLE as error:
        raise UsageError(f"{problem.filename} does not parse: {error}. Fix the problem first.") from error
    if not names:
        raise UsageError(f"{problem.filename} defines no Model. See the docs on writing a problem.")
    lines = problem.text.split("\n")
    found: list[tuple[ast.stmt, str]] = []
    for node in reached.body:
        if decorators := getattr(node, "decorator_list", None):
            found.append((node, "\n".join(lines[decorators[0].lineno - 1 : node.end_lineno])))
        else:
            found.append((node, ast.get_source_segment(problem.text, node) or ast.unparse(node)))
    if all(isinstance(node, ast.Import | ast.ImportFrom) for node, _ in found):
        found.append((ast.Pass(), ""))  # Model itself is imported
    return found


def _as_model_new(copy: str, function: str) -> str | None:
    """`Model` renamed, with what its forward returns passed to `function`. None where only a subclass is safe."""
    tree = ast.parse(copy)
    classes = [node for node in tree.body if isinstance(node, ast.ClassDef) and node.name == "Model"]
    if len(classes) != 1 or classes[0].decorator_list:
        return None
    forwards = [node for node in classes[0].body if isinstance(node, ast.FunctionDef) and node.name == "forward"]
    if len(forwards) != 1 or forwards[0].decorator_list:
        return None
    lines = copy.encode().split(b"\n")  # ast counts columns in bytes
    edits = [(classes[0].lineno, lines[classes[0].lineno - 1].index(b"Model") + len("Model"), "New")]
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and node.id == "Model":
            edits.append((node.lineno, node.col_offset + len("Model"), "New"))
    for value in _returned(forwards[0]):
        depth = 2 if isinstance(value, ast.Tuple) else 1
        gap = " " * lines[value.lineno - 1][: value.col_offset].endswith(b"return")
        edits.append((value.lineno, value.col_offset, f"{gap}{function}{'(' * depth}"))
        edits.append((value.end_lineno or 0, value.end_col_offset or 0, ")" * depth))
    for line, column, text in sorted(edits, reverse=True):
        lines[line - 1] = lines[line - 1][:column] + text.encode() + lines[line - 1][column:]
    return b"\n".join(lines).decode()


def _returned(node: ast.AST) -> Iterator[ast.expr]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Return) and child.value:
            yield child.value
        elif not isinstance(child, _DEFINITIONS):
            yield from _returned(child)
