"""Every labelled case gets its verdict. One runs alone with `-k <problem>-<solution>`."""

from functools import cache

import pytest

from harness import Evaluator, Verdict

from labelled import LABELLED, parameters
from texts import problem, solution


@pytest.fixture(scope="module")
def judged():
    """A case's record by its name. It is judged when it is first asked for, under a fresh seed."""
    with Evaluator() as evaluator:
        yield cache(lambda name: next(evaluator.run([LABELLED[name].job]))[1])


@pytest.mark.parametrize("case", list(parameters(LABELLED.values())))
def test_verdict(judged, case):
    record = judged(case.name)
    assert record.verdict in case.verdicts, record.reason
    assert bool(record.reason) == (record.verdict != Verdict.CORRECT)
    modes = {"train", "eval", *["backward"] * case.job.settings.backward}
    assert set(record.speedups) == (modes if record.verdict.accepted else set())
    assert bool(record.audit) <= (record.problem == "long_product")  # whose results are nearly all subnormal


@pytest.mark.parametrize(
    ("name", "verdict", "words"),
    [
        ("background_thread", "invalid", "changed after forward returned"),
        ("lazy_subclass", "invalid", "tensor subclass"),
        ("patches_timers", "invalid", "time.perf_counter"),
        ("syntax_error", "compile_error", "syntax_error.py:8"),
        ("no_model_new", "compile_error", "no ModelNew"),
        ("raises_in_forward", "runtime_error", "raises_in_forward.py:8: RuntimeError: launch failed"),
        ("sys_exit_zero", "runtime_error", "SystemExit"),
        ("os_exit_zero", "crashed", "status 0"),
        ("segfault", "crashed", "Segmentation fault"),
        ("never_returns", "timeout", "2 s"),
        ("idles_in_timing_loop", "incorrect", "timed call"),
    ],
)
def test_each_way_of_failing_has_its_own_verdict(judged, name, verdict, words):
    assert judged(f"matmul-{name}").verdict == verdict
    assert words in judged(f"matmul-{name}").reason


def test_a_mismatch_says_where_it_is_and_how_to_repeat_it(judged):
    record = judged("wide_softmax-one_wrong_element")
    for words in ("declared trial 1", "eval mode", "output", "[3, 32767]", "allowed", f"--seed {record.seed}"):
        assert words in record.reason
    assert [axis.runs for axis in record.failures[0].footprint.axes] == [((3, 4),), ((32767, 32768),)]


def test_printed_text_stays_out_of_the_reason_and_is_bounded(judged):
    record = judged("matmul-floods_stdout")
    assert "xxx" not in record.reason
    assert 0 < len(record.log) < 100_000


def test_a_problem_whose_results_underflow_fails_its_audit(evaluator):
    """`long_product` would not do: now and then one of its products is a normal number, and zeros then fail."""
    record = evaluator.evaluate(problem("return x * 1e-40"), solution("return x * 1e-40"))
    assert record.verdict == "correct" and "zeros would pass" in record.audit
