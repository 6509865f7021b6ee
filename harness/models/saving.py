"""Writes a layer's samples as a problem and its data."""

import inspect
import json
import os
import re
import secrets
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from importlib.metadata import packages_distributions
from pathlib import Path
from string import Template
from types import ModuleType
from typing import Any

import safetensors
import torch
from torch import nn

from harness.engine.model.arguments import dtype_name
from harness.engine.model.nesting import walk
from harness.engine.model.outputs import INPUT
from harness.engine.model.weights import named_tensors
from harness.engine.pickling.pickler import Pickled, pickled
from harness.errors import HarnessError, UsageError
from harness.job import digest
from harness.models import data, fresh
from harness.models.calls import tensors_in
from harness.models.pruning import without_other_layers
from harness.models.recording import Sample
from harness.system.paths import is_installed, write_atomically

TEMPLATE = Path(__file__).with_name("problem.py.txt")
_MOST_LINES = 80  # of each part of the comment
_Arguments = list[Any] | dict[str, Any]


def save(path: Path, name: str, model: str, samples: Sequence[tuple[Sample, int]]) -> Path:
    """Each sample comes with the number of calls that it stands for."""
    if path.suffix != ".py":
        raise UsageError(f"{path} cannot be a problem. Give a file name that ends in .py.")
    _require_replaceable(path, beside := path.with_suffix(".safetensors"))
    if len(autocasts := {sample.autocast for sample, _ in samples}) > 1:
        raise UsageError(f"{name} ran both with and without one autocast. Capture a run that has only one of them.")
    contents, calls, drawn = data.Contents(), list[_Arguments](), dict[str, None]()
    for number, (sample, _) in enumerate(samples):
        calls.append(arguments := _as_arguments(sample, name))
        drawn |= dict.fromkeys(fresh.activations(arguments, fresh.parameter_names(sample.layer.forward)))
        weights = {id(tensor): label for label, _, tensor in named_tensors(sample.layer)}
        contents.add(f"{number}.layer", _pickled(sample.layer, name), weights)
        contents.add(f"{number}.call", _pickled(arguments, name), {id(v): k for k, v in walk(arguments, INPUT)})
    names = _workload_names([sample for sample, _ in samples], calls)
    text = Template(TEMPLATE.read_text("utf-8")).substitute(
        name=re.sub(r"[^\w.-]", "_", name or model),
        model=re.sub(r"[^\w.-]", "_", model),
        described="\n".join(f"# {line}".rstrip() for line in _description(samples[0][0].layer, calls[0], names[0])),
        file=json.dumps(beside.name, ensure_ascii=False),
        version=contents.version,
        workloads=_listed("{}", [f'{json.dumps(name)}: {{"call": {at}}}' for at, name in enumerate(names)]),
        calls=_listed("{}", [f"{json.dumps(name)}: {count}" for name, (_, count) in zip(names, samples, strict=True)]),
        fresh=_listed("[]", list(map(json.dumps, drawn))),
        autocast="".join(f"AUTOCAST = {dtype}\n" for dtype in autocasts if dtype),
    )
    _write(contents, beside, digest(text))
    write_atomically(path, text)
    return path


def _require_replaceable(path: Path, beside: Path) -> None:
    """Only what an earlier capture has written, and nobody has edited since, is written over."""
    written = None
    with suppress(OSError, safetensors.SafetensorError):
        metadata = data.metadata_of(beside)
        written = metadata.get("problem") if "format_version" in metadata else None
    if os.path.lexists(beside) and not written:
        raise UsageError(f"{beside} exists, and is no capture's data. Choose another name for the problem.")
    if os.path.lexists(path) and not (path.is_file() and digest(path.read_text("utf-8", "replace")) == written):
        raise UsageError(f"{path} exists, and is not as a capture wrote it. Delete it, or choose another name.")


