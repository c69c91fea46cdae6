"""Every sample counts exactly once."""

from dataclasses import dataclass

import pytest
import torch
from lightning.pytorch.callbacks import BasePredictionWriter, EarlyStopping, ModelCheckpoint
from torch.utils.data import DataLoader, DistributedSampler
from torchmetrics import MeanAbsoluteError, MeanSquaredError, MetricCollection, SpearmanCorrCoef
from torchmetrics.retrieval import RetrievalMRR

from lightning_ddpx import predict_in_order
from tests.oracles import assert_same
from tests.ranks import rank
from tests.trainer.jobs import Regression, Y, deal, own, trainer


class Scored(Regression):
    def __init__(self, seed=None):
        super().__init__(seed)
        self.errors = MetricCollection({"mse": MeanSquaredError(), "mae": MeanAbsoluteError()})
        self.order, self.mrr, self.running = SpearmanCorrCoef(), RetrievalMRR(), MeanSquaredError()
        self.kept, self.gathered = [], []

    def validation_step(self, rows, index):
        predictions, losses = self(rows), self.losses(rows)
        self.errors.update(predictions, Y[rows])
        self.order.update(predictions, Y[rows])
        self.mrr.update(predictions, rows % 2 == 0, rows // 4)
        self.running.update(predictions, Y[rows])
        values = {"mean": losses.mean(), "sum": losses.sum(), "min": losses.min(), "max": losses.max()}
        calls = [(name, value, {"reduce_fx": name, "sync_dist": True}) for name, value in values.items()]
        calls += [
            (name, metric, {}) for name, metric in [*self.errors.items(), ("order", self.order), ("mrr", self.mrr)]
        ]
        for name, value, options in calls[:: -1 if rank() == 1 else 1]:
            self.log(name, value, **options)
        if 2 in rows:
            self.log("rare", 7.0, sync_dist=True)
        self.last_running = self.running.compute()
        self.kept += rows.tolist()
        self.gathered += self.all_gather(rows).flatten().tolist()

    test_step = validation_step

    def on_validation_epoch_end(self):
        self.log("running", self.running.compute(), sync_dist=True)
        self.everyones = self.all_gather(torch.tensor(self.kept, dtype=torch.long)).flatten().tolist()

    on_test_epoch_end = on_validation_epoch_end


def evaluate(stage, source, backend):
    if isinstance(source, tuple):
        loader = own(deal(source))
    else:
        sampler = DistributedSampler(range(abs(source)), shuffle=False) if source < 0 else None
        loader = DataLoader(range(abs(source)), batch_size=2, sampler=sampler)
    model = Scored()
    (scores,) = getattr(trainer({"backend": backend}), stage)(model, loader, verbose=False)
    return scores, model.kept, sorted(model.everyones), sorted(model.gathered)


@pytest.mark.parametrize("stage", ["validate", "test"])
@pytest.mark.parametrize(("size", "source"), [(2, 5), (3, 2), (3, 7), (3, -7), (3, 12), (2, (0, 3)), (3, (1, 4, 0))])
def test_scores_are_those_of_one_process(ranks, backend, stage, size, source):
    rows = (
        torch.cat([b for hand in deal(source) for b in hand])
        if isinstance(source, tuple)
        else torch.arange(abs(source))
    )
    model = Scored(0).requires_grad_(False)
    predictions, losses = model(rows), model.losses(rows)
    want = {name: getattr(losses, name)() for name in ("mean", "sum", "min", "max")}
    want |= {"mse": losses.mean(), "running": losses.mean(), "mae": losses.sqrt().mean()}
    want |= {"order": model.order(predictions, Y[rows]), "mrr": model.mrr(predictions, rows % 2 == 0, rows // 4)}
    want = {name: value.item() for name, value in want.items()} | ({"rare": 7.0} if 2 in rows else {})
    results = ranks(size).run(evaluate, stage, source, backend)
    for scores, _, everyones, _ in results:
        assert scores == pytest.approx(want, abs=1e-7)
        assert everyones == rows.tolist()
    assert sorted(row for _, kept, _, _ in results for row in kept) == rows.tolist()
    assert max((gathered for *_, gathered in results), key=len) == rows.tolist()


class ManyLoaders(Regression):
    def validation_step(self, rows, index, dataloader_idx):
        self.log("mean", Y[rows].mean(), sync_dist=True)


def validate_many(sizes, limit):
    loaders = [DataLoader(range(size), batch_size=2) for size in sizes]
    return trainer(limit_val_batches=limit).validate(ManyLoaders(), loaders, verbose=False)


@pytest.mark.parametrize("limit", [1.0, 1])
def test_several_loaders_some_too_short_for_a_rank(ranks, limit):
    sizes = [1, 13, 2, 7]
    seen = [size if isinstance(limit, float) else min(size, 6) for size in sizes]
    want = [{f"mean/dataloader_idx_{number}": Y[:size].mean().item()} for number, size in enumerate(seen)]
    assert_same(ranks(3).run(validate_many, sizes, limit), [want] * 3)


class OutOfOrder(Regression):
    read_at_once = 2

    def on_train_start(self):
        self.trainer.strategy._steps.log.inline = self.inline  # if not, values travel as they do on a GPU

    def log_both(self, prefix, **options):
        values = [("apples", 1.0 + 2 * rank()), ("pears", 10.0 + 20 * rank())]
        for name, value in values[:: -1 if rank() else 1]:
            self.log(f"{prefix} {name}", value, sync_dist=True, **options)

    def training_step(self, rows, index):
        self.log_both("step")
        if self.inline:
            self.read_at_once = self.trainer.callback_metrics["step apples"].item()
        return super().training_step(rows, index)

    def on_train_batch_end(self, *_):
        self.log_both("batch", on_step=True, on_epoch=True)

    def on_train_epoch_end(self):
        self.log_both("epoch")
        if rank() == 1:
            self.log("only one", 5.0, sync_dist=True)


def log_out_of_order(backend, on_data_plane):
    model, job = OutOfOrder(), trainer({"backend": backend})
    model.inline = not on_data_plane
    job.fit(model, DataLoader(range(8), batch_size=2))
    return {name: value.item() for name, value in job.callback_metrics.items()}, model.read_at_once


@pytest.mark.parametrize("on_data_plane", [False, True])
def test_synced_values_are_matched_by_key(ranks, backend, on_data_plane):
    names = ["step {}", "batch {}", "batch {}_step", "batch {}_epoch", "epoch {}"]
    want = {name.format(fruit): value for name in names for fruit, value in (("apples", 2), ("pears", 20))}
    assert ranks(2).run(log_out_of_order, backend, on_data_plane) == [(want | {"only one": 5}, 2)] * 2


class Unsynced(Regression):
    def validation_step(self, rows, index):
        self.log("val_loss", self.losses(rows).mean())


def monitor_unsynced(folder):
    saver = ModelCheckpoint(folder, monitor="val_loss")
    job = trainer(callbacks=[saver, EarlyStopping("val_loss")], enable_checkpointing=True)
    job.fit(Unsynced(), DataLoader(range(8), batch_size=2), DataLoader(range(1)))
    return saver.best_model_path, saver.best_model_score.item()


def test_a_rank_without_samples_can_still_monitor_an_unsynced_key(ranks, tmp_path):
    first, second = ranks(2).run(monitor_unsynced, tmp_path)
    assert first == second and first[0].endswith(".ckpt")


@dataclass
class Output:
    value: torch.Tensor
    parts: tuple


class Predicts(Regression):
    def predict_step(self, rows, index, dataloader_idx=0):
        return Output(self(rows), (rows.numpy(), {"name": [f"row {row}" for row in rows]}))


class Writer(BasePredictionWriter):
    def write_on_epoch_end(self, trainer, module, predictions, batch_indices):
        self.rows, self.indices = [one.parts[0].tolist() for one in predictions], batch_indices[0]


def predict(sizes):
    loaders = [DataLoader(range(size), batch_size=2, shuffle=size > 5, drop_last=True) for size in sizes]
    writer = Writer("epoch")
    trainer(callbacks=writer).predict(Predicts(), loaders[0])
    assert writer.rows == writer.indices
    return predict_in_order(trainer(), Predicts(), loaders), writer.rows


@pytest.mark.parametrize("size", [1, 2, 3])
def test_predictions_come_once_each_and_in_order(ranks, size):
    sizes = [2, 11, 5]
    results = ranks(size).run(predict, sizes)
    assert sorted(row for _, written in results for batch in written for row in batch) == [0, 1]
    for outputs, _ in results:
        for output, count in zip(outputs, sizes, strict=True):
            assert_same(output.value, Regression(0)(torch.arange(count)))
            assert output.parts[0].tolist() == list(range(count))
            assert output.parts[1] == {"name": [f"row {row}" for row in range(count)]}
