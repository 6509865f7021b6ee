"""Runs a block of calls back to back, as a caller's loop would. It keeps every output, and takes no time itself."""

from array import array
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any

import torch

from harness.engine.device.base import Device
from harness.engine.model.arguments import Form
from harness.engine.model.call import ModelCaller, Prepared
from harness.engine.model.nesting import walk
from harness.engine.model.outputs import BUFFER, OUTPUT, Leaf
from harness.engine.model.seeds import seed_everything, seed_torch
from harness.engine.model.taint import dense_tensors, storage_id
from harness.engine.model.weights import named_tensors
from harness.engine.protocol import timing
from harness.engine.protocol.shared_buffer import aligned
from harness.system.line import Line
from harness.trial import BACKWARD

_SEEDERS = {timing.Reseeding.TORCH: seed_torch, timing.Reseeding.ALL: seed_everything}
_POSITIONS = [f"{OUTPUT}[{position}]" for position in range(16)]


class Block:
    def __init__(self, request: timing.RunBlock, arena: torch.Tensor, caller: ModelCaller, device: Device) -> None:
        self._request, self._arena, self._caller, self._device = request, arena, caller, device
        layout, is_traced = request.layout, request.trace_after_us is not None
        self._calls = [
            caller.prepare(Form(skeleton, layout), request.mode, layout.tensors(timing.slot(arena, layout, number)))
            for number, skeleton in enumerate(request.skeletons)
        ]
        self._copies: list[dict[str, torch.Tensor]] = [{} for _ in self._calls]
        self._results: list[Any] = []
        self._addresses: list[int] = []
        self._steps = [call.run for call in self._calls]
        if seeder := _SEEDERS.get(request.reseeding):
            self._steps = [
                partial(_seeded, seeder, seed, step) for seed, step in zip(request.seeds, self._steps, strict=True)
            ]
        if is_traced:
            self._steps = [partial(self._marked, step) for step in self._steps]
        if request.copies_outputs:
            self._steps = [partial(self._copied, n, step, self._room_for(n)) for n, step in enumerate(self._steps)]

    def first_calls(self, count: int) -> list[Prepared]:
        return self._calls[:count]

    def run(self, line: Line) -> None:
        self._device.synchronize()
        if self._request.trace_after_us is not None:
            self._device.start_trace()
        line.send()
        line.wait(awake=self._device.name == "cuda")  # on the CPU, a worker that is awake is charged for the fill
        line.send(self.make_calls())

    def make_calls(self) -> bytes:
        """All of this is on the judge's clock. The table is written while the GPU is still at work."""
        if self._request.trace_after_us is not None or not self._steps:
            self._device.spin(self._request.trace_after_us or 0)
        self._results = [step() for step in self._steps]
        table = self._table().tobytes()
        self._device.synchronize()
        return table

    def end(self) -> timing.BlockEnded:
        self._device.after_calls()
        torch.set_grad_enabled(False)
        self._steps = []  # some refer to this block, whose outputs would then stay until the next garbage collection
        start = self._arena.data_ptr()
        elsewhere = (at for at in self._addresses if at and not start <= at < start + self._arena.nbytes)
        return timing.BlockEnded(start, self._device.segments(elsewhere), self._held_bytes(), self._device.stop_trace())

    def leaves(self, number: int) -> dict[str, Leaf]:
        """Only the last call has buffers, since the later calls have changed an earlier one's."""
        leaves = self._caller.collect(self._calls[number], self._results[number])
        leaves |= {name: Leaf("tensor", copy) for name, copy in self._copies[number].items()}
        is_last = number == len(self._calls) - 1
        return {name: leaf for name, leaf in leaves.items() if is_last or not name.startswith(BUFFER)}

    def _held_bytes(self) -> int:
        older = [tensor for _, _, tensor in named_tensors(self._caller.model)]
        older += dense_tensors([list(call.given.values()) for call in self._calls[-1:]])
        made = {storage_id(t): t for t in dense_tensors([value for _, value in walk(self._results[-1:], "")])}
        return sum(made[key].untyped_storage().nbytes() for key in made.keys() - set(map(storage_id, older)))

    def _table(self) -> "array[int]":
        """A result that cannot be read as it lies gets the address 0."""
        table, names = array("q"), [result.name for result in self._request.results]
        if names == [OUTPUT] and not self._request.copies_outputs and self._request.mode != BACKWARD:
            columns = [self._results]  # the usual case is kept short, since a call may take only microseconds
        else:
            rows = zip(self._calls, self._results, self._copies, strict=True)
            found = [call.given | (copies or _outputs(call, result)) for call, result, copies in rows]
            columns = [[leaves.get(name) for leaves in found] for name in names]
        for result, tensors in zip(self._request.results, columns, strict=True):
            places = _places(tensors, len(result.shape))
            self._addresses += places[: len(tensors)]
            table.extend(places)
        return table

    def _marked(self, step: Callable[[], Any]) -> Any:
        self._device.mark()
        result = step()
        self._device.mark()
        return result

    def _room_for(self, number: int) -> dict[str, torch.Tensor]:
        outputs = [result for result in self._request.results if result.name.startswith(OUTPUT)]
        start = len(self._calls) * timing.slot_bytes(self._request.layout)
        start += number * sum(aligned(result.size_bytes) for result in outputs)
        room = {}
        for result in outputs:
            room[result.name] = timing.part(self._arena, start, result.size_bytes, getattr(torch, result.dtype))
            start += aligned(result.size_bytes)
        return room

    def _copied(self, number: int, step: Callable[[], Any], room: dict[str, torch.Tensor]) -> Any:
        result = step()
        for name, value in _outputs(self._calls[number], result).items():
            if name in room and isinstance(value, torch.Tensor) and value.dtype == room[name].dtype:
                fits = value.numel() <= len(room[name])  # its shape may depend on the inputs' values
                target = room[name][: value.numel()].view(value.shape) if fits else room[name].new_empty(value.shape)
                self._copies[number][name] = target.copy_(value.detach().to_dense())
        return result


def _places(tensors: list[Any], dimensions: int) -> list[int]:
    with suppress(TypeError, RuntimeError):  # it is no tensor, or has no memory of its own
        places = [*map(torch.Tensor.data_ptr, tensors), *chain.from_iterable(map(torch.Tensor.stride, tensors))]
        if len(places) == len(tensors) * (1 + dimensions) and not (tensors[0].is_conj() or tensors[0].is_neg()):
            return places
    return [0] * (len(tensors) * (1 + dimensions))


def _outputs(call: Prepared, result: Any) -> dict[str, Any]:
    """By their leaves' names. The two usual forms are told at once, since a call may take only microseconds."""
    output = call.output(result)
    if isinstance(output, torch.Tensor):
        return {OUTPUT: output}
    if type(output) is tuple and len(output) <= len(_POSITIONS) and set(map(type, output)) == {torch.Tensor}:
        return dict(zip(_POSITIONS, output, strict=False))
    return dict(walk(output, OUTPUT))


def _seeded(seeder: Callable[[int], None], seed: int, step: Callable[[], Any]) -> Any:
    seeder(seed)
    return step()
