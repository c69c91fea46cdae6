"""Metrics with a sync of their own, and the values that callbacks and schedulers follow."""

import pickle
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader
from torchmetrics import Metric

from tests.package import EarlyStopping, ModelCheckpoint
from tests.ranks import rank
from tests.trainer.jobs import Regression, Y, override, trainer
from tests.trainer.written_for_ddp import raw_gather


class Rows(Metric):
    """One tensor for each sample, as in detection mAP."""

    def __init__(self, **options):
        super().__init__(**options)
        self.add_state("rows", [], dist_reduce_fx=None)

    def update(self, rows):
        self.rows.extend(rows.split(1))

    def compute(self):
        return torch.cat(self.rows).sort().values


class OwnSync(Rows):
    def _sync_dist(self, dist_sync_fn=None, process_group=None):
        super()._sync_dist(dist_sync_fn, process_group)
        self.rows = [row + 100 for row in self.rows]


def score(kind, rows):
    group = [dist.new_group(members) for members in ([0, 2], [1])][rank() % 2] if kind == "group" else None
    functions = {"gather": lambda one, group: list(raw_gather(one).split(1)), "local": lambda one, group: [one]}
    model, found = Regression(), []
    model.metric = (OwnSync if kind == "own" else Rows)(dist_sync_fn=functions.get(kind), process_group=group)

    def step(rows, index):
        model.metric.update(rows)
        model.metric.compute()

    override(model, validation_step=step, on_validation_epoch_end=lambda: found.append(model.metric.compute().tolist()))
    trainer().validate(model, DataLoader(range(rows), 2), verbose=False)
    return found[0]


@pytest.mark.parametrize(
    ("kind", "rows", "want"),
    [
        ("own", 7, [list(range(100, 107))] * 3),
        ("own", 2, [[100, 101]] * 3),
        ("gather", 7, [list(range(7))] * 3),
        ("local", 7, [[0, 3, 6], [1, 4], [2, 5]]),
        ("group", 7, [[0, 2, 3, 5, 6], [1, 4], [0, 2, 3, 5, 6]]),
    ],
)
def test_a_metric_may_say_how_it_is_synced(ranks, kind, rows, want):
    assert ranks(3).run(score, kind, rows) == want


class Unsynced(Regression):
    def validation_step(self, rows, index):
        self.log_dict(dict.fromkeys(["watched", "val/named", "other"], Y[rows].mean()))


def fit_watched(folder):
    saver = ModelCheckpoint(folder, "{val/named:.4f}", auto_insert_metric_name=False)
    job = trainer(callbacks=[saver, EarlyStopping("watched")], enable_checkpointing=True)
    job.fit(Unsynced(), DataLoader(range(4)), DataLoader(range(5)))
    return {name: value.item() for name, value in job.callback_metrics.items()}, Path(saver.best_model_path).exists()


def test_a_key_that_a_callback_follows_is_that_of_one_process(ranks, tmp_path):
    for number, (values, exists) in enumerate(ranks(2).run(fit_watched, tmp_path)):
        mean = Y[:5].mean().item()
        assert values == pytest.approx({"watched": mean, "val/named": mean, "other": Y[number:5:2].mean().item()})
        assert exists


class ManualPlateau(Regression):
    def training_step(self, rows, index):
        self.lr_schedulers().step(index * (2 if rank() else -1))  # it improves on rank 0 alone
        assert type(pickle.loads(pickle.dumps(self.lr_schedulers()))) is torch.optim.lr_scheduler.ReduceLROnPlateau

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)]


def step_by_hand():
    model, job = ManualPlateau(), trainer(max_epochs=1)
    model.automatic_optimization = False
    job.fit(model, DataLoader(range(6)))
    return job.optimizers[0].param_groups[0]["lr"]


def test_a_plateau_scheduler_that_is_stepped_by_hand_follows_the_mean(ranks):
    assert ranks(2).run(step_by_hand) == pytest.approx([0.05 / 100] * 2)
