"""Tables, the sharded optimizer, clipping and checkpoints."""

import math
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_ddpx import DistEmbedding
from tests.fabric.loops import Network, launched, set_up, strided, train
from tests.oracles import assert_same, randn
from tests.ranks import rank
from tests.trainer.jobs import mean_of_ranks, train_alone

adam = partial(torch.optim.AdamW, lr=0.05)
STEPS = strided(range(13), 2, 3)


class WithTable(Network):
    def __init__(self, kind):
        super().__init__(seed=0)
        make = DistEmbedding if kind == "split" else partial(nn.Embedding.from_pretrained, freeze=False)
        self.table = make(randn(7, 6))

    def features(self, rows):
        return super().features(rows) + self.table(rows % 7)


def fit_and_save(path, table, shard, resume=False, epochs=1):
    with launched(shard_optimizer=shard) as fabric:
        model, optimizer = set_up(fabric, WithTable(table), adam)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=1.0)
        state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "epoch": 0}
        if resume:
            fabric.load(path, state)
            optimizer.load_state_dict(optimizer.state_dict())
        loader = fabric.setup_dataloaders(DataLoader(range(13), batch_size=6 // fabric.world_size))
        weights = train(fabric, model, optimizer, loader, epochs=epochs, after=scheduler.step)
        state["epoch"] += epochs
        fabric.save(path, state)
        return weights, state["epoch"], len(optimizer.state)


@pytest.mark.parametrize("shard", [False, True])
@pytest.mark.parametrize("table", ["split", "plain"])
def test_a_checkpoint_is_an_ordinary_one_and_resumes_on_other_ranks(ranks, tmp_path, table, shard):
    alone = WithTable("plain")
    optimizer = adam(alone.parameters())
    train_alone(alone, STEPS, epochs=1, optimizer=optimizer)
    results = ranks(2).run(fit_and_save, tmp_path / "last.ckpt", table, shard)
    assert [states < len(optimizer.state) for _, _, states in results] == [shard] * 2

    saved = torch.load(tmp_path / "last.ckpt")
    assert_same(saved["model"], alone.state_dict())
    assert_same(saved["optimizer"]["state"], optimizer.state_dict()["state"])
    assert [path.name for path in tmp_path.iterdir()] == ["last.ckpt"]

    want = train_alone(alone, strided(range(13), 3, 2), epochs=1, optimizer=optimizer)
    for weights, epoch, _ in ranks(3).run(fit_and_save, tmp_path / "last.ckpt", table, shard, resume=True):
        assert_same((weights, epoch), (want, 2))


def ask_for_a_share():
    with launched(shard_optimizer=True) as fabric:
        set_up(fabric, Network())[1].optimizer.state_dict()


def test_one_ranks_share_cannot_be_saved_by_mistake(ranks):
    assert all("fabric.save" in error for error in ranks(2).errors(ask_for_a_share))


def clip(**how):
    with launched() as fabric:
        model, optimizer = set_up(fabric, WithTable("split"))
        fabric.backward(model(STEPS[0][rank()]).mean())
        norm = fabric.clip_gradients(model, optimizer, **how)
        optimizer.step()
        return model.state_dict(), norm


@pytest.mark.parametrize("order", [2, 1, math.inf, None])
def test_clipping_sees_all_rows_of_a_table(ranks, order):
    alone, norms = WithTable("plain"), [None]

    def clipped(model, *args):
        mean_of_ranks(model, *args).backward()
        if order is None:
            nn.utils.clip_grad_value_(model.parameters(), 0.05)
        else:
            norms[0] = nn.utils.clip_grad_norm_(model.parameters(), 0.05, order)

    want = train_alone(alone, STEPS[:1], clipped, epochs=1)
    how = {"clip_val": 0.05} if order is None else {"max_norm": 0.05, "norm_type": order}
    assert_same(ranks(2).run(clip, **how), [(want, norms[0])] * 2)


def clip_with_torch():
    with launched() as fabric:
        model, optimizer = set_up(fabric, WithTable("split"))
        fabric.backward(model(STEPS[0][rank()]).mean())
        nn.utils.clip_grad_norm_(model.parameters(), 0.05)
        optimizer.step()


def test_clipping_by_one_ranks_rows_is_an_error(ranks):
    assert all("fabric.clip_gradients" in error for error in ranks(2).errors(clip_with_torch))


def drift(path, interval):
    with launched(check_replicas_every_n_steps=interval) as fabric:
        model, optimizer = set_up(fabric, Network())
        model.head.bias.data += rank()
        train(fabric, model, optimizer, [torch.arange(2)])
        fabric.save(path, {"model": model})


@pytest.mark.parametrize("interval", [0, 2])
def test_replicas_that_have_drifted_are_an_error_that_loses_no_checkpoint(ranks, tmp_path, interval):
    assert all("head.bias on rank 1 differs" in error for error in ranks(2).errors(drift, tmp_path / "saved", interval))
    assert (tmp_path / "saved").exists() == (interval == 0)
