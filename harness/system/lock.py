"""A readers-writer lock on a card, across threads, processes and runs. It is released when its holder dies."""

import contextlib
import fcntl
import os
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager
from enum import Enum
from pathlib import Path

from harness.errors import HarnessError
from harness.job import digest
from harness.system.cards import Card
from harness.system.paths import cache_dir

SLOTS = 32  # parts of a card's memory that can be reserved
_YIELD_S = 5.0  # how long a request for many slots lets smaller requests go first
_WHOLE_CARD_YIELD_S = 20.0  # the same for a request for most of them, since the card idles while it empties
_BEHIND_MOST_YIELD_S = 120.0  # and while another has most of them: to take the rest then would only leave it unused
_LINGER_S = 0.5


class _Hold(Enum):
    NONE, SHARED, LONG_STEP, EXCLUSIVE = range(4)


class Lock:
    """Shared or exclusive. A turnstile keeps a stream of shared holders from starving an exclusive one."""

    def __init__(self, card: Card, purpose: str) -> None:
        """A GPU's lock is the machine's, whatever cache and TMPDIR a run has. The CPU's holds among a cache's runs.

        Neither lies in the cache, which other machines may share.
        """
        folder = "/dev/shm" if os.statvfs("/tmp").f_flag & os.ST_RDONLY else "/tmp"  # as in a read-only container
        self._path = f"{folder}/kernel-harness.{card.uuid or f'cpu-{digest(str(cache_dir()))}'}.{purpose}"
        self._has_slots = purpose == "memory" and bool(card.uuid)
        self._hold, self._descriptors = _Hold.NONE, list[int]()

    def files(self) -> tuple[Path, ...]:
        """Creates them, for a process that will only be allowed to read."""
        kinds = ("turn", "lock", "long.turn", "long.lock", *["most", *range(SLOTS)] * self._has_slots)
        paths = [f"{self._path}.{kind}" for kind in kinds]
        for path in paths:
            os.close(_opened(path))
        return tuple(map(Path, paths))

    @property
    def is_held(self) -> bool:
        return self._hold != _Hold.NONE

    @property
    def is_exclusive(self) -> bool:
        return self._hold == _Hold.EXCLUSIVE

    def shared(self) -> AbstractContextManager[None]:
        return self._as(_Hold.SHARED)

    def long_step(self) -> AbstractContextManager[None]:
        """Shared, for a step that cannot be paused. An exclusive request waits for it before it blocks the others."""
        return self._as(_Hold.LONG_STEP)

    def exclusive(self) -> AbstractContextManager[None]:
        return self._as(_Hold.EXCLUSIVE)

    def released(self) -> AbstractContextManager[None]:
        return self._as(_Hold.NONE)

    def slots(self) -> "Slots":
        return Slots(self._path)

    def is_awaited(self) -> bool:
        """Whether a request waits at the turnstile while this one shares the card."""
        return self._hold == _Hold.SHARED and _is_taken(f"{self._path}.turn")

    def give_way(self) -> None:
        """Lets a waiting exclusive request go first."""
        if self._hold == _Hold.SHARED:
            self._take(_Hold.SHARED)

    @contextlib.contextmanager
    def _as(self, hold: _Hold) -> Iterator[None]:
        before = self._hold
        self._take(hold)
        try:
            yield
        finally:
            self._take(before)

    def _take(self, hold: _Hold) -> None:
        while self._descriptors:
            _unlock(self._descriptors.pop())
        self._hold, kind = hold, fcntl.LOCK_EX if hold == _Hold.EXCLUSIVE else fcntl.LOCK_SH
        long = [f"{self._path}.long"] * (hold in (_Hold.LONG_STEP, _Hold.EXCLUSIVE))
        for path in long + [self._path] * (hold in (_Hold.SHARED, _Hold.EXCLUSIVE)):
            with _turnstile(path):
                self._descriptors.append(_locked(f"{path}.lock", kind))


