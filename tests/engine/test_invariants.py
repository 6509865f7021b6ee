"""A verdict follows from problem, solution, settings and seed: not from a shortcut, the order or the company."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from harness import Evaluator, Settings
from harness.job import Job, Source
from harness.schedule.evaluator import warm_up
from harness.system.cards import gpus
from harness.system.paths import cache_dir

from labelled import LABELLED
from texts import ROOT, problem, solution, wait_for

RUNNABLE = [case for case in LABELLED.values() if gpus() or not case.needs_gpu]


def mislabelled(evaluator, cases):
    records = {job.row: record for job, record in evaluator.run([case.job for case in cases])}
    found = ((case, records[case.job.row]) for case in cases)
    return {case.name: (record.verdict, record.reason) for case, record in found if record.verdict not in case.verdicts}


@pytest.fixture(scope="module")
def taking_shortcuts():
    with pytest.MonkeyPatch.context() as patch, Evaluator(Settings(seed=2, time_budget_s=0.01)) as made:
        patch.setenv("PYTHONPATH", str(ROOT / "tests" / "every_problem_costly"))
        warm_up(made)
        patch.undo()
        yield made


def test_the_shortcut_through_eager_changes_no_verdict(taking_shortcuts):
    assert mislabelled(taking_shortcuts, [case for case in RUNNABLE if case.kind == "cancellation"]) == {}


@pytest.mark.slow
def test_dying_in_a_trial_that_the_reference_cannot_take_costs_nothing_at_any_size(evaluator, taking_shortcuts):
    text = problem("return x.sin() * (1 + (x.dtype == torch.float64 and bool(x.mean() > 500)))")
    dies = solution("if x.mean() > 500:\n    os.abort()\nreturn x.sin()", "import os")
    assert [judge.evaluate(text, dies).verdict for judge in (evaluator, taking_shortcuts)] == ["correct"] * 2


def test_a_solution_gets_the_same_verdict_before_and_after_another(evaluator):
    right, wrong = (LABELLED[f"refuses_a_timed_shape-{name}"].job for name in ("any_size", "nominal_size_only"))
    records = [record for job in (wrong, right, wrong) for _, record in evaluator.run([job])]
    assert [record.verdict for record in records] == ["incorrect", "correct", "incorrect"]
    assert len(records[1].timings) == 4 and any("not at this size" in note for note in records[1].notes)


def test_a_truth_that_fails_in_one_solutions_calls_is_not_narrowed_for_the_next(evaluator):
    text = problem(
        "assert x.dtype != torch.float64 or len(x) != 7\nreturn x.exp()", "torch.randn(popcorn_pri.jitter_int(64))"
    )
    at_seven = replace(evaluator.settings, sizes=(7,), check_only=True)
    assert "float64" in evaluator.submit(text, solution("return x.exp()"), at_seven).result().notes[0]
    assert not any("float64" in note for note in evaluator.evaluate(text, solution("return x.exp()")).notes)


def untimed(case):
    return replace(case, job=replace(case.job, settings=replace(case.job.settings, check_only=True)))


@pytest.mark.slow
def test_the_labels_hold_with_the_shortcut_backwards_and_beside_another_evaluator(taking_shortcuts):
    """Both start together on the same files, so they share their caches too."""
    cases = [untimed(case) if case.is_accepted and at % 5 else case for at, case in enumerate(RUNNABLE[::-1])]
    with Evaluator(Settings(seed=4)) as second, ThreadPoolExecutor() as pool:
        assert list(pool.map(mislabelled, (taking_shortcuts, second), (cases, cases[::3]))) == [{}, {}]


def test_a_retry_from_empty_caches_leaves_those_that_another_evaluation_uses(evaluator, tmp_path):
    top = f"""
        import os, pathlib, time
        kept = pathlib.Path(os.environ["TRITON_CACHE_DIR"], {tmp_path.name!r})
        kept.parent.mkdir(exist_ok=True)
        kept.touch()
    """
    forward = """
        assert x.dtype == torch.float32
        while not kept.with_suffix(".go").exists():
            kept.with_suffix(".in_use").touch()
            time.sleep(0.05)
        assert kept.stat().st_ino == self.inode
        return -x
    """
    text = solution(forward, top, init="self.file = kept.open()\nself.inode = kept.stat().st_ino")
    job = Job(Source("p", problem("return -x")), Source("s", text))
    settings = replace(evaluator.settings, check_only=True)
    with Evaluator(replace(settings, precision="bf16")) as other, ThreadPoolExecutor() as pool:
        waiting = pool.submit(lambda: next(evaluator.run([replace(job, settings=settings)]))[1])
        wait_for(lambda: any(cache_dir().rglob(f"{tmp_path.name}.in_use")))
        assert next(other.run([job]))[1].verdict == "runtime_error"
        next(cache_dir().rglob(f"{tmp_path.name}.in_use")).with_suffix(".go").touch()
        assert waiting.result().verdict == "correct", waiting.result().reason
