"""Small models and data for Trainer tests. A batch is a tensor of row numbers."""

import tempfile
from itertools import zip_longest
from types import MethodType

import lightning.pytorch
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import lightning_ddpx
from tests.oracles import randn
from tests.package import DDPXStrategy, L
from tests.ranks import TIMEOUT_SECONDS, rank

X, Y = randn(64, 4), randn(64, seed=1)


def trainer(strategy=None, package=L, **options):
    """For the ranks that are already running. `strategy` may be the arguments of ours."""
    if strategy is None or isinstance(strategy, dict):
        kind = DDPXStrategy if package is L else lightning_ddpx.DDPXStrategy
        strategy = kind(**{"timeout": TIMEOUT_SECONDS, "bucket_size_mb": 1e-4} | (strategy or {}))
    defaults = {
        "accelerator": "cpu",
        "devices": dist.get_world_size() if dist.is_initialized() else 1,
        "max_epochs": 2,
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "default_root_dir": tempfile.gettempdir(),
    }
    return package.Trainer(strategy=strategy, **defaults | options)


def lightnings_trainer(strategy=None, **options):
    """For modules that exist only on `lightning`, such as released pickles and those for MEDS."""
    return trainer(strategy, lightning.pytorch, **options)


def override(model, **hooks):
    """Give this model these hooks, which take no `self`."""
    for name, hook in hooks.items():
        setattr(model, name, MethodType(lambda _, *args, hook=hook: hook(*args), model))


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.05, momentum=0.9, weight_decay=0.1)


class Regression(L.LightningModule):
    def __init__(self, seed=None, norm=False):
        super().__init__()
        torch.manual_seed(rank() if seed is None else seed)
        self.body = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5) if norm else nn.Identity(), nn.Tanh())
        self.head = nn.Linear(5, 1)

    def forward(self, rows):
        return self.head(self.body(X.to(self.head.weight)[rows])).squeeze(1)

    def losses(self, rows):
        return (self(rows) - Y.to(self.head.weight)[rows]).square()

    def training_step(self, rows, index):
        return self.losses(rows).mean()

    def configure_optimizers(self):
        return sgd(self.parameters())


class Validated(Regression):
    def validation_step(self, rows, index):
        self.log("val_loss", self.losses(rows).mean(), sync_dist=True)

    test_step = validation_step


class Stream(IterableDataset):
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


def deal(counts, size=2):
    """For each rank, its batches."""
    return [list(torch.arange(count * size).view(count, size) + 20 * number) for number, count in enumerate(counts)]


def own(hands, sized=False):
    """This rank's loader. A sized one needs use_distributed_sampler=False."""
    return DataLoader(hands[rank()] if sized else Stream(hands[rank()]), batch_size=None)


def steps_of(hands):
    return [{number: rows for number, rows in enumerate(step) if rows is not None} for step in zip_longest(*hands)]


def mean_of_ranks(model, index, batches):
    return torch.stack([model.losses(rows).mean() for rows in batches.values()]).mean()


def train_alone(model, steps, loss=mean_of_ranks, epochs=2, accumulate=1, clip=None, optimizer=None):
    """The oracle: a plain loop. `loss` may return None."""
    optimizer = optimizer or sgd(model.parameters())
    for _ in range(epochs):
        for index, batches in enumerate(steps):
            if (value := loss(model, index, batches)) is not None:
                (value / accumulate).backward()
            if (index + 1) % accumulate == 0 or index + 1 == len(steps):
                if clip:
                    nn.utils.clip_grad_norm_(model.parameters(), clip)
                optimizer.step()
                optimizer.zero_grad()
    return model.state_dict()


def in_batches(rows, size):
    return [{0: batch} for batch in torch.as_tensor(rows).split(size)]
