"""Ranks that run out of batches, or give no loss."""

import random

import pytest
import torch
from torch.utils.data import DataLoader
from torchmetrics import MeanSquaredError, SumMetric

from lightning_ddpx import ClipLoss, GatherMixin, all_gather_with_grad
from tests.oracles import assert_same, dense_loss
from tests.package import Callback, CombinedLoader
from tests.ranks import rank
from tests.rotation import seeds
from tests.trainer.jobs import Regression, X, Y, deal, mean_of_ranks, own, steps_of, train_alone, trainer

HANDS = [(3, 5), (0, 3), (4, 0, 2), (1, 2, 5)]


class Manual(Regression):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, rows, index):
        self.losses(rows).mean().backward()
        self.clip_gradients(self.optimizers(), 0.5, "norm")
        self.optimizers().step()
        self.optimizers().zero_grad()


def fit(kind, counts, options, sized=False, **more):
    model = kind()
    trainer(options, use_distributed_sampler=False, **more).fit(model, own(deal(counts), sized))
    return model.state_dict()


@pytest.mark.rotate
@pytest.mark.parametrize(("sized", "accumulate"), [(False, 1), (False, 3), (True, 2)])
@pytest.mark.parametrize("counts", HANDS)
def test_every_batch_is_trained_on(ranks, options, counts, sized, accumulate):
    want = train_alone(Regression(0), steps_of(deal(counts)), accumulate=accumulate, clip=0.5)
    got = ranks(len(counts)).run(
        fit, Regression, counts, options, sized, accumulate_grad_batches=accumulate, gradient_clip_val=0.5
    )
    assert_same(got, [want] * len(counts))


@pytest.mark.rotate
@pytest.mark.parametrize("counts", HANDS)
def test_manual_optimization_too(ranks, options, counts):
    want = train_alone(Regression(0), steps_of(deal(counts)), clip=0.5)
    assert_same(ranks(len(counts)).run(fit, Manual, counts, options), [want] * len(counts))


class Entangled(Regression):
    """Ranks depend on each other through batch norm, a gather and a loss. `fates` says who gives up, and when."""

    def __init__(self, fates=None, seed=None):
        super().__init__(seed, norm=True)
        self.fates, self.clip = fates or {}, ClipLoss(0.5)

    def training_step(self, rows, index):
        fate = self.fates.get((index, self.global_rank))
        if fate == "before":
            return None
        features = self.body(X.to(self.device)[rows])
        all_gather_with_grad(features)  # unused, so that its backward never runs
        loss = self.own_loss(features, all_gather_with_grad(features)) + self.clip(features, features.roll(1, 1))
        self.log("rows", float(len(rows)), sync_dist=True, reduce_fx="sum", on_epoch=True)
        return None if fate == "after" else loss

    def own_loss(self, mine, everyones):
        return (self.head(mine) * everyones.sin().sum()).square().mean() / 50

    def optimizer_zero_grad(self, epoch, index, optimizer):
        optimizer.zero_grad(set_to_none=False)


def draw_job(seed):
    draw = random.Random(seed)
    counts = [draw.randint(0, 6) for _ in range(draw.choice([2, 3]))]
    counts[draw.randrange(len(counts))] = 6
    chance = draw.choice([0, 0.3, 0.7])
    fates = {
        (index, number): draw.choice(["before", "after"])
        for index in range(6)
        for number in range(len(counts))
        if draw.random() < chance
    }
    options = {"backend": draw.choice(["auto", "gloo"]), "grad_sync": draw.choice(["overlapped", "synchronous"])}
    return counts, fates, options, draw.choice([1, 1, 2, 4])


def fit_entangled(seed, accelerator="cpu"):
    counts, fates, options, accumulate = draw_job(seed)
    options |= {} if accelerator == "cpu" else {"backend": "nccl"}
    model = Entangled(fates)
    job = trainer(options, accelerator=accelerator, accumulate_grad_batches=accumulate, sync_batchnorm=True)
    job.fit(model, own(deal(counts, 3)))
    return dict(model.named_parameters()), dict(model.named_buffers()), float(job.callback_metrics.get("rows_epoch", 0))


def assert_entangled_as_one(results, seed):
    counts, fates, _, accumulate = draw_job(seed)
    model, seen = Entangled(seed=0), []

    def loss(model, index, batches):
        batches = {number: rows for number, rows in batches.items() if fates.get((index, number)) != "before"}
        seen.extend(map(len, batches.values()))
        if not batches:
            return None
        features = model.body(X[torch.cat(list(batches.values()))])  # it moves the statistics, with or without a loss
        if all((index, number) in fates for number in batches):
            return None
        parts = zip(batches, features.split(3), strict=True)
        losses = [model.own_loss(part, features) for number, part in parts if (index, number) not in fates]
        return torch.stack(losses).mean() + dense_loss(model.clip, features, features.roll(1, 1))

    train_alone(model, steps_of(deal(counts, 3)), loss, accumulate=accumulate)
    for parameters, buffers, rows in results:
        assert_same(parameters, dict(model.named_parameters()))
        assert_same(buffers, dict(model.named_buffers()))
        assert rows == sum(seen) / 2


