"""Which elements of a result get an allowance of their own."""

import torch

from harness.engine.compare.bands import find_bands, members


def bands_of(truth, **options):
    return find_bands(truth, float(truth[truth.isfinite()].abs().max()), **options)


def drawn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


def test_ordinary_and_smoothly_falling_values_are_one_band():
    assert bands_of(drawn(64, 64)) is None
    assert bands_of(drawn(64, 512).softmax(1)) is None
    assert list(members(None)) == [(0, None)]


def test_a_mask_is_set_apart_and_nothing_else():
    is_masked = torch.ones(64, 64).triu(1).bool()
    bands = bands_of(drawn(64, 64).masked_fill(is_masked, -1e9))
    assert torch.equal(bands > 0, is_masked)
    assert [subset.count for _, subset in members(bands)] == [int((~is_masked).sum()), int(is_masked.sum())]


def test_an_outsize_column_is_set_apart():
    truth = drawn(64, 64)
    truth[:, 5] *= 100
    bands = bands_of(truth)
    assert (bands[:, 5] > 0).all()
    assert not bands[:, 6:][truth[:, 5].abs() < 10].any()


def test_the_bands_of_a_result_that_runs_away_count_up_from_its_smallest_row():
    bands = bands_of(drawn(64, 64) * 2.0 ** torch.arange(64.0)[:, None])
    assert not bands[0].any()
    assert bands[:, 0].tolist() == sorted(bands[:, 0].tolist())
    assert len(list(members(bands))) > 15
