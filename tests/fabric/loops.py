"""Loops as users write them for Fabric. A batch is a tensor of row numbers."""

import contextlib
import importlib
import warnings

import torch
import torch.distributed as dist
from torch import nn

from tests import package
from tests.ranks import TIMEOUT_SECONDS, rank
from tests.trainer.jobs import X, Y, sgd

HOME = "lightning_ddpx.fabric" if package.NAME == "lightning.pytorch" else "lightning_ddpx.fabric.standalone"
DDPXStrategy = importlib.import_module(HOME).DDPXStrategy


@contextlib.contextmanager
def launched(accelerator="cpu", precision="64-true", **options):
    """On the ranks that are already running. `fabric.warnings` collects ours."""
    strategy = DDPXStrategy(**{"timeout": TIMEOUT_SECONDS, "bucket_size_mb": 1e-4} | options)
    devices = dist.get_world_size()
    fabric = package.fabric.Fabric(strategy=strategy, accelerator=accelerator, devices=devices, precision=precision)
    fabric.launch()
    with warnings.catch_warnings(record=True) as fabric.warnings:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", UserWarning)
        try:
            yield fabric
        except Exception as error:
            strategy.on_exception(error)  # as the end of a script would
            raise
    strategy.teardown()


def said(fabric):
    return " ".join(str(warning.message) for warning in fabric.warnings)


class Network(nn.Module):
    """Gives each row's loss."""

    def __init__(self, seed=None, norm=False):
        super().__init__()
        torch.manual_seed(rank() if seed is None else seed)
        self.body = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6) if norm else nn.Identity(), nn.Tanh())
        self.head, self.unused = nn.Linear(6, 1), nn.Linear(1, 1)

    def features(self, rows):
        return self.body(X.to(self.head.weight)[rows])

    def losses(self, rows):
        return (self.head(self.features(rows)).squeeze(1) - Y.to(self.head.weight)[rows]).square()

    def forward(self, rows):
        return self.losses(rows)


def set_up(fabric, network, make_optimizer=sgd):
    return fabric.setup(network, make_optimizer(network.parameters()))


def train(fabric, model, optimizer, loader, loss=lambda model, rows: model(rows).mean(), epochs=2, after=None):
    for _ in range(epochs):
        for rows in loader:
            optimizer.zero_grad()
            fabric.backward(loss(model, rows))
            optimizer.step()
            if after is not None:
                after()
    return model.state_dict()


def strided(rows, ranks, size):
    """For each step, the batches of the ranks that have one."""
    steps = torch.as_tensor(rows).split(ranks * size)
    return [{one: step[one::ranks] for one in range(min(ranks, len(step)))} for step in steps]


def padded(count, ranks, size):
    return strided([row % count for row in range(-(-count // ranks) * ranks)], ranks, size)
