import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_ddpx.sharding.optimizer import choose_owners
from lightning_ddpx.sharding.partition import Partition

EVEN_OR_CYCLIC = st.builds(Partition.of, st.integers(0, 60), st.integers(1, 5), st.none(), st.integers(0, 7))
BY_BOOK = st.lists(st.integers(0, 9), min_size=1, max_size=5).map(lambda book: Partition.of(sum(book), len(book), book))


@given(EVEN_OR_CYCLIC | BY_BOOK)
def test_every_row_has_one_place_and_is_found_there(partition):
    held = [partition.rows_of(rank).tolist() for rank in range(len(partition.counts))]
    rows = sum(partition.counts)
    assert sorted(row for mine in held for row in mine) == list(range(rows))
    owners, local = partition.locate(torch.arange(rows))
    assert [held[owner][place] for owner, place in zip(owners, local, strict=True)] == list(range(rows))
    assert all(mine[0] == partition.offset(rank) for rank, mine in enumerate(held) if mine)


def test_the_layouts():
    assert Partition.of(11, 3).counts == (4, 4, 3)
    assert Partition.of(11, 2, block=3).rows_of(1).tolist() == [3, 4, 5, 9, 10]


@given(st.lists(st.integers(1, 100), min_size=1), st.integers(1, 5))
def test_optimizer_shares_differ_by_at_most_one_parameter(sizes, ranks):
    owners = choose_owners(sizes, [0] * ranks)
    loads = [sum(size for size, owner in zip(sizes, owners, strict=True) if owner == rank) for rank in range(ranks)]
    assert max(loads) - min(loads) <= max(sizes)
