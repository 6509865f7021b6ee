"""The search behind `explain --shrink`, against failures that are rules."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.record import Failure, Footprint
from harness.results.shrinking import simplest_calls, smallest_sizes, symptom
from harness.sizes import Size
from harness.trial import Shape, Trial

BATCH, LENGTH = Size(32), Size(4096)
USUAL, ODD = Shape("nominal", 0), Shape("drawn", 1)
CALLS = tuple(Trial("", "train" if 3 <= n < 6 else "eval", ODD if n in (2, 4) else USUAL, n) for n in range(8))


@pytest.mark.parametrize(
    ("start", "fails", "smallest"),
    [
        ((32, 4096), lambda b, n: True, (1, 1)),
        ((32, 4096), lambda b, n: n > 1000, (1, 1001)),
        ((32, 12289), lambda b, n: n > 8192, (1, 8193)),
        ((29, 4327), lambda b, n: b > 4 and n > 100 and n % 64, (5, 101)),
        ((32, 4096), lambda b, n: n % 128 == 0, (1, 128)),
        ((29, 4327), lambda b, n: n % 32 == 7, (1, 7)),
        ((29, 4327), lambda b, n: (b, n) == (29, 4327), (29, 4327)),
    ],
)
def test_it_finds_the_edge_of_each_usual_kind_of_bug(start, fails, smallest):
    tried = []
    assert smallest_sizes(start, (BATCH, LENGTH), lambda sizes: tried.append(sizes) or fails(*sizes)) == smallest
    assert len(tried) == len(set(tried)) < 70


def test_one_dimension_that_is_asked_for_twice_shrinks_as_one():
    assert smallest_sizes((64, 64), (Size(64),) * 2, lambda s: s[0] == s[1] > 10) == (11, 11)


@given(st.integers(1, 9), st.integers(1, 40), st.integers(0, 900))
def test_it_tries_only_sizes_that_the_problem_allows(align, minimum, edge):
    def fails(sizes):
        assert sizes[0] == 7 and sizes[1] >= minimum and sizes[1] % align == 0
        return sizes[1] > edge

    asked = (Size(7, is_held=True), Size(1000, minimum, align))
    least = next(n for n in range(0, 1000, align) if n > edge and n >= minimum)
    assert smallest_sizes((7, 1000 * align), asked, fails) == (7, least)


def test_a_stress_or_a_mode_stays_only_if_the_failure_needs_it():
    calls = (*CALLS, Trial("shifted", "train", USUAL, 9, True, input_shift=1e3))
    (plain,) = simplest_calls(calls, lambda _: True)
    assert (plain.mode, plain.input_shift, plain.stress) == ("eval", 0, False)
    (trained,) = simplest_calls(calls, lambda c: c[-1].mode == "train")
    assert (trained.mode, trained.input_shift) == ("train", 0)
    assert simplest_calls(calls, lambda c: c[-1].input_shift) == (replace(calls[-1], mode="eval"),)


def test_the_earlier_calls_that_matter_stay():
    after_training = simplest_calls(CALLS, lambda c: c[-1].mode == "eval" and "train" in [t.mode for t in c])
    assert [(call.mode, call.shape) for call in after_training] == [("train", USUAL), ("eval", USUAL)]
    two_shapes = simplest_calls(CALLS, lambda c: len({t.shape for t in c}) > 1)
    assert [(call.mode, call.shape) for call in two_shapes] == [("eval", ODD), ("eval", USUAL)]
    reread = (*CALLS[:-1], replace(CALLS[-1], rereads=2, stress=True))
    assert simplest_calls(reread, lambda c: c[-1].rereads) == tuple(replace(c, mode="eval") for c in reread[-3:])


def test_a_failure_is_the_same_at_other_sizes_and_not_at_another_line():
    values = Failure("", "output is off", tensor="output", footprint=Footprint(1, (), ()))
    assert symptom(values) == symptom(replace(values, message="output has NaN"))
    assert symptom(values) != symptom(Failure("", "output is 5, expected 1x5", tensor="output"))
    raised = [symptom(Failure("", f"a.py:{line}: RuntimeError: {text}")) for line, text in ("7a", "7b", "9a")]
    assert raised[0] == raised[1] != raised[2]
