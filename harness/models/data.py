"""A captured problem's safetensors file. The problem reads it through `LayerData`."""

import hashlib
import json
import os
import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import nn

from harness.engine.model.arguments import Arguments, Layout
from harness.engine.model.nesting import walk
from harness.engine.model.outputs import INPUT
from harness.engine.pickling.pickler import Pickled
from harness.engine.problem.interface import ProblemError, Values
from harness.models.fresh import Distribution, can_be_drawn
from harness.plain import from_plain, to_plain

FORMAT = 1
_PYTHON = "{}.{}".format(*sys.version_info)
_AGAIN = "Capture the layer and save it again"


@dataclass(frozen=True)
class _Entry:
    """One object: a layer, or a call's arguments. The tensor `<its name>.pickle` holds all of it but its tensors."""

    layout: Layout
    storages: tuple[str, ...]  # the name of each in the file
    python: str = ""  # the version that it needs, if it holds code


class Contents:
    """What is to be written."""

    def __init__(self) -> None:
        self._tensors: dict[str, torch.Tensor] = {}
        self._entries: dict[str, _Entry] = {}
        self._names: dict[tuple[int, torch.dtype], tuple[str, torch.Tensor]] = {}  # layers share their weights

    def add(self, name: str, pickled: Pickled, labels: dict[int, str]) -> None:
        """`labels` name its tensors, by their ids."""
        arguments, names = Arguments.of(pickled.tensors, "cpu"), dict[int, str]()
        for tensor, view in zip(pickled.tensors, arguments.form.layout.views, strict=True):
            memory, key = arguments.memories[view.storage], (tensor.untyped_storage().data_ptr(), tensor.dtype)
            if key not in self._names or not len(memory):
                label = f"{name}.{labels.get(id(tensor), len(self._tensors))}"
                is_whole = tensor.is_contiguous() and tensor.numel() == len(memory)
                shaped = memory.view(view.shape) if is_whole else memory
                self._tensors[label] = (torch.view_as_real(shaped) if shaped.is_complex() else shaped).clone()
                self._names[key] = label, tensor
            names[view.storage] = self._names[key][0]
        self._tensors[f"{name}.pickle"] = torch.frombuffer(bytearray(pickled.data), dtype=torch.uint8)
        self._entries[name] = _Entry(arguments.form.layout, tuple(names.values()), _PYTHON * pickled.has_code)

    @cached_property
    def version(self) -> str:
        """The problem's text holds it, so that other data makes another problem."""
        found = hashlib.sha256(json.dumps(to_plain(self._entries)).encode())
        for tensor in self._tensors.values():
            found.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
        return found.hexdigest()[:16]

    def write(self, path: Path, problem_digest: str) -> None:
        metadata = {"format_version": str(FORMAT), "version": self.version, "problem": problem_digest}
        safetensors.torch.save_file(self._tensors, path, metadata | {"entries": json.dumps(to_plain(self._entries))})


def metadata_of(path: Path) -> dict[str, str]:
    """Raises OSError or SafetensorError."""
    with safetensors.safe_open(path, "pt") as file:
        return file.metadata() or {}


class LayerData:
    """A layer and one call's arguments for each workload, by its number. The file is opened on first use."""

    def __init__(self, path: str | os.PathLike[str], version: str) -> None:
        self._path, self._version = Path(path), version
        self._last: tuple[int, torch.device] | None = None  # the call that is kept ready, and where

    def layer(self, number: int) -> nn.Module:
        """A new copy, on the CPU, in the state and the mode that it had before the call."""
        data, layout, memories = self._read(f"{number}.layer")
        layer: nn.Module = Pickled(data, layout.tensors(memories)).load()
        return layer

    def draw(self, number: int, fresh: Collection[str]) -> Values:
        """The call's arguments on the default device, with other values in the tensors that `fresh` names."""
        if (key := (number, torch.empty(0).device)) != self._last:
            self._data, self._layout, memories = self._read(f"{number}.call")
            self._memories, self._distributions = [memory.to(key[1]) for memory in memories], dict[str, Distribution]()
            self._last = key
        arguments: Values = Pickled(self._data, self._layout.tensors(list(map(torch.clone, self._memories)))).load()
        for name, value in walk(arguments, INPUT):
            if name in fresh and isinstance(value, torch.Tensor) and can_be_drawn(value):
                if name not in self._distributions:
                    self._distributions[name] = Distribution(value)
                self._distributions[name].fill(value)
        return arguments

    @cached_property
    def _entries(self) -> dict[str, _Entry]:
        try:
            metadata = metadata_of(self._path)
        except (OSError, safetensors.SafetensorError) as error:
            raise ProblemError(f"cannot read {self._path.name}, which belongs beside it: {error}. {_AGAIN}") from None
        if (found := metadata.get("format_version")) != str(FORMAT):
            raise ProblemError(
                f"{self._path.name} has format {found}, and this harness reads format {FORMAT}. Upgrade kernel-harness"
            )
        if metadata["version"] != self._version:
            raise ProblemError(f"{self._path.name} is from another capture than the problem's file. {_AGAIN}")
        return {name: from_plain(_Entry, entry) for name, entry in json.loads(metadata["entries"]).items()}

    def _read(self, name: str) -> tuple[bytes, Layout, list[torch.Tensor]]:
        entry = self._entries[name]
        if entry.python not in ("", _PYTHON):
            raise ProblemError(f"{self._path.name} holds code for Python {entry.python}. {_AGAIN} under {_PYTHON}")
        with torch.device("cpu"), safetensors.safe_open(self._path, "pt") as file:
            data, *stored = (file.get_tensor(key).reshape(-1).clone() for key in (f"{name}.pickle", *entry.storages))
        dtypes: Sequence[Any] = [getattr(torch, storage.dtype) for storage in entry.layout.storages]
        return data.numpy().tobytes(), entry.layout, list(map(torch.Tensor.view, stored, dtypes))
