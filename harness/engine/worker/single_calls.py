"""Makes one call at a time, on input tensors that are refilled, and holds its leaves for the judge."""

import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext

import torch

from harness.engine.device.base import Device, Findings
from harness.engine.model.arguments import Layout, View
from harness.engine.model.call import Call, ModelCaller
from harness.engine.model.outputs import GRADIENT, OUTPUT, Leaf, Unfinished, checksum
from harness.engine.model.taint import storage_id


class SingleCalls:
    def __init__(self, caller: ModelCaller, device: Device) -> None:
        self._caller, self._device = caller, device
        self.left_threads = False  # alive when the last call returned, whether idle or not
        self.leaves: dict[str, Leaf] = {}
        self._on_return: list[tuple[str, torch.Tensor, torch.Tensor]] = []  # each leaf with its checksum then
        self._layout, self._memories, self._tensors = Layout(), list[torch.Tensor](), list[torch.Tensor]()

    def memories_for(self, layout: Layout) -> list[torch.Tensor]:
        """The memory for a call's inputs. It is reused while the shapes stay, which exposes caching by address."""
        self.leaves, self._on_return = {}, []
        if layout != self._layout or not all(map(self._is_intact, layout.views, self._tensors)):
            self.release()
            self._memories = layout.allocate(self._device.name)
            self._layout, self._tensors = layout, layout.tensors(self._memories)
        return self._memories

    def release(self) -> None:
        self.leaves, self._on_return, self._layout, self._memories, self._tensors = {}, [], Layout(), [], []

    def call(self, call: Call, fill: Callable[[Sequence[torch.Tensor]], object]) -> Findings:
        """`fill` queues the copy of the inputs."""
        memories, device = self.memories_for(call.form.layout), self._device
        self._caller.enter(call.mode, call.seed)
        with nullcontext(Findings()) if call.guarded_bytes is None else device.guard(call.guarded_bytes) as findings:
            prepared = self._caller.prepare(call.form, call.mode, self._tensors, call.incoming)  # it may make outputs
            device.before_call(lambda: fill(memories))
            result = prepared.run()
            device.after_calls()
            self.left_threads = threading.active_count() > 1
            self.leaves = self._caller.collect(prepared, result)
            self._on_return = [
                (name, leaf.tensor, checksum(leaf.tensor))
                for name, leaf in self.leaves.items()
                if leaf.tensor is not None and (self.left_threads or name.startswith((OUTPUT, GRADIENT)))
            ]
            device.synchronize()
        return findings

    def confirm_finished(self) -> None:
        for name, tensor, on_return in self._on_return:
            if checksum(tensor).tolist() != on_return.tolist():
                raise Unfinished(
                    f"{name} changed after forward returned: join every thread and stream before returning"
                )

    def _is_intact(self, view: View, tensor: torch.Tensor) -> bool:
        """False for an input that the last call reshaped or pointed at other memory."""
        now = tuple(tensor.shape), tensor.stride(), tensor.storage_offset(), storage_id(tensor)
        return now == (view.shape, view.stride, view.offset, storage_id(self._memories[view.storage]))
