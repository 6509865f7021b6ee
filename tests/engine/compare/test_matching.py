"""Which of a solution's tensors stand for the reference's."""

import pytest

from harness.engine.compare.layouts import axis_orders
from harness.engine.compare.matching import matchings
from harness.engine.model.state import Entry


def weight(name, shape=(4, 6), values=1, **fields):
    return Entry(name, "parameter", "float32", shape, bag=values, head=values, **fields)


def pairs(matching):
    return {link.reference.name: link.name for link in matching.links}


@pytest.mark.parametrize(
    ("wanted", "found", "orders"),
    [
        ((4, 6), (6, 4), [(1, 0)]),
        ((4, 4), (4, 4), [(0, 1), (1, 0)]),
        ((8, 3, 5), (5, 24), [(2, 1, 0), (2, 0, 1)]),
        ((4, 6), (3, 8), []),
    ],
)
def test_axis_orders(wanted, found, orders):
    assert sorted(axis_orders(wanted, found)) == sorted(orders)


def test_renamed_weights_are_found_by_their_values_and_not_copied():
    first, *_ = matchings([weight("a"), weight("b", values=2)], [weight("y", values=2), weight("x")])
    assert (pairs(first), first.copied) == ({"a": "x", "b": "y"}, ())


def test_a_weight_with_other_values_is_overwritten_first_and_left_alone_next():
    found = matchings([weight("a")], [weight("a", values=2)])
    assert [matching.copied for matching in found] == [("a",), ()]


def test_a_transposed_weight_gets_the_references_values_transposed():
    first, *_ = matchings([weight("a")], [weight("mine", (6, 4), values=2)])
    assert (first.copied, first.links[0].axes) == (("a",), (1, 0))


def test_constants_are_found_within_a_concatenation():
    scales = [weight(name, (4,), default=1.0, varied=True) for name in "ab"]
    first, *_ = matchings(scales, [weight("both", (8,), values=2, default=1.0, counts=(8,))])
    assert [(link.name, link.skip) for link in first.links] == [("both", 0), ("both", 4)]


def test_a_tensor_of_another_size_is_no_counterpart():
    assert pairs(matchings([weight("a")], [weight("a", (5, 5))])[0]) == {}
