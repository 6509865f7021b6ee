"""Where a tensor's wrong elements lie."""

import torch

from harness.engine.compare.footprint import Tally


def test_runs_and_shares_do_not_depend_on_how_the_positions_come():
    wrong = torch.zeros(2, 48, 128, dtype=torch.bool)
    wrong[1, :, :2] = wrong[1, :, 126:] = True
    tally = Tally(tuple(wrong.shape))
    for positions in wrong.flatten().nonzero().flatten().split(50):
        tally.add(positions)
    footprint = tally.footprint()
    assert footprint.wrong == 48 * 4
    assert [axis.runs for axis in footprint.axes] == [((1, 2),), ((0, 48),), ((0, 2), (126, 128))]
    assert set(footprint.grid) == {(0.5, *[0.0] * 62, 0.5)}


def test_a_scalar_has_a_count_and_no_map():
    tally = Tally(())
    tally.add(torch.tensor([0]))
    assert (tally.wrong, tally.footprint()) == (1, None)
