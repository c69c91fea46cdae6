import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_ddpx.sharding.optimizer import choose_owners
from lightning_ddpx.sharding.partition import Partition
from lightning_ddpx.sharding.route import Route

EVEN_OR_CYCLIC = st.builds(Partition.of, st.integers(0, 60), st.integers(1, 5), st.none(), st.integers(0, 7))
BY_BOOK = st.lists(st.integers(0, 9), min_size=1, max_size=5).map(lambda book: Partition.of(sum(book), len(book), book))


@given(EVEN_OR_CYCLIC | BY_BOOK)
def test_every_row_has_one_place_and_is_found_there(partition):
    held = [partition.rows_of(rank).tolist() for rank in range(len(partition.counts))]
    rows = sum(partition.counts)
    assert sorted(row for mine in held for row in mine) == list(range(rows))
    joined = [row for mine in held for row in mine]
    assert [joined[position] for position in partition.positions_of(torch.arange(rows))] == list(range(rows))
    assert all(mine[0] == partition.offset(rank) for rank, mine in enumerate(held) if mine)


@given(EVEN_OR_CYCLIC | BY_BOOK, st.data())
def test_a_route_asks_each_owner_for_each_of_its_rows_once(partition, data):
    held = [partition.rows_of(rank).tolist() for rank in range(len(partition.counts))]
    any_row = st.sampled_from(range(sum(partition.counts))) if any(held) else st.nothing()
    ids, padding = data.draw(st.lists(any_row) if any(held) else st.just([])), data.draw(st.none() | any_row)
    route = Route(partition, torch.tensor(ids, dtype=torch.long), padding)
    asked = [held[owner][place] for owner, place in zip(route.owners, route.local, strict=True)]
    wanted = [[row for row in mine if row in ids] for mine in held]
    assert asked == [row for rows in wanted for row in rows] and route.counts == list(map(len, wanted))
    assert [asked[place] for place in route.inverse] == ids
    assert route.without_padding(torch.tensor(asked)).tolist() == [row for row in asked if row != padding]
    assert route.counts_without_padding() == [len(rows) - (padding in rows) for rows in wanted]


def test_the_layouts():
    assert Partition.of(11, 3).counts == (4, 4, 3)
    assert Partition.of(11, 2, block=3).rows_of(1).tolist() == [3, 4, 5, 9, 10]


@given(st.lists(st.integers(1, 100), min_size=1), st.integers(1, 5))
def test_optimizer_shares_differ_by_at_most_one_parameter(sizes, ranks):
    owners = choose_owners(sizes, [0] * ranks)
    loads = [sum(size for size, owner in zip(sizes, owners, strict=True) if owner == rank) for rank in range(ranks)]
    assert max(loads) - min(loads) <= max(sizes)
