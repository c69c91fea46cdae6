"""What a step with a sharded optimizer sends, and how many rounds it takes."""

import gc
from unittest import mock

import pytest
import torch
from torch import nn

from lightning_ddpx.comm.groups import find_team
from lightning_ddpx.comm.reports import RankError
from lightning_ddpx.comm.transports.gloo import GlooTransport
from tests.oracles import assert_same
from tests.package import Precision
from tests.ranks import rank
from tests.trainer.jobs import Regression, Stream, X, override, trainer
from tests.trainer.test_strategy import Gan, loader

SHARDED = {"shard_optimizer": True}
GLOO = {"backend": "gloo", "bucket_size_mb": 25}


class Text(Regression):
    def __init__(self, table=None):
        super().__init__()
        layers = [nn.Linear(384, 384) for _ in range(6)]
        self.body = nn.Sequential(nn.Linear(4, 384), *layers, nn.Tanh(), nn.Linear(384, 5))
        self.table = None if table is None else nn.Embedding(100_000, 4, sparse=table == "sparse")

    def forward(self, rows):
        inputs = X[rows] if self.table is None else self.table(rows * 1000)
        return self.head(self.body(inputs)).squeeze(1)

    def configure_optimizers(self):
        return torch.optim.Adagrad(self.parameters(), lr=1e-3, eps=1e-3)


def fit(size, strategy, kind, *arguments, path=None, save=None, **more):
    """The weights, and the last whole step's bytes and rounds."""
    gc.collect()  # while an earlier test's table lives, no call is routine
    model, totals = kind(*arguments), []

    def note(*_):
        totals.append(torch.tensor([find_team().meter.sent_bytes, find_team().control.rounds]))

    override(model, on_train_batch_start=note)
    job = trainer(strategy if size > 1 else "auto", **{"max_epochs": 1} | more)
    job.fit(model, loader(size), ckpt_path=path)
    if save:
        job.save_checkpoint(save)
    return model.state_dict(), *(totals[-1] - totals[-1 - job.accumulate_grad_batches]).tolist()


@pytest.mark.parametrize(("size", "table"), [(2, None), (2, "dense"), (2, "sparse"), (3, "dense")])
def test_a_sharded_step_sends_no_more_than_an_unsharded_one(ranks, size, table):
    want, *_ = fit(1, None, Text, table)
    plain, sharded = (ranks(size).run(fit, size, GLOO | strategy, Text, table) for strategy in ({}, SHARDED))
    assert_same([weights for weights, *_ in sharded], [want] * size, 1e-9)
    assert sum(sent for _, sent, _ in sharded) <= 1.001 * sum(sent for _, sent, _ in plain)


def record_trades():
    trades, start_trade = [], GlooTransport.start_trade

    def record(self, inbox, outbox, *counts):
        trades.append((inbox.nbytes, outbox.nbytes))
        return start_trade(self, inbox, outbox, *counts)

    with mock.patch.object(GlooTransport, "start_trade", record):
        fit(2, GLOO | SHARDED, Text, limit_train_batches=2)
    return trades


def test_buckets_travel_together_so_that_both_directions_are_busy(ranks):
    large = [trade for trade in ranks(2).run(record_trades)[0] if sum(trade) > 2**20]
    assert len(large) == 2 * 3 and all(max(trade) < 1.1 * min(trade) for trade in large)


def test_a_checkpoint_with_a_table_that_every_rank_steps_is_an_ordinary_one(ranks, tmp_path):
    first = tmp_path / "first.ckpt"
    ranks(2).run(fit, 2, GLOO | SHARDED, Text, "dense", save=first)
    want, *_ = fit(1, None, Text, "dense", max_epochs=2)
    assert_same(fit(1, None, Text, "dense", path=first, max_epochs=2)[0], want, 1e-9)
    for size, strategy in [(3, GLOO | SHARDED), (2, SHARDED)]:
        for weights, *_ in ranks(size).run(fit, size, strategy, Text, "dense", path=first, max_epochs=2):
            assert_same(weights, want, 1e-9)


