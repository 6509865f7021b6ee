"""The requests that a worker answers. It returns tensors and times, and never sees what they should be."""

import time
from dataclasses import replace
from types import ModuleType

import torch

from harness.build.outcome import Build, CompileError, NeedsGpu
from harness.device.base import Device, Reading, TracedCall, open_device
from harness.device.cards import Card
from harness.job import Job
from harness.model.bundle import Form, Spec
from harness.model.call import BACKWARD, Call, Subject
from harness.model.construct import construct
from harness.model.leaves import Outline
from harness.model.runner import Runner
from harness.model.snapshot import Snapshot
from harness.model.state import Entry, Link, LinkedState, describe
from harness.plain import to_plain
from harness.process.channel import Channel
from harness.process.staging import Staging, Window
from harness.settings import Settings
from harness.worker import faults, solution, tamper

_THREAD_GRACE_S = (0.25, 0.05, 0.025)  # how long other threads get to betray themselves: at first, then ever after


class Session:
    """Each public method but `fault` is a request. The annotations say how its arguments are decoded."""

    def __init__(self, channel: Channel, staging_descriptor: int) -> None:
        self._channel, self._staging_descriptor = channel, staging_descriptor
        self._module: ModuleType | None = None
        self._device = Device()
        self._built_cuda = self._in_backward = False
        self._graces_s = list(_THREAD_GRACE_S)
        self._incoming: list[torch.Tensor] = []
        self._outgoing: list[torch.Tensor] = []

    def prebuild(self, job: Job, settings: Settings, card: Card) -> None:
        """Fill the build cache, without a GPU."""
        if card.device == "cuda":
            solution.pretend_gpu(card)
        self.load(job, replace(settings, device="cpu"), card)

    def load(self, job: Job, settings: Settings, card: Card) -> None:
        self._job, self._settings = job, settings
        self._module = solution.load(job, settings, card, self._build_started, self._build_ended)
        self._inspect()

    def attach(self, handle: str, size_bytes: int, memory_share: float, default_dtype: str) -> None:
        if default_dtype != "float32":
            torch.set_default_dtype(getattr(torch, default_dtype))
        self._device = open_device(self._settings.device)
        self._device.limit_memory(memory_share)
        self._staging = Staging.attach(self._staging_descriptor, handle, size_bytes)

    def receive(self, specs: tuple[Spec, ...], window: Window, for_call: bool) -> None:
        """One window of the tensors that the next request uses."""
        if for_call:
            memories = self._runner.memories_for(specs)
        else:
            memories = self._incoming = self._incoming or [spec.allocate(self._device.name) for spec in specs]
        self._staging.read(memories, window)
        self._device.synchronize()

    def construct(self, form: Form, seed: int, plain: bool, counted: tuple[float, ...]) -> tuple[Entry, ...]:
        assert self._module is not None
        arguments = form.bind(self._take(form))
        self._model, defaults = construct(self._module.ModelNew, arguments, seed, self._settings, plain=plain)
        self.link(())
        self._inspect()
        return describe(self._model, defaults, counted)

    def link(self, links: tuple[Link, ...]) -> None:
        self._state = LinkedState(self._model, links)
        self._runner = Runner(Subject(self._model, self._state, self._device.name), self._device)

    def assign(self, form: Form) -> None:
        for name, values in form.bind(self._take(form)).items():
            self._state.write(name, values)

    def call(self, call: Call, window: Window) -> Reading:
        """Every call looks the same from here: only afterwards does the judge say whether it checks it."""
        self._in_backward = call.mode == BACKWARD
        reading = self._runner.call(call, lambda memories: self._staging.read(memories, window))
        self._in_backward = False
        self._inspect()
        return reading

    def outline(self) -> dict[str, Outline]:
        if self._runner.left_threads:
            time.sleep(self._graces_s.pop(0) if len(self._graces_s) > 1 else self._graces_s[0])
        self._device.synchronize()
        self._runner.confirm_finished()
        return {name: leaf.outline for name, leaf in self._runner.leaves.items()}

    def send(self, dtypes: dict[str, str], window: Window, is_last: bool) -> None:
        """One window of these leaves of the last call."""
        if not self._outgoing:
            tensors = {name: self._runner.leaves[name].tensor for name in dtypes}
            self._outgoing = [t.to(getattr(torch, dtypes[n])).contiguous() for n, t in tensors.items() if t is not None]
        self._staging.write(self._outgoing, window)
        self._device.synchronize()
        if is_last:
            self._outgoing = []

    def save(self) -> None:
        self._snapshot = Snapshot(self._model, (self._module, type(self._model)))

    def restore(self) -> None:
        self._snapshot.restore()
        self._device.synchronize()

    def scale_parameters(self, factor: float) -> None:
        self._state.scale_parameters(factor)
        self._device.synchronize()

    def release(self) -> None:
        self._runner.release()
        self._device.release_memory()

    def start_trace(self, attribute: bool) -> None:
        self._device.start_trace(attribute)

    def stop_trace(self) -> tuple[TracedCall, ...]:
        return self._device.stop_trace()

    def fault(self, error: BaseException) -> faults.Fault:
        self._incoming, self._outgoing = [], []
        if self._built_cuda and self._settings.device == "cpu" and self._module and not isinstance(error, CompileError):
            error = self._needs_gpu()
        fault = faults.diagnose(error, self._job.solution, self._module, self._settings.device)
        try:
            self._device.synchronize()
        except RuntimeError:
            return replace(fault, fatal=True)
        was_in_backward, self._in_backward = self._in_backward, False
        if was_in_backward and fault.cause == faults.Cause.RAISED and not faults.is_from_own_backward(error):
            return replace(fault, cause=faults.Cause.NO_BACKWARD)
        return fault

    def _inspect(self) -> None:
        tamper.check()
        if self._built_cuda and self._settings.device == "cpu":
            raise self._needs_gpu()

    def _needs_gpu(self) -> NeedsGpu:
        return NeedsGpu("its CUDA compiles, and this run has no GPU")

    def _take(self, form: Form) -> list[torch.Tensor]:
        memories, self._incoming = self._incoming, []
        return list(map(Spec.view, form.specs, memories))

    def _build_started(self) -> None:
        self._channel.send({"building": True})

    def _build_ended(self, build: Build | None) -> None:
        self._built_cuda |= build is not None and build.cuda
        self._channel.send({"building": False, "build": to_plain(build)})
