"""A job in which every source of chance reaches the weights, and ways to stop and resume it."""

import random
import warnings
from functools import partial

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from lightning_ddpx._torch import tree_leaves
from lightning_ddpx.comm.groups import find_team
from tests.package import WEIGHTS_ONLY, Checkpoint, L
from tests.ranks import rank
from tests.trainer.jobs import X, Y, trainer

HOOKS = (
    "on_train_start",
    "on_train_epoch_start",
    "on_train_batch_start",
    "on_train_batch_end",
    "on_validation_start",
    "on_validation_end",
    "on_train_epoch_end",
    "on_train_end",
)
LOADED = []  # the rows that this process has loaded


def noise():
    return (torch.rand(()).item() + random.random() + np.random.rand()) / 10


class Rows(Dataset):
    """A sample is its row's number plus noise."""

    def __init__(self, size, first=0):
        self.size, self.first = size, first

    def __len__(self):
        return self.size

    def __getitem__(self, row):
        LOADED.append(self.first + row)
        return torch.tensor(self.first + int(row) + noise())


class Counting(IterableDataset):
    """This rank's own rows, in another order in each epoch. It has a state, and no length."""

    def __init__(self, sizes):
        self.rows, self.at, self.epoch = Rows(sizes[rank()], 20 * rank()), 0, 0

    def __iter__(self):
        order = np.random.default_rng(self.epoch).permutation(len(self.rows))
        while self.at < len(order):
            self.at += 1
            yield self.rows[order[self.at - 1]]
        self.at, self.epoch = 0, self.epoch + 1

    def state_dict(self):
        return {"at": self.at, "epoch": self.epoch}

    def load_state_dict(self, state):
        self.at, self.epoch = state["at"], state["epoch"]


class Stateless(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        return (Rows(8, 20 * rank())[row] for row in range(8) if worker is None or row % 2 == worker.id)


class Job(L.LightningModule):
    def __init__(self, norm=False, plateau="val_loss"):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6) if norm else nn.Identity(), nn.Dropout(0.3))
        self.head = nn.Linear(6, 1)
        self.plateau, self.seen = plateau, {}

    def loss(self, batch):
        samples = torch.cat([part.flatten() for part in tree_leaves(batch) if part is not None]).cpu()
        rows = samples.long()
        inputs = X[rows] + (samples - rows)[:, None] + noise()
        return (self.head(self.net(inputs.to(self.device))).squeeze(1) - Y[rows].to(self.device)).square().mean(), rows

    def training_step(self, batch, index):
        loss, rows = self.loss(batch)
        if not find_team().step.is_filler:
            self.seen.setdefault(self.current_epoch, []).extend(rows.tolist())
        self.log("train_loss", loss, on_step=False, on_epoch=True, batch_size=len(rows))
        return loss

    def validation_step(self, batch, index):
        self.log("val_loss", self.loss(batch)[0], sync_dist=True, batch_size=len(batch))

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.05)
        schedulers = [
            {"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.97), "interval": "step"},
            {"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "epoch"},
        ]
        if self.plateau:
            schedulers.append({"scheduler": FollowsValue(optimizer), "monitor": self.plateau})
        return [optimizer], schedulers


class FollowsValue(torch.optim.lr_scheduler.ReduceLROnPlateau):
    """So that a step that is missed, or gets another value, always shows."""

    def step(self, metrics, epoch=None):
        for group in self.optimizer.param_groups:
            group["lr"] *= 1 - 0.1 / (1 + float(metrics))


class SaveEverywhere(Checkpoint):
    def __init__(self, folder, hooks=HOOKS):
        self.folder, self.paths = folder, []
        for hook in hooks:
            setattr(self, hook, partial(self.save, hook))

    def save(self, hook, job, *_):
        self.paths.append(self.folder / f"{len(self.paths)} {hook} {job.global_step}.ckpt")
        job.save_checkpoint(self.paths[-1])


def fit(loader, path=None, seed=0, module=Job, validation=None, callbacks=(), **options):
    """The module, the Trainer and our warnings. Each rank has a seed of its own."""
    L.seed_everything(seed, verbose=False)
    torch.manual_seed(seed + 100 * rank())
    LOADED.clear()
    model = module()
    checkpoints = any(isinstance(callback, Checkpoint) for callback in callbacks)
    job = trainer(callbacks=list(callbacks), enable_checkpointing=checkpoints, **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        validation = DataLoader(Rows(5), 2) if validation is None else validation()
        job.fit(model, loader(), validation, ckpt_path=path, **WEIGHTS_ONLY)
    return model, job, [str(one.message) for one in caught if "resum" in str(one.message)]


def outcome(model, job):
    counters = job.global_step, job.current_epoch, job.fit_loop.epoch_loop._batches_that_stepped
    rates = [group["lr"] for group in job.optimizers[0].param_groups]
    return {name: value.tolist() for name, value in model.state_dict().items()}, counters, rates


def inexact_resumes(folder, loader, some, hooks=HOOKS, **options):
    """How many checkpoints were tried, and those from which the job ends otherwise, or warns."""
    saver = SaveEverywhere(folder, hooks)
    want, faults = outcome(*fit(loader, callbacks=[saver], **options)[:2]), []
    for path in saver.paths[some]:
        is_first = path.stem.endswith(" 0")  # such a run may have yet to ask for its loaders, which the seed decides
        model, job, said = fit(loader, path, seed=0 if is_first else 7, **options)
        compared = 1 if path.stem.endswith(f" {job.max_steps}") else 3  # at its last step, a fit does nothing more
        if outcome(model, job)[:compared] != want[:compared] or said:
            faults.append((path.stem, outcome(model, job)[1:], want[1:], said))
    return len(saver.paths[some]), faults
