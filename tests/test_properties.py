"""Seeded properties of the pure parts: comparison, statistics, the paired-file split and the protocol."""

import ast
import contextlib
import math
import random
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness.catalog import split
from harness.compare import distance
from harness.compare.distance import Magnitude, measure
from harness.compare.tolerance import DECLARED_SHARE, Yardstick
from harness.compare.values import Expected, compare_values
from harness.device.base import Reading, TracedCall
from harness.device.redzones import untouchable
from harness.model.leaves import Leaf, Outline
from harness.model.state import Entry
from harness.plain import from_plain
from harness.process.channel import Decoder, Garbled, encode
from harness.process.staging import Staging, windows
from harness.results.record import Launch
from harness.timing.statistics import StoppingRule, best_of_two, geometric_mean, speedup
from harness.worker.faults import Fault

shapes = st.lists(st.integers(1, 9), min_size=1, max_size=4).map(tuple)
seeds = st.integers(0, 2**32)
scales = st.sampled_from([1e-20, 1e-5, 1.0, 1e12])
samples = st.lists(st.floats(1, 1e6), min_size=16, max_size=80)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=8),
    lambda inner: (
        st.lists(inner, max_size=4) | st.dictionaries(st.sampled_from(["time_us", "kind", "cause", "x"]), inner)
    ),
)


def drawn(shape, seed, scale=1.0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64) * scale


def expecting(truth):
    yardstick = Yardstick(measure(truth)[0], measure(truth.float(), truth)[0])
    return Expected(Leaf("tensor", truth.float()).outline, truth, yardstick.allowance(DECLARED_SHARE))


@given(shapes, seeds, scales)
def test_rounding_passes_and_zeros_fail_at_any_scale(shape, seed, scale):
    truth = drawn(shape, seed, scale)
    assert compare_values(truth.float(), expecting(truth)) is None
    assert compare_values(torch.zeros(shape), expecting(truth)) is not None


@given(shapes, seeds, scales, st.sampled_from([math.nan, math.inf, -math.inf, 0.01]), st.data())
def test_one_wrong_element_is_found_where_it_is(shape, seed, scale, wrong, data):
    truth = drawn(shape, seed, scale)
    index = [data.draw(st.integers(0, size - 1)) for size in shape]
    actual = truth.float()
    actual[tuple(index)] += wrong * truth.abs().max()
    mismatch = compare_values(actual, expecting(truth))
    assert f"at {index}" in mismatch.message
    assert [axis.runs for axis in mismatch.footprint.axes] == [((i, i + 1),) for i in index]


@given(shapes, seeds, st.integers(1, 50))
def test_neither_chunks_nor_layout_change_a_distance(shape, seed, chunk):
    first, second = drawn(shape, seed), drawn(shape[::-1], seed + 1).permute(*reversed(range(len(shape))))
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(distance.CHUNK, "cpu", chunk)
        found, finite = measure(first, second)
    assert finite and found.largest == (first - second).abs().max()
    assert found.rms == pytest.approx(float((first - second).square().mean().sqrt()))


@given(shapes, seeds, st.sampled_from([1e-44, 1e-25, 1e-13, 1.0, 1e13, 1e25, 3e38]), st.integers(1, 50), st.data())
def test_a_distance_in_float32_is_that_in_float64(shape, seed, scale, chunk, data):
    first, second = ((drawn(shape, seed + n).tanh() * scale).float() for n in range(2))
    odd_one = data.draw(st.sampled_from([0.0, 1.0, 1e30, math.nan, -math.inf]))
    first.view(-1)[data.draw(st.integers(0, first.numel() - 1))] += odd_one
    for tensors in ([first], [first, second], [first.bfloat16(), second]):
        exact, exactly_finite = measure(*(t.double() for t in tensors))
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(distance.CHUNK, "cpu", chunk)
            found, finite = measure(*tensors)
        assert finite == exactly_finite
        assert (found.rms, found.largest) == pytest.approx((exact.rms, exact.largest), rel=1e-5, abs=0)


@given(st.integers(2**53, 2**62))
def test_integers_are_exact_even_beyond_float64(value):
    expected = Expected(Outline("tensor", "int64", (1,)), torch.tensor([value]), Magnitude(1e9, 1e9))
    assert compare_values(torch.tensor([value + 1]), expected) is not None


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
    assert not rule.is_done(noisy, steady, "cupti", 0.9) and not rule.is_done(steady[:16], steady[:16], "cupti", 0)