@pytest.mark.parametrize(
    ("kind", "more"),
    [(Regression, {}), (Regression, {"gradient_clip_val": 0.1, "accumulate_grad_batches": 2}), (Gan, {})],
)
def test_sharding_adds_no_round(ranks, backend, kind, more):
    more = more | {"max_epochs": 3}
    (_, _, plain), _ = ranks(2).run(fit, 2, {"backend": backend}, kind, **more)
    (_, _, sharded), _ = ranks(2).run(fit, 2, {"backend": backend} | SHARDED, kind, **more)
    assert sharded == plain


class Skips(Regression):
    def __init__(self, skipping):
        super().__init__()
        self.automatic_optimization, self.skipping = False, skipping

    def training_step(self, rows, index):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(rows, index))
        if index == 2:  # in manual optimization a step may hold a further backward
            self.manual_backward(super().training_step(rows, index))
        if index != 2 or rank() not in self.skipping:
            self.optimizers().step()


def test_all_ranks_may_leave_out_a_step_that_has_become_routine(ranks, backend):
    want, *_ = fit(1, None, Skips, (0,))
    for weights, *_ in ranks(2).run(fit, 2, {"backend": backend} | SHARDED, Skips, (0, 1)):
        assert_same(weights, want)


class SkipsAlone(Regression):
    def __init__(self, is_idle):
        super().__init__()
        self.is_idle = is_idle

    def training_step(self, rows, index):
        return None if self.is_idle and index == 2 and rank() else super().training_step(rows, index)

    def optimizer_step(self, epoch, index, optimizer, closure):
        closure() if index == 2 and rank() else optimizer.step(closure)


def fail_to_fit(*arguments):
    with pytest.raises(RankError) as caught:
        fit(2, *arguments)
    return str(caught.value)


@pytest.mark.parametrize("is_idle", [False, True])
def test_a_rank_that_alone_leaves_out_a_step_is_named(ranks, backend, is_idle):
    for message in ranks(2).run(fail_to_fit, {"backend": backend} | SHARDED, SkipsAlone, is_idle):
        assert "rank 1" in message and "sharded optimizer" in message


class Looks(Regression):
    def training_step(self, rows, index):
        self.gradients = sum(one.grad is not None for one in self.parameters())
        return super().training_step(rows, index)


def count_kept_gradients(backend, hooks):
    override(model := Looks(), **dict.fromkeys(hooks, lambda *_: None))
    trainer({"backend": backend} | SHARDED, max_steps=2).fit(model, loader(2))
    return model.gradients


def test_only_the_owner_keeps_a_gradient_unless_a_hook_could_look(ranks, backend):
    assert sum(ranks(2).run(count_kept_gradients, backend, [])) == 4
    assert ranks(2).run(count_kept_gradients, backend, ["on_after_backward"]) == [4, 4]


def fit_beside(case, strategy):
    """On the same rows everywhere. Returns the weights, and what the hooks have read."""
    model, read, more = Text("sparse" if case == "skips zero_grad" else None), [], {}
    batches = [None if step == 2 and case == "skips zero_grad" else torch.arange(step, step + 2) for step in range(6)]

    def norm():
        return torch.stack([one.grad.norm() for one in model.parameters()]).norm()

    class Scaling(Precision):
        def post_backward(self, *arguments):
            model.head.weight.grad.div_(norm())
            return super().post_backward(*arguments)

    if case == "skips zero_grad":
        more = {"accumulate_grad_batches": 2}
    elif case == "plugin":
        more = {"plugins": Scaling()}
    else:
        override(model, on_train_epoch_end=lambda: read.append(norm()))
    trainer(strategy, **more).fit(model, Stream(batches))
    return model.state_dict(), read


@pytest.mark.parametrize(
    ("case", "backend"),
    [("skips zero_grad", "shm"), ("skips zero_grad", "gloo"), ("plugin", "gloo"), ("epoch's end", "gloo")],
)
def test_gradients_that_outlive_their_step_are_whole(ranks, case, backend):
    assert_same(ranks(2).run(fit_beside, case, SHARDED | {"backend": backend}), [fit_beside(case, "auto")] * 2, 1e-9)


def fit_renormalizing():
    model = Text("dense")
    model.table.max_norm = 0.5
    trainer(GLOO | SHARDED).fit(model, loader(2))
    return model.table.weight.detach()[::1000]


def test_a_table_with_max_norm_has_an_owner_and_so_stays_the_same_on_all_ranks(ranks):
    assert torch.equal(*ranks(2).run(fit_renormalizing))
