"""The pipeline on a Ray cluster: a CPU task for each build, and an actor for each card that judges what is ready.

One thread owns all the state. Ray places the builds; this module places the evaluations, because a judge keeps a
problem's reference, and because only it can tell a solution's crash from the first sign of a dying node.
"""

import atexit
import queue
import secrets
import signal
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from harness.errors import HarnessError, UsageError
from harness.record import Record, Verdict
from harness.schedule.backlog import Backlog
from harness.schedule.card_health import RETEST_S, CardState
from harness.schedule.local import BUILD_MEMORY_BYTES
from harness.schedule.provenance import stamp, with_shown_paths
from harness.schedule.ray import node
from harness.schedule.ray.connection import Actor, Call, Connection, Lost
from harness.schedule.ray.offers import Offer, choose, judges_on_node, slots_and_cpus
from harness.schedule.task import Task

_MOST_ATTEMPTS = 3
_GRACE_S = 3.0  # a failure is the solution's only if its node still answers this much later
_WITHOUT_JUDGE_S = 60.0  # how long jobs wait while no judge runs
_SURVEY_S, _STOP_S, _NODES_POLL_S, _CALLS_POLL_S = 120.0, 10.0, 1.0, 0.02
_BUILT_AHEAD = 256  # most builds that wait for a judge, since their libraries are in this process's memory
_TRUSTED_VERDICTS = (Verdict.CORRECT, Verdict.FRAGILE, Verdict.INCORRECT, Verdict.NEEDS_GPU)  # never from a dying node
_EXTERNAL_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGKILL, signal.SIGTERM)


@dataclass(eq=False)
class _Task:
    """A task, with its history on the cluster."""

    task: Task
    builds: node.Builds = node.NO_BUILDS
    failed_on: list[str] = field(default_factory=list)
    was_killed: bool = False

    @property
    def judge_key(self) -> str:
        return self.task.judge_key

    @property
    def submitted_s(self) -> float:
        return self.task.submitted_s


@dataclass(eq=False)
class _Judge:
    node: str
    actor: Actor
    idle: list[str]  # for each free slot, the key of the problem whose reference it holds, or ""
    started: bool = False
    failed_at: float | None = None  # when its card last proved faulty, unless it has worked since
    tasks: list[_Task] = field(default_factory=list)

    @property
    def is_out(self) -> bool:
        """After a while it gets a job again, which shows whether it works."""
        return self.failed_at is not None and time.monotonic() - self.failed_at < RETEST_S


