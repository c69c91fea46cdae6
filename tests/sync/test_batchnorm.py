import contextlib
import copy
import pickle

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


class Frozen(nn.BatchNorm1d):
    def train(self, mode=True):
        return super().train(False)


def test_a_converted_layer_is_still_what_it_was():
    synchronize_batch_norm(model := nn.Sequential(Frozen(2), nn.SyncBatchNorm(2)))
    for one in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert isinstance(one[0], Frozen) and all(isinstance(layer, nn.SyncBatchNorm) for layer in one)
        assert [layer.training for layer in one.train()] == [False, True]


def use_different_layers():
    synchronize_batch_norm(layers := nn.ModuleList(nn.BatchNorm1d(2) for _ in range(2)))
    layers[rank()](randn(3, 2))


def test_different_layers_are_not_mixed_up(ranks):
    assert all("batch norm 0" in one and "batch norm 1" in one for one in ranks(2).errors(use_different_layers))
