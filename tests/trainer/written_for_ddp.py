"""Samplers, loaders and steps as people write them for stock ddp. None knows of this package."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils.data import BatchSampler, DataLoader, Sampler
from torchmetrics import SumMetric

from tests.trainer.jobs import Regression, X


class Neighbours(Sampler):
    """Rows 2k and 2k + 1 come together, as in metric learning."""

    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return self.rows

    def __iter__(self):
        pairs = torch.randperm((self.rows + 1) // 2).tolist()
        return iter(sorted(range(self.rows), key=lambda row: (row == self.rows - 1 and row % 2 == 0, pairs[row // 2])))


class Listed(BatchSampler):
    def __iter__(self):
        return iter(list(super().__iter__()))


class KeepsItsIterator(DataLoader):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.stream = self.rounds()

    def rounds(self):
        while True:
            yield from super().__iter__()

    def __iter__(self):
        return (next(self.stream) for _ in range(len(self)))


def raw_gather(tensor, group=None):
    parts = [torch.zeros_like(tensor) for _ in range(dist.get_world_size(group))]
    dist.all_gather(parts, tensor.detach().contiguous(), group=group)
    return torch.cat(parts)


class GatherWithGrad(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        return raw_gather(tensor)

    @staticmethod
    def backward(ctx, gradient):
        dist.all_reduce(gradient := gradient.clone())
        return gradient.chunk(dist.get_world_size())[dist.get_rank()]


class Recorded(Regression):
    """Its loss is the method that is named `idiom`."""

    def __init__(self, idiom="plain", seed=None):
        super().__init__(seed, norm=idiom == "batch_norm")
        self.idiom, self.seen, self.count = idiom, [], SumMetric()

    def on_train_epoch_start(self):
        self.seen.append([])

    def training_step(self, rows, index):
        self.seen[-1].append(rows.tolist())
        return getattr(self, self.idiom)(rows)

    def validation_step(self, rows, index):
        getattr(self, self.idiom)(rows)
        self.count.update(len(rows))
        self.log("count", self.count)
        self.log("mean", X[rows, 0].mean(), sync_dist=True, batch_size=len(rows))

    def plain(self, rows):
        return self.losses(rows).mean()

    batch_norm = plain

    def contrast(self, rows, gather):
        queries, keys = self.body(X[rows]), gather(self.body(X[rows - 1]))
        labels = self.global_rank * len(rows) + torch.arange(len(rows))
        assert torch.allclose(keys[labels], self.body(X[rows - 1]))
        return self.plain(rows) + F.cross_entropy(queries @ keys.T, labels)

    def raw(self, rows):
        return self.contrast(rows, raw_gather)

    def raw_with_grad(self, rows):
        return self.contrast(rows, GatherWithGrad.apply)

    def labels(self, rows):
        return self.contrast(rows, lambda keys: self.all_gather(keys, sync_grads=True).flatten(0, 1))

    def by_rank(self, rows):
        return self.plain(self.all_gather(rows)[self.global_rank])

    def world_size(self, rows):
        total = self.trainer.strategy.reduce(torch.tensor(float(len(rows))), reduce_op="sum")
        return self.losses(rows).sum() / total * self.trainer.world_size
