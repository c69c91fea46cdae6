from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_ddpx.sync import plan
from lightning_ddpx.sync.plan import bucket_bytes, fit_graphs, fit_to_link, latency_bytes, most_rows, plan_buckets

TENSORS = st.lists(st.tuples(st.integers(0, 40), st.sampled_from("ab")))
LATENCIES = st.builds(latency_bytes, st.sampled_from(["gloo", "nccl"]), st.integers(2, 1024))


@given(TENSORS, st.integers(1, 50), st.none() | st.integers(1, 60))
def test_buckets_hold_everything_once_and_within_the_capacity(tensors, capacity, target):
    sizes, kinds = [size for size, _ in tensors], [kind for _, kind in tensors]
    buckets = plan_buckets(sizes, kinds, capacity, target)
    assert sorted(position for bucket in buckets for position in bucket) == list(range(len(sizes)))
    assert [bucket[-1] for bucket in buckets] == sorted(bucket[-1] for bucket in buckets)
    for bucket in buckets:
        assert len({kinds[position] for position in bucket}) == 1
        assert len(bucket) == 1 or sum(sizes[position] for position in bucket) <= capacity


@given(TENSORS, st.integers(1, 50))
def test_without_a_smaller_target_buckets_are_as_full_as_the_order_allows(tensors, capacity):
    sizes, kinds = [size for size, _ in tensors], [kind for _, kind in tensors]
    buckets = plan_buckets(sizes, kinds, capacity)
    assert buckets == plan_buckets(sizes, kinds, capacity, target=capacity)
    for kind in "ab":
        for bucket, following in pairwise(bucket for bucket in buckets if kinds[bucket[0]] == kind):
            assert sum(sizes[position] for position in [*bucket, following[0]]) > capacity


@given(st.lists(st.integers(1, 40), min_size=1), st.integers(1, 100))
def test_buckets_just_reach_the_target_but_for_a_small_last_one(sizes, target):
    buckets = plan_buckets(sizes, "a" * len(sizes), 1000, target)
    assert [position for bucket in buckets for position in bucket] == list(range(len(sizes)))
    contents = [[sizes[position] for position in bucket] for bucket in buckets]
    assert all(sum(one[:-1]) < target for one in contents)
    assert all(sum(one) >= target for one in contents[:-2])
    if sum(sizes) <= target:
        assert len(buckets) == 1
    else:
        assert len(contents[-1]) == 1 or sum(contents[-1]) <= target / 4


def test_the_last_bucket_takes_what_fits_into_a_quarter_of_the_target():
    assert plan_buckets([8, 5, 1, 1, 1], "aaaaa", 100, target=8) == [[0], [1, 2], [3, 4]]


@given(st.integers(0, 2**40), LATENCIES, st.integers(1, 2**30), st.integers(2**20, 2**30))
def test_no_allowed_bucket_size_loses_less_time_than_the_fitted_one(total, latency, capacity, other):
    def lost(size):
        return total / size * latency + size

    size = fit_to_link(total, latency, capacity)
    assert min(2**20, capacity) <= size <= capacity
    assert lost(size) <= lost(min(other, capacity)) + 1


@pytest.mark.parametrize(("total", "size"), [(8, 2), (40, 5), (800, 25)])
def test_a_compiled_graph_holds_a_bucket_or_an_eighth_of_the_model_within_the_bound(total, size):
    assert fit_graphs(total, bucket=2, capacity=25) == size


@given(st.integers(1, 10**6), st.integers(1, 4096), st.integers(2, 1024), LATENCIES)
def test_rows_are_allowed_up_to_half_of_what_the_whole_table_costs(rows, row_bytes, ranks, latency):
    def sent(count):
        return count * (row_bytes + plan.INDEX_BYTES) * (ranks - 1) + latency

    ring = 2 * (ranks - 1) * rows * row_bytes / ranks
    limit = most_rows(rows, row_bytes, ranks, latency)
    assert sent(limit) <= ring / 2 < sent(limit + 1)


@pytest.mark.parametrize("size", [0, -1, float("nan"), float("inf"), "25", True, None])
def test_a_bad_bucket_size_is_refused(size):
    with pytest.raises(ValueError, match="bucket_size_mb"):
        bucket_bytes(size)