def _write(contents: data.Contents, path: Path, problem_digest: str) -> None:
    draft = path.with_name(f".{secrets.token_hex(6)}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.touch()
        mode = draft.stat().st_mode  # as the umask has it, which safetensors ignores
        contents.write(draft, problem_digest)
        draft.chmod(mode)
        draft.replace(path)
    except (OSError, safetensors.SafetensorError) as error:
        with suppress(OSError):
            draft.unlink()
        raise HarnessError(f"Cannot write {path}: {error}. Free some space or choose another folder.") from error


def _as_arguments(sample: Sample, name: str) -> _Arguments:
    """A list or a dict, as the call was made. A call with both kinds of arguments goes by keywords."""
    arguments, keywords = without_other_layers(sample)
    if not keywords:
        return list(arguments)
    if len(names := fresh.parameter_names(sample.layer.forward)) < len(arguments):
        raise UsageError(f"{name} gets keywords, and arguments that its forward has no names for. Name them there.")
    return dict(zip(names, arguments, strict=False)) | keywords


def _pickled(value: Any, name: str) -> Pickled:
    """The user's own classes go with it, so that it runs without their script. Their text does not."""
    try:
        found = pickled(value, _is_users, with_text=False)
    except Exception as error:
        raise UsageError(f"{name} or its arguments cannot be saved: {error}. Save a layer inside it.") from error
    for tensor in found.tensors:
        is_plain = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout == torch.strided
        if not is_plain or tensor.is_meta or tensor.is_quantized or tensor.is_nested:
            raise UsageError(
                f"{name} holds or gets a {type(tensor).__name__} on {tensor.device} that is no dense tensor in memory. "
                "Capture the model without offloading, sharding and tensor subclasses."
            )
    return found


def _is_users(module: ModuleType) -> bool:
    file = getattr(module, "__file__", None)
    return bool(file) and not is_installed(str(file)) and module.__name__.partition(".")[0] not in _packages()


@cache
def _packages() -> frozenset[str]:
    """Editable installs are among them."""
    return frozenset(packages_distributions())


def _workload_names(samples: Sequence[Sample], calls: Sequence[_Arguments]) -> list[str]:
    """The first tensor's shape, and where that is not enough, another shape that differs, or the layer's path."""
    shapes = [{path: _shape(v) for path, v in walk(call, "") if isinstance(v, torch.Tensor)} for call in calls]
    firsts = [next(iter(own.values()), "call") for own in shapes]
    names = []
    for sample, own, first in zip(samples, shapes, firsts, strict=True):
        rivals = [other for other, theirs in zip(shapes, firsts, strict=True) if theirs == first and other is not own]
        telling = (path for path, shape in own.items() if all(other.get(path) != shape for other in rivals))
        path = next(telling, None)
        suffix = sample.path if path is None else "_".join([*re.findall(r"[A-Za-z_]+", path)[-1:], own[path]])
        names.append(f"{first}_{suffix}".rstrip("_") if rivals else first)
    return [f"{name}_{at}" if Counter(names)[name] > 1 else name for at, name in enumerate(names)]


def _shape(tensor: torch.Tensor) -> str:
    return "x".join(map(str, tensor.shape)) or "scalar"


def _description(layer: nn.Module, call: _Arguments, workload: str) -> Iterator[str]:
    """For whoever writes a solution."""
    parts = [f"The layer of workload {workload}, in {'train' if layer.training else 'eval'} mode:\n{layer!r}"]
    for key, value in call.items() if isinstance(call, dict) else enumerate(call):
        tensors = [f"{dtype_name(t.dtype)} {list(t.shape)}" for t in tensors_in(value) if t.numel()][:4]
        kind = repr(value) if isinstance(value, bool | int | float | None) else type(value).__name__
        parts[0] += f"\n{INPUT}[{key!r}]: {', '.join([kind, *tensors])}"
    with suppress(OSError, TypeError):
        parts.append(textwrap.dedent(inspect.getsource(inspect.unwrap(type(layer).forward))))
    yield from "\n\n".join("\n".join(part.splitlines()[:_MOST_LINES]) for part in parts).splitlines()


def _listed(brackets: str, items: Sequence[str]) -> str:
    return brackets[0] + "".join(f"\n    {item}," for item in items) + "\n" * bool(items) + brackets[1]
