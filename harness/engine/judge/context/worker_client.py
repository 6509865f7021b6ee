"""The judge's end of a worker. It keeps the solution to its limits, and checks the form of every reply."""

import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from signal import SIGSTOP
from statistics import median
from typing import Any, TypeVar, cast

import torch

from harness import limits
from harness.engine.device.base import Findings
from harness.engine.judge.context import blame
from harness.engine.judge.context.card_access import CardAccess
from harness.engine.judge.context.rejection import Stopped
from harness.engine.launch import worker_request
from harness.engine.model.arguments import Arguments, dtype_name
from harness.engine.model.call import Call
from harness.engine.model.outputs import Outline
from harness.engine.protocol import calling
from harness.engine.protocol.evaluating import Slow
from harness.engine.protocol.faults import Cause, Fault
from harness.engine.protocol.shared_buffer import SharedBuffer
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
    Tool,
)
from harness.engine.reference.models import forward_seed
from harness.engine.sandbox import has_pid_namespace
from harness.job import Job
from harness.record import Build, Dependency, Verdict
from harness.settings import Settings
from harness.system.channel import Garbled
from harness.system.child import Child, Exit, Gone, Overdue, OverLimit
from harness.system.line import Line, Signal
from harness.system.pauses import is_stopped_now
from harness.system.processes import Descendants
from harness.trial import Trial

R = TypeVar("R")
_MOST_BUILDS = 64
_FEWEST_CALLS = 20  # of a whole evaluation
_TOOL_START_S = 20.0  # for importing torch under a tool


