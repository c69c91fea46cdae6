"""Calls that an idle rank has not made, on all ranks and on subgroups, and what a filler adds to them."""

import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader
from torchmetrics import SumMetric

from lightning_ddpx import RankError, all_gather_with_grad
from lightning_ddpx.comm.watchdog import monitor
from tests.oracles import assert_same
from tests.ranks import rank
from tests.trainer.jobs import Regression, X, deal, mean_of_ranks, own, steps_of, train_alone, trainer

ROWS, COLUMNS = ((0, 1), (2, 3)), ((0, 2), (1, 3))
PAIR = ((0, 1), (2,))


def own_group(layout):
    groups = {members: dist.new_group(members) for members in layout}
    return next(group for members, group in groups.items() if rank() in members)


def peers_of(number, layout):
    return next(members for members in layout if number in members)


class Waits(Regression):
    def step(self, rows, index):
        strategy = self.trainer.strategy
        strategy.barrier()
        self.decisions.append([strategy.reduce_boolean_decision(4 in rows, all=everyone) for everyone in (True, False)])

    validation_step = predict_step = step

    def training_step(self, rows, index):
        if rank() == index == 1:
            return None
        self.step(rows, index)
        return super().training_step(rows, index)


def wait_in_steps(stage, backend):
    model = Waits()
    model.decisions = []
    job = trainer({"backend": backend}, max_epochs=1)
    getattr(job, stage)(model, DataLoader(range(8 if stage == "fit" else 5), batch_size=2))
    return model.decisions


@pytest.mark.parametrize("stage", ["validate", "predict", "fit"])
def test_a_barrier_and_a_decision_need_only_the_ranks_that_run_the_step(ranks, backend, stage):
    assert ranks(2).run(wait_in_steps, stage, backend) == [[[False, False], [True, True]], [[False, False]]]


class OnAMesh(Regression):
    def setup(self, stage):
        self.groups, self.seen = [own_group(ROWS), own_group(COLUMNS), None], []

    def validation_step(self, rows, index):
        self.seen.append([self.all_gather(rows, group=group).flatten().tolist() for group in self.groups])


def validate_on_a_mesh(counts, backend):
    trainer({"backend": backend}).validate(model := OnAMesh(), own(deal(counts)), verbose=False)
    return model.seen


@pytest.mark.parametrize("counts", [(3, 2, 2, 1), (0, 2, 1, 0)])
def test_idle_ranks_stand_in_on_subgroups_that_overlap(ranks, backend, counts):
    steps = steps_of(deal(counts))
    for number, seen in enumerate(ranks(4).run(validate_on_a_mesh, counts, backend)):
        groups = peers_of(number, ROWS), peers_of(number, COLUMNS), range(4)
        want = [
            [[row for peer in peers if peer in step for row in step[peer].tolist()] for peers in groups]
            for step in steps
            if number in step
        ]
        assert seen == want


class InPairs(Regression):
    def __init__(self, seed=None, fates=None):
        super().__init__(seed)
        self.fates = fates or {}

    def setup(self, stage):
        self.group = own_group(PAIR)

    def training_step(self, rows, index):
        fate = self.fates.get((index, rank()))
        if fate == "before":
            return None
        mine = self.body(X[rows])
        loss = self.loss_of(mine, all_gather_with_grad(mine, self.group))
        return None if fate == "after" else loss

    def loss_of(self, mine, pairs):
        return (self.head(mine) * pairs.sin().sum() + pairs[0, 0]).square().mean() / 10


def fit_in_pairs(counts, fates, options):
    with mock.patch.object(monitor, "CHECK_SECONDS", 0.5):
        trainer(options).fit(model := InPairs(fates=fates), own(deal(counts)))
    return model.state_dict()


@pytest.mark.parametrize(("counts", "fates"), [((3, 1, 2), {}), ((1, 2, 4), {(0, 1): "after", (1, 1): "after"})])
def test_a_subgroup_leaves_fillers_out_and_keeps_the_rows_of_a_rank_without_a_loss(ranks, options, counts, fates):
    def loss(model, index, batches):
        features = {number: model.body(X[rows]) for number, rows in batches.items()}
        losses = [
            model.loss_of(mine, torch.cat([features[peer] for peer in peers_of(number, PAIR) if peer in features]))
            for number, mine in features.items()
            if (index, number) not in fates
        ]
        return torch.stack(losses).mean()

    want = train_alone(InPairs(0), steps_of(deal(counts)), loss)
    assert_same(ranks(3).run(fit_in_pairs, counts, fates, options), [want] * 3)


@pytest.mark.parametrize("index", [0, 1])
def test_a_rank_that_returns_before_a_subgroups_call_is_named(ranks, index):
    for message in ranks(3).errors(fit_in_pairs, (2, 2, 2), {(index, 1): "before"}, {}):
        assert "rank 0 has entered all_gather_with_grad on the subgroup of rank 0 and rank 1, but rank 1" in message


def fail_before_the_first_call_and_fit_again():
    model, group = InPairs(), own_group(PAIR)
    model.setup = lambda stage: None
    model.group, model.on_train_batch_start = group, lambda *_: 1 / (rank() - 1) ** 2
    with pytest.raises((ZeroDivisionError, RankError), match="division by zero"):
        trainer().fit(model, own(deal((1, 1, 1))))
    model.on_train_batch_start = lambda *_: None
    trainer().fit(model, own(deal((1, 1, 1))))
    return all_gather_with_grad(torch.tensor([rank()]), group).tolist()


def test_a_subgroup_that_only_some_had_entered_works_after_a_fault(ranks):
    assert ranks(3).run(fail_before_the_first_call_and_fit_again) == [[0, 1], [0, 1], [2]]


class Quasi(Regression):
    """No rank gives a loss in every second batch."""

    def training_step(self, rows, index):
        return None if index % 2 else super().training_step(rows, index)

    def configure_optimizers(self):
        self.returned = []
        optimizer = lbfgs(self.parameters())
        step = optimizer.step
        optimizer.step = lambda closure: self.returned.append(step(closure))
        return optimizer


lbfgs = functools.partial(torch.optim.LBFGS, lr=0.1, max_iter=1)


def fit_quasi(accumulate):
    trainer(accumulate_grad_batches=accumulate, max_epochs=1).fit(model := Quasi(), own(deal((4, 4))))
    return model.state_dict(), torch.stack(model.returned)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_lbfgs_gets_a_finite_loss_when_no_rank_gave_the_last(ranks, accumulate):
    model = Regression(0)
    optimizer = lbfgs(model.parameters())
    for batches in steps_of(deal((4, 4)))[::2]:
        optimizer.zero_grad()
        (mean_of_ranks(model, 0, batches) / accumulate).backward()
        optimizer.step(lambda: 0.0)
    for weights, returned in ranks(2).run(fit_quasi, accumulate):
        assert_same(weights, model.state_dict())
        assert returned.isfinite().all()


class MakesMetricsLate(Regression):
    def on_train_start(self):
        self.by_step = {}

    def training_step(self, rows, index):
        self.by_step.setdefault(index // 2, SumMetric(sync_on_compute=False)).update(len(rows))
        return super().training_step(rows, index)


def count_in_late_metrics():
    trainer(max_epochs=1).fit(model := MakesMetricsLate(), own(deal((4, 1))))
    return [int(metric.sum_value) for metric in model.by_step.values()]


def test_a_filler_counts_in_no_metric_that_is_made_in_mid_epoch(ranks):
    assert ranks(2).run(count_in_late_metrics) == [[4, 4], [2, 0]]
