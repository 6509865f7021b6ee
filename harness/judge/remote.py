"""The judge's end of a worker. Whatever comes back is checked for its form before anything is done with it."""

import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from statistics import median
from typing import Any

import torch

from harness import limits
from harness.build.outcome import Build
from harness.device.base import Device, Reading
from harness.device.cards import Card
from harness.device.lock import Lock
from harness.model.bundle import Bundle
from harness.model.call import Call
from harness.model.leaves import Outline
from harness.plain import from_plain, to_plain
from harness.process.channel import Garbled
from harness.process.child import Child, Gone, Overdue, OverLimit
from harness.process.staging import Staging, Window
from harness.results.record import Verdict
from harness.settings import Settings
from harness.worker.faults import Cause, Fault

_MOST_BUILDS = 64
_VERDICTS = {
    Cause.BUILD: Verdict.COMPILE_ERROR,
    Cause.CHEATED: Verdict.INVALID,
    Cause.CANNOT_RUN: Verdict.NEEDS_GPU,
    Cause.MACHINE: Verdict.HARNESS_ERROR,
}


class Stopped(Exception):
    """The worker did not do what it was asked to."""

    def __init__(self, verdict: Verdict, fault: Fault, *, was_hanging: bool = False) -> None:
        super().__init__(fault.message)
        self.verdict, self.fault, self.was_hanging = verdict, fault, was_hanging