class WorkerClient:
    """Each method that talks to the worker raises Stopped if the worker fails."""

    def __init__(
        self,
        access: CardAccess,
        job: Job,
        settings: Settings,
        *,
        tool: Tool | None = None,
        baseline: str = "",
        fresh_caches: bool = False,
        on_slow: Callable[[Slow], None] | None = None,
    ) -> None:
        """`on_slow` is called if it has run for long and is not about to end."""
        self._access, self._job, self._settings = access, job, settings
        self._tool, self._baseline, self._on_slow = tool, baseline, on_slow
        self._child = Child(
            access.server,
            worker_request(job, settings, access.card.uuid, tool, baseline=bool(baseline), fresh=fresh_caches),
            kept_bytes=limits.TOOL_OUTPUT_BYTES if tool else limits.KEPT_PRINTED_BYTES,
        )
        self._running_left_s = settings.timeout_s + (_TOOL_START_S if tool else 0)
        self._building_left_s = {
            BuildStarted(by_jit=False): settings.build_watchdog_s,
            BuildStarted(by_jit=True): settings.build_timeout_s,
        }
        below_keeper = Descendants(self._child.pid, without_children=has_pid_namespace(settings.sandbox))
        self.pids = below_keeper.pids  # of all the processes in which the solution's code may run
        self._calls_s = [0.0]
        self.spent_s = 0.0  # on its builds and its requests, without any wait for the card
        self._facts: list[Established] = []
        self._has_saved_state = False
        self.is_alive = self.knows_its_mode = True
        self._is_loaded = False
        self.dependencies: dict[str, Dependency] = {}
        self.builds: list[Build | None] = []  # None for one that failed
        self._inspect: Callable[[str, torch.Tensor], None] | None = None
        self.borrowed: list[SharedBuffer] = []  # buffers that it may still have open

    def __enter__(self) -> "WorkerClient":
        return self

    def __exit__(self, *_: object) -> None:
        self.end()

    @property
    def memory_file(self) -> int | None:
        """Its /proc/self/mem, as it has handed that over."""
        return self._child.descriptor

    @property
    def facts(self) -> list[Established]:
        self._facts += self._child.facts(Established)
        return self._facts

    def end(self) -> str:
        """Kills it, and returns the end of what it printed."""
        self.is_alive = False
        self._child.end()
        self.borrowed.clear()
        return self._child.printed

    def finish(self) -> Exit:
        """Lets it exit by itself, so that a tool can write its report."""
        with self._failures():
            return self._child.wait(max(self._running_left_s, 0) + _TOOL_START_S)

    def load(self, *, lineinfo: bool = False) -> None:
        if self._is_loaded:
            return
        self._is_loaded = True
        try:
            self.ask(Greet())
        except Stopped as stop:
            if self._tool or stop.verdict == Verdict.TIMEOUT:
                raise
            fault = Fault(Cause.MACHINE, f"a worker could not start: {stop}. {self.end()[-600:]}", fatal=True)
            raise Stopped(Verdict.HARNESS_ERROR, fault, signal=stop.signal) from None
        settings = replace(self._settings, seed=None)  # the seed would tell it the trials' inputs
        self.ask(Load(self._job, settings, self._access.card, lineinfo=lineinfo, baseline=self._baseline))

    def attach(self, staging: Staging, share: float) -> None:
        self._staging, self._device, self.memory_share = staging, self._access.device, share
        dtype = dtype_name(torch.get_default_dtype())
        request = calling.Attach(staging.buffer.address, share, dtype, watched=self._tool is not None)
        self.ask(request, staging.buffer.descriptors)

    def renew_limits(self) -> None:
        """For another workload, which has as much time as it would in a worker of its own."""
        self._running_left_s, self._calls_s = self._settings.timeout_s, [0.0]

    def has_time_for(self, calls: int) -> bool:
        return calls * median(self._calls_s) < self._running_left_s

    @property
    def is_past_half_time(self) -> bool:
        return self._running_left_s < self._settings.timeout_s / 2

    def ask(self, request: Request[R], descriptors: Sequence[int] = ()) -> R:
        self.send(request, descriptors)
        return self.reply(request)

    def send(self, request: Request[Any], descriptors: Sequence[int] = ()) -> None:
        with self._failures():
            self._child.send(request, self._running_left_s, descriptors)

    def reply(self, request: Request[R]) -> R:
        return self._await(request.reply(), None)

    def signal(self, line: Line) -> Signal:
        """The next one on this line, while a request is under way."""
        return self._await(Signal, line)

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
        autocast: str = "",
    ) -> calling.Entries:
        self._has_saved_state = False
        sent = Arguments.of((arguments.values, presets, first_inputs and first_inputs.values), self._device.name)
        request = calling.Construct(sent.form, seed, plain, counted, is_large, reference_modes or {}, autocast)
        return self.ask_with(sent, request)

    def assign(self, values: dict[str, torch.Tensor]) -> None:
        """Overwrites the solution's counterparts of these tensors of the reference."""
        tensors = Arguments.of(values, self._device.name)
        self.ask_with(tensors, calling.Assign(tensors.form))

    def load_state_dict(self, values: dict[str, torch.Tensor] | None = None) -> None:
        """By default it is given its own values, so that only what it derives from them changes."""
        tensors = Arguments.of(values, self._device.name)
        self.ask_with(tensors, calling.LoadStateDict(tensors.form))

    def save_state(self) -> None:
        self.ask(calling.SaveState())
        self._has_saved_state = True

    def rewind(self) -> None:
        """Puts the model back in the state that was saved, if one was."""
        if self._has_saved_state:
            self.ask(calling.RestoreState())

    def call(self, trial: Trial, inputs: Arguments, guarded_bytes: tuple[int, ...] | None = None) -> Findings:
        """Makes one call. The last window of its inputs is left for the worker to copy behind its spin."""
        *earlier, last = self._staging.plan(inputs.memories)
        for window in earlier:
            self._stage(inputs, window)
            self.ask(calling.Receive(inputs.form.layout, window, for_call=True))
        self._stage(inputs, last)
        left_s = self._running_left_s
        called = self.ask(
            calling.MakeCall(Call(inputs.form, trial.mode, forward_seed(trial), guarded_bytes, trial.incoming), last)
        )
        self._calls_s.append(left_s - self._running_left_s)
        self.knows_its_mode = called.knows_its_mode
        ahead_s = min(self._calls_s[1:]) * (_FEWEST_CALLS - len(self._calls_s))  # the others shared the card more
        if len(self._calls_s) > 3 and sum(self._calls_s) > limits.SLOW_S / 2 and ahead_s > limits.SLOW_S:
            self._say_slow(blocks_card=False)
        return called.findings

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

    @contextmanager
    def inspecting(self, inspect: Callable[[str, torch.Tensor], None]) -> Iterator[None]:
        """Within, `inspect` sees each leaf that is fetched."""
        self._inspect = inspect
        try:
            yield
        finally:
            self._inspect = None

    def _fill(self, batch: dict[str, torch.Tensor], outlines: dict[str, Outline]) -> Iterator[tuple[str, torch.Tensor]]:
        dtypes, plan = {name: outlines[name].dtype for name in batch}, self._staging.plan(list(batch.values()))
        for window in plan if batch else ():
            self.ask(calling.Send(dtypes, window, is_last=window is plan[-1]))
            self._staging.read(list(batch.values()), window)
            self._device.synchronize()
        for name in list(batch):
            if self._inspect:
                self._inspect(name, batch[name])
            yield name, batch.pop(name)

    def _stage(self, arguments: Arguments, window: Window) -> None:
        self._staging.write(arguments.memories, window)
        self._device.synchronize()

    def _await(self, kind: type[R], line: Line | None) -> R:
        with self._failures():
            reply = self._next_reply([] if line else [kind], line)
        if isinstance(reply, Fault):
            self.is_alive = not reply.fatal
            raise Stopped(*blame.verdict_of(reply, self._job, self._settings.device, self.facts))
        return cast(R, reply)

    def _next_reply(self, replies: list[type[Any]], line: Line | None) -> object:
        """A build on the way has a limit of its own. Work on the host does not hold the card."""
        building: BuildStarted | None = None
        kinds = [*replies, Fault, BuildStarted, BuildEnded, OnHostAlone, FilesUsed]
        with ExitStack() as released:
            while True:
                message = self._receive(kinds, building, line)
                if isinstance(message, FilesUsed):
                    room = limits.DEPENDENCIES - len(self.dependencies)
                    self.dependencies |= {found.name: found for found in message.dependencies[:room]}
                    continue
                if not isinstance(message, BuildStarted | BuildEnded | OnHostAlone):
                    return message
                released.close()
                building = message if isinstance(message, BuildStarted) else None
                if (building or message == OnHostAlone(True)) and self._settings.device == "cuda":
                    released.enter_context(self._access.lock.released())
                if isinstance(message, BuildEnded) and not message.by_jit and len(self.builds) < _MOST_BUILDS:
                    self.builds.append(message.build)
                if message == OnHostAlone(False) or (isinstance(message, BuildEnded) and message.waits):
                    self._child.send(Proceed(), self._running_left_s)

    def _receive(self, kinds: list[type[Any]], building: BuildStarted | None, line: Line | None) -> Any:
        started, left_s = time.monotonic(), self._building_left_s[building] if building else self._running_left_s
        try:
            if self._on_slow and not building and left_s > limits.SLOW_S:
                with suppress(Overdue):
                    return self._child.receive_or_signal(kinds, limits.SLOW_S, line)
                self._say_slow(blocks_card=self._access.lock.is_held)
            return self._child.receive_or_signal(kinds, left_s - (time.monotonic() - started), line)
        except Overdue:
            raise self._overdue(bool(building), time.monotonic() - started) from None
        finally:
            self.spent_s += (waited_s := time.monotonic() - started)
            if building:
                self._building_left_s[building] -= waited_s
            elif not self._baseline:  # whose limit is for each request
                self._running_left_s -= waited_s

    def _say_slow(self, *, blocks_card: bool) -> None:
        if self._on_slow:
            self._on_slow(Slow(blocks_card))

    def _overdue(self, building: bool, waited_s: float) -> Stopped:
        is_stopped = any(map(is_stopped_now, (self._child.pid, *self.pids())))
        self.end()
        if is_stopped:
            message = f"its process was stopped by signal {SIGSTOP.value} until it ran past its limit"
            return Stopped(Verdict.TIMEOUT, Fault(Cause.RAISED, message, fatal=True), signal=SIGSTOP)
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
            if excess := next((fact.over_limit for fact in self.facts if fact.over_limit), ""):
                verdict, message, signal = Verdict.RUNTIME_ERROR, excess, 0
        except OverLimit as error:
            verdict, message = Verdict.RUNTIME_ERROR, str(error)
        except Garbled as error:
            verdict, message = Verdict.CRASHED, f"its process broke the protocol: {error}"
        self.end()
        raise Stopped(verdict, Fault(Cause.RAISED, message[: limits.REASON_CHARACTERS], fatal=True), signal=signal)
