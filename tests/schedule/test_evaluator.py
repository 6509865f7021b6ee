"""The evaluator's lifecycle, and the limits that it keeps a solution to."""

import contextlib
import multiprocessing
import os
import resource
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import psutil
import pytest

from harness import Evaluator, HarnessError, Record, Settings, UsageError, limits
from harness.engine.launch import ForkServer
from harness.engine.protocol.evaluating import Order
from harness.engine.protocol.starting import Done, Greet, StartWorker, Tool
from harness.job import Job, Source
from harness.plain import from_plain
from harness.schedule.evaluator import run_order
from harness.system.lock import Lock

from texts import problem, solution, wait_for

PROBLEM = problem("return x.relu()")
RIGHT, WRONG = solution("return x.clamp_min(0)"), solution("return x")


def test_limits_and_a_lying_worker_cost_one_row_each():
    hijack = (
        "import gc, harness.system.channel as c\nline = next(o for o in gc.get_objects() if type(o) is c.Channel)\n"
        "from harness.engine.protocol.calling import Called, Findings\n"
    )
    cases = [
        (RIGHT + "#" * limits.SOURCE_BYTES, "compile_error", "MiB"),
        (
            solution("kept = [b'x' * (1 << 26) for _ in range(16)]\ntime.sleep(30)", "import time"),
            "runtime_error",
            "--memory",
        ),
        (solution("while True:\n    print('x' * (1 << 20))"), "runtime_error", "printed more"),
        (solution("return x.new_zeros(1).expand(1 << 14, 1 << 14)"), "incorrect", "shape"),
        (solution("return [0] * 100_000"), "runtime_error", "limit"),
        (solution("line._connection.sendall(b'\\xff' * 64)\nreturn x", hijack), "crashed", "protocol"),
        (solution("line.send(Called(Findings('many'), True))\nreturn x", hijack), "crashed", "protocol"),
        (solution("line.send(Called(Findings(), True))\nreturn x", hijack), "crashed", "protocol"),
        (solution("os.kill(os.getpid(), 9)\ntime.sleep(30)", "import os, time"), "crashed", "signal 9"),
        (solution("os.kill(os.getpid(), 15)", "import os"), "crashed", "signal 15"),
        (RIGHT, "correct", ""),
    ]
    with Evaluator(Settings(device="cpu", memory_gib=0.9, time_budget_s=0.01)) as evaluator:
        for index, record in evaluator.evaluate_many((PROBLEM, case[0]) for case in cases):
            assert (record.verdict, cases[index][2] in record.reason) == (cases[index][1], True), record.reason


@pytest.mark.slow
def test_a_slow_solution_is_timed_on_fewer_shapes_rather_than_timed_out():
    jittered = problem("return x.relu()", "torch.randn(popcorn_pri.jitter_int(100))")
    with Evaluator(Settings(device="cpu", timeout_s=10)) as evaluator:
        record = evaluator.evaluate(jittered, solution("time.sleep(0.11)\nreturn x.relu()", "import time"))
    assert record.verdict == "correct" and len(record.timings) == 2
    assert any("--timeout" in note for note in record.notes)


def test_a_judge_that_dies_leaves_what_it_printed(evaluator):
    dies = problem("import os\nos.write(2, b'its last words')\nos.kill(os.getpid(), 15)")
    record = evaluator.evaluate(dies, solution("return x"))
    assert record.verdict == "harness_error" and "signal 15" in record.reason and "its last words" in record.log


def test_a_worker_has_ended_only_once_the_process_behind_its_shield_has():
    """Its CUDA context would otherwise be torn down during the next timing."""
    with contextlib.closing(ForkServer()) as server:
        for _ in range(5):
            worker = server.spawn(StartWorker(""))
            worker.send(Greet())
            worker.receive([Done])
            (behind,) = psutil.Process(worker.pid).children()
            worker.end()
            assert not psutil.pid_exists(behind.pid)


@pytest.mark.slow
def test_a_lost_fork_server_is_not_the_solutions_fault():
    with Evaluator(Settings(time_budget_s=0.01)) as evaluator:
        others = psutil.Process().children()
        assert evaluator.evaluate(PROBLEM, RIGHT).verdict == "correct"
        (server,) = set(psutil.Process().children()) - set(others)
        server.kill()
        assert evaluator.evaluate(PROBLEM, RIGHT).verdict == "correct"


def test_judges_and_workers_collect_garbage(evaluator):
    top = "import gc\nassert gc.isenabled()\n"
    record = evaluator.evaluate(top + PROBLEM, top + RIGHT)
    assert record.verdict == "correct", record.reason


def job(name, text, settings=None, problem_text=PROBLEM):
    return Job(Source("p", problem_text), Source(name, text), settings)


@pytest.mark.parametrize("stage", ["building", "checking", "timing"])
def test_a_callback_that_raises_moves_no_verdict_to_another_solution(evaluator, stage):
    def on_stage(_, text):
        if text == stage:
            raise KeyError(text)

    with pytest.raises(KeyError, match=stage):
        list(evaluator.run([job("right", RIGHT + "# cpp_extension")], on_stage))
    assert [evaluator.evaluate(PROBLEM, text).verdict for text in (WRONG, RIGHT)] == ["incorrect", "correct"]


