from itertools import combinations, pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.record import Verdict
from harness.results.change import Outcome, change, changes
from harness.results.ranking import boards, time_of
from harness.settings import Settings

from made_records import record, timing


def standing(records):
    (board,) = boards(records)
    return [(entry.record.solution, entry.rank, entry.tied) for entry in board.entries]


def test_correct_ranks_above_a_faster_fragile_and_a_rejected_solution_has_no_rank():
    records = [record("wrong", 9, verdict=Verdict.INCORRECT), record("risky", 5, verdict=Verdict.FRAGILE), record("ok")]
    assert standing(records) == [("ok", 1, False), ("risky", 2, False), ("wrong", None, False)]


def test_the_order_is_by_geometric_mean_of_train_and_eval():
    assert [name for name, _, _ in standing([record("lopsided", 8, 0.5), record("even", 2.5)])] == ["even", "lopsided"]


def test_overlapping_intervals_tie_but_not_across_verdicts():
    records = [record("a", 2.01), record("b", 2), record("c", 1.5), record("d", 1.5, verdict=Verdict.FRAGILE)]
    assert standing(records) == [("a", 1, True), ("b", 1, True), ("c", 3, False), ("d", 4, False)]


@given(st.lists(st.tuples(st.floats(0.5, 2), st.floats(0, 0.2)), min_size=1, max_size=12))
def test_a_row_ties_with_the_group_above_unless_one_of_that_is_clearly_faster(results):
    (board,) = boards([record(f"s{i}", value, margin=margin) for i, (value, margin) in enumerate(results)])
    for previous, entry in pairwise(board.entries):
        group = board.entries[previous.rank - 1 : board.entries.index(entry)]
        lead_us = time_of(entry.record).low_us - min(time_of(above.record).high_us for above in group)
        assert abs(lead_us) < 1e-9 or (lead_us > 0) == (entry.rank > previous.rank)


ROWS = st.tuples(st.floats(10, 40), st.sampled_from([3100.0, 3110.0, 5800.0]), st.floats(0, 0.2), st.booleans())


@given(st.lists(ROWS, min_size=1, max_size=10))
def test_the_order_contradicts_neither_the_times_nor_the_speedups_however_eager_was_timed(rows):
    def made(number, time_us, eager_us, margin, is_at_another_shape):
        own = timing("eval", eager_us / time_us, margin, eager_us=eager_us, shape=f"{is_at_another_shape}")
        return record(f"s{number}", timings=(own,))

    (board,) = boards([made(number, *row) for number, row in enumerate(rows)])
    for above, below in combinations(board.entries, 2):
        assert above.rank <= below.rank and above.score.value >= below.score.value * (1 - 1e-9)
        if above.record.timings[0].shape == below.record.timings[0].shape:
            assert time_of(above.record).value_us <= time_of(below.record).value_us * (1 + 1e-9)
    for entry in board.entries:
        assert entry.score.value == pytest.approx(entry.eager_scale * entry.record.speedups["eval"].value)
    if len({row[1] for row in rows}) == 1:
        assert not board.is_on_one_eager_time


def test_speedups_stay_as_measured_while_they_agree_with_the_order():
    (board,) = boards([record("fast", 8, eager_us=790.0), record("slow", 2)])
    assert [entry.score.value for entry in board.entries] == pytest.approx([8, 2])


def test_times_at_different_shapes_are_never_compared():
    small = record("small", timings=(timing("eval", 2, eager_us=80.0, shape="8"),))
    large = record("large", timings=(timing("eval", 4),))
    assert standing([small, large]) == [("large", 1, False), ("small", 2, False)]
    assert change(small, large).ratio.value == pytest.approx(2)


def test_a_change_is_by_time_and_says_when_eager_moved():
    before = record(train=3100 / 20, eager_us=3100.0)
    assert change(before, record(train=5800 / 20, eager_us=5800.0)).outcome == Outcome.TOO_CLOSE
    slower = change(before, record(train=5800 / 29, eager_us=5800.0))
    assert slower.outcome == Outcome.SLOWER and "eager's own time moved" in slower.reason


@pytest.mark.parametrize(
    "difference",
    [{"card": "Card B"}, {"problem_hash": "v2"}, {"settings": Settings(allow_tf32=True)}, {"format": 1}],
)
def test_unlike_results_are_neither_ranked_together_nor_compared(difference):
    first, second = record("a"), record("b", 3, **difference)
    assert [len(board.entries) for board in boards([first, second])] == [1, 1]
    assert change(first, second).outcome == Outcome.NOT_COMPARABLE


def test_a_seed_or_a_limit_does_not_split_a_board():
    assert len(boards([record("a"), record("b", settings=Settings(seed=3, timeout_s=5, compile_baseline=True))])) == 1


def test_the_version_of_the_newest_result_is_current_on_every_card():
    old, elsewhere, new = record("a"), record("b", card="Card B"), record("c", problem_hash="v2")
    found = [(board.card, board.problem_hash, board.outdated) for board in boards([new, elsewhere, old])]
    assert found == [("Card A", "v2", False), ("Card A", "version1", True), ("Card B", "version1", True)]


@pytest.mark.parametrize(
    ("after", "margin", "outcome"),
    [
        (record(train=2.1), 0, Outcome.FASTER),
        (record(train=1.9), 0, Outcome.SLOWER),
        (record(train=2.03), 0, Outcome.TOO_CLOSE),
        (record(train=1.9), 0.05, Outcome.TOO_CLOSE),
        (record(train=9, verdict=Verdict.FRAGILE), 0, Outcome.WORSE_VERDICT),
        (record(train=None, verdict=Verdict.CRASHED), 0, Outcome.WORSE_VERDICT),
        (record(train=None, verdict=Verdict.HARNESS_ERROR), 0, Outcome.NOT_COMPARABLE),
    ],
)
def test_change_from_a_correct_solution(after, margin, outcome):
    assert change(record(train=2), after, margin).outcome == outcome


def test_folders_are_paired_by_name_and_card():
    before = [record("kept", 1), record("kept", 9, card="Card B"), record("gone")]
    found = changes(before, [record("kept", 2), record("fresh")])
    assert [each.outcome for each in found] == [Outcome.ADDED, Outcome.REMOVED, Outcome.FASTER]
    assert found[2].ratio.value == pytest.approx(2)
