"""Counts the least work of a call: the bytes that the reference really reads and writes, and its matrix flops."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.flop_counter import flop_registry

from harness.engine.compare.distance import Subset
from harness.engine.model.taint import OperatorMode, Taint, dense_tensors, reads_only_shapes, storage_id

# Of their first argument, these read only the elements that they return,
_GATHERS = {"index", "index_select", "gather", "embedding", "take", "masked_select"}
# these write only as many as their last tensor holds,
_SCATTERS = {"index_put_", "_index_put_impl_", "index_copy_", "index_add_", "scatter_", "scatter_add_", "put_"}
# and these read none.
_FILLS = {"copy_", "fill_", "zero_"}
_COUNTED_AS = {"_scaled_dot_product_flash_attention_for_cpu": torch.ops.aten._scaled_dot_product_flash_attention}


@dataclass(frozen=True)
class Work:
    read_bytes: int
    written_bytes: int
    flops: float
    flops_as_16_bit: float  # 8-bit ones count half


class WorkCounter(OperatorMode):
    """`sources` are the inputs, weights and buffers. Each byte counts once, and intermediate results never."""

    def __init__(self, sources: Iterable[torch.Tensor]) -> None:
        super().__init__()
        self._sources = {storage_id(tensor): tensor for tensor in dense_tensors(list(sources))}
        self._read: dict[int, _Coverage] = defaultdict(_Coverage)
        self._written: dict[int, _Coverage] = defaultdict(_Coverage)
        self._scattered_bytes: dict[int, int] = defaultdict(int)
        self._flops = self._flops_as_16_bit = 0.0
        self._codes = Taint()  # what was made from 8-bit values, with no product between

    def work(self, results: Iterable[torch.Tensor]) -> Work:
        """A result that is a view of a source costs nothing more."""
        for tensor in dense_tensors(list(results)):
            if storage_id(tensor) not in self._sources:
                self._written[storage_id(tensor)].add(tensor)
        written = {key: coverage.size_bytes for key, coverage in self._written.items()}
        written |= {key: max(size, written.get(key, 0)) for key, size in self._scattered_bytes.items()}
        read_bytes = sum(coverage.size_bytes for coverage in self._read.values())
        return Work(read_bytes, sum(written.values()), self._flops, self._flops_as_16_bit)

    def operate(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = func.overloadpacket.__name__
        result = func(*args, **kwargs)
        tensors = list(dense_tensors((args, kwargs)))
        if not tensors or func.is_view or reads_only_shapes(func):
            return result
        first, key = tensors[0], storage_id(tensors[0])
        if key in self._sources and name in _GATHERS:
            self._read[key].add_gathered(first, lambda positions: func(positions, *args[1:], **kwargs))
        elif key in self._sources and name in _SCATTERS:
            size_bytes = min(tensors[-1].numel(), first.numel()) * first.element_size()
            self._scattered_bytes[key] = max(self._scattered_bytes[key], size_bytes)
        elif key in self._sources and name.endswith("_"):
            self._written[key].add(first)
        for tensor in tensors[name in _GATHERS | _SCATTERS | _FILLS :]:
            if storage_id(tensor) in self._sources:
                self._read[storage_id(tensor)].add(tensor)
        has_codes = [(t.element_size() == 1 and t.dtype != torch.bool) or t in self._codes for t in tensors]
        counter = flop_registry.get(_COUNTED_AS.get(name, func.overloadpacket))
        if counter:
            named = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
            flops = counter(*args, **kwargs, out_val=result) / (2 if named.get("is_causal") else 1)
            self._flops += flops
            # 8-bit products are twice as fast, also where the reference widens and scales its operands first.
            self._flops_as_16_bit += flops / (2 if sum(has_codes) > 1 else 1)
        self._codes.follow(func, (), result, is_source=any(has_codes) and not counter)
        return result


class _Coverage:
    """The elements of one storage that some views have touched."""

    def __init__(self) -> None:
        self._whole_bytes = self._element_bytes = 0
        self._touched: torch.Tensor | None = None

    @property
    def size_bytes(self) -> int:
        if self._whole_bytes or self._touched is None:
            return self._whole_bytes
        return Subset(self._touched, True).count * self._element_bytes

    def add(self, view: torch.Tensor) -> None:
        storage_bytes = view.untyped_storage().nbytes()
        if view.nbytes == storage_bytes and _is_dense(view):
            self._whole_bytes = storage_bytes
        if (touched := self._marks(view)) is not None:
            shape = [min(size, 1) if step == 0 else size for size, step in zip(view.shape, view.stride(), strict=True)]
            touched.as_strided(shape, view.stride(), view.storage_offset()).fill_(True)

    def add_gathered(self, view: torch.Tensor, gather: Callable[[torch.Tensor], torch.Tensor]) -> None:
        """Gathers the elements' positions in their stead."""
        if (touched := self._marks(view)) is not None:
            dtype = torch.int32 if len(touched) < 2**31 else torch.int64
            positions = torch.arange(len(touched), dtype=dtype, device=view.device)
            touched[gather(positions.as_strided(view.shape, view.stride(), view.storage_offset())).flatten()] = True

    def _marks(self, view: torch.Tensor) -> torch.Tensor | None:
        """None if there is nothing to learn from this view."""
        if self._touched is None and not self._whole_bytes:
            self._element_bytes = view.element_size()
            count = view.untyped_storage().nbytes() // self._element_bytes
            self._touched = torch.zeros(count, dtype=torch.bool, device=view.device)
        return self._touched if not self._whole_bytes and view.element_size() == self._element_bytes else None


def _is_dense(view: torch.Tensor) -> bool:
    return view.permute(sorted(range(view.dim()), key=view.stride, reverse=True)).is_contiguous()
