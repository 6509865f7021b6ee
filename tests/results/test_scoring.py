import itertools

import pytest

from harness.record import Verdict
from harness.results.scoring import fast_p, geometric_mean_speedup, pass_at_k, speedup_of

from made_records import record, speedup


def test_the_speedup_is_the_geometric_mean_of_train_and_eval():
    assert speedup_of(record(train=1.0, eval=4.0)) == pytest.approx(2.0)
    assert speedup_of(record(speedups={"eval": speedup(3.0), "backward": speedup(9.0)})) == 3.0
    assert speedup_of(record(verdict=Verdict.INVALID)) is None


@pytest.mark.parametrize("p", [0.8, 1.0, 1.5, 3.0])
def test_the_threshold_is_strict(p):
    assert fast_p([record(train=p)], p) == 0
    assert fast_p([record(train=p * 1.001)], p) == 1


def test_what_counts_as_a_miss():
    records = [record(problem=verdict.value, verdict=verdict) for verdict in Verdict]
    assert fast_p(records, 1) == 2 / 11
    assert fast_p(records, 1, problems=13) == 2 / 13
    assert pass_at_k(records, 1, problems=13) == 2 / 13
    assert fast_p([], 1) == fast_p([record(verdict=Verdict.NEEDS_GPU)], 1) == 0


def test_a_problem_counts_once_by_its_best_solution():
    records = [record("a", 0.5), record("b", 2.0), record("c", 3.0), record(train=12.0, problem="q")]
    assert fast_p(records, 1) == 1
    assert geometric_mean_speedup(records) == pytest.approx(6.0)
    assert geometric_mean_speedup([record(verdict=Verdict.INCORRECT)]) is None


@pytest.mark.parametrize("k", [1, 2, 3, 5, 9])
def test_pass_at_k_matches_counting_every_draw(k):
    verdicts = [Verdict.CORRECT, Verdict.FRAGILE, Verdict.INCORRECT, Verdict.TIMEOUT, Verdict.HARNESS_ERROR]
    records = [record(verdict.value, verdict=verdict) for verdict in verdicts]
    draws = [any(verdict.accepted for verdict in draw) for draw in itertools.combinations(verdicts, min(k, 5))]
    assert pass_at_k(records, k) == pytest.approx(sum(draws) / len(draws))
