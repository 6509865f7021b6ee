"""Timing from end to end, on a scripted clock, so that every figure is exact."""

import csv
import os
from dataclasses import replace
from statistics import median

import pytest

from harness import Evaluator, Settings
from harness.results.store import Store
from harness.system.cores import Cores
from harness.system.lock import Lock

from texts import ROOT, lay_out, problem, run_eval, solution

SPEND = "import time\ntime.spend_us({})\nreturn x.relu()"
DIFFERS_BY_PROCESS = "import os, psutil\n" + SPEND.format(  # in a PID namespace, each has the same id
    "3000 + (os.getpid() + int(psutil.Process().create_time() * 10)) % 97 * 30"
)
COUNTER = "import itertools\ncalls = itertools.count()"
SOLUTIONS = {
    "by_mode": "100 if self.training else 400",
    "by_shape": "200 if len(x) == 64 else 1600",
    "with_outliers": "90_000 if next(calls) % 10 == 0 else 3200",
    "unsteady": "4000 * 4 ** (next(calls) * 7 % 16 / 16)",
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scripted")
    text = problem(SPEND.format(800), "torch.randn(popcorn_pri.jitter_int(64))")
    flags = lay_out(folder, text, **{n: solution(SPEND.format(us), COUNTER) for n, us in SOLUTIONS.items()})
    scripted = os.environ | {"PYTHONPATH": str(ROOT / "tests" / "scripted_clock")}
    assert run_eval(*flags, "--device", "cpu", "--time-budget", 0.01, "--strict", env=scripted).returncode == 0
    with (folder / "results" / "results.csv").open(encoding="utf-8-sig") as file:
        rows = {row["solution"]: row for row in csv.DictReader(file)}
    return rows, {record.solution: record for record in Store(folder / "results").read().records}


def figures(row, *columns):
    return [float(row[column]) for column in columns]


def test_each_mode_has_its_own_times_and_speedup(results):
    columns = ("time_us_train", "time_us_eval", "eager_us_train", "speedup_train", "speedup_eval", "wall_us_eval")
    assert figures(results[0]["by_mode"], *columns) == [100, 400, 800, 8, 2, 400]
    assert not results[1]["by_mode"].gpu_speedups


def test_the_speedup_is_the_geometric_mean_over_the_shapes(results):
    assert figures(results[0]["by_shape"], "nominal_speedup_eval", "speedup_eval") == [4, 1]
    assert [timing.speedup.value for timing in results[1]["by_shape"].timings] == pytest.approx([4, 0.5, 0.5] * 2)


def test_outliers_do_not_move_the_speedup(results):
    assert figures(results[0]["with_outliers"], "speedup_train", "speedup_eval") == [0.25, 0.25]
    assert max(us for timing in results[1]["with_outliers"].timings for us in timing.solution_us) == 90_000


def test_unsteady_times_give_a_wide_interval_and_a_caution(results):
    steady, unsteady = (results[0][name] for name in ("by_mode", "unsteady"))
    low, high = figures(unsteady, "speedup_eval_low", "speedup_eval_high")
    assert low < 0.1 < high and high / low > 1.2 and "noisy" in unsteady["cautions"]
    assert figures(steady, "speedup_eval_low", "speedup_eval_high") == [2, 2] and not steady["cautions"]


def test_a_long_call_gets_several_samples_from_each_side(scripted):
    (timing, _) = scripted.evaluate(problem(SPEND.format(300_000)), solution(SPEND.format(100_000))).timings
    assert (timing.speedup.value, len(timing.solution_us), len(timing.eager_processes)) == (3, 6, 3)


def test_a_very_long_call_is_sampled_three_times(scripted):
    (timing, _) = scripted.evaluate(problem(SPEND.format(150_000)), solution(SPEND.format(300_000))).timings
    assert (timing.speedup.value, timing.processes[0]) == (0.5, 3)


def test_others_may_use_the_card_during_long_checks_of_timed_calls(scripted, tmp_path):
    """The reference notes whether each such check has the card to itself. The first shows how long they take."""
    log, lock = tmp_path / "log", Lock(scripted.card, "time").files()[1]
    notes_the_hold = f"""
import fcntl, traceback
from harness.engine.judge.measure import sampler
sampler._LONG_CHECK_S = 0.0
if any(frame.name == "check_made_call" for frame in traceback.extract_stack()):
    with open({str(lock)!r}) as lock, open({str(log)!r}, "a") as log:
        try:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            print("shared", file=log)
        except BlockingIOError:
            print("alone", file=log)
"""
    text = problem(notes_the_hold + SPEND.format(100))
    record = scripted.submit(text, solution(SPEND.format(100)), replace(scripted.settings, mode="eval")).result()
    first, *others = log.read_text().split()
    assert (record.verdict, first, set(others)) == ("correct", "alone", {"shared"})


def test_a_timing_need_not_wait_for_all_the_calls_of_an_answer(scripted, tmp_path):
    """The first call in float64 lets a timing ask for the card. The next call notes whether it has had it."""
    asks_for_the_card = f"""
import threading
from harness.system.cards import find_cards
from harness.system.lock import Lock
lock, state = lambda: Lock(find_cards("cpu")[0], "time"), globals()
def timing():
    with lock().exclusive():
        state["has_timed"] = True
if state.get("has_asked"):
    print(state.get("has_timed"), file=open({str(tmp_path / "log")!r}, "a"))
elif x.dtype == torch.float64:
    state["has_asked"] = True
    with (sharer := lock()).shared():
        threading.Thread(target=timing).start()
        while not sharer.is_awaited():
            pass
return x.relu()
"""
    settings = replace(scripted.settings, check_only=True)
    assert scripted.submit(problem(asks_for_the_card), solution("return x.relu()"), settings).result().verdict.accepted
    assert set((tmp_path / "log").read_text().split()) == {"True"}


def test_a_blocks_outputs_are_freed_without_a_garbage_collection(scripted):
    """Its own buffer makes the worker copy outputs. The second output is new in each call."""
    top = "import gc, weakref\ngc.disable()\nmade = []"
    forward = """
import time
time.spend_us(500)
made.append(weakref.ref(new := -x))
assert sum(one() is not None for one in made) <= 8, "outputs of earlier blocks are still there"
return torch.clamp_min(x, 0, out=self.out), new"""
    text = problem("import time\ntime.spend_us(500)\nreturn x.relu(), -x")
    record = scripted.evaluate(text, solution(forward, top, init="self.out = torch.empty(24, 40)"))
    assert record.verdict == "fragile" and record.speedups and "overwritten" in record.reason, record.reason


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_only_timed_calls_run_on_the_reserved_core(monkeypatch, tmp_path):
    general, reserved = sorted(os.sched_getaffinity(0))[:2]
    monkeypatch.setattr("harness.schedule.local.cores_for", lambda _: Cores((general,), (reserved,), (general,)))
    log = tmp_path / "log"
    notes_its_cores = f"""
import os, traceback
is_timed = any(frame.name == "make_calls" for frame in traceback.extract_stack())
print(is_timed, *os.sched_getaffinity(0), file=open({str(log)!r}, "a"))
return x.relu()"""
    with Evaluator(Settings(device="cpu", mode="eval", time_budget_s=0.01, sandbox="off")) as evaluator:
        assert evaluator.evaluate(problem("return x.relu()"), solution(notes_its_cores)).verdict == "correct"
    lines = log.read_text().splitlines()
    assert {line for line in lines if line.startswith("True")} == {f"True {reserved}"}
    assert set(lines[:8]) == {f"False {general}"} and lines.count(f"False {general}") > 16  # the stress trials too


def test_a_problems_solutions_share_one_timing_of_eager(scripted):
    text = problem(DIFFERS_BY_PROCESS)
    slow, fast = (scripted.evaluate(text, solution(SPEND.format(us))).timings[0] for us in (1001, 1000))
    assert slow.eager_us == fast.eager_us and len(set(fast.eager_us)) > 1
    assert slow.speedup.value < fast.speedup.value


def test_a_solution_whose_processes_differ_is_timed_in_several(scripted):
    settings = replace(scripted.settings, mode="eval", time_budget_s=0.1)
    (timing,) = scripted.submit(problem(DIFFERS_BY_PROCESS), solution(DIFFERS_BY_PROCESS), settings).result().timings
    assert len(timing.processes) >= 3 and timing.speedup.high > 1.001 * timing.speedup.low
    assert timing.time.value_us == median(timing.solution_us)


def test_one_whose_timed_calls_take_long_to_check_is_timed_in_one(scripted):
    takes_long = """
import time, traceback
from harness import limits
if any(frame.name == "check_made_call" for frame in traceback.extract_stack()):
    limits.SLOW_S = 1.0
    time.sleep(1)
"""
    settings = replace(scripted.settings, mode="eval", time_budget_s=0.1)
    (timing,) = (
        scripted.submit(problem(takes_long + DIFFERS_BY_PROCESS), solution(DIFFERS_BY_PROCESS), settings)
        .result()
        .timings
    )
    assert len(timing.processes) == 1


def test_timed_inputs_are_fresh_and_do_not_follow_from_the_seed(scripted, tmp_path):
    seen, records = [], []
    for run in range(2):
        text = solution(f"print(float(x.sum()), file=open({str(tmp_path / str(run))!r}, 'a'))\n" + SPEND.format(4000))
        records.append(scripted.evaluate(problem(SPEND.format(4000)), text))
        seen.append((tmp_path / str(run)).read_text().split())
    assert seen[0][:8] == seen[1][:8] and set(seen[0][8:14]).isdisjoint(seen[1]) and len(set(seen[0][8:14])) == 6
    assert records[0].timing_seed != records[1].timing_seed


def test_a_reused_output_buffer_is_copied_and_stays_fragile(scripted):
    reuses = solution(
        "import time\ntime.spend_us(100)\nreturn torch.clamp_min(x, 0, out=self.out)",
        init="self.out = torch.empty(24, 40)",
    )
    record = scripted.evaluate(problem(SPEND.format(200)), reuses)
    assert (record.verdict, record.speedups["eval"].value) == ("fragile", 2), record.reason
    assert any("include a copy" in note for note in record.notes)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("forward", "inputs", "init"),
    [
        ("return x[x > 0]", "torch.randn(24, 40)", "pass"),
        ("return x[x > 2.9]", "torch.randn(24, 40)", "pass"),
        ("return x.t()[::2], {'sum': x.sum(), 'row': x[0].expand(3, -1)}", "torch.randn(24, 40)", "pass"),
        ("return x.mul_(2)", "torch.randn(24, 40)", "pass"),
        ("return x.conj(), x.real.to_sparse()", "torch.randn(24, 40, dtype=torch.cfloat)", "pass"),
        ("import random\nreturn x * random.random()", "torch.randn(24, 40)", "pass"),
        (
            "self.n += 1\nreturn self.ring[self.n % 5].copy_(x)",
            "torch.randn(40)",
            "self.n = 0\nself.register_buffer('ring', torch.zeros(5, 40))",
        ),
    ],
)
def test_any_kind_of_result_can_be_timed(evaluator, forward, inputs, init):
    settings = replace(evaluator.settings, mode="eval")
    record = evaluator.submit(problem(forward, inputs, init=init), "ModelNew = Model", settings).result()
    assert record.verdict == "correct" and record.speedups, record.reason


@pytest.mark.slow
def test_a_long_time_budget_does_not_make_a_right_solution_a_timeout(scripted):
    uneven = solution(
        "import random, time\ntime.sleep(0.002)\n" + SPEND.format("random.SystemRandom().uniform(3e4, 3.3e4)")
    )
    settings = replace(scripted.settings, mode="eval", timeout_s=4, time_budget_s=600)
    record = scripted.submit(problem(SPEND.format(30_000)), uneven, settings).result()
    assert record.verdict == "correct", record.reason
