import enum
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from lightning_ddpx import DistEmbedding, DistributedDataParallel
from lightning_ddpx import functional as fn
from tests.oracles import assert_same, gradients, randn, share
from tests.ranks import rank


def test_seed_generators():
    def draws(seed):
        fn.seed_generators(seed)
        return random.random(), np.random.rand(), torch.rand(()).item()

    assert draws(1) == draws(1) and not set(draws(1)) & set(draws(2))


def three_layers(seed):
    torch.manual_seed(seed)
    return nn.ModuleList(nn.Linear(2, 2) for _ in range(3))


def loss_of(model, number):
    return sum(layer(randn(3, 2, seed=number)).square().sum() for layer in model[: 1 + number])


def average():
    model = three_layers(rank())
    fn.average_params_grads(model, params=True, grads=False)
    for _ in range(2):
        model.zero_grad()
        loss_of(model, rank()).backward()
        fn.average_params_grads(model)
    return model.state_dict(), gradients(model)


def test_average_params_grads_with_gradients_missing_on_some_ranks_or_all(ranks, float64):
    model, other = three_layers(0), three_layers(1)
    model.load_state_dict({name: (value + other.state_dict()[name]) / 2 for name, value in model.state_dict().items()})
    ((loss_of(model, 0) + loss_of(model, 1)) / 2).backward()
    assert_same(ranks(2).run(average), [(model.state_dict(), gradients(model))] * 2)
    assert_same(average()[0], three_layers(0).state_dict())


def step_by_hand(sharded):
    torch.manual_seed(0)
    table = DistEmbedding(randn(6, 3)) if sharded else nn.Embedding.from_pretrained(randn(6, 3), freeze=False)
    model = nn.Sequential(table, nn.BatchNorm1d(3), nn.Linear(3, 1))
    call, ids = fn.to(model, rank(), device="cpu"), torch.tensor([0, 5, 2, 2, 4])
    assert isinstance(call, DistributedDataParallel) == sharded
    (call(share(ids, (1, 4), rank()) if sharded else ids).sin().sum() * (1 + sharded)).backward()
    norm = fn.clip_grad_norm(model, 0.1) if sharded else nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    torch.optim.SGD(model.parameters(), 1).step()
    return norm, model.state_dict()


def test_to_synchronises_and_wraps_and_clipping_spans_the_shards(ranks, float64):
    assert_same(ranks(2).run(step_by_hand, True), [step_by_hand(False)] * 2)


@pytest.mark.parametrize("fused", [False, True])
def test_optimiser_to_moves_nested_state_and_minds_the_step(fused):
    (layer := nn.Linear(2, 2))(torch.ones(2)).sum().backward()
    (optimiser := torch.optim.Adam(layer.parameters(), fused=fused)).step()
    state = optimiser.state[layer.weight]
    state["history"] = {"recent": [torch.ones(1), None]}
    fn.optimiser_to(optimiser, "meta")
    assert state["exp_avg"].is_meta and state["history"]["recent"][0].is_meta and state["step"].is_meta == fused


def test_has_batch_norm():
    assert all(
        fn.has_batch_norm(nn.Sequential(one)) for one in (nn.BatchNorm3d(1), nn.LazyBatchNorm1d(), nn.SyncBatchNorm(1))
    )
    assert not fn.has_batch_norm(nn.Sequential(nn.InstanceNorm1d(1), nn.LayerNorm(1)))


def test_get_dataset_sampler():
    def dealt(**options):
        return sorted(row for number in range(3) for row in fn.get_dataset_sampler(range(7), number, 3, **options))

    assert fn.get_dataset_sampler(range(7), 0, 1) is None
    assert dealt(pad=False) == list(range(7)) and len(dealt()) == 9
    with pytest.raises(ValueError, match="3 of 3"):
        fn.get_dataset_sampler(range(7), 3, 3)


Device = enum.Enum("Device", {name: name.lower() for name in ("CPU", "GPU", "SLURM", "MPS")})  # as ddpw's


@pytest.mark.parametrize("device", [Device.CPU, "cpu", "CPU"])
def test_ddpws_cpu_is_a_device(device):
    (layer := nn.Linear(2, 2))(torch.ones(2)).sum().backward()
    (optimiser := torch.optim.Adam(layer.parameters())).step()
    fn.optimiser_to(optimiser, device)
    assert fn.to(layer, 0, device=device) is layer and optimiser.state[layer.weight]["exp_avg"].is_cpu


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
@pytest.mark.parametrize("device", [Device.GPU, Device.SLURM, "gpu", "cuda"])
def test_a_gpu_that_is_not_there_is_refused(device):
    with pytest.raises(ValueError, match="needs CUDA"):
        fn.to(nn.Linear(2, 2), 0, device=device)


def deal_by_platform():
    with pytest.raises(ValueError, match=r"Several ranks need .* not <Device\.MPS"):
        fn.to(nn.Linear(2, 2), rank(), device=Device.MPS)
    platform = SimpleNamespace(world_size=2, device=Device.CPU, requires_ipc=False)
    return list(fn.get_dataset_sampler(range(5), rank(), platform=platform, shuffle=False))


def test_a_platform_stands_for_its_world_size(ranks):
    assert ranks(2).run(deal_by_platform) == [[0, 2, 4], [1, 3, 0]]
    platform = SimpleNamespace(world_size=3)
    assert list(fn.get_dataset_sampler(range(7), 1, platform, shuffle=False, pad=False)) == [1, 4]
    for arguments in [{}, {"world_size": 3, "platform": platform}, {"platform": "gpu"}]:
        with pytest.raises(TypeError, match="world_size"):
            fn.get_dataset_sampler(range(7), 0, **arguments)


def test_the_one_process_of_a_platform_on_the_cpu_gets_all_samples():
    on_cpu, on_gpus = (
        SimpleNamespace(world_size=4, device=one, requires_ipc=False) for one in (Device.CPU, Device.GPU)
    )
    assert fn.get_dataset_sampler(range(8), 0, on_cpu) is None
    assert len(fn.get_dataset_sampler(range(8), 0, on_gpus)) == 2


def test_device():
    assert fn.device(nn.BatchNorm1d(2, affine=False, device="meta")).type == "meta"
    assert fn.device(nn.Sequential(DistEmbedding(shape=(2, 2)), nn.Linear(2, 2, device="meta"))).type == "meta"
    with torch.device("meta"):
        assert fn.device(nn.ReLU()).type == "meta"
