from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_ddpx.sync.plan import bucket_bytes, plan_buckets


@given(st.lists(st.tuples(st.integers(0, 40), st.sampled_from("ab"))), st.integers(1, 50))
def test_buckets_hold_everything_once_and_are_as_full_as_the_order_allows(tensors, capacity):
    sizes, kinds = [size for size, _ in tensors], [kind for _, kind in tensors]
    buckets = plan_buckets(sizes, kinds, capacity)
    assert sorted(position for bucket in buckets for position in bucket) == list(range(len(sizes)))
    assert [bucket[-1] for bucket in buckets] == sorted(bucket[-1] for bucket in buckets)
    for bucket in buckets:
        assert len({kinds[position] for position in bucket}) == 1
        assert len(bucket) == 1 or sum(sizes[position] for position in bucket) <= capacity
    for kind in "ab":
        for bucket, following in pairwise(bucket for bucket in buckets if kinds[bucket[0]] == kind):
            assert sum(sizes[position] for position in [*bucket, following[0]]) > capacity


@pytest.mark.parametrize("size", [0, -1, float("nan"), float("inf"), "25", True, None])
def test_a_bad_bucket_size_is_refused(size):
    with pytest.raises(ValueError, match="bucket_size_mb"):
        bucket_bytes(size)
