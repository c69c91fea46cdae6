"""With the host far ahead of its GPU, and one rank's GPU behind the other's, a missing wait reads old memory."""

import contextlib

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from lightning_ddpx import ClipLoss, DistEmbedding, DistributedDataParallel
from tests.gpu.devices import Through, gpu, on_cpu
from tests.oracles import assert_same, dense_loss, randn
from tests.package import L
from tests.ranks import rank
from tests.trainer.jobs import own, sgd, train_alone, trainer

STEPS, ROWS, WIDTH = 6, 8, 384
BATCHES = [randn(2 * ROWS, WIDTH, seed=step) for step in range(STEPS)]


def lag(tensor):
    """Keeps the current stream busy for about 5 ms on rank 0, and 20 ms on rank 1."""
    if tensor.is_cuda:
        torch.cuda._sleep(10**7 * (1 + 3 * rank()))
    return tensor


def litter(like):
    """Overwrites whatever memory the allocator takes to be free on this stream."""
    return [like.new_full((size,), torch.nan) for size in (WIDTH, ROWS * WIDTH, WIDTH**2, 2 * WIDTH**2) * 3]


class Lagging(L.LightningModule):
    """Its two towers may each run on a stream of their own."""

    def __init__(self, table=None, norm=False, has_streams=False):
        super().__init__()
        torch.manual_seed(0)
        self.towers = nn.ModuleList(nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2)) for _ in range(2))
        self.table, self.norm, self.loss = table, nn.BatchNorm1d(WIDTH) if norm else nn.Identity(), ClipLoss(0.5)
        self.streams = [torch.cuda.Stream(gpu()) for _ in self.towers] if has_streams else []

    def forward(self, x):
        if self.table is not None:
            x = x + lag(self.table((1000 * x[:, :2].abs()).long() % self.table.num_embeddings)).sum(1)
        x, views = self.norm(x), []
        for stream in self.streams:
            stream.wait_stream(torch.cuda.current_stream())
            x.record_stream(stream)
        for tower, stream in zip(self.towers, self.streams or [None, None], strict=True):
            with torch.cuda.stream(stream) if stream else contextlib.nullcontext():
                views.append(self.run_tower(tower, x))
        for stream, view in zip(self.streams, views, strict=False):
            torch.cuda.current_stream().wait_stream(stream)
            view.record_stream(torch.cuda.current_stream())
        return self.loss(*views) if x.is_cuda else dense_loss(self.loss, *views)

    def run_tower(self, tower, x):
        for layer in tower:
            x = Through.apply(layer(x), lambda gradient: (litter(gradient), lag(gradient))[1]).tanh()
        litter(x)
        return x

    def training_step(self, x):
        loss = self(x)
        self.log("mean", lag(x).mean() * loss.detach(), sync_dist=True, on_step=False, on_epoch=True)
        return loss

    def configure_optimizers(self):
        return sgd(self.parameters())


def table_on(place):
    if place in ("host", "device"):
        return DistEmbedding(randn(50, WIDTH), device="cpu" if place == "host" else gpu())
    return place and nn.Embedding.from_pretrained(randn(50 if place == "small" else 4000, WIDTH), freeze=False)


def own_batches():
    return [batch.chunk(2)[rank()].to(gpu()) for batch in BATCHES]  # a copy in each step would hold the host back


def alone(table=None, norm=False, clip=None):
    model, logged = Lagging(table_on("small" if table in ("host", "device") else table), norm), []

    def loss(model, index, batch):
        logged.append(batch.mean() * (value := model(batch)).detach())
        return value

    return train_alone(model, BATCHES, loss, epochs=1, clip=clip), torch.stack(logged).mean().float()


def fit(strategy, has_streams, table=None, norm=False, clip=None):
    model = Lagging(table_on(table), norm, has_streams)
    options = {"accelerator": "cuda", "max_epochs": 1, "sync_batchnorm": norm, "gradient_clip_val": clip}
    (job := trainer({"bucket_size_mb": 1} | strategy, **options)).fit(model, own({rank(): own_batches()}))
    return on_cpu(model.state_dict()), job.callback_metrics["mean"].cpu().float()


JOBS = {
    "buckets": ({}, {}),
    "synchronous": ({"grad_sync": "synchronous"}, {}),
    "hook": ({"ddp_comm_hook": allreduce_hook}, {}),
    "sharded": ({"shard_optimizer": True}, {}),
    "sharded and clipped": ({"shard_optimizer": True}, {"clip": 0.1, "norm": True}),
    "batch norm": ({}, {"norm": True}),
    "rows": ({}, {"table": "large"}),
    "host table": ({}, {"table": "host", "clip": 0.1}),
    "device table": ({"shard_optimizer": True}, {"table": "device"}),
}


@pytest.mark.parametrize("has_streams", [False, True])
@pytest.mark.parametrize("group", ["nccl", "gloo"])
@pytest.mark.parametrize("job", JOBS)
def test_a_trainer_reaches_the_weights_and_logs_of_one_process(real_gpus, job, group, has_streams):
    strategy, parts = JOBS[job]
    assert_same(real_gpus(2, group).run(fit, strategy, has_streams, **parts), [alone(**parts)] * 2, 1e-8)


def train_on_another_stream(wraps_there):
    model, batches, stream = Lagging().to(gpu()), own_batches(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream if wraps_there else None):
        wrapper = DistributedDataParallel(model, bucket_size_mb=1)
    torch.cuda.synchronize()
    with contextlib.closing(wrapper), torch.cuda.stream(None if wraps_there else stream):
        return on_cpu(train_alone(model, batches, lambda _, index, batch: wrapper(batch), epochs=1))


@pytest.mark.parametrize("wraps_there", [False, True])
@pytest.mark.parametrize("group", ["nccl", "gloo"])
def test_a_loop_may_run_on_another_stream_than_its_wrapper_was_built_on(real_gpus, group, wraps_there):
    assert_same(real_gpus(2, group).run(train_on_another_stream, wraps_there), [alone()[0]] * 2, 1e-8)
