"""A definition of SOL-ExecBench or FlashInfer Trace, and its workloads, as checked values."""

import ast
from dataclasses import dataclass, fields
from typing import Any

from harness.sources.paired import UNPARSABLE, parse
from harness.sources.suites.axes import Axes, axes_of, resolved
from harness.sources.suites.fields import Fields

RANDOM, SCALAR, SAFETENSORS, CUSTOM = "random", "scalar", "safetensors", "custom"
DTYPES = (
    *("float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float4_e2m1", "float4_e2m1fn_x2"),
    *("int64", "int32", "int16", "int8", "uint8", "bool"),
)


@dataclass(frozen=True)
class Operand:
    """An input or an output."""

    shape: tuple[str, ...] | None  # axes or digits; None for a Python scalar
    dtype: str  # by torch's name
    description: str

    def shape_in(self, axes: dict[str, int]) -> tuple[int, ...]:
        return tuple(axes[size] if size in axes else int(size) for size in self.shape or ())


@dataclass(frozen=True)
class Definition:
    name: str
    op_type: str
    axes: Axes
    inputs: dict[str, Operand]
    outputs: dict[str, Operand]
    generator: str  # the function of the reference that makes the `custom` inputs


@dataclass(frozen=True)
class Input:
    """Where a workload takes one input from."""

    kind: str = RANDOM
    value: float = 0  # of a scalar
    path: str = ""
    key: str = ""


@dataclass(frozen=True)
class Tolerance:
    """SOL-ExecBench's, with its names and defaults."""

    max_atol: float = 0.01
    max_rtol: float = 0.01
    required_matched_ratio: float = 0.99
    max_error_cap: float = float("inf")
    allow_negative_inf: bool = False


@dataclass(frozen=True)
class Workload:
    uuid: str
    axes: dict[str, int]  # all of them
    inputs: dict[str, Input]  # one for each of the definition's
    tolerance: Tolerance
    unknown_tolerances: tuple[str, ...]  # the keys that the suite ignores
    as_given: dict[str, Any]


def definition_of(given: Fields, reference: str) -> Definition:
    """Raises Malformed."""
    name, axes = given.get("name", str), axes_of(given.within("axes"))
    inputs, outputs = (
        {name: _operand(operand, axes) for name, operand in given.within(side).members()}
        for side in ("inputs", "outputs")
    )
    if not outputs:
        raise given.fault("outputs", "is empty. Give at least one")
    generator = given.get("custom_inputs_entrypoint", str, "")
    functions = _functions(given, reference)
    if "run" not in functions:
        raise given.fault("reference", "defines no function `run` at its top level")
    if generator and generator not in functions:
        raise given.fault("custom_inputs_entrypoint", f"names {generator}, which `reference` does not define")
    _require_parameters(given, functions["run"].args, list(inputs))
    return Definition(name, given.get("op_type", str, ""), axes, inputs, outputs, generator)


def workload_of(given: Fields, definition: Definition) -> Workload:
    """Raises Malformed."""
    uuid, axes = given.get("uuid", str), resolved(definition.axes, given.within("axes"))
    inputs, listed = dict.fromkeys(definition.inputs, Input()), given.within("inputs")
    for name, one in listed.members():
        if name not in inputs:
            raise listed.fault(name, f"is no input of the definition, which has {', '.join(inputs)}")
        inputs[name] = _input(one)
        if inputs[name].kind == CUSTOM and not definition.generator:
            raise one.fault("type", "is custom, but the definition has no `custom_inputs_entrypoint`")
    stated = given.within("tolerance", {})
    known = {f.name: stated.get(f.name, type(f.default), f.default) for f in fields(Tolerance)}
    return Workload(uuid, axes, inputs, Tolerance(**known), tuple(n for n in stated.data if n not in known), given.data)


def _operand(given: Fields, axes: Axes) -> Operand:
    if "shape" not in given.data:
        raise given.fault("shape", "is missing. Give a list of axes, or null for a scalar")
    shape = None if given.data["shape"] is None else given.strings("shape")
    for position, size in enumerate(shape or ()):
        if size not in axes and not size.isdecimal():
            raise given.fault(f"shape[{position}]", f"names the axis {size!r}, which `axes` lacks")
    dtype = given.choice("dtype", DTYPES)
    return Operand(shape, "float4_e2m1fn_x2" if "float4" in dtype else dtype, given.get("description", str, ""))


def _input(given: Fields) -> Input:
    implied = SCALAR if "value" in given.data else SAFETENSORS if "path" in given.data else RANDOM
    kind = given.choice("type", (RANDOM, SCALAR, SAFETENSORS, CUSTOM), implied)
    if kind == SCALAR:
        return Input(kind, given.get("value", bool if isinstance(given.data.get("value"), bool) else float))
    if kind == SAFETENSORS:
        return Input(kind, path=given.get("path", str), key=given.get("tensor_key", str))
    return Input(kind)


def _functions(given: Fields, reference: str) -> dict[str, ast.FunctionDef]:
    try:
        return {node.name: node for node in parse(reference).body if isinstance(node, ast.FunctionDef)}
    except UNPARSABLE as error:
        why = f"{error.msg}, on its line {error.lineno}" if isinstance(error, SyntaxError) else repr(error)
        raise given.fault("reference", f"is not valid Python: {why}") from None


def _require_parameters(given: Fields, parameters: ast.arguments, inputs: list[str]) -> None:
    """Inputs are passed by position, so the same names in another order are a mistake too."""
    names = [parameter.arg for parameter in (*parameters.posonlyargs, *parameters.args)]
    fits = len(names) - len(parameters.defaults) <= len(inputs) and (parameters.vararg or len(inputs) <= len(names))
    if not fits or (names != inputs and sorted(names) == sorted(inputs)):
        raise given.fault("inputs", f"has ({', '.join(inputs)}), but `run` takes ({', '.join(names)}). Make them agree")