class Worker:
    def __init__(self, server: socket.socket, settings: Settings, card: Card, lock: Lock, staging: int | None) -> None:
        self._settings, self._lock = settings, lock
        self._child = Child(server, "worker", card.uuid, staging=staging, memory_bytes=settings.memory_bytes)
        self._running_left_s, self._building_left_s = settings.timeout_s, settings.build_watchdog_s
        self._calls_s = [0.0]
        self.is_alive = True
        self.builds: list[Build | None] = []  # None for one that failed

    def end(self) -> str:
        """Returns the end of what it printed."""
        self.is_alive = False
        self._child.end()
        return self._child.printed

    def attach(self, staging: Staging, device: Device, memory_share: float, default_dtype: str) -> None:
        self._staging, self._device = staging, device
        shared = {"handle": staging.handle, "size_bytes": staging.size_bytes}
        self.ask("attach", **shared, memory_share=memory_share, default_dtype=default_dtype)

    def has_time_for(self, calls: int) -> bool:
        return calls * median(self._calls_s) < self._running_left_s

    def ask(self, request: str, returns: Any = None, **arguments: Any) -> Any:
        with self._failures():
            self._child.send({"request": request} | to_plain(arguments), self._running_left_s)
            reply = self._await_reply()
            if "fault" in reply:
                fault = from_plain(Fault, reply["fault"])
                self.is_alive = not fault.fatal
                raise Stopped(_VERDICTS.get(fault.cause, Verdict.RUNTIME_ERROR), fault)
            return from_plain(returns, reply["result"]) if returns else None

    def ask_with(self, tensors: Bundle, request: str, returns: Any = None, **arguments: Any) -> Any:
        for window in self._staging.plan(tensors.memories):
            self._stage(tensors, window)
            self.ask("receive", specs=tensors.form.specs, window=window, for_call=False)
        return self.ask(request, returns, form=tensors.form, **arguments)

    def call(self, call: Call, inputs: Bundle) -> Reading:
        """The last window is left for the worker to copy behind its spin."""
        *earlier, last = self._staging.plan(inputs.memories)
        for window in earlier:
            self._stage(inputs, window)
            self.ask("receive", specs=inputs.form.specs, window=window, for_call=True)
        self._stage(inputs, last)
        return self._call(call, last)

    def calls(self, calls: Sequence[Call], inputs: Sequence[Bundle]) -> Iterator[Reading]:
        """With nothing of the judge's on the device between them. The inputs must fit in the staging's slots."""
        slots = [self._staging.slot(bundle.memories, number) for number, bundle in enumerate(inputs)]
        for bundle, slot in zip(inputs, slots, strict=True):
            self._staging.write(bundle.memories, slot)
        self._device.synchronize()
        return map(self._call, calls, slots)

    def _call(self, call: Call, window: Window) -> Reading:
        left_s = self._running_left_s
        reading: Reading = self.ask("call", Reading, call=call, window=window)
        self._calls_s.append(left_s - self._running_left_s)
        if not (1e-3 < reading.time_us < 1e10 and 0 <= reading.host_us < 1e10):
            raise Stopped(Verdict.INVALID, Fault(Cause.CHEATED, f"reported a time of {reading.time_us} us"))
        return reading

    def fetch(self, outlines: dict[str, Outline]) -> Iterator[tuple[str, torch.Tensor]]:
        """Leaves of the last call. The judge allocates by its own outlines, and a large leaf travels alone."""
        batch: dict[str, torch.Tensor] = {}
        size_bytes = 0
        for name, outline in outlines.items():
            dtype = getattr(torch, outline.dtype)
            size_bytes += torch.Size(outline.shape).numel() * dtype.itemsize
            if size_bytes > self._staging.size_bytes and batch:
                yield from self._fill(batch, outlines)
                size_bytes = torch.Size(outline.shape).numel() * dtype.itemsize
            batch[name] = torch.empty(outline.shape, dtype=dtype, device=self._device.name)
        yield from self._fill(batch, outlines)

    def _fill(self, batch: dict[str, torch.Tensor], outlines: dict[str, Outline]) -> Iterator[tuple[str, torch.Tensor]]:
        dtypes, plan = {name: outlines[name].dtype for name in batch}, self._staging.plan(list(batch.values()))
        for window in plan if batch else ():
            self.ask("send", dtypes=dtypes, window=window, is_last=window is plan[-1])
            self._staging.read(list(batch.values()), window)
            self._device.synchronize()
        for name in list(batch):
            yield name, batch.pop(name)

    def _stage(self, bundle: Bundle, window: Window) -> None:
        self._staging.write(bundle.memories, window)
        self._device.synchronize()

    def _await_reply(self) -> dict[str, Any]:
        """A build has a limit of its own, and does not hold the card."""
        building = False
        with ExitStack() as released:
            while True:
                started = time.monotonic()
                try:
                    reply = self._child.receive(self._building_left_s if building else self._running_left_s)
                except Overdue:
                    raise self._overdue(building, time.monotonic() - started) from None
                if building:
                    self._building_left_s -= time.monotonic() - started
                else:
                    self._running_left_s -= time.monotonic() - started
                if "building" not in reply:
                    return reply
                released.close()
                building = bool(reply["building"])
                if building and self._settings.device == "cuda":
                    released.enter_context(self._lock.released())
                elif not building and len(self.builds) < _MOST_BUILDS:
                    self.builds.append(from_plain(Build | None, reply["build"]))  # type: ignore[arg-type]

    def _overdue(self, building: bool, waited_s: float) -> Stopped:
        self.end()
        if building:
            message = f"the build ran past its limit of {self._settings.build_timeout_s:g} s; see --build-timeout"
            return Stopped(Verdict.COMPILE_ERROR, Fault(Cause.BUILD, message, fatal=True))
        fault = Fault(Cause.RAISED, f"ran past the limit of {self._settings.timeout_s:g} s; see --timeout", fatal=True)
        return Stopped(
            Verdict.TIMEOUT, fault, was_hanging=waited_s > min(3 * max(self._calls_s), self._settings.timeout_s / 2)
        )

    @contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            yield
            return
        except Overdue:
            raise self._overdue(building=False, waited_s=0.0) from None
        except Gone as error:
            verdict = Verdict.CRASHED if str(error) else Verdict.HARNESS_ERROR
            message = f"its process {error}" if str(error) else "the process that imports torch was ended"
        except OverLimit as error:
            verdict, message = Verdict.RUNTIME_ERROR, str(error)
        except (Garbled, ValueError, KeyError) as error:
            verdict, message = Verdict.CRASHED, f"its process broke the protocol: {error}"
        self.end()
        raise Stopped(verdict, Fault(Cause.RAISED, message[: limits.REASON_CHARACTERS], fatal=True))
