"""Ranks that are in different losses, or metrics, of one class."""

import copy
import itertools

import pytest
import torch
from torch.utils.data import DataLoader

from lightning_ddpx import ClipLoss, CorpusRetrieval, InfoNCELoss, MatryoshkaLoss, RankError, RetrievalMetrics
from tests.oracles import assert_same, dense_loss, randn, share
from tests.ranks import rank
from tests.trainer.jobs import Regression, X, trainer

ROWS = randn(6, 4)


def call(loss):
    return loss(share(ROWS, (2, 4), rank()), share(ROWS.flip(1), (2, 4), rank())).detach()


def call_in_every_two_orders(is_copied):
    for orders in itertools.permutations(itertools.permutations(range(3)), 2):
        first = ClipLoss()
        losses = [first, *(copy.deepcopy(first) if is_copied else ClipLoss() for _ in range(2))]
        with pytest.raises(RankError, match="Rank 0 and rank 1 are not calling the same ClipLoss"):
            [call(losses[number]) for number in orders[rank()]]


@pytest.mark.parametrize("is_copied", [False, True])
def test_another_order_raises_on_every_rank_before_backward(ranks, is_copied):
    ranks(2).run(call_in_every_two_orders, is_copied)


def choose_by_rank():
    losses = InfoNCELoss(), InfoNCELoss()
    for loss in losses:
        call(loss)
    with pytest.raises(RankError, match="not calling the same InfoNCELoss"):
        call(losses[rank()])


def test_a_loss_that_is_chosen_by_rank_raises(ranks):
    ranks(2).run(choose_by_rank)


def make_more_on_one_rank():
    values, first = [], ClipLoss()
    [ClipLoss() for _ in range(3 * rank())]
    second = ClipLoss(0.5)
    for step in range(12):
        if step == 5 and rank() == 1:
            first, second = ClipLoss(), ClipLoss(0.5)
        values = [call(first), call(second), call(ClipLoss())]
    return values


def test_a_rank_may_make_further_losses_and_replace_its_own(ranks, float64):
    want = [dense_loss(ClipLoss(temperature), ROWS, ROWS.flip(1)).detach() for temperature in (0.07, 0.5, 0.07)]
    assert_same(ranks(2).run(make_more_on_one_rank), [want, want])


def call_with_other_settings():
    for loss in (InfoNCELoss(margin=rank()), MatryoshkaLoss(InfoNCELoss(), [4, 2 + rank()])):
        with pytest.raises(RankError, match=r"margin of 1\.0|\{3: 1\.0, 4: 1\.0\}"):
            call(loss)
    with pytest.raises(RankError, match=r"temperature of 0\.05 but rank 1 at 0\.5"):
        call(InfoNCELoss([0.05, 0.5][rank()]))


def test_other_settings_raise_at_once(ranks):
    ranks(2).run(call_with_other_settings)


class TwoLosses(Regression):
    def __init__(self, is_by_rank):
        super().__init__()
        made = {name: InfoNCELoss() for name in ["pictures", "sounds"][:: -1 if rank() else 1]}
        self.pictures, self.sounds, self.is_by_rank = made["pictures"], made["sounds"], is_by_rank

    def training_step(self, rows, index):
        losses = [self.pictures, self.sounds]
        views = self.body(X[rows]), self.body(X[rows + 1])
        return sum(loss(*views) for loss in ([losses[rank()]] if self.is_by_rank else losses))


def fit_two_losses(is_by_rank):
    trainer().fit(TwoLosses(is_by_rank), DataLoader(range(8), 2))


def test_in_a_fit_a_modules_losses_go_by_their_paths_and_not_their_ages(ranks):
    ranks(2).run(fit_two_losses, False)
    for message in ranks(2).errors(fit_two_losses, True):
        assert "TwoLosses.pictures but rank 1 is computing TwoLosses.sounds" in message


class TwoMetrics(Regression):
    def __init__(self, kind):
        super().__init__()
        self.pictures, self.sounds = kind(), kind()

    def validation_step(self, rows, index):
        pass

    def on_validation_epoch_end(self):
        for metric in (self.pictures, self.sounds)[:: -1 if rank() else 1]:
            metric.compute()


def compute_in_another_order(kind):
    trainer().validate(TwoMetrics(kind), DataLoader(torch.arange(4), 2), verbose=False)


@pytest.mark.parametrize("kind", [RetrievalMetrics, CorpusRetrieval])
def test_metrics_in_another_order_raise_on_every_rank(ranks, kind):
    for message in ranks(2).errors(compute_in_another_order, kind):
        assert "pictures but rank 1 is computing" in message