@pytest.mark.parametrize("seed", seeds(40, usual=10))
def test_any_pattern_of_dry_ranks_and_missing_losses_trains_as_one_process(ranks, seed):
    assert_entangled_as_one(ranks(len(draw_job(seed)[0])).run(fit_entangled, seed), seed)


class Scored(Regression):
    def __init__(self, seed=None):
        super().__init__(seed, norm=True)
        self.error = MeanSquaredError()

    def training_step(self, rows, index):
        self.error(X[rows, 0], Y[rows])
        self.log("error", self.error, on_epoch=True)
        self.log("mean", Y[rows].mean(), on_epoch=True, sync_dist=True)
        return super().training_step(rows, index)


def fit_scored(counts):
    model, job = Scored(), trainer(max_epochs=1)
    job.fit(model, own(deal(counts)))
    return [job.callback_metrics[key] for key in ("error_epoch", "mean_epoch")], model.body[
        1
    ].num_batches_tracked.item()


@pytest.mark.parametrize("counts", HANDS)
def test_a_filler_counts_in_no_metric_or_statistic(ranks, counts):
    rows = torch.cat([batch for hand in deal(counts) for batch in hand])
    want = [(X[rows, 0] - Y[rows]).square().mean(), Y[rows].mean()], max(counts)
    assert_same(ranks(len(counts)).run(fit_scored, counts), [want] * len(counts))


class Constant(Regression):
    def training_step(self, rows, index):
        return torch.zeros((), requires_grad=True) if self.global_rank else super().training_step(rows, index)


def test_a_loss_that_reaches_no_parameter_counts_as_zero(ranks, options):
    want = train_alone(Regression(0), steps_of(deal((2,))), lambda *step: mean_of_ranks(*step) / 2)
    assert_same(ranks(2).run(fit, Constant, (2, 2), options), [want, want])


def fit_with_holes():
    hands = deal((3, 3))
    hands[1][0] = hands[0][2] = hands[1][2] = None
    model = Regression()
    trainer().fit(model, own(hands))
    return model.state_dict()


def test_a_loader_may_yield_none(ranks):
    first, second, _ = steps_of(deal((3, 3)))
    assert_same(ranks(2).run(fit_with_holes), [train_alone(Regression(0), [{0: first[0]}, second])] * 2)


class TwoLoaders(Regression):
    def on_train_start(self):
        self.seen = []

    def training_step(self, batch, index):
        self.seen.append({name: rows.tolist() for name, rows in batch.items()})
        return self.losses(batch["long"]).mean()


def fit_two_loaders(short):
    rows = DataLoader(range(short)) if short else [torch.arange(1)] * (1 - rank())
    model, loaders = TwoLoaders(), {"short": rows, "long": DataLoader(range(10, 16))}
    trainer(max_epochs=1).fit(model, CombinedLoader(loaders, "max_size_cycle"))
    return model.seen


def test_a_short_loader_cycles_beside_a_long_one(ranks):
    results = ranks(2).run(fit_two_loaders, 3)
    assert [[step["long"] for step in seen] for seen in results] == [[[10], [12], [14]], [[11], [13], [15]]]
    assert [[step["short"] for step in seen] for seen in results] == [[[0], [2], [0]], [[1], [0], [1]]]


def test_an_empty_loader_of_ones_own_would_end_the_cycle_and_is_refused(ranks):
    assert all("rank 1 has no batch" in message for message in ranks(2).errors(fit_two_loaders, None))


class LocalRows(GatherMixin, Regression):
    """The usual InfoNCE of this rank's rows against all columns."""

    def training_step(self, rows, index):
        a, b = self.body(X[rows]), self.all_gather_with_grad(self.body(X[rows - 1]))
        own = torch.nn.functional.cross_entropy(a @ b.T, torch.arange(len(b))[self.local_rows(a)], reduction="sum")
        return self.all_reduce_with_grad(own) / len(b)


SHRINKING = [[torch.arange(3)], [], [torch.arange(3, 7), torch.arange(7, 12), torch.arange(12, 17), torch.arange(2)]]


def fit_local_rows():
    trainer().fit(model := LocalRows(), own(SHRINKING))
    return model.state_dict()


def test_a_loss_over_local_rows_works_on_a_filler(ranks):
    def loss(model, index, batches):
        rows = torch.cat(list(batches.values()))
        return torch.nn.functional.cross_entropy(
            model.body(X[rows]) @ model.body(X[rows - 1]).T, torch.arange(len(rows))
        )

    assert_same(ranks(3).run(fit_local_rows), [train_alone(Regression(0), steps_of(SHRINKING), loss)] * 3)


class Counts(Callback):
    def on_fit_start(self, job, model):
        self.metrics, self.running = {"rows": SumMetric()}, []

    def on_train_batch_end(self, job, model, outputs, rows, index):
        self.metrics["rows"].update(len(rows))
        self.running.append(int(self.metrics["rows"].compute()))

    def on_train_epoch_end(self, job, model):
        self.running.append(int(self.metrics["rows"].compute()))


def count_in_a_callback():
    trainer(callbacks=(counts := Counts()), max_epochs=1).fit(Regression(), own(deal((3, 0, 1))))
    return counts.running


def test_a_filler_stays_out_of_a_callbacks_metric_and_its_running_value(ranks):
    assert ranks(3).run(count_in_a_callback) == [[4, 6, 8, 8]] * 3
