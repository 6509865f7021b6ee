"""A problem as a definition of SOL-ExecBench or FlashInfer Trace: a function `run`, and workloads."""

import json
from collections.abc import Mapping
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import nn

from harness.engine.compare.suite_rules import FlashInferRule, Rule, SolExecBenchRule
from harness.engine.model.arguments import dtype_name
from harness.engine.model.entry_point import Outputs, Returning
from harness.engine.model.loading import execute
from harness.engine.model.seeds import reseeding_ignored
from harness.engine.problem import random_inputs
from harness.engine.problem.interface import Problem, ProblemError, Values
from harness.job import Source
from harness.record import Trace
from harness.settings import Settings
from harness.sources.suites import SOL_EXECBENCH
from harness.sources.suites.axes import workload_names
from harness.sources.suites.definition import CUSTOM, SAFETENSORS, SCALAR, Workload, definition_of, workload_of
from harness.sources.suites.fields import Fields

_LFS_POINTER = b"version https://git-lfs"


class DefinitionProblem(Problem):
    shares_a_worker = True

    def __init__(self, source: Source, file: str, settings: Settings) -> None:
        """`file` is where a Workspace has placed the source."""
        if source.fault:
            raise ProblemError(source.fault)
        spec = json.loads(source.spec)
        self._suite, self._settings = spec["suite"], settings
        self._definition = definition = definition_of(Fields.of(spec["definition"]), source.text)
        listed = [workload_of(Fields.of(given), definition) for given in spec["workloads"]]
        variable = [name for name, axis in definition.axes.items() if axis is None]
        self.workloads = tuple(workload_names([{name: one.axes[name] for name in variable} for one in listed]))
        self._workloads = dict(zip(self.workloads, listed, strict=True))
        self._files = {stated: source.input_files.get(name) for stated, name in spec["data"].items()}
        self._loaded: tuple[Workload | None, dict[str, torch.Tensor]] = None, {}  # the last workload's, on the host
        self._names = vars(execute(source, source.text, "problem", file))

    def workload_called(self, choice: str) -> str | None:
        by_uuid = (name for name, workload in self._workloads.items() if workload.uuid == choice)
        return next(by_uuid, None) or super().workload_called(choice)

    def init_arguments(self, workload: str) -> Values:
        outputs, axes = self._definition.outputs, self._workloads[workload].axes
        shapes, dtypes = zip(*((one.shape_in(axes), one.dtype) for one in outputs.values()), strict=True)
        return [Outputs(tuple(outputs), shapes, dtypes, start_as_zeros=self._suite == SOL_EXECBENCH)]

    def build(self, /, *arguments: Any, **keywords: Any) -> nn.Module:
        return Returning(self._names["run"], arguments[0], self._settings)

    def draw(self, workload: str) -> Values:
        chosen = self._workloads[workload]
        scalars = {name: one.value for name, one in chosen.inputs.items() if one.kind == SCALAR}
        given = scalars | {name: t.clone() for name, t in self._stored(chosen).items()} | self._custom(chosen, scalars)
        return [given[name] if name in given else self._random(name, chosen) for name in chosen.inputs]

    def rule(self, workload: str, settings: Settings) -> Rule:
        name, op_type, chosen = self._definition.name, self._definition.op_type, self._workloads[workload]
        if self._suite == SOL_EXECBENCH:
            ignored = ", ".join(f"`tolerance.{key}`" for key in chosen.unknown_tolerances)
            return SolExecBenchRule(
                chosen.tolerance, ignored and f"SOL-ExecBench's rule ignores the unknown {ignored}."
            )
        if op_type == "sampling" or name.startswith("dsa_topk_indexer"):
            return FlashInferRule(is_applied=False, caveat="FlashInfer's special rule for it was not applied.")
        return FlashInferRule(0.95 if op_type == "moe" or "moe_fp8_block_scale" in name else 1.0)

    def trace(self, workload: str) -> Trace:
        given = json.dumps(self._workloads[workload].as_given)
        return Trace(self._suite, self._definition.name, self._definition.op_type, workload, given)

    def _random(self, name: str, workload: Workload) -> Any:
        operand = self._definition.inputs[name]
        shape, dtype = operand.shape_in(workload.axes), getattr(torch, operand.dtype)
        if operand.shape is None:
            return random_inputs.by_dtype((), dtype).item()
        by_name = self._suite == SOL_EXECBENCH
        values = random_inputs.by_name(name, operand, shape, dtype) if by_name else random_inputs.by_dtype(shape, dtype)
        return values.softmax(-1) if (self._definition.op_type, name) == ("sampling", "probs") else values

    def _custom(self, workload: Workload, scalars: Mapping[str, float]) -> dict[str, Any]:
        if not (names := [name for name, one in workload.inputs.items() if one.kind == CUSTOM]):
            return {}
        generator = self._definition.generator
        with reseeding_ignored():
            made = self._names[generator]({**workload.axes, **scalars}, torch.zeros(0).device)
        if missing := [name for name in names if not isinstance(made, Mapping) or name not in made]:
            raise ProblemError(f"`custom_inputs_entrypoint`, {generator}, must return a dict that has {missing[0]}")
        return {name: made[name] for name in names}

    def _stored(self, workload: Workload) -> dict[str, torch.Tensor]:
        if self._loaded[0] is not workload:
            names = (name for name, one in workload.inputs.items() if one.kind == SAFETENSORS)
            self._loaded = workload, {name: self._read(name, workload) for name in names}
        return self._loaded[1]

    def _read(self, name: str, workload: Workload) -> torch.Tensor:
        given, operand = workload.inputs[name], self._definition.inputs[name]

        def fault(field: str, why: str) -> ProblemError:
            return ProblemError(f"`inputs.{name}.{field}` of workload {workload.uuid} {why}")

        if not (file := self._files.get(given.path)):
            raise fault("path", f"names {given.path}, which was not found. Fetch it, or set FLASHINFER_TRACE_DIR")
        with open(file, "rb") as stream:
            if stream.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise fault("path", f"names {given.path}, which is only a pointer. Run `git lfs pull`")
        try:
            with torch.device("cpu"), safe_open(file, "pt") as stored:
                if given.key not in (keys := stored.keys()):
                    raise fault("tensor_key", f"is {given.key}, but {given.path} has {', '.join(keys[:8])}")
                tensor: torch.Tensor = stored.get_tensor(given.key).clone()
        except SafetensorError as error:
            raise fault("path", f"names {given.path}, which is no safetensors file: {error}") from None
        found, wanted = (
            (dtype_name(tensor.dtype), list(tensor.shape)),
            (operand.dtype, list(operand.shape_in(workload.axes))),
        )
        if found != wanted:
            raise fault("tensor_key", "names a {} tensor of shape {}, not {} of shape {}".format(*found, *wanted))
        return tensor
