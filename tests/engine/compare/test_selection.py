"""Which indices a ranking with ties allows, and how far a near-tie lets an element move."""

import pytest
import torch

from harness.engine.compare.leeway import Groups, Leeway
from harness.engine.compare.selection import Ranking
from harness.engine.compare.values import Expected, compare_values
from harness.engine.model.outputs import Leaf
from harness.engine.ties.leeway_finder import LeewayFinder, Variant

SCORES = torch.tensor([[5.0, 9.0, 5.0, 7.0, 7.001, 1.0]])


def top(count, bound=0.0, stable=False):
    return Ranking(SCORES, torch.full_like(SCORES, bound), descending=True, first=0, count=count, stable=stable)


@pytest.mark.parametrize(
    ("ranking", "chosen", "fault"),
    [
        (top(4), [1, 4, 3, 0], None),
        (top(4), [1, 4, 3, 2], None),
        (top(4, stable=True), [1, 4, 3, 2], "breaks a tie"),
        (top(4), [1, 3, 4, 0], "another rank"),
        (top(4, bound=0.001), [1, 3, 4, 0], None),
        (top(4, bound=0.001), [1, 4, 4, 0], "repeats"),
        (top(4), [1, 4, 3, 6], "out of range"),
    ],
)
def test_faults(ranking, chosen, fault):
    found = ranking.faults(torch.tensor([chosen]))
    assert found is None if fault is None else fault in found[0]


def test_only_a_tie_among_the_selected_makes_rivals():
    assert [top(count).rivals(31) for count in (1, 3, 4)] == [0, 0, 1]
    assert top(4, stable=True).rivals(31) == 0
    assert top(2, bound=0.001).rivals(31) == 1


def test_the_variants_are_valid_and_cover_both_sides_of_each_tie():
    ranking = top(4, bound=0.001)
    variants = [ranking.variant(number, period=2) for number in range(4)]
    assert all(ranking.faults(variant) is None for variant in variants)
    assert {int(variant[0, 1]) for variant in variants} == {3, 4}
    assert {int(variant[0, 3]) for variant in variants} == {0, 2}


@pytest.mark.parametrize("dtype", [torch.int64, torch.float32])
@pytest.mark.parametrize("seed", range(5))
def test_in_the_variants_each_place_sees_every_index_that_may_take_it(dtype, seed):
    scores = torch.randint(6, (2, 60), generator=torch.Generator().manual_seed(seed)).to(dtype)
    ranking = Ranking(scores, torch.zeros(2, 60), descending=bool(seed % 2), first=0, count=40, stable=False)
    period = 1 + ranking.rivals(31)
    variants = torch.stack([ranking.variant(number, period) for number in range(2 * period)])
    seen = torch.zeros(2, 40, 60, dtype=torch.bool).scatter(-1, variants.permute(1, 2, 0), True)
    assert torch.equal(seen, scores.gather(-1, ranking.order[:, :40])[..., None] == scores[:, None])


@pytest.mark.parametrize("count", [24, 10])
def test_any_order_of_tied_elements_passes_however_few_values_they_have(count):
    generator = torch.Generator().manual_seed(count)
    for _ in range(60):
        scores, flags = (torch.randint(high, (24,), generator=generator) for high in (6, 2))
        ranking = Ranking(scores, torch.zeros(24), descending=False, first=0, count=count, stable=False)
        truth, period = flags[ranking.order[:count]], 1 + ranking.rivals(31)
        finder = LeewayFinder(truth, 0, reorders=True)
        for number in range(2 * period):
            finder.add(Variant(flags[ranking.variant(number, period)], is_typical=False))
        expected = Expected(Leaf("tensor", truth).outline, truth, leeway=finder.leeway())
        shuffled = (scores + torch.rand(24, generator=generator) / 2).argsort()
        assert compare_values(flags[shuffled[:count]], expected) is None
        assert count < 24 or compare_values(torch.ones_like(truth), expected)


def test_a_selection_is_completed_with_the_best_of_the_rest():
    assert top(4).completed(torch.tensor([[1, 3]])).tolist() == [[1, 3, 4, 0]]


def test_leeway_excuses_an_element_as_far_as_its_reach():
    leeway, truth = Leeway(torch.tensor([0.0, 1.0, 1.0]), None, None), torch.zeros(3)
    assert leeway.excusing(torch.tensor([0.5, 0.5, 3.0]), truth).tolist() == [0.5, 0.0, 2.0]
    assert leeway.excusing(torch.tensor([1, 1, 3]), truth.long()).tolist() == [1, 0, 3]


def test_tied_elements_are_sorted_within_their_runs_alone():
    groups = Groups(0, torch.tensor([0, 0, 1, 1, 1]))
    assert groups.sorted(torch.tensor([9, 8, 3, 1, 2])).tolist() == [8, 9, 1, 2, 3]
