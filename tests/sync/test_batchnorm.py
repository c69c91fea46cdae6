import contextlib

import pytest
import torch
from torch import nn

from lightning_ddpx import DistributedDataParallel
from lightning_ddpx.sync.batchnorm import restore_batch_norm, synchronize_batch_norm
from tests.oracles import assert_same, gradients, randn, share
from tests.ranks import rank

OPTIONS = [{}, {"momentum": None}, {"affine": False}, {"track_running_stats": False}]


def network(options):
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3, **options), nn.Tanh(), nn.Flatten(), nn.BatchNorm1d(12))


def train(model, call, rows, weight):
    for step in range(2):
        (call(rows(100 + randn(7, 2, 3, 3, seed=step))).sin().sum() * weight).backward()
    return gradients(model), model.state_dict()


def train_on_ranks(backend, counts, options):
    model = network(options)
    synchronize_batch_norm(model)
    with contextlib.closing(DistributedDataParallel(model, backend=backend, broadcast_buffers=False)) as wrapper:
        result = train(model, wrapper, lambda batch: share(batch, counts, rank()), len(counts))
    restore_batch_norm(model)
    assert type(model[1]) is nn.BatchNorm2d
    return result


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("counts", [(6, 1), (0, 5, 2)])
def test_gradients_and_statistics_are_those_of_the_whole_batch(ranks, backend, float64, counts, options):
    model = network(options)
    want = train(model, model, lambda batch: batch, 1)
    assert_same(ranks(len(counts)).run(train_on_ranks, backend, counts, options), [want] * len(counts), 1e-9)


def test_a_layer_with_its_own_forward_is_refused():
    class WithActivation(nn.BatchNorm1d):
        def forward(self, x):
            return super().forward(x).relu()

    with pytest.raises(TypeError, match="cannot convert 1, a WithActivation"):
        synchronize_batch_norm(nn.Sequential(nn.BatchNorm1d(2), WithActivation(2)))
