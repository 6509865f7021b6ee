"""A card's lock is the machine's."""

import os
import stat
import subprocess
import sys
import threading
import uuid
from dataclasses import replace

import pytest

from harness.system.cards import find_cards
from harness.system.lock import SLOTS, Lock

from texts import ROOT


def test_it_holds_across_caches_and_tmpdirs_and_other_users_can_take_it(monkeypatch, tmp_path):
    card, locks, umask = replace(find_cards("cpu")[0], uuid=f"test-{uuid.uuid4()}"), [], os.umask(0o077)
    for name in ("mine", "theirs"):
        for variable in ("TMPDIR", "HARNESS_CACHE_DIR"):
            monkeypatch.setenv(variable, str(tmp_path / name))
        locks.append(Lock(card, "time"))
    files, order = locks[0].files(), []
    os.umask(umask)

    def take():
        with locks[1].shared():
            order.append("theirs")

    try:
        assert all(file.stat().st_mode & stat.S_IROTH for file in files)
        with locks[0].exclusive():
            (waiter := threading.Thread(target=take)).start()
            waiter.join(0.2)
            order.append("mine")
        waiter.join()
        assert order == ["mine", "theirs"]
    finally:
        for file in files:
            file.unlink()


@pytest.mark.skipif(os.getuid() != 0, reason="only root can become another user")
def test_it_holds_against_another_user():
    card, umask = replace(find_cards("cpu")[0], uuid=f"test-{uuid.uuid4()}"), os.umask(0o777)
    code = (
        "import os\nfrom harness.system.cards import Card\nfrom harness.system.lock import Lock\n"
        f"os.setuid(65534)\nprint('asking', flush=True)\nwith Lock({card!r}, 'time').exclusive():\n    print('holding')"
    )
    try:
        with (lock := Lock(card, "time")).shared():
            other = subprocess.Popen(
                [sys.executable, "-c", code], stdout=subprocess.PIPE, text=True, cwd=ROOT, umask=0o22
            )
            assert other.stdout.readline() == "asking\n"
            with pytest.raises(subprocess.TimeoutExpired):
                other.wait(0.3)
        assert other.communicate(timeout=60)[0] == "holding\n"
    finally:
        os.umask(umask)
        for file in lock.files():
            file.unlink()


@pytest.fixture
def locks():
    card = replace(find_cards("cpu")[0], uuid=f"test-{uuid.uuid4()}")
    yield lambda purpose="time": Lock(card, purpose)
    for file in (*Lock(card, "time").files(), *Lock(card, "memory").files()):
        file.unlink()


def started(work):
    (thread := threading.Thread(target=work, daemon=True)).start()
    thread.join(0.2)
    return thread


def test_sharers_go_on_while_a_timing_waits_for_a_long_step(locks):
    order = []

    def hold(how, name):
        with how():
            order.append(name)

    with locks().long_step():
        timing = started(lambda: hold(locks().exclusive, "timing"))
        started(lambda: hold(locks().shared, "check")).join()
        next_step = started(lambda: hold(locks().long_step, "next long step"))
    timing.join(), next_step.join()
    assert order == ["check", "timing", "next long step"]


def test_a_small_reservation_overtakes_a_large_one_only_for_a_while(locks, monkeypatch):
    monkeypatch.setattr("harness.system.lock._WHOLE_CARD_YIELD_S", 1.0)
    first, large, small = (locks("memory").slots() for _ in range(3))
    first.resize(4)
    waiter = started(lambda: large.resize(SLOTS))
    small.resize(SLOTS - 4)
    small.resize(0)
    waiter.join(1.2)
    late = started(lambda: small.resize(1))
    assert (len(large), len(small)) == (SLOTS - 4, 0)
    first.resize(0), waiter.join()
    large.resize(SLOTS - 1), late.join()
    assert (len(large), len(small)) == (SLOTS - 1, 1)


def test_a_reservation_that_waits_behind_most_of_the_card_leaves_the_rest_to_small_ones(locks, monkeypatch):
    monkeypatch.setattr("harness.system.lock._WHOLE_CARD_YIELD_S", 0.0)
    first, second, small = (locks("memory").slots() for _ in range(3))
    first.resize(20)
    waiter = started(lambda: second.resize(20))
    started(lambda: small.resize(SLOTS - 20)).join(10)
    assert (len(second), len(small)) == (0, SLOTS - 20)
    first.resize(0), waiter.join()
    assert len(second) == 20


def test_a_reservation_grows_at_once_only_into_free_slots_that_nobody_waits_for(locks, monkeypatch):
    monkeypatch.setattr("harness.system.lock._WHOLE_CARD_YIELD_S", 0.0)
    own, other, whole = (locks("memory").slots() for _ in range(3))
    own.resize(4), other.resize(16)
    assert own.grow_at_once(8) and not own.grow_at_once(17) and len(own) == 8
    waiter = started(lambda: whole.resize(SLOTS))
    while len(whole) < 8:
        waiter.join(0.05)
    other.resize(0)
    assert not own.grow_at_once(9)
    own.resize(0), waiter.join()


def test_most_of_a_card_is_kept_for_the_next_use_and_given_up_soon_without_one(locks, monkeypatch):
    monkeypatch.setattr("harness.system.lock._LINGER_S", 1.0)
    large, small = (locks("memory").slots() for _ in range(2))
    with large.in_use():
        large.resize(SLOTS)
    waiter = started(lambda: small.resize(1))
    with large.in_use():
        waiter.join(1.2)
        assert (len(large), len(small)) == (SLOTS, 0)
    waiter.join()
    assert (len(large), len(small)) == (0, 1)


@pytest.mark.parametrize(("count", "patience_s"), [(SLOTS // 2, 60), (SLOTS, 0)])
def test_a_small_or_long_held_reservation_is_given_back_at_once(locks, monkeypatch, count, patience_s):
    monkeypatch.setattr("harness.system.lock._WHOLE_CARD_YIELD_S", patience_s)
    with (slots := locks("memory").slots()).in_use():
        slots.resize(count)
    assert len(slots) == 0
