"""Detects a problem that the harness cannot run: one that needs several ranks."""

import ast

from harness.sources.paired import UNPARSABLE, reference_half

_BETWEEN_RANKS = (
    *("all_gather", "all_reduce", "all_to_all", "barrier", "batch_isend_irecv", "broadcast", "gather"),
    *("init_process_group", "irecv", "isend", "recv", "reduce", "scatter", "send"),
)


def unmet(text: str) -> str:
    """Why this problem cannot be judged here; empty when it can, or when it does not parse."""
    if "distributed" not in text:
        return ""
    try:
        tree = reference_half(text)
    except UNPARSABLE:
        return ""
    imported = _imported(tree)
    for node in ast.walk(tree):
        if isinstance(node, ast.Call):
            first, dot, rest = ast.unparse(node.func).partition(".")
            name = imported.get(first, first) + dot + rest
            if name.startswith("torch.distributed.") and name.rpartition(".")[2].startswith(_BETWEEN_RANKS):
                return (
                    f"The problem needs several ranks: line {node.lineno} calls {name}. The harness runs one process, "
                    "where that exchanges nothing. Run it under torchrun, or stack the ranks along a dimension."
                )
    return ""


def _imported(tree: ast.Module) -> dict[str, str]:
    """The full name behind each imported one."""
    names: dict[str, str] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names |= {alias.asname: alias.name for alias in node.names if alias.asname}
        elif isinstance(node, ast.ImportFrom):
            names |= {alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names}
    return names
