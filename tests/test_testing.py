import os
import subprocess

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from lightning_ddpx.testing import assert_matches_single_process
from tests.oracles import randn
from tests.package import ContrastiveModule, L
from tests.programs import NO_SPARES, run_python

BATCH = {"a": randn(8, 5).float(), "b": randn(8, 5, seed=1).float()}


@pytest.fixture(autouse=True)
def _with_torch_loaded(monkeypatch):
    """The check starts a program of its own. In the Barlow Twins example that is a new interpreter."""

    def run(command, env, **_):
        return subprocess.CompletedProcess(command, *run_python(command[1:], ".", env))

    if NO_SPARES not in os.environ:
        monkeypatch.setattr(subprocess, "run", run)


class SliceOnly(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(5, 3)
        self.scale = nn.Parameter(torch.tensor(2.0))

    def gather(self, rows):
        parts = [torch.empty_like(rows) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, rows)
        parts[dist.get_rank()] = rows
        return torch.cat(parts)

    def training_step(self, batch):
        a, b = (self.gather(self.encoder(batch[view])) for view in "ab")
        return F.cross_entropy(self.scale * a @ b.T, torch.arange(len(a)))


class RawAllReduce(nn.Linear):
    def forward(self, batch):
        product = super().forward(batch["a"]).T @ super().forward(batch["b"])
        dist.all_reduce(product)
        return product.square().sum()


def test_a_slice_only_gather_is_caught_with_its_ratio():
    with pytest.raises(AssertionError) as raised:
        assert_matches_single_process(SliceOnly, BATCH)
    assert "encoder.weight is 0.500 of the one-process gradient: does a gather drop other ranks'" in str(raised.value)
    assert "  scale" not in str(raised.value)


def test_a_raw_all_reduce_is_caught_in_a_plain_module():
    with pytest.raises(AssertionError, match=r"weight is 0\.250 .*all_reduce"):
        assert_matches_single_process(lambda: RawAllReduce(5, 3), BATCH, world_size=4)


@pytest.mark.filterwarnings("error:The gradients are right")
def test_right_code_passes_with_ragged_ranks_dropout_and_batch_norm():
    class Right(ContrastiveModule):
        def __init__(self):
            super().__init__()
            self.encoder = nn.Sequential(nn.Linear(5, 6), nn.BatchNorm1d(6), nn.Dropout(0.5), nn.Linear(6, 3))

        def encode(self, batch):
            return self.encoder(batch["a"]), self.encoder(batch["b"])

    assert assert_matches_single_process(Right, BATCH, world_size=3) is None


def test_an_error_in_the_step_is_passed_on():
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        assert_matches_single_process(lambda: RawAllReduce(4, 3), BATCH)


class ScaledByRanks(nn.Linear):
    def forward(self, batch):
        return nn.functional.dropout(super().forward(batch["a"])).square().sum() * dist.get_world_size() / 8


def test_a_loss_that_is_right_only_while_all_ranks_have_a_batch_is_warned_of():
    with pytest.warns(UserWarning, match="once one has none.*they are wrong"):
        assert_matches_single_process(lambda: ScaledByRanks(5, 3), BATCH)
