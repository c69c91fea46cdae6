"""The CUDA and NCCL paths, against the same oracles as the CPU's."""

import contextlib

import pytest
import torch
from torch import nn

from lightning_ddpx import ClipLoss, DistributedDataParallel, NTXentLoss, SigLipLoss, all_gather_with_grad
from tests.contrastive.test_losses import Model, batch_of
from tests.gpu.devices import gpu, host_waits, on_cpu
from tests.oracles import assert_same, gradients, randn, share
from tests.package import ContrastiveModule, L
from tests.ranks import rank
from tests.rotation import seeds
from tests.sync import test_graphs
from tests.trainer import test_uneven
from tests.trainer.jobs import Regression, X, deal, own, steps_of, train_alone, trainer

GROUPS = ["gloo", "nccl"]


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
        return gradients(model.module)


@pytest.mark.rotate
@pytest.mark.parametrize("mode", ["overlapped", "synchronous"])
@pytest.mark.parametrize("counts", [(3, 6), (0, 7)])
@pytest.mark.parametrize("kind", [ClipLoss, NTXentLoss, SigLipLoss])
@pytest.mark.parametrize("group", GROUPS)
def test_gradients_are_those_of_one_process_and_the_host_never_waits(gpus, group, kind, counts, mode):
    (model := Model(kind))(*batch_of(kind, sum(counts), True), dense=True).backward()
    assert_same(gpus(2, group).run(step, kind, counts, mode), [gradients(model)] * 2)


@pytest.mark.parametrize("seed", seeds(160, usual=12))
def test_any_graph_gives_the_gradients_of_one_process(gpus, seed):
    size = test_graphs.draw_job(seed)[0]
    test_graphs.assert_trained_as_one(gpus(size).run(test_graphs.train_on_ranks, seed, "cuda"), seed)


@pytest.mark.parametrize("seed", seeds(40, usual=6))
def test_any_pattern_of_dry_ranks_and_missing_losses_trains_as_one_process(gpus, seed):
    size = len(test_uneven.draw_job(seed)[0])
    test_uneven.assert_entangled_as_one(gpus(size).run(test_uneven.fit_entangled, seed, "cuda"), seed)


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


class Counts(Regression):
    """The first batch has nothing to average over."""

    def training_step(self, rows, index):
        inputs, mask = torch.ones(2, 4, device=self.device), rows > 2
        loss = (self.head(self.body(inputs))[:, 0] * mask).sum() / mask.sum()
        return {"loss": loss, "averaged_over": mask.sum() if self.is_on_device else [0, 1, 2][index]}

    def on_train_batch_start(self, *_):
        torch.cuda.set_sync_debug_mode("error" if self.current_epoch else "default")

    def on_train_batch_end(self, *_):
        torch.cuda.set_sync_debug_mode("default")


def fit_counting(is_on_device):
    model = Counts()
    model.is_on_device = is_on_device
    trainer(accelerator="cuda", accumulate_grad_batches=3).fit(model, own(deal((3,))))
    return on_cpu(model.state_dict())


@pytest.mark.parametrize("is_on_device", [True, False])
def test_a_count_costs_no_wait(gpus, is_on_device):
    want = train_alone(Regression(0), [{}], lambda model, *_: model.head(model.body(torch.ones(4))).sum())
    assert_same(gpus(1).run(fit_counting, is_on_device), [want])


class Towers(ContrastiveModule):
    def __init__(self):
        super().__init__()
        self.towers = nn.ModuleList(nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)) for _ in range(2))

    def encode(self, batch):
        return self.towers[0](batch), self.towers[1](batch)


def fit_watching(model, *data, package=L, **options):
    """The host's waits in each step, and what the progress bar had to show after it."""
    steps, watching = [], contextlib.ExitStack()

    def start(*_):
        steps.append([watching.enter_context(host_waits())])

    def end(job, *_):
        steps[-1].append(job.progress_bar_metrics["train_loss"])
        watching.close()

    callback = package.callbacks.LambdaCallback(on_train_batch_start=start, on_train_batch_end=end)
    trainer(None, package, accelerator="cuda", callbacks=callback, log_every_n_steps=3, **options).fit(model, *data)
    return steps


def fit_towers():
    return fit_watching(Towers(), own([[X[rows] for rows in hand] for hand in deal((3, 3))]), sync_batchnorm=True)


def test_a_contrastive_module_waits_only_to_show_its_loss_now_and_then(gpus):
    for steps in gpus(2).run(fit_towers):
        waits, shown = zip(*steps, strict=True)
        assert list(map(len, waits[1:])) == [0, 0, 1, 0, 0], waits
        assert shown[0] == shown[2] != shown[3] == shown[5]


def launches_of_a_gather(counts):
    from tests.simulator.nccl import launches

    rows = share(randn(sum(counts), 3), counts, rank()).cuda().requires_grad_()
    launches.clear()
    (all_gather_with_grad(rows).square().sum() * (1 + rank())).backward()
    return launches, rows.grad.cpu()


@pytest.mark.parametrize(("counts", "backward"), [((2, 2), "reduce-scatter"), ((1, 3), "all-to-all")])
def test_equal_shares_use_the_backends_own_collectives(simulated_gpus, counts, backward):
    for number, (launches, gradient) in enumerate(simulated_gpus(2).run(launches_of_a_gather, counts)):
        assert launches == ["all-gather", backward]
        assert_same(gradient, 6 * share(randn(4, 3), counts, number))


def addresses_of_gradients(dtype):
    model = nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 1)).to(gpu(), dtype)
    with contextlib.closing(DistributedDataParallel(model)) as wrapper:
        wrapper(torch.ones(3, device=gpu(), dtype=dtype)).sum().backward()
        found = [one.grad for one in model.parameters()]
        return len({one.untyped_storage().data_ptr() for one in found}), [one.data_ptr() % 16 for one in found]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_gradients_lie_aligned_in_their_bucket(gpus, dtype):
    assert gpus(2).run(addresses_of_gradients, dtype) == [(1, [0] * 4)] * 2
