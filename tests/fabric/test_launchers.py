from functools import partial

import lightning
import lightning_fabric
import pytest
import torch

import lightning_ddpx
from tests.fabric.loops import Network, strided
from tests.oracles import assert_same
from tests.programs import PACKAGE
from tests.ranks import free_port
from tests.trainer.jobs import train_alone
from tests.trainer.launch import Launch

launch = partial(Launch, script="tests.fabric.script")


def assert_trained(folder):
    want = train_alone(Network(0), strided(range(13), 2, 3))
    assert_same([torch.load(folder / f"result {rank}") for rank in range(2)], [want] * 2)


@pytest.mark.parametrize(
    "settings",
    [
        {"linger": 3},  # rank 0 exits, with the store, long before the other
        {"strategy": "ddpx_fork", "in_function": True, "environment": {PACKAGE: "pytorch_lightning"}},
        pytest.param({"strategy": "ddpx_spawn", "in_function": True}, marks=pytest.mark.full),
    ],
    ids=["script", "fork", "spawn"],
)
def test_each_launcher_trains(tmp_path, settings):
    with launch(tmp_path, **settings) as job:
        assert job.ends_within(120) == 0, job.output
    assert_trained(tmp_path)
    assert "Error" not in job.output


def test_torchrun_trains(tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"]
    with launch(tmp_path, python=torchrun) as job:
        assert job.ends_within(120) == 0, job.output
    assert_trained(tmp_path)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"faults": {"1": "explode"}}, ["Rank 0 stops in", "rank 1 raised ValueError: the kettle is empty"]),
        ({"faults": {"0": "explode", "1": "stall"}}, ["Rank 1 is ended: rank 0 raised ValueError", "in stall"]),
        ({"faults": {"1": "die"}, "in_function": True}, ["rank 1 has exited, was killed"]),
        ({"faults": {"1": "stall"}, "strategy": {"timeout": 4}}, ["the timeout of 4 s has passed", "in stall"]),
    ],
    ids=["error", "busy", "killed", "stuck"],
)
def test_a_fault_ends_all_ranks_and_names_rank_and_cause(tmp_path, settings, words):
    with launch(tmp_path, **settings) as job:
        assert job.ends_within(60) != 0
    assert all(word in job.output for word in words), job.output


@pytest.mark.parametrize("fabric", [lightning.fabric, lightning_fabric])
def test_every_name_of_ddp_has_one_with_an_x(fabric):
    registry = fabric.strategies.STRATEGY_REGISTRY
    names = [name for name in registry if name.startswith("ddp") and not name.startswith("ddpx")]
    assert len(names) >= 4
    for name in names:
        ours = registry.get(name.replace("ddp", "ddpx"))
        assert isinstance(ours, fabric.strategies.DDPStrategy) and type(ours).__name__ == "DDPXStrategy"
        assert ours._start_method == registry.get(name)._start_method


def test_a_mixup_names_the_right_import():
    with pytest.raises(ValueError, match=r"Fabric takes lightning_ddpx\.fabric\.DDPXStrategy"):
        lightning.Fabric(strategy=lightning_ddpx.DDPXStrategy())
    with pytest.raises(ValueError, match=r"Trainer takes lightning_ddpx\.DDPXStrategy"):
        lightning.Trainer(strategy=lightning_ddpx.fabric.DDPXStrategy())
