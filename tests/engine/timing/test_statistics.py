"""Seeded properties of speedups and their intervals."""

import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.engine.device.base import TracedCall
from harness.engine.judge.measure.blocks import BlockTime
from harness.engine.timing import statistics
from harness.engine.timing.statistics import Spread, between, half_width, speedup, undisturbed
from harness.record import Launch
from harness.record.means import mean_speedup

processes = st.lists(st.lists(st.floats(1, 1e6), min_size=3, max_size=20), min_size=1, max_size=5)


def estimate(processes, **options):
    return statistics.estimate([processes], **options)


@given(processes, processes, st.floats(0.1, 10))
def test_a_speedup_lies_in_its_interval_and_scales(first, second, factor):
    found, inverse = speedup(estimate(first), estimate(second)), speedup(estimate(second), estimate(first))
    assert found.low <= found.value <= found.high
    assert found.low * inverse.high == pytest.approx(1)
    scaled = estimate([[factor * time for time in samples] for samples in first])
    assert speedup(scaled, estimate(second)).value == pytest.approx(factor * found.value)
    assert mean_speedup([found, inverse]).value == pytest.approx(1)


@pytest.mark.parametrize(("own_processes", "differ_by"), [(1, 0), (1, 0.05), (2, 0.05), (3, 0), (3, 0.05), (6, 0.2)])
def test_intervals_cover_the_truth_under_skewed_noise_and_processes_that_differ(own_processes, differ_by):
    rng = random.Random(own_processes)

    def sampled(time, count):
        centres = [time * math.exp(rng.gauss(0, differ_by)) for _ in range(count)]
        return [[centre * (1 + rng.expovariate(30)) for _ in range(8)] for centre in centres]

    def interval():
        eager = sampled(200, 5)
        return speedup(estimate(eager), estimate(sampled(100, own_processes), like=between([eager])))

    assert sum(found.low <= 2 <= found.high for found in (interval() for _ in range(1000))) >= 0.93 * 1000


@pytest.mark.parametrize(("shared", "own"), [(0.05, 0), (0, 0.05)])
def test_the_mean_over_shapes_cancels_only_what_its_shapes_do_not_share(shared, own):
    rng = random.Random(1)

    def sampled():
        drifts = [rng.gauss(0, shared) for _ in range(5)]
        return [[[100 * math.exp(drift + rng.gauss(0, own))] * 4 for drift in drifts] for _ in range(4)]

    times = [statistics.estimate(sampled()).time for _ in range(1000)]
    assert sum(time.low_us <= 100 <= time.high_us for time in times) >= 0.92 * 1000
    typical = sorted(math.log(time.high_us / time.value_us) for time in times)[500]
    assert typical == pytest.approx(2.78 * (shared + own / 2) * (1.43 / 5) ** 0.5, rel=0.2)


def test_processes_that_agree_give_a_narrow_interval_and_those_that_differ_a_wide_one():
    agreeing, differing = ([[time] * 6 for time in times] for times in ((100, 100.1, 99.9), (100, 110, 90)))
    narrow, wide = (half_width(speedup(estimate(side), estimate([[1.0] * 6]))) for side in (agreeing, differing))
    assert narrow < 0.003 and wide > 0.2


@pytest.mark.parametrize(("freedom", "factor"), [(1, 12.71), (2, 4.30), (4, 2.78), (5, 2.57), (10, 2.23), (60, 2.00)])
def test_the_factor_is_students(freedom, factor):
    assert Spread(1, freedom).half_width == pytest.approx(factor, abs=0.015)


def test_disturbances_that_are_commoner_on_one_side_do_not_move_a_speedup():
    rng = random.Random(0)
    delayed = lambda share: [5 + (rng.random() < share) * rng.uniform(2, 3) for _ in range(20)]  # noqa: E731
    assert speedup(*(estimate([undisturbed(delayed(share), 128)]) for share in (0.7, 0.3))).value == 1


def test_one_fast_block_does_not_set_the_time_and_single_calls_are_all_kept():
    assert estimate([undisturbed([10, 10, 1, 10, 10, 10], 128)]).value_us == 10
    assert undisturbed([10, 30, 20, 40, 25, 35], 1) == [10, 30, 20, 40, 25, 35]


def test_a_late_reading_of_the_outputs_is_charged():
    usual, late = (BlockTime(10, 1200, reading_us).call_us(200, 400) for reading_us in (420, 1460))
    assert (usual, late) == pytest.approx((100, 200))


@pytest.mark.parametrize(("gap_us", "time_us"), [(-10, 10), (-4, 16), (0.5, 20.5), (1.1, 21), (3.5, 21), (40, 21)])
def test_a_gap_between_kernels_counts_as_in_a_cuda_graph(gap_us, time_us):
    launches = (Launch("a", 0, 10, 7, True), Launch("b", 10 + gap_us, 10, 7, True))
    assert TracedCall(launches, False).time_us == pytest.approx(time_us)