@pytest.mark.parametrize(("gap_us", "time_us"), [(-4, 16), (0.5, 20.5), (1.1, 21), (3.5, 21), (40, 60)])
def test_launch_gaps_count_alike_and_stalls_in_full(gap_us, time_us):
    launches = (Launch("a", 0, 10, 7, True), Launch("b", 10 + gap_us, 10, 7, True))
    assert TracedCall(launches, False).time_us == pytest.approx(time_us)


REFERENCE = [
    "import math",
    "sizes = {}",
    "sizes['n'] = 3",
    "def helper(x):\n    module = x + sizes['n']\n    return module",
    "class Model:\n    value = helper(1)",
    "def get_inputs():\n    return [math.floor(sizes['n'])]",
    "def get_init_inputs():\n    return []",
]
SOLUTION = ["import missing_package", "module = explode(sizes)", "x = 1 / 0", "module.warm_up(Model)", "print(1 / 0)"]


@given(st.lists(st.tuples(st.integers(0, 7), st.sampled_from(SOLUTION))), st.booleans())
def test_the_reference_half_is_the_same_wherever_the_solution_stands(insertions, half_typed):
    statements = [*REFERENCE, "class ModelNew(Model):\n    pass"]
    for position, statement in insertions:
        statements.insert(position, statement)
    text = "\n".join(statements) + ("\ndef broken(:\n" if half_typed else "\n")
    assert ast.unparse(split.reference_half(text)) == ast.unparse(ast.parse("\n".join(REFERENCE)))
    assert split.problem_hash(text) == split.problem_hash("\n".join(REFERENCE))


def test_a_setting_belongs_to_the_half_it_stands_in():
    text = "import torch\ntorch.set_default_dtype(torch.half)\nModel = torch.nn.ReLU\n"
    text += "get_inputs = get_init_inputs = list\n"
    kept = ast.unparse(split.reference_half(text + "torch.backends.cudnn.enabled = False\nModelNew = Model\n"))
    assert "set_default_dtype" in kept and "cudnn" not in kept


@given(st.lists(st.dictionaries(st.text(max_size=4), json_values, max_size=3), max_size=4), st.integers(1, 40))
def test_messages_survive_any_fragmentation(messages, step):
    stream, decoder, received = b"".join(map(encode, messages)), Decoder(), []
    for start in range(0, len(stream), step):
        decoder.feed(stream[start : start + step])
        received += iter(decoder.pop, None)
    assert received == messages


@given(st.binary(max_size=40) | st.just(b"[" * 200_000), st.booleans())
def test_any_bytes_are_a_message_or_garbled(data, framed):
    decoder = Decoder()
    decoder.feed(len(data).to_bytes(4) + data if framed else data)
    with contextlib.suppress(Garbled):
        assert isinstance(decoder.pop(), dict | None)


@given(json_values, st.sampled_from([Reading, Fault, Outline, Entry, TracedCall]))
def test_any_reply_is_well_formed_or_refused(data, kind):
    with contextlib.suppress(ValueError):
        assert isinstance(from_plain(kind, data), kind)


@given(st.lists(st.integers(0, 5000), max_size=6))
def test_windows_carry_every_byte_once(sizes):
    plan = windows(sizes, capacity=1024)
    for window in plan:
        assert all(a.offset + a.size <= b.offset for a, b in pairwise(window))
        assert all(piece.offset + piece.size <= 1024 for piece in window)
    carried = [(p.tensor, byte) for window in plan for p in window for byte in range(p.start, p.start + p.size)]
    assert carried == [(tensor, byte) for tensor, size in enumerate(sizes) for byte in range(size)]


@given(st.lists(st.integers(0, 700), max_size=3))
def test_slots_do_not_overlap(sizes):
    staging = Staging(torch.zeros(4096, dtype=torch.uint8))
    filled = lambda value: [torch.full((size,), value, dtype=torch.uint8) for size in sizes]  # noqa: E731
    numbers = range(staging.slots(filled(0)))
    for number in numbers:
        staging.write(filled(number), staging.slot(filled(0), number))
    for number in numbers:
        staging.read(received := filled(255), staging.slot(received, number))
        assert all(map(torch.equal, received, filled(number)))


ranges = st.lists(st.integers(0, 60), min_size=2, max_size=2).map(lambda ends: tuple(sorted(ends)))


@given(ranges, st.lists(ranges, max_size=3), st.lists(ranges, max_size=4))
def test_red_zones_are_the_poisoned_bytes_that_nobody_was_given(margin, poisoned, allocated):
    def covered(parts):
        return {byte for part in parts for byte in range(*part)}

    assert covered(untouchable(margin, poisoned, allocated)) == covered([margin]) & covered(poisoned) - covered(
        allocated
    )
