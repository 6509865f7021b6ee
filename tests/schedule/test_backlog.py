"""The policy that picks the next task and its judge."""

from dataclasses import dataclass

from hypothesis import given
from hypothesis import strategies as st

from harness.schedule.backlog import OVERTAKEN_S, TASKS_PER_JUDGE, Backlog


@dataclass(eq=False)
class Task:
    judge_key: str
    submitted_s: float


def backlog_of(ready, building=""):
    """A task for each letter, which names its problem. They came a second apart."""
    backlog, tasks = Backlog(), [Task(key, at) for at, key in enumerate([*ready, *building])]
    for task in tasks:
        backlog.add(task)
    for task in tasks[: len(ready)]:
        backlog.make_ready(task)
    return backlog, tasks


def started(backlog, judges):
    """The problems that this many new judges get."""
    return [taken[0].judge_key for _ in range(judges) if (taken := backlog.take([""], 0))]


def test_each_problem_gets_a_judge_before_any_gets_a_second():
    assert started(backlog_of("aaaabbc")[0], 5) == list("abcaa")


def test_a_warm_judge_keeps_its_problem():
    backlog, tasks = backlog_of("ab")
    assert backlog.take(["", "b"], 0) == (tasks[1], 1)


def test_a_warm_judge_does_not_starve_an_older_problem():
    backlog, (early, late) = backlog_of("ab")
    late.submitted_s = OVERTAKEN_S + 1
    assert backlog.take(["b"], 0) == (early, 0)


def test_the_judge_whose_problem_has_the_fewest_tasks_left_gives_up_its_reference():
    backlog, tasks = backlog_of("a", building="bbc")
    assert backlog.take(["b", "c", "done", ""], 0) == (tasks[0], 2)


def test_while_another_problem_builds_only_a_long_line_gets_a_second_judge():
    assert started(backlog_of("a" * TASKS_PER_JUDGE, building="b")[0], 3) == ["a"]
    assert started(backlog_of("a" * (TASKS_PER_JUDGE + 1), building="b")[0], 3) == ["a", "a"]


def test_a_large_cluster_is_filled_however_the_tasks_are_ordered():
    backlog, _ = backlog_of([str(problem) for problem in range(50) for _ in range(100)])
    problems = started(backlog, 500)
    assert len(problems) == 500 and {problems.count(problem) for problem in set(problems)} == {10}


def test_a_deferred_task_goes_last_or_once_it_has_waited_long_enough():
    backlog, (slow, other) = backlog_of("aa")
    backlog.defer(slow, until_s=100)
    assert backlog.take(["a"], 99) == (other, 0)
    assert backlog.take(["a"], 99) is None and backlog.take(["a"], 100) == (slow, 0)
    backlog.defer(slow, until_s=200)
    backlog.remove(other)
    assert backlog.take(["a"], 101) == (slow, 0)


def test_deferred_tasks_start_one_at_a_time_so_that_a_new_one_need_not_wait_for_all():
    backlog, slow = backlog_of("aaa")
    for task in slow:
        backlog.defer(task, until_s=100)
    assert backlog.take(["a"], 0) == (slow[0], 0)
    backlog.add(new := Task("a", 9)), backlog.make_ready(new)
    assert backlog.take(["a"], 0) == (new, 0)


def test_a_task_can_go_back_to_the_front_and_a_removed_one_stays_out():
    backlog, (moved, removed, other) = backlog_of("aaa")
    backlog.take([""], 0)
    backlog.make_ready(moved, first=True)
    backlog.remove(removed), backlog.make_ready(removed)
    assert [backlog.take(["a"], 0) for _ in range(3)] == [(moved, 0), (other, 0), None]


@given(st.text("abcd", max_size=30), st.integers(1, 5), st.randoms(use_true_random=False))
def test_every_task_runs_once_whatever_the_order_of_builds_and_finishes(problems, judges, random):
    backlog, building = backlog_of("", building=problems)
    idle, running, done = [""] * judges, [], []
    while building or running:
        events = random.choice([own for own in (building, running) if own])
        task = events.pop(random.randrange(len(events)))
        if events is building:
            backlog.make_ready(task)
        else:
            backlog.remove(task), done.append(task.submitted_s), idle.append(task.judge_key)
        while taken := backlog.take(idle, 0):
            assert taken[0].judge_key == idle.pop(taken[1]) or taken[0].judge_key not in idle
            running.append(taken[0])
    assert sorted(done) == list(range(len(problems))) and not backlog
