"""The CUDA and NCCL paths, against the same oracles as the CPU's."""

import contextlib

import pytest
import torch
from torch import nn

from lightning_ddpx import ClipLoss, DistEmbedding, DistributedDataParallel, NTXentLoss, SigLipLoss
from tests.contrastive.test_losses import Model, batch_of
from tests.oracles import assert_same, gradients, randn, share
from tests.ranks import rank
from tests.trainer.jobs import Regression, deal, own, steps_of, train_alone, trainer

GROUPS = ["gloo", "nccl"]
pytestmark = pytest.mark.usefixtures("float64")


def gpu():
    torch.cuda.set_device(rank() % torch.cuda.device_count())
    return torch.device("cuda", torch.cuda.current_device())


def on_cpu(values):
    return {name: None if value is None else value.cpu() for name, value in values.items()}


def step(kind, counts, mode):
    batch = [None if one is None else share(one, counts, rank()).to(gpu()) for one in batch_of(kind, sum(counts), True)]
    with contextlib.closing(
        DistributedDataParallel(Model(kind).to(gpu()), bucket_size_mb=1e-5, grad_sync=mode)
    ) as model:
        for turn in range(3):
            model.zero_grad()
            torch.cuda.set_sync_debug_mode("error" if turn == 2 and model.backend == "nccl" else "default")
            model(*batch).backward()
            torch.cuda.set_sync_debug_mode("default")
        return on_cpu(gradients(model.module))


@pytest.mark.parametrize("mode", ["overlapped", "synchronous"])
@pytest.mark.parametrize("counts", [(3, 6), (0, 7)])
@pytest.mark.parametrize("kind", [ClipLoss, NTXentLoss, SigLipLoss])
@pytest.mark.parametrize("group", GROUPS)
def test_gradients_are_those_of_one_process_and_the_host_never_waits(gpus, group, kind, counts, mode):
    (model := Model(kind))(*batch_of(kind, sum(counts), True), dense=True).backward()
    assert_same(gpus(2, group).run(step, kind, counts, mode), [gradients(model)] * 2)


def look_up(device):
    table = nn.Sequential(DistEmbedding(randn(9, 4), device=gpu() if device == "cuda" else device)).to(gpu())
    rows = table(torch.tensor([8, rank()], device=gpu()))
    rows.sum().backward()
    return rows.device.type, table[0].weight.grad.device.type, rows.detach().cpu()


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("group", GROUPS)
def test_a_table_stays_where_it_was_put(gpus, group, device):
    for number, (result, stored, rows) in enumerate(gpus(2, group).run(look_up, device)):
        assert (result, stored) == ("cuda", device) and torch.equal(rows, randn(9, 4)[[8, number]])


class Logs(Regression):
    def training_step(self, rows, index):
        self.log("rows", float(len(rows)), sync_dist=True, reduce_fx="sum", on_epoch=True)
        return super().training_step(rows, index)


def fit(strategy):
    model, job = Logs(), trainer(strategy, accelerator="cuda")
    job.fit(model, own(deal((2, 5))))
    return model.state_dict(), job.callback_metrics["rows_epoch"].item(), job.strategy.resolved_backend == "nccl"


@pytest.mark.parametrize("strategy", [{}, {"shard_optimizer": True}])
def test_the_trainer_on_uneven_data(gpus, strategy):
    want = train_alone(Regression(0), steps_of(deal((2, 5))))
    for weights, rows, is_nccl in gpus(2).run(fit, strategy):
        assert_same(weights, want)
        assert rows == 14 and is_nccl


class CountsOnDevice(Regression):
    """The first batch has nothing to average over."""

    def training_step(self, rows, index):
        inputs, mask = torch.ones(2, 4, device=self.device), rows > 2
        loss = (self.head(self.body(inputs))[:, 0] * mask).sum() / mask.sum()
        return {"loss": loss, "averaged_over": mask.sum()}

    def on_train_batch_start(self, *_):
        torch.cuda.set_sync_debug_mode("error" if self.current_epoch else "default")

    def on_train_batch_end(self, *_):
        torch.cuda.set_sync_debug_mode("default")


def fit_counting():
    trainer(accelerator="cuda", accumulate_grad_batches=3).fit(model := CountsOnDevice(), own(deal((3,))))
    return on_cpu(model.state_dict())


def test_a_count_on_the_gpu_costs_no_wait(gpus):
    want = train_alone(Regression(0), [{}], lambda model, *_: model.head(model.body(torch.ones(4))).sum())
    assert_same(gpus(1).run(fit_counting), [want])
