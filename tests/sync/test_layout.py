"""Buckets are fitted to the link, by sizes alone."""

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from lightning_ddpx.sync.wrapper import replica_of
from tests.oracles import assert_same, gradients, randn
from tests.ranks import rank
from tests.sync.test_wrapper import wrapped

pytestmark = pytest.mark.usefixtures("float64")

PARTS, PART_NUMEL = 32, 2**15  # 8 MiB in all


class Parts(nn.Module):
    """Its gradients arrive in another order than the first buckets expect."""

    def __init__(self):
        super().__init__()
        self.parts = nn.ParameterList(torch.zeros(PART_NUMEL) for _ in range(PARTS))

    def forward(self, x):
        return sum((turn + 1) * self.parts[5 * turn % PARTS] @ x for turn in range(PARTS))


def sync_twice(has_hook=False, device=None, **options):
    """Each bucket's MiB, the last gradients, and whether the first sync gave the same bits."""
    model, x, seen = Parts().to(device and device()), randn(PART_NUMEL, seed=rank()), []
    with wrapped(model, **{"bucket_size_mb": 25} | options) as wrapper:
        if has_hook:
            wrapper.register_comm_hook(None, allreduce_hook)
        for _ in range(2):
            model.zero_grad()
            wrapper(x.to(model.parts[0])).backward()
            seen.append(gradients(model))
        sizes = [bucket.buffer.tensor.nbytes / 2**20 for bucket in replica_of(wrapper).reducer.buckets]
    return sizes, seen[1], all(map(torch.equal, seen[0].values(), seen[1].values()))


def assert_fitted(results, want_sizes):
    model = Parts()
    (sum(model(randn(PART_NUMEL, seed=number)) for number in range(len(results))) / len(results)).backward()
    for sizes, got, is_repeated in results:
        assert sizes == want_sizes
        assert_same(got, gradients(model))
        assert is_repeated  # or a resumed run would depart from the one that it continues


@pytest.mark.parametrize(
    ("size", "options", "sizes"),
    [
        (2, {}, [*[1] * 7, 0.75, 0.25]),
        (3, {}, [*[1.5] * 5, 0.25, 0.25]),
        (2, {"bucket_size_mb": 0.5}, [0.5] * 16),
        (2, {"grad_sync": "synchronous"}, [8]),
        (2, {"has_hook": True}, [8]),
    ],
)
def test_buckets_that_overlap_over_gloo_are_fitted_below_the_bound(ranks, size, options, sizes):
    assert_fitted(ranks(size).run(sync_twice, backend="gloo", **options), sizes)


def test_shared_memory_has_no_link_to_fit(ranks, backend):
    for sizes, _, _ in ranks(2).run(sync_twice, backend=backend, grad_sync="overlapped"):
        assert (sizes == [8]) == (backend == "shm")
