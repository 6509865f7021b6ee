"""Seeded properties of speedups and their intervals."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.engine.device.base import TracedCall
from harness.engine.timing.statistics import StoppingRule, best_of_two, geometric_mean, speedup
from harness.record import Launch

samples = st.lists(st.floats(1, 1e6), min_size=16, max_size=80)


@given(samples, samples, st.floats(0.1, 10))
def test_a_speedup_lies_in_its_interval_and_scales(first, second, factor):
    found, inverse = speedup(first, second, "cupti"), speedup(second, first, "cupti")
    assert found.low < found.value < found.high
    assert found.low * inverse.high == pytest.approx(1)
    assert speedup([factor * time for time in first], second, "cupti").value == pytest.approx(factor * found.value)
    assert geometric_mean([found, inverse]).value == pytest.approx(1)


@pytest.mark.parametrize("count", [16, 64, 256])
def test_intervals_cover_the_truth_under_skewed_noise(count):
    rng = random.Random(count)
    noisy = lambda time: [time * (1 + rng.expovariate(10)) for _ in range(count)]  # noqa: E731
    intervals = [speedup(noisy(200), noisy(100), "cupti") for _ in range(400)]
    assert sum(interval.low <= 2 <= interval.high for interval in intervals) >= 0.95 * 400


def test_delays_that_are_commoner_on_one_side_do_not_move_a_speedup():
    rng = random.Random(0)
    delayed = lambda share: [5 + (rng.random() < share) * rng.uniform(0.1, 1) for _ in range(256)]  # noqa: E731
    assert speedup(best_of_two(delayed(0.55)), best_of_two(delayed(0.3)), "cupti").value == 1


def test_sampling_stops_when_tight_or_out_of_time():
    rule, steady, noisy = StoppingRule(budget_s=1), [100.0] * 32, [100.0 + i for i in range(32)]
    assert rule.is_done(steady, steady, "cupti", 0) and rule.is_done(noisy, noisy, "cupti", 1)
    assert not rule.is_done(noisy, steady, "cupti", 0.9) and not rule.is_done(steady[:15], steady[:15], "cupti", 0)
    assert rule.is_done(steady[:16], steady[:16], "cupti", 0)


@pytest.mark.parametrize(("gap_us", "time_us"), [(-4, 16), (0.5, 20.5), (1.1, 21), (3.5, 21), (40, 60)])
def test_launch_gaps_count_alike_and_stalls_in_full(gap_us, time_us):
    launches = (Launch("a", 0, 10, 7, True), Launch("b", 10 + gap_us, 10, 7, True))
    assert TracedCall(launches, False).time_us == pytest.approx(time_us)