def test_closing_answers_those_who_wait_for_a_builder_or_a_judge():
    stalls = solution("return x", "import time  # cpp_extension\ntime.sleep(600)")
    jobs = [job(str(number), stalls) for number in range(os.cpu_count() + 2)]
    evaluator, building = Evaluator(Settings(device="cpu")), threading.Semaphore(0)
    with ThreadPoolExecutor(len(jobs)) as pool:
        waiting = [pool.submit(list, evaluator.run([one], lambda *_: building.release())) for one in jobs]
        building.acquire()
        wait_for(lambda: len(evaluator._backend._backlog) == len(jobs))
        evaluator.close()
        assert all(isinstance(caller.exception(60), HarnessError) for caller in waiting)


def test_a_forked_child_is_told_to_make_its_own_evaluator(evaluator):
    def in_the_child():
        with pytest.raises(UsageError, match="new Evaluator"):
            evaluator.evaluate(PROBLEM, RIGHT)
        with Evaluator(Settings(device="cpu")) as own:
            assert own.evaluate(PROBLEM, WRONG).verdict == "incorrect"

    assert evaluator.evaluate(PROBLEM, WRONG).verdict == "incorrect"
    child = multiprocessing.get_context("fork").Process(target=in_the_child, daemon=True)
    child.start()
    child.join(120)
    assert child.exitcode == 0
    assert evaluator.evaluate(PROBLEM, RIGHT).verdict == "correct"


@pytest.mark.slow
def test_more_than_1024_open_files():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 4096)), hard))
    with contextlib.ExitStack() as held:
        assert max(held.enter_context(open(os.devnull)).fileno() for _ in range(1100)) > 1024
        with Evaluator(Settings(time_budget_s=0.01)) as evaluator:
            assert evaluator.evaluate(PROBLEM, RIGHT).verdict == "correct"


def test_a_reference_that_hangs_in_a_timed_call_is_the_problems_fault(evaluator):
    short_watchdog = "from harness import limits\nlimits.LEAST_REFERENCE_S = 0\n"
    hangs = "while any(frame.name == 'make_calls' for frame in traceback.extract_stack()):\n    pass\nreturn x.relu()"
    text = problem(hangs, init=short_watchdog).replace("class Model", "import traceback\nclass Model")
    ((_, record),) = evaluator.run([job("right", RIGHT, replace(evaluator.settings, timeout_s=2), text)])
    assert record.verdict == "problem_error" and "in a loop of calls" in record.reason and "--timeout" in record.reason


def test_each_job_has_its_own_settings(evaluator):
    train_only = solution("return x.relu() if self.training else x")
    choices = [replace(evaluator.settings, mode=mode, seed=seed) for mode, seed in (("train", 5), ("eval", 6))]
    found = {j.settings: r for j, r in evaluator.run([job("s", train_only, settings) for settings in choices])}
    assert [(found[s].verdict, found[s].seed, found[s].settings) for s in choices] == [
        ("correct", 5, choices[0]),
        ("incorrect", 6, choices[1]),
    ]
    other = "cpu" if evaluator.card.device == "cuda" else "cuda"
    with pytest.raises(UsageError, match=other):
        list(evaluator.run([job("s", RIGHT, Settings(device=other))]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("forward", "verdict"),
    [
        ("return self.norm(x) + (len(x) != 24)", "incorrect"),
        ("return self.norm(x.clamp_max(500))", "fragile"),
        ("self.calls += 1\nreturn self.norm(x) + (self.calls >= 12)", "incorrect"),
    ],
)
def test_a_stored_failure_can_be_run_again(evaluator, forward, verdict):
    init = "self.norm, self.calls = nn.BatchNorm1d(40), 0"
    text = problem("return self.norm(x)", "torch.randn(popcorn_pri.jitter_int(24), 40)", init=init)
    stored = from_plain(Record, evaluator.evaluate(text, solution(forward, init=init)).to_dict())
    assert stored.verdict == verdict
    order, settings = Order(replay=stored.failures[0].calls), replace(stored.settings, seed=stored.seed)
    again = run_order(evaluator, job("s", stored.source, settings, text), order)
    mended = run_order(evaluator, job("s", solution("return self.norm(x)", init=init), settings, text), order)
    assert again.verdict == verdict and mended.verdict == "correct"
    assert again.failures[0].calls == stored.failures[0].calls[: len(again.failures[0].calls)]


def test_a_tool_watches_an_ordinary_worker_and_has_the_card_alone(evaluator):
    lock = Lock(evaluator.card, "time").files()[1]
    probe = f"flock --nonblock --shared {lock} true || echo the card is taken"
    tool = Tool(("sh", "-c", f'{probe}; "$@"; echo "ended with $?"', "sh"), {"WATCHER": "me"})
    top = "import os, socket\nassert socket.socket(socket.AF_UNIX).connect_ex('nothing') == 1  # only the tool may"
    text = solution("print(os.environ['WATCHER'], self.training)\nreturn x", top)
    record = run_order(evaluator, job("s", text, replace(evaluator.settings, allow_read=[lock])), Order(tool=tool))
    assert [line for line in record.log.splitlines() if "No CUDA runtime" not in line] == [
        "the card is taken",
        "me True",
        "me False",
        "ended with 0",
    ]
