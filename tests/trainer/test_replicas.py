"""Replicas never differ in silence."""

import pytest
import torch
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torch.utils.data import DataLoader

from lightning_ddpx import DistributedDataParallel, GradientSynchronizer
from tests.oracles import assert_same
from tests.package import LambdaCallback, ModelPruning
from tests.ranks import rank
from tests.trainer.jobs import Regression, sgd, trainer


def fit(strategy=None, model=None, **options):
    model = model or Regression()
    trainer(strategy, **options).fit(model, DataLoader(range(8), 2))
    return model.state_dict()


def nudge(hook, on, **strategy):
    change = LambdaCallback(**{hook: lambda _, model: model.head.bias.data.add_(rank() == on)})
    return fit(strategy, callbacks=change)["head.bias"].item()


@pytest.mark.parametrize(("hook", "on"), [("on_train_epoch_end", 0), ("on_train_end", 1)])
def test_a_fit_ends_by_comparing_them(ranks, hook, on):
    for error in ranks(2).errors(nudge, hook, on):
        assert "head.bias on rank 1 differs" in error and "check_replicas_every_n_steps=None" in error
    assert len(set(ranks(2).run(nudge, hook, on, check_replicas_every_n_steps=None))) == 2


def test_rank_zero_may_convert_its_model_at_the_end(ranks):
    first, second = ranks(2).run(nudge, "on_train_end", 0)
    assert first == pytest.approx(second + 1)


def prune():
    return fit(callbacks=ModelPruning("random_unstructured", amount=0.3, use_lottery_ticket_hypothesis=False))


def test_random_pruning_leaves_them_the_same(ranks):
    first, second = ranks(2).run(prune)
    assert_same(first, second)
    assert (first["body.0.weight"] == 0).any()


class Both(torch.optim.Optimizer):
    """As Muon is combined with AdamW."""

    def __init__(self, model):
        self.parts = [sgd(model.body.parameters()), torch.optim.AdamW(model.head.parameters())]
        super().__init__([group for part in self.parts for group in part.param_groups], {})

    def state_dict(self):
        return {"parts": [part.state_dict() for part in self.parts]}


def go_wrong(way):
    model, strategy, options = Regression(), {}, {}
    model.on_train_batch_start = lambda *_: pytest.fail("training has begun")
    if way == "wrapper":
        DistributedDataParallel(nn.Linear(1, 1), bucket_size_mb=1 + rank())
    elif way == "synchronizer":
        (synchronizer := GradientSynchronizer(bucket_size_mb=1 + rank())).prepare(model.parameters())
        synchronizer.sync_all()
    elif way == "strategy":
        strategy = {"uneven": "pad" if rank() else "auto"}
    elif way == "trainer":
        options = {"gradient_clip_val": 1 + rank()}
    elif way == "rate":
        model.configure_optimizers = lambda: torch.optim.SGD(model.parameters(), 0.1 * (1 + rank()))
    elif way == "in backward":
        _apply_optimizer_in_backward(torch.optim.SGD, model.head.parameters(), {"lr": 0.1})
    elif way == "state_dict":
        model.configure_optimizers, strategy = lambda: Both(model), {"shard_optimizer": True}
    fit(strategy, model, **options)


@pytest.mark.parametrize(
    ("way", "message"),
    [
        ("wrapper", "bucket_size_mb is 1.0 on rank 0 but 2.0 on rank 1"),
        ("synchronizer", "bucket_size_mb is 1.0 on rank 0 but 2.0 on rank 1"),
        ("strategy", "uneven is 'auto' on rank 0 but 'pad' on rank 1"),
        ("trainer", "gradient_clip_val is 1 on rank 0 but 2 on rank 1"),
        ("rate", "lr of group 0 of optimizer 0 is 0.1 on rank 0 but 0.2 on rank 1"),
        ("in backward", "would step head.weight before its gradient is averaged"),
        ("state_dict", "Both has a state_dict of its own"),
    ],
)
def test_what_would_part_them_or_lose_their_state_is_refused_before_training(ranks, way, message):
    assert all(message in error for error in ranks(2).errors(go_wrong, way))