class Cluster:
    def __init__(self, address: str, device: str) -> None:
        self._run, self._has_builders = secrets.token_hex(8), False
        self._inbox: queue.SimpleQueue[_Task] = queue.SimpleQueue()
        self._backlog: Backlog[_Task] = Backlog()
        self._unbuilt: deque[_Task] = deque()
        self._retries: list[_Task] = []
        self._suspect_failures: deque[tuple[float, _Judge, _Task, Record]] = deque()
        self._calls: dict[Call, Callable[[Call], None]] = {}
        self._building: dict[Call, set[str]] = {}  # with the nodes that it may run on
        self._built: set[_Task] = set()
        self._builders: dict[str, int] = {}  # how many builds each node can run at once
        self._judges: list[_Judge] = []
        self._failed_starts: Counter[str] = Counter()
        self._last_error, self._had_judge_at = "its nodes were lost", time.monotonic()
        self._closing, self._failure = threading.Event(), HarnessError("The evaluator is closed.")
        self._submit_lock = threading.Lock()
        self._ray = Connection(address)
        try:
            self._nodes = self._ray.nodes()
            offers = self._survey()
            self.card, self.versions = choose(offers, self._nodes, device)
            for name, offered in offers.items():
                self._add_node(name, offered)
        except BaseException:
            self._ray.close()
            raise
        self._thread = threading.Thread(target=self._serve, name="cluster", daemon=True)
        self._thread.start()
        atexit.register(self.close)  # so that it runs before Ray's own

    def submit(self, *tasks: Task) -> None:
        with self._submit_lock:
            if self._closing.is_set():
                raise self._failure
            for task in tasks:
                self._inbox.put(_Task(task))

    def card_states(self) -> list[CardState]:
        """One for each judge. A card whose judge was lost is absent."""
        judges = [] if self._closing.is_set() else list(self._judges)
        return [
            CardState(f"{judge.node[:8]}:{at}", self.card.name, len(judge.tasks), judge.is_out)
            for at, judge in enumerate(judges)
        ]

    def close(self) -> None:
        atexit.unregister(self.close)
        self._closing.set()
        if threading.current_thread() is not self._thread:
            self._thread.join(2 * _STOP_S)

    def _serve(self) -> None:
        polled_at = time.monotonic()
        try:
            while not self._closing.is_set():
                if time.monotonic() - polled_at > _NODES_POLL_S:
                    self._follow_nodes()
                    polled_at = time.monotonic()
                self._take_submissions(0 if self._calls or self._suspect_failures else _NODES_POLL_S / 4)
                self._check_suspect_nodes()
                self._dispatch_builds()
                self._dispatch_evaluations()
                for call in self._ray.finished(self._calls, _CALLS_POLL_S):
                    self._calls.pop(call)(call)
                if self._suspect_failures and not self._calls:
                    time.sleep(_CALLS_POLL_S)
        except Exception as error:
            self._failure = HarnessError(f"Lost the Ray cluster: {error} Finished results are kept.")
        with self._submit_lock:
            self._closing.set()
        self._take_submissions(0)
        for task in self._backlog.tasks():
            task.task.settle(self._failure)
        with suppress(Exception):  # whatever is left ends with the connection
            self._stop_all()
        self._ray.close()

    def _stop_all(self) -> None:
        self._ray.nodes()  # raises if there is no connection to do this with
        for call in self._building:
            self._ray.cancel(call)
        stopping = [self._ray.ask(judge.actor, node.stop) for judge in self._judges if judge.started]
        for name in self._builders if self._has_builders else ():
            stopping.append(self._ray.task([name], node.end_builders, self._run, num_cpus=0))
        self._ray.finished(stopping, _STOP_S, wait_for_all=True)
        for judge in self._judges:
            self._ray.kill(judge.actor)

    # Nodes

    def _survey(self) -> dict[str, list[Offer]]:
        calls = {self._ray.task([name], node.survey, num_cpus=0): name for name in self._nodes}
        offers, last_error = {}, f"none answered in {_SURVEY_S:g} s"
        deadline = time.monotonic() + _SURVEY_S
        while calls.keys() and time.monotonic() < deadline:
            for call in self._ray.finished(calls, _NODES_POLL_S):
                try:
                    name = calls.pop(call)
                    offers[name] = self._ray.result(call)
                except Lost as error:
                    last_error = str(error)
            alive = self._ray.nodes()
            calls = {call: name for call, name in calls.items() if name in alive}
        if not offers:
            raise UsageError(
                f"No node of the cluster can run the harness: {last_error}. Install its dependencies there."
            )
        self._calls |= {call: partial(self._on_surveyed, name) for call, name in calls.items()}
        return offers

    def _follow_nodes(self) -> None:
        before, self._nodes = self._nodes, self._ray.nodes()
        for name in self._nodes.keys() - before.keys():
            self._calls[self._ray.task([name], node.survey, num_cpus=0)] = partial(self._on_surveyed, name)
        self._builders = {name: count for name, count in self._builders.items() if name in self._nodes}
        for judge in [judge for judge in self._judges if judge.node not in self._nodes]:
            self._stop_actor(judge)
        for call in [call for call, names in self._building.items() if names.isdisjoint(self._nodes)]:
            self._ray.cancel(call)
        if any(judge.started for judge in self._judges) or not self._backlog:
            self._had_judge_at = time.monotonic()
        elif time.monotonic() - self._had_judge_at > _WITHOUT_JUDGE_S:
            reason = f"the cluster has no {self.card.name} left: {self._last_error}"
            if self._judges:  # Ray would let their actors wait for ever
                reason = (
                    f"no node had a free {self.card.name} for {_WITHOUT_JUDGE_S:g} s. "
                    "`ray status` shows what holds the GPUs and CPUs. End that or add a node, then run again"
                )
            for task in self._backlog.tasks():
                self._give_up(task, reason)

    def _on_surveyed(self, name: str, call: Call) -> None:
        with suppress(Lost):
            self._add_node(name, self._ray.result(call))

    def _add_node(self, name: str, offers: list[Offer]) -> None:
        resources = self._nodes.get(name, {})
        cards = judges_on_node(self.card, resources) if any(map(self._matches_run, offers)) else 0
        cpus = int(resources.get("CPU", 0))
        for _ in range(cards):
            self._start_actor(name)
        # Other software would give builds other keys, which no judge would ask for.
        if offers[0][1] == {tool: version for tool, version in self.versions.items() if tool != "driver"}:
            spare_cpus = cpus - cards * slots_and_cpus(self.card, resources)[1]
            if (count := min(spare_cpus, int(resources.get("memory", 0) // BUILD_MEMORY_BYTES))) > 0:
                self._builders[name] = count

    def _matches_run(self, offer: Offer) -> bool:
        return (offer[0].name, offer[1]) == (self.card.name, self.versions)

    def _start_actor(self, name: str) -> None:
        slots, cpus = slots_and_cpus(self.card, self._nodes[name])
        gpus = int(self.card.device == "cuda")
        actor = self._ray.actor(name, num_cpus=cpus, num_gpus=gpus, max_concurrency=slots + 1)
        judge = _Judge(name, actor, [""] * slots)
        self._judges.append(judge)
        self._calls[self._ray.ask(judge.actor, node.start, self.card.device)] = partial(self._on_started, judge)

    def _on_started(self, judge: _Judge, call: Call) -> None:
        try:
            judge.started = self._matches_run(self._ray.result(call))
        except Lost as error:
            self._failed_starts[judge.node] += 1
            self._restart_actor(judge, error)
        if not judge.started:  # such as another model of card in the same node
            self._stop_actor(judge)

    def _stop_actor(self, judge: _Judge) -> None:
        """Kills a judge's actor. Its calls then fail, and each is tried again."""
        if judge in self._judges:
            self._judges.remove(judge)
            self._ray.kill(judge.actor)

    def _restart_actor(self, judge: _Judge, error: Lost) -> None:
        if judge in self._judges:
            self._last_error = str(error)
            self._stop_actor(judge)
            if judge.node in self._nodes and self._failed_starts[judge.node] < _MOST_ATTEMPTS:
                self._start_actor(judge.node)

    # Builds

    def _take_submissions(self, wait_s: float) -> None:
        with suppress(queue.Empty):
            while True:
                task, wait_s = self._inbox.get(timeout=wait_s), 0
                self._backlog.add(task)
                if task.task.may_build:
                    self._unbuilt.append(task)
                else:
                    self._backlog.make_ready(task)

    def _dispatch_builds(self) -> None:
        while self._unbuilt:
            if not self._builders or self._unbuilt[0].task.future.done():
                self._backlog.make_ready(self._unbuilt.popleft())
                continue
            if len(self._building) >= sum(self._builders.values()) or len(self._built) >= _BUILT_AHEAD:
                return
            task = self._unbuilt.popleft()
            arguments = node.PortableTask.of(task.task), self.card, self._run
            self._has_builders = True
            call = self._ray.task(self._builders, node.build, *arguments, num_cpus=1, memory=BUILD_MEMORY_BYTES)
            self._building[call], self._calls[call] = set(self._builders), partial(self._on_built, task)
            task.task.stage("building")

    def _on_built(self, task: _Task, call: Call) -> None:
        del self._building[call]
        with suppress(Lost):  # Ray has retried it. The judge's node builds it, or reports the error.
            task.builds = self._ray.result(call)
        self._built.add(task)
        task.task.stage("built")
        self._backlog.make_ready(task)

    # Evaluations

    def _dispatch_evaluations(self) -> None:
        free = self._dispatch_retries()
        while True:
            free.sort(key=lambda judge: (len(judge.tasks), judge.node in self._builders))
            slots = [(judge, key) for judge in free for key in judge.idle]
            if not (taken := self._backlog.take([key for _, key in slots], time.monotonic())):
                return
            self._evaluate(taken[0], *slots[taken[1]])

    def _dispatch_retries(self) -> list[_Judge]:
        """A retry goes to another node, and alone, so that a job that kills its judge takes no other with it.

        Returns the judges that may take new tasks: those that neither run a retry nor are emptying for one.
        """
        usable, free = self._usable(), []
        for judge in usable:
            if any(task.failed_on for task in judge.tasks):
                continue
            fitting = (
                task
                for task in self._retries
                if task.failed_on.count(judge.node) == min(task.failed_on.count(other.node) for other in usable)
            )
            if (retry := next(fitting, None)) is None:
                free.append(judge)
            elif not judge.tasks:
                self._retries.remove(retry)
                self._evaluate(retry, judge, judge.idle[0])
        return free

    def _evaluate(self, task: _Task, judge: _Judge, slot: str) -> None:
        if task.task.future.done():
            return self._forget(task)
        self._backlog.start(task)
        judge.tasks.append(task)
        judge.idle.remove(slot)
        call = self._ray.ask(judge.actor, node.judge, node.PortableTask.of(task.task), task.builds)
        self._calls[call] = partial(self._on_judged, judge, task)
        task.task.stage("checking")

    def _usable(self) -> list[_Judge]:
        """While all cards have failed, all are used, so that jobs get their errors and do not wait."""
        started = [judge for judge in self._judges if judge.started]
        return [judge for judge in started if not judge.is_out] or started

    def _on_judged(self, judge: _Judge, task: _Task, call: Call) -> None:
        judge.tasks.remove(task)
        judge.idle.append(task.judge_key)
        self._backlog.set_aside(task)
        try:
            record: Record = self._ray.result(call)
        except Lost as error:
            self._restart_actor(judge, error)
            return self._retry(task, judge, str(error))
        if record.verdict in _TRUSTED_VERDICTS:
            judge.failed_at = None if record.verdict.accepted else judge.failed_at
            self._settle(task, record)
        elif record.verdict == Verdict.HARNESS_ERROR:
            self._calls[self._ray.ask(judge.actor, node.has_failed)] = partial(
                self._on_card_tested, judge, task, record
            )
        elif any(failure.signal in _EXTERNAL_SIGNALS for failure in record.failures) and not task.was_killed:
            task.was_killed = True  # perhaps by a dying node. If the solution did it, it will happen again.
            self._retry(task, judge, record.reason, record.log)
        else:
            self._suspect_failures.append((time.monotonic() + _GRACE_S, judge, task, record))

    def _on_card_tested(self, judge: _Judge, task: _Task, record: Record, call: Call) -> None:
        try:
            judge.failed_at = time.monotonic() if self._ray.result(call) else None
        except Lost as error:
            self._restart_actor(judge, error)
        self._retry(task, judge, record.reason, record.log)

    def _check_suspect_nodes(self) -> None:
        while self._suspect_failures and self._suspect_failures[0][0] < time.monotonic():
            _, judge, task, record = self._suspect_failures.popleft()
            self._calls[self._ray.ask(judge.actor, node.ping)] = partial(self._on_pinged, judge, task, record)

    def _on_pinged(self, judge: _Judge, task: _Task, record: Record, call: Call) -> None:
        try:
            self._ray.result(call)
        except Lost as error:
            self._restart_actor(judge, error)
            self._retry(task, judge, str(error))
        else:
            self._settle(task, record)

    def _retry(self, task: _Task, judge: _Judge, why: str, log: str = "") -> None:
        task.failed_on.append(judge.node)
        if len(task.failed_on) < _MOST_ATTEMPTS:
            self._retries.append(task)
        else:
            self._give_up(task, f"the cluster failed on it {_MOST_ATTEMPTS} times, last with: {why}", log)

    def _give_up(self, task: _Task, reason: str, log: str = "") -> None:
        record = Record(problem="", solution="", verdict=Verdict.HARNESS_ERROR, reason=reason, log=log)
        self._settle(task, stamp(record, task.task, self.card, self.versions, 0.0))

    def _settle(self, task: _Task, record: Record) -> None:
        self._forget(task)
        task.task.settle(with_shown_paths(record, task.task.job))

    def _forget(self, task: _Task) -> None:
        self._backlog.remove(task)
        self._built.discard(task)
