"""Which gradients travel together, and how. It follows from sizes alone, so that runs can be repeated bit for bit."""

import math
from collections.abc import Hashable, Sequence
from numbers import Real

# What a link could carry during the latency of one collective between two ranks. Each further rank adds as much.
LATENCY_BYTES = {"gloo": 128 * 2**10, "nccl": 512 * 2**10}
SMALLEST_BUCKET_BYTES = 2**20
LAST_BUCKET_SHARE = 0.25  # of the others' size
GRAPHS = 8  # each further one takes time to compile, and keeps operations from being fused
# A smaller table is not worth a collective of its own.
SMALLEST_TABLE_BYTES = 2 * 2**20
# Rows leave only after backward, and must be found and added up. So they may cost only this share of the whole table.
ROWS_SHARE = 0.5
INDEX_BYTES = 8


def bucket_bytes(bucket_size_mb: float) -> int:
    if isinstance(bucket_size_mb, bool) or not isinstance(bucket_size_mb, Real) or not 0 < bucket_size_mb < math.inf:
        raise ValueError(f"bucket_size_mb must be a positive number, not {bucket_size_mb!r}.")
    return math.ceil(bucket_size_mb * 2**20)


def latency_bytes(transport: str, ranks: int) -> int:
    return LATENCY_BYTES[transport] * (ranks - 1)


def fit_to_link(total: int, latency: int, capacity: int) -> int:
    """The bytes of a bucket that leaves during backward, for `total` bytes of gradients.

    Each bucket costs a latency, and the link idles for about one bucket. The sum of the two is least at this size.
    """
    return min(max(math.isqrt(total * latency), SMALLEST_BUCKET_BYTES), capacity)


def fit_graphs(total: int, bucket: int, capacity: int) -> int:
    """The bytes of gradients for each graph that the compiler cuts a model into."""
    return min(max(bucket, total // GRAPHS), capacity)


def most_rows(rows: int, row_bytes: int, ranks: int, latency: int) -> int:
    """How many rows of a table each rank may send to all others, before averaging it whole is cheaper."""
    whole = 2 * rows * row_bytes * (ranks - 1) / ranks
    return int((ROWS_SHARE * whole - latency) // ((ranks - 1) * (row_bytes + INDEX_BYTES)))


def plan_buckets(
    sizes: Sequence[int], kinds: Sequence[Hashable], capacity: int, target: int | None = None
) -> list[list[int]]:
    """Group positions, given in the order in which their gradients arrive, into buckets of one kind each.

    A bucket exceeds `capacity` only if it holds a single tensor. Buckets are listed in the order they fill up.

    With a `target` below `capacity`, a bucket that has reached it takes no more. Nothing hides the last bucket of
    several, so that one is then kept small.
    """
    enough = target if target is not None and target < capacity else math.inf
    buckets: list[list[int]] = []
    filling: dict[Hashable, tuple[list[int], int]] = {}
    for position, (size, kind) in enumerate(zip(sizes, kinds, strict=True)):
        bucket, used = filling.get(kind, ([], 0))
        if used + size > capacity or used >= enough:
            bucket, used = [], 0
        if not bucket:
            buckets.append(bucket)
        bucket.append(position)
        filling[kind] = bucket, used + size
    if sum(sizes) > enough:
        last, _ = filling[kinds[-1]]
        buckets.append(_cut_tail(last, sizes, LAST_BUCKET_SHARE * enough))
    return sorted(filter(None, buckets), key=lambda bucket: bucket[-1])


def _cut_tail(bucket: list[int], sizes: Sequence[int], most: float) -> list[int]:
    """Takes one position at the least."""
    tail = [bucket.pop()]
    used = sizes[tail[0]]
    while bucket and used + sizes[bucket[-1]] <= most:
        used += sizes[bucket[-1]]
        tail.append(bucket.pop())
    return tail[::-1]
