"""The judge's end of a worker. It keeps the solution to its limits, and checks the form of every reply."""

import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from statistics import median
from typing import Any, TypeVar

import torch

from harness import limits
from harness.engine import own_caches
from harness.engine.device.base import Reading
from harness.engine.device.beacon import CardClock, HostClock
from harness.engine.judge.context import blame
from harness.engine.judge.context.attempt import Attempt
from harness.engine.judge.context.rejection import Stopped
from harness.engine.model.arguments import Arguments, dtype_name
from harness.engine.model.call import Call
from harness.engine.model.outputs import Outline
from harness.engine.protocol import calling
from harness.engine.protocol.evaluating import Slow
from harness.engine.protocol.faults import Cause, Fault
from harness.engine.protocol.staging import Staging, Window
from harness.engine.protocol.starting import (
    BuildEnded,
    BuildStarted,
    Established,
    FilesUsed,
    Greet,
    Load,
    OnHostAlone,
    Proceed,
    Request,
    StartWorker,
    Tool,
)
from harness.engine.timing.outside_clock import Observation
from harness.record import Build, Dependency, Verdict
from harness.system.channel import Garbled
from harness.system.child import Child, Exit, Gone, Overdue, OverLimit
from harness.system.memory import solution_limit_bytes

R = TypeVar("R")
_MOST_BUILDS = 64
_FEWEST_CALLS = 15  # of a whole evaluation
_TOOL_START_S = 20.0  # for importing torch under a tool


