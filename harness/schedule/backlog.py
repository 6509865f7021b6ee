"""Which task is judged next, and by which judge. This machine and a Ray cluster share the policy.

It has no clock, lock or process. A judge keeps its last problem's reference, so a problem's solutions stay with one
judge, unless they are many or nothing else is left to do.
"""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Generic, Protocol, TypeVar

TASKS_PER_JUDGE = 6  # of one problem, above which it gets another judge even while other problems are still building
OVERTAKEN_S = 60.0  # a task that came this much later never goes first for the sake of a warm judge
_LOOK_AHEAD = 512  # problems


class Queued(Protocol):
    @property
    def judge_key(self) -> str:
        """Its problem: tasks with equal keys can share a judge."""

    @property
    def submitted_s(self) -> float: ...


T = TypeVar("T", bound=Queued)


class Backlog(Generic[T]):
    """The open tasks. Each is building at first, and then ready, running or deferred."""

    def __init__(self) -> None:
        self._open: set[T] = set()
        self._ready: dict[str, OrderedDict[T, None]] = {}  # by problem
        self._running: set[T] = set()
        self._deferred: dict[T, float] = {}  # with the time from which it goes on like any other
        self._once_deferred: set[T] = set()
        self._open_count: Counter[str] = Counter()  # by problem, without the deferred ones

    def __len__(self) -> int:
        return len(self._open)

    def tasks(self) -> list[T]:
        return list(self._open)

    def add(self, task: T) -> None:
        self._open.add(task)
        self._open_count[task.judge_key] += 1

    def make_ready(self, task: T, *, first: bool = False) -> None:
        """Behind its problem's other ready tasks, or `first`. A task that has been removed stays so."""
        if task in self._open:
            self.set_aside(task)
            queue = self._ready.setdefault(task.judge_key, OrderedDict())
            queue[task] = None
            queue.move_to_end(task, last=not first)

    def start(self, task: T) -> None:
        self.set_aside(task)
        self._running.add(task)

    def defer(self, task: T, until_s: float) -> None:
        """It runs once every task that was never deferred has ended, or from `until_s` on."""
        self.set_aside(task)
        self._deferred[task] = until_s
        self._once_deferred.add(task)
        self._count_out(task)

    def set_aside(self, task: T) -> None:
        """It stays open, and is neither ready, running nor deferred."""
        self._running.discard(task)
        if self._deferred.pop(task, None) is not None:
            self._open_count[task.judge_key] += 1
        if task in (queue := self._ready.get(task.judge_key, OrderedDict())):
            del queue[task]
            if not queue:
                del self._ready[task.judge_key]

    def remove(self, task: T) -> None:
        if task in self._open:
            self.set_aside(task)
            self._open.remove(task)
            self._once_deferred.discard(task)
            self._count_out(task)

    def take(self, idle: Sequence[str], now_s: float) -> tuple[T, int] | None:
        """Starts the next task, and gives it with its judge's position in `idle`.

        `idle` has, for each idle judge, the key of the problem that it holds, or "". Among equals the first is chosen.
        """
        if not idle:
            return None
        for due in [task for task, until_s in self._deferred.items() if until_s <= now_s]:
            self.make_ready(due)
        if (task := self._next(idle)) is None:
            return None
        # A judge whose problem has no tasks left is the first to give up its reference.
        judge = min(range(len(idle)), key=lambda at: (idle[at] != task.judge_key, self._open_count[idle[at]]))
        self.start(task)
        return task, judge

    def _next(self, idle: Sequence[str]) -> T | None:
        if not self._ready and len(self._once_deferred) == len(self._open):
            return next(iter(self._deferred), None)
        busy = Counter(task.judge_key for task in self._running)
        warm = self._oldest(key for key in idle if key in self._ready)
        cold = self._oldest(islice((key for key in self._ready if key not in busy), _LOOK_AHEAD))
        if warm and not (cold and warm.submitted_s - cold.submitted_s > OVERTAKEN_S):
            return warm
        if cold:
            return cold
        # Each ready task's problem has a judge at work. A second one must compute the reference again.
        tasks_per_judge = {key: self._open_count[key] / busy[key] for key in self._ready}
        others_are_building = any(key not in busy for key in self._open_count)
        key = max(tasks_per_judge, key=tasks_per_judge.__getitem__, default=None)
        if key is None or (others_are_building and tasks_per_judge[key] <= TASKS_PER_JUDGE):
            return None
        return self._oldest([key])

    def _oldest(self, keys: Iterable[str]) -> T | None:
        """Of the tasks that are first in line for these problems."""
        return min((next(iter(self._ready[key])) for key in keys), key=lambda task: task.submitted_s, default=None)

    def _count_out(self, task: T) -> None:
        self._open_count[task.judge_key] -= 1
        if not self._open_count[task.judge_key]:
            del self._open_count[task.judge_key]
