"""A definition's axes, their values in a workload, and the name that a workload gets from its sizes."""

import ast
import operator
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from harness.sources.suites.fields import Fields

Axes = dict[str, int | str | None]  # a constant, an expression, or None for one that the workload sets
_OPERATORS: dict[type, Any] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.UAdd: operator.pos, ast.USub: operator.neg,
    ast.Pow: lambda base, exponent: float(base) ** exponent,  # which overflows where integers would fill the memory
}  # fmt: skip


def axes_of(given: Fields) -> Axes:
    axes: Axes = {}
    for name, axis in given.members():
        implied = "const" if "value" in axis.data else "expr" if "expression" in axis.data else "var"
        kind = axis.choice("type", ("const", "var", "expr"), implied)
        axes[name] = axis.size("value") if kind == "const" else axis.get("expression", str) if kind == "expr" else None
    return axes


def resolved(axes: Axes, given: Fields) -> dict[str, int]:
    """Every axis in the workload whose `axes` are `given`. Expressions are taken in the definition's order."""
    values = {name: axis for name, axis in axes.items() if isinstance(axis, int)}
    values |= {name: given.size(name) for name in (*given.data, *(n for n, axis in axes.items() if axis is None))}
    for name, expression in axes.items():
        if isinstance(expression, str):
            try:
                value = _value(ast.parse(expression.strip(), mode="eval").body, values)
                if value < 0 or value % 1 != 0:
                    raise ValueError(f"it comes to {value}, which is no size")
            except (SyntaxError, ValueError, TypeError, ArithmeticError, RecursionError) as error:
                why = error.msg if isinstance(error, SyntaxError) else error
                raise Fields({}, f"axes.{name}").fault("expression", f"of the definition fails: {why}") from None
            values[name] = int(value)
    return values


def workload_names(sizes: Sequence[Mapping[str, Any]]) -> list[str]:
    """As in `batch=4,length=128`, by the sizes in which they differ. A repeat gets `#2`."""
    keys = list(dict.fromkeys(key for own in sizes for key in own))
    keys = [key for key in keys if len({repr(own.get(key)) for own in sizes}) > 1] or keys
    seen, names = Counter[str](), []
    for own in sizes:
        name = ",".join(f"{key}={own[key]}" for key in keys if key in own) or "default"
        seen[name] += 1
        names.append(name if seen[name] == 1 else f"{name}#{seen[name]}")
    return names


def _value(node: ast.expr, known: Mapping[str, int]) -> Any:
    match node:
        case ast.Constant(value=int() | float() as number):
            return number
        case ast.Name(id=name) if name in known:
            return known[name]
        case ast.Name(id=name):
            raise ValueError(f"no axis {name} is known by then")
        case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
            return _OPERATORS[type(sign)](_value(left, known), _value(right, known))
        case ast.UnaryOp(sign, operand) if type(sign) in _OPERATORS:
            return _OPERATORS[type(sign)](_value(operand, known))
    raise ValueError("it may hold only axes, numbers and + - * / // % **")