class WorkerClient:
    """Each method that talks to the worker raises Stopped if the worker fails."""

    def __init__(self, attempt: Attempt, tool: Tool | None = None) -> None:
        self._attempt, self._settings, self._context, self._tool = attempt, attempt.settings, attempt.context, tool
        owner = own_caches.owner(attempt.request.job, self._settings.sandbox)
        self._child = Child(
            self._context.server,
            StartWorker(self._context.card.uuid, tool, self._settings.sandbox, *owner, attempt.fresh_caches),
            memory_bytes=solution_limit_bytes(self._settings),
            kept_bytes=limits.TOOL_OUTPUT_BYTES if tool else limits.KEPT_PRINTED_BYTES,
        )
        self._running_left_s = self._settings.timeout_s + (_TOOL_START_S if tool else 0)
        self._building_left_s = self._settings.build_watchdog_s
        self._calls_s = [0.0]
        self._clocks = HostClock(), CardClock()
        self._clock: HostClock | CardClock = self._clocks[0]  # for the call that is under way
        self._facts: list[Established] = []
        self._said_slow = False
        self.is_alive = self.knows_its_mode = True
        self.observations: list[Observation] | None = None  # of each call, while a list is here
        self.dependencies: dict[str, Dependency] = {}
        self.builds: list[Build | None] = []  # None for one that failed

    def __enter__(self) -> "WorkerClient":
        return self

    def __exit__(self, *_: object) -> None:
        self.end()
        for clock in self._clocks:
            clock.close()

    @property
    def facts(self) -> list[Established]:
        self._facts += self._child.facts(Established)
        return self._facts

    def waited_us(self) -> float | None:
        return self._child.waited_us()

    def end(self) -> str:
        """Kills it, and returns the end of what it printed."""
        self.is_alive = False
        self._child.end()
        return self._child.printed

    def finish(self) -> Exit:
        """Lets it exit by itself, so that a tool can write its report."""
        with self._failures():
            return self._child.wait(max(self._running_left_s, 0) + _TOOL_START_S)

    def load(self, *, lineinfo: bool = False) -> None:
        try:
            self.ask(Greet())
        except Stopped as stop:
            if self._tool or stop.verdict == Verdict.TIMEOUT:
                raise
            fault = Fault(Cause.MACHINE, f"a worker could not start: {stop}. {self.end()[-600:]}", fatal=True)
            raise Stopped(Verdict.HARNESS_ERROR, fault, signal=stop.signal) from None
        settings = replace(self._settings, seed=None)  # the seed would tell it which calls are checked
        self.ask(Load(self._attempt.request.job, settings, self._context.card, lineinfo=lineinfo))

    def attach(self, staging: Staging, share: float) -> None:
        self._staging, self._device = staging, self._context.device
        dtype = dtype_name(torch.get_default_dtype())
        request = calling.Attach(staging.handle, staging.size_bytes, share, dtype, watched=self._tool is not None)
        self.ask(request, [*(clock.descriptor for clock in self._clocks), *filter(None, [staging.descriptor])])

    def has_time_for(self, calls: int) -> bool:
        return calls * median(self._calls_s) < self._running_left_s

    @property
    def is_past_half_time(self) -> bool:
        return self._running_left_s < self._settings.timeout_s / 2

    def ask(self, request: Request[R], descriptors: Sequence[int] = (), meanwhile: Callable[[], object] = int) -> R:
        look = self._clock.look if self.observations is not None and isinstance(request, calling.MakeCall) else None
        started_ns = time.perf_counter_ns()
        with self._failures():
            self._child.send(request, self._running_left_s, descriptors)
            meanwhile()
            reply = self._await(request.reply(), look)
        self._request_us = (time.perf_counter_ns() - started_ns) / 1e3
        if isinstance(reply, Fault):
            self.is_alive = not reply.fatal
            job, device = self._attempt.request.job, self._settings.device
            raise Stopped(*blame.verdict_of(reply, job, device, self.facts))
        return reply

    def ask_with(self, tensors: Arguments, request: Request[R]) -> R:
        """Sends the tensors that `request` uses, and then the request."""
        for window in self._staging.plan(tensors.memories):
            self._stage(tensors, window)
            self.ask(calling.Receive(tensors.form.layout, window, for_call=False))
        return self.ask(request)

    def construct(
        self,
        arguments: Arguments,
        seed: int,
        *,
        plain: bool = False,
        counted: tuple[float, ...] = (),
        presets: dict[int, tuple[float | None, torch.Tensor]] | None = None,
        first_inputs: Arguments | None = None,
        is_large: bool = False,
        reference_modes: dict[str, bool] | None = None,
    ) -> calling.Entries:
        sent = Arguments.of((arguments.values, presets, first_inputs and first_inputs.values), self._device.name)
        return self.ask_with(sent, calling.Construct(sent.form, seed, plain, counted, is_large, reference_modes or {}))

    def assign(self, values: dict[str, torch.Tensor]) -> None:
        """Overwrites the solution's counterparts of these tensors of the reference."""
        tensors = Arguments.of(values, self._device.name)
        self.ask_with(tensors, calling.Assign(tensors.form))

    def call(self, call: Call, inputs: Arguments) -> Reading:
        """Makes one call. The last window of its inputs is left for the worker to copy behind its spin."""
        *earlier, last = self._staging.plan(inputs.memories)
        for window in earlier:
            self._stage(inputs, window)
            self.ask(calling.Receive(inputs.form.layout, window, for_call=True))
        self._stage(inputs, last)
        return self._call(call, last)

    def calls(self, calls: Sequence[Call], inputs: Sequence[Arguments]) -> Iterator[Reading]:
        """Makes calls with no work of the judge's on the device between them. The inputs must fit the staging slots."""
        slots = [self._staging.slot(arguments.memories, number) for number, arguments in enumerate(inputs)]
        for arguments, slot in zip(inputs, slots, strict=True):
            self._staging.write(arguments.memories, slot)
        self._device.synchronize()
        return map(self._call, calls, slots)

    def outlines(self) -> dict[str, Outline]:
        """The shapes and dtypes that the last call gave."""
        return self.ask(calling.Describe()).outlines

    def fetch(self, outlines: dict[str, Outline], on_host: Collection[str] = ()) -> Iterator[tuple[str, torch.Tensor]]:
        """Leaves of the last call. The judge allocates by its own outlines, and a large leaf travels alone."""
        batch: dict[str, torch.Tensor] = {}
        size_bytes = 0
        for name, outline in outlines.items():
            size_bytes += outline.size_bytes
            if size_bytes > self._staging.size_bytes and batch:
                yield from self._fill(batch, outlines)
                size_bytes = outline.size_bytes
            device = "cpu" if name in on_host else self._device.name
            batch[name] = torch.empty(outline.shape, dtype=getattr(torch, outline.dtype), device=device)
        yield from self._fill(batch, outlines)

    def _call(self, call: Call, window: Window) -> Reading:
        left_s = self._running_left_s
        self._clock = self._clocks[self._settings.device == "cuda" and call.spin_us > 0]
        self._clock.reset()
        reading = self.ask(calling.MakeCall(call, window))
        self._calls_s.append(left_s - self._running_left_s)
        self.knows_its_mode = reading.knows_its_mode
        ahead_s = min(self._calls_s[1:]) * (_FEWEST_CALLS - len(self._calls_s))  # the others shared the card more
        if len(self._calls_s) > 3 and sum(self._calls_s) > limits.SLOW_S / 2 and ahead_s > limits.SLOW_S:
            self._say_slow()
        if not (1e-3 < reading.time_us < 1e10 and 0 <= reading.host_us < 1e10):
            raise Stopped(Verdict.INVALID, Fault(Cause.CHEATED, f"reported a time of {reading.time_us} us"))
        if self.observations is not None:
            least_us, most_us = self._clock.read() or (reading.time_us,) * 2
            request_us = self._request_us - call.lead_in * max(reading.time_us, least_us)
            self.observations.append(Observation(reading.time_us, least_us, most_us, request_us))
        return reading

    def _fill(self, batch: dict[str, torch.Tensor], outlines: dict[str, Outline]) -> Iterator[tuple[str, torch.Tensor]]:
        dtypes, plan = {name: outlines[name].dtype for name in batch}, self._staging.plan(list(batch.values()))
        for window in plan if batch else ():
            self.ask(calling.Send(dtypes, window, is_last=window is plan[-1]))
            self._staging.read(list(batch.values()), window)
            self._device.synchronize()
        for name in list(batch):
            yield name, batch.pop(name)

    def _stage(self, arguments: Arguments, window: Window) -> None:
        self._staging.write(arguments.memories, window)
        self._device.synchronize()

    def _await(self, kind: type[R], look: Callable[[], float | None] | None) -> R | Fault:
        """Waits for a reply. A build on the way has a limit of its own. Work on the host does not hold the card."""
        building = False
        kinds: list[type[Any]] = [kind, Fault, BuildStarted, BuildEnded, OnHostAlone, FilesUsed]
        with ExitStack() as released:
            while True:
                message = self._receive(kinds, building, look)
                if isinstance(message, FilesUsed):
                    room = limits.DEPENDENCIES - len(self.dependencies)
                    self.dependencies |= {found.name: found for found in message.dependencies[:room]}
                    continue
                if not isinstance(message, BuildStarted | BuildEnded | OnHostAlone):
                    return message
                released.close()
                building = isinstance(message, BuildStarted)
                if (building or message == OnHostAlone(True)) and self._settings.device == "cuda":
                    released.enter_context(self._context.lock.released())
                if isinstance(message, BuildEnded) and not message.by_jit and len(self.builds) < _MOST_BUILDS:
                    self.builds.append(message.build)
                if message == OnHostAlone(False) or (isinstance(message, BuildEnded) and message.waits):
                    self._child.send(Proceed(), self._running_left_s)

    def _receive(self, kinds: list[type[Any]], building: bool, look: Callable[[], float | None] | None) -> Any:
        started, left_s = time.monotonic(), self._building_left_s if building else self._running_left_s
        try:
            if not (building or self._said_slow) and left_s > limits.SLOW_S:
                with suppress(Overdue):
                    return self._child.receive(kinds, limits.SLOW_S, look)
                self._say_slow()
            return self._child.receive(kinds, left_s - (time.monotonic() - started), look)
        except Overdue:
            raise self._overdue(building, time.monotonic() - started) from None
        finally:
            if building:
                self._building_left_s -= time.monotonic() - started
            else:
                self._running_left_s -= time.monotonic() - started

    def _say_slow(self) -> None:
        if not (self._said_slow or self._tool):
            self._attempt.report(Slow())
        self._said_slow = True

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
        signal = 0
        try:
            yield
            return
        except Overdue:
            raise self._overdue(building=False, waited_s=0.0) from None
        except Gone as gone:
            verdict, message, signal = Verdict.CRASHED, f"its process {gone}", gone.exit.signal
            if gone.exit.code is None:
                verdict, message = Verdict.HARNESS_ERROR, "the process that imports torch was ended"
        except OverLimit as error:
            verdict, message = Verdict.RUNTIME_ERROR, str(error)
        except Garbled as error:
            verdict, message = Verdict.CRASHED, f"its process broke the protocol: {error}"
        self.end()
        raise Stopped(verdict, Fault(Cause.RAISED, message[: limits.REASON_CHARACTERS], fatal=True), signal=signal)
