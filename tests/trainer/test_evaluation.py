"""Every sample counts exactly once."""

import warnings
from dataclasses import dataclass

import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    TensorDataset,
)
from torchmetrics import CatMetric, MeanAbsoluteError, MeanSquaredError, MetricCollection, SpearmanCorrCoef
from torchmetrics.retrieval import RetrievalMRR

from lightning_ddpx import predict_in_order
from tests.oracles import assert_same
from tests.package import BasePredictionWriter, Callback, DistributedSamplerWrapper, EarlyStopping, ModelCheckpoint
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


@pytest.mark.rotate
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
    def on_train_start(self):
        self.read_at_once = []
        self.trainer.strategy._scope.log.values_travel_inline = self.inline  # if not, values travel as they do on a GPU

    def log_both(self, prefix, **options):
        values = [("apples", 1.0 + 2 * rank()), ("pears", 10.0 + 20 * rank())]
        for name, value in values[:: -1 if rank() else 1]:
            self.log(f"{prefix} {name}", value, sync_dist=True, **options)

    def training_step(self, rows, index):
        self.log_both("step")
        self.log("step count", 10.0 * self.global_step + 2 * rank(), sync_dist=True)
        if self.global_step == 1:  # in the other steps, the values wait for the step's end
            self.read_at_once.append(self.trainer.callback_metrics["step count"].item())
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
    assert (
        ranks(2).run(log_out_of_order, backend, on_data_plane) == [(want | {"only one": 5, "step count": 31}, [11])] * 2
    )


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


class Echoes(Regression):
    def predict_step(self, batch, index):
        return batch


class Subclassed(DistributedSampler):
    pass


class PadsByItself(DistributedSampler):
    def __iter__(self):
        return super().__iter__()


def predict_with(kind):
    data = torch.arange(7)
    if kind == "batches":
        loader = DataLoader(data, None, sampler=BatchSampler(RandomSampler(data), 2, False))
    elif kind == "batched data":
        loader = DataLoader(data.split(2), None, shuffle=True)
    else:
        loader = DataLoader(data, 2, sampler=kind(SequentialSampler(data)))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        rows = predict_in_order(trainer(), Echoes(), loader).tolist()
    return rows, any("pad 7 samples to 9" in str(one.message) for one in caught)


@pytest.mark.parametrize("kind", ["batches", "batched data", Subclassed, DistributedSamplerWrapper])
def test_other_samplers_give_each_prediction_once_and_in_order(ranks, kind):
    assert ranks(3).run(predict_with, kind) == [(list(range(7)), False)] * 3


def test_padding_that_cannot_be_removed_is_warned_of(ranks):
    assert all(warned for _, warned in ranks(3).run(predict_with, PadsByItself))


def test_a_list_that_could_be_fields_or_samples_is_refused():
    data = TensorDataset(Y[:6], -Y[:6])
    assert_same(predict_in_order(trainer("auto"), Echoes(), DataLoader(data, 3)), [Y[:6], -Y[:6]])
    with pytest.raises(ValueError, match="fields or samples"):
        predict_in_order(trainer("auto"), Echoes(), DataLoader(data, 2))


class Collects(Callback):
    def __init__(self):
        self.seen = CatMetric()

    def on_validation_batch_end(self, job, model, outputs, rows, index):
        self.seen.update(rows)
        assert job.log_dir  # a broadcast

    def on_validation_epoch_end(self, job, model):
        self.rows = self.seen.compute().tolist()


def collect_in_a_callback():
    trainer(callbacks=(collects := Collects())).validate(Unsynced(), DataLoader(range(2)), verbose=False)
    return collects.rows


def test_a_callback_may_broadcast_and_keep_a_metric_with_fewer_samples_than_ranks(ranks):
    assert ranks(3).run(collect_in_a_callback) == [[0, 1]] * 3


class Plateaus(Regression):
    def validation_step(self, rows, index):
        self.log("score", float(self.current_epoch * (2 if rank() else -1)))  # it improves on rank 0 alone

    def configure_optimizers(self):
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(super().configure_optimizers(), patience=0)
        return {"optimizer": scheduler.optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "score"}}


def follow_a_plateau():
    (job := trainer(max_epochs=3)).fit(Plateaus(), DataLoader(range(2)), DataLoader(range(2)))
    return job.optimizers[0].param_groups[0]["lr"]


def test_a_value_that_sets_the_learning_rate_is_always_synced(ranks):
    assert ranks(2).run(follow_a_plateau) == pytest.approx([0.05 / 100] * 2)