class Slots:
    """The parts of a card's memory that one process has reserved."""

    def __init__(self, path: str) -> None:
        self._path, self._held = path, dict[int, int]()
        self._held_since = 0.0
        self._sign_of_most: int | None = None  # a lock, which shows others that it has over half of them
        self._lingering: threading.Timer | None = None

    def __len__(self) -> int:
        return len(self._held)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Releases them at the end. Most of a card is kept a moment longer, since the next use often needs it too."""
        if self._lingering:
            self._lingering.cancel()
            self._lingering.join()
        try:
            yield
        finally:
            if len(self) > SLOTS // 2 and time.monotonic() < self._held_since + _WHOLE_CARD_YIELD_S:
                self._lingering = threading.Timer(_LINGER_S, self._keep, [0])
                self._lingering.start()
            else:
                self._keep(0)

    def resize(self, count: int) -> None:
        """To grow, it releases its slots and waits. Requests that have waited long are served one at a time."""
        self._keep(count if count <= len(self) else 0)
        started_s = time.monotonic()
        while len(self) < count:
            with _turnstile(self._path):
                while not self._take_free_slots(count) and time.monotonic() > started_s + self._yield_s(count):
                    time.sleep(0.01)
                self._keep(count if len(self) == count else 0)
            self._held_since = time.monotonic()
            time.sleep(0.02 * (len(self) < count))

    def grow_at_once(self, count: int) -> bool:
        """Only if the slots are free and no other request has its turn. Otherwise it keeps those that it has."""
        before = len(self)
        if (turnstile := _locked_if_free(f"{self._path}.turn")) is not None:
            self._keep(count if self._take_free_slots(count) else before)
            self._held_since = time.monotonic()
            _unlock(turnstile)
        return len(self) == count

    def _yield_s(self, count: int) -> float:
        if _is_taken(f"{self._path}.most"):
            return _BEHIND_MOST_YIELD_S
        return _WHOLE_CARD_YIELD_S if count > SLOTS // 2 else _YIELD_S

    def _take_free_slots(self, count: int) -> bool:
        for slot in (slot for slot in range(SLOTS) if slot not in self._held and len(self) < count):
            if (descriptor := _locked_if_free(f"{self._path}.{slot}")) is not None:
                self._held[slot] = descriptor
        return len(self) == count

    def _keep(self, count: int) -> None:
        while len(self) > count:
            _unlock(self._held.popitem()[1])
        if len(self) > SLOTS // 2 and self._sign_of_most is None:
            self._sign_of_most = _locked(f"{self._path}.most", fcntl.LOCK_SH)
        elif len(self) <= SLOTS // 2 and self._sign_of_most is not None:
            _unlock(self._sign_of_most)
            self._sign_of_most = None


@contextlib.contextmanager
def _turnstile(path: str) -> Iterator[None]:
    turnstile = _locked(f"{path}.turn", fcntl.LOCK_EX)
    try:
        yield
    finally:
        _unlock(turnstile)


def _opened(path: str) -> int:
    """For reading, which is all that `flock` needs. Another user's file in /tmp refuses more, even O_CREAT."""
    try:
        if not os.path.exists(path):
            _create(path)
        return os.open(path, os.O_RDONLY)
    except OSError as error:
        raise HarnessError(
            f"Cannot open the lock {path}: {error.strerror}. Every user must be able to write its folder and read it."
        ) from error


def _create(path: str) -> None:
    """The file is readable by all from its first moment under this name, whatever the umask."""
    with tempfile.NamedTemporaryFile(dir=os.path.dirname(path)) as draft, contextlib.suppress(FileExistsError):
        os.fchmod(draft.fileno(), 0o644)
        os.link(draft.name, path)


def _locked(path: str, kind: int) -> int:
    fcntl.flock(descriptor := _opened(path), kind)
    return descriptor


def _locked_if_free(path: str) -> int | None:
    try:
        fcntl.flock(descriptor := _opened(path), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    return descriptor


def _is_taken(path: str) -> bool:
    if (descriptor := _locked_if_free(path)) is not None:
        _unlock(descriptor)
    return descriptor is None


def _unlock(descriptor: int) -> None:
    fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing is not enough where a forked child has a copy
    os.close(descriptor)
