"""Properties of the deal, for any order and any number of ranks."""

from collections import Counter
from itertools import count, islice

from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import BatchSampler, DistributedSampler

from lightning_ddpx.data.dealing import KEPT_STEPS, Deal, Rule, deal_cycle, split_evenly, whole_in_turn

ROWS, RANKS, SIZES = st.integers(1, 40), st.integers(1, 5), st.integers(1, 6)


def hands_of(rows, rule):
    deal = Deal(iter(range(rows)), rule)
    return [deal.hand(step) for step in range(rule.count_steps(rows))]


@given(ROWS, RANKS, SIZES, st.booleans(), st.booleans())
def test_a_step_is_one_processs_batch_and_the_counts_are_right(rows, ranks, size, is_strided, drop_last):
    rules = [Rule(rank, ranks, size, is_strided, drop_last) for rank in range(ranks)]
    steps = list(zip(*(hands_of(rows, rule) for rule in rules), strict=True))
    assert [sorted(row for hand in step for row in hand.batch or ()) for step in steps] == list(
        BatchSampler(range(rows), size * ranks, drop_last)
    )
    for rule in rules:
        assert rule.count_own(rows) == sum(map(len, Deal(iter(range(rows)), rule)))


@given(ROWS, RANKS, SIZES)
def test_without_a_stride_each_batch_is_one_that_the_sampler_would_make(rows, ranks, size):
    batches = [batch for rank in range(ranks) for batch in Deal(iter(range(rows)), Rule(rank, ranks, size))]
    assert sorted(batches) == list(BatchSampler(range(rows), size, drop_last=False))


@given(ROWS, RANKS, SIZES)
def test_a_padded_stride_is_torchs(rows, ranks, size):
    for rank in range(ranks):
        padded = [hand.padded or hand.batch for hand in hands_of(rows, Rule(rank, ranks, size, is_strided=True))]
        assert padded == list(BatchSampler(DistributedSampler(range(rows), ranks, rank, shuffle=False), size, False))


@given(ROWS, RANKS, SIZES, st.booleans(), st.booleans())
def test_a_cycled_loader_feeds_every_rank_and_favours_no_row(rows, ranks, size, is_strided, may_shrink):
    uses = Counter()
    for turn in range(rows):
        for rank in range(ranks):
            rule = Rule(rank, ranks, size, is_strided)
            hands = deal_cycle(list(range(rows)), rule, turn, may_shrink)
            assert len(hands) == rule.count_steps(rows) and all(hand.batch for hand in hands)
            uses.update(row for hand in hands for row in hand.batch)
    assert len(uses) == rows and len(set(uses.values())) == 1
    if is_strided and may_shrink and size > 1 and rows >= ranks:
        assert uses[0] == rows


@given(st.lists(st.integers(0, 9), min_size=1, max_size=6))
def test_the_pieces_hold_each_real_row_once(sizes):
    for rank, size in enumerate(sizes):
        real = [piece.rows for piece in split_evenly(sizes) if rank not in piece.padding_on]
        assert [row for rows in real for row in range(10)[rows]] == list(range(size))


@given(st.lists(st.integers(0, 9), min_size=1, max_size=6))
def test_in_turn_each_batch_counts_once_and_whole(sizes):
    for rank, size in enumerate(sizes):
        assert [piece.rows.stop for piece in whole_in_turn(sizes) if rank not in piece.padding_on] == [size] * bool(
            size
        )


def test_batches_of_varying_size_are_never_filled_up():
    order = [[0, 1, 2], [3], [4, 5], [6], [7]]
    assert [Deal(iter(order), Rule(1, 2, None)).hand(step).padded for step in range(3)] == [None, None, [0, 1, 2]]


def test_an_endless_deal_forgets():
    deal = Deal(count(), Rule(0, 2, 1), keeps_all=False)
    assert list(islice(deal, KEPT_STEPS + 2))[-1] == [2 * KEPT_STEPS + 2]
    assert deal.has_forgotten and deal.hand(0) is None
