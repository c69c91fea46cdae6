"""Which gradients travel together."""

import math
from collections.abc import Hashable, Sequence
from numbers import Real


def bucket_bytes(bucket_size_mb: float) -> int:
    if isinstance(bucket_size_mb, bool) or not isinstance(bucket_size_mb, Real) or not 0 < bucket_size_mb < math.inf:
        raise ValueError(f"bucket_size_mb must be a positive number, not {bucket_size_mb!r}.")
    return math.ceil(bucket_size_mb * 2**20)


def plan_buckets(sizes: Sequence[int], kinds: Sequence[Hashable], capacity: int) -> list[list[int]]:
    """Group positions, given in the order in which their gradients arrive, into buckets of one kind each.

    A bucket exceeds `capacity` only if it holds a single tensor. Buckets are listed in the order they fill up.
    """
    buckets: list[list[int]] = []
    filling: dict[Hashable, tuple[list[int], int]] = {}
    for position, (size, kind) in enumerate(zip(sizes, kinds, strict=True)):
        bucket, used = filling.get(kind, ([], 0))
        if used + size > capacity:
            bucket, used = [], 0
        if not bucket:
            buckets.append(bucket)
        bucket.append(position)
        filling[kind] = bucket, used + size
    return sorted(buckets, key=lambda bucket: bucket[-1])
