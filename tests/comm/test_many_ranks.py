"""What changes when there are many ranks: the grid, the logs' way, and the load on the store."""

import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from lightning_ddpx import ClipLoss, predict_in_order
from lightning_ddpx._torch import store_of
from lightning_ddpx.comm.calls import Call, Filler, Idle
from lightning_ddpx.comm.groups import connect
from lightning_ddpx.comm.transports import links
from lightning_ddpx.comm.watchdog import board, monitor
from lightning_ddpx.contrastive import pairs
from lightning_ddpx.run import logs
from tests.oracles import assert_same, randn
from tests.ranks import Ranks, rank
from tests.trainer.jobs import Regression, in_batches, train_alone, trainer

WAIT = Call("a test's long wait", filler=Filler.COUNTS, idle=Idle.MUST_CALL)
DATA = randn(400, 4, seed=3)


@given(st.integers(1, 1100))
def test_every_row_of_the_grid_meets_every_column(size):
    places = [links.place_in_grid(rank, size) for rank in range(size)]
    assert all(rank in column and rank in row for rank, (column, row) in enumerate(places))
    columns, rows = (set(lines) for lines in zip(*places, strict=True))
    assert sum(map(len, columns)) == sum(map(len, rows)) == size
    assert all({places[rank][0] for rank in row} == columns for row in rows)
    assert max(map(len, columns | rows)) < 2 * size**0.5 + 1


class Pairs(Regression):
    def __init__(self, seed=None):
        super().__init__(seed)
        self.head, self.clip = nn.Identity(), ClipLoss()
        self.register_buffer("offset", torch.full((4,), 0.5 + (rank() if seed is None else 0)))

    def loss_of(self, rows):
        return self.clip(self.body(DATA[rows] + self.offset), self.body(DATA[rows + 1]))

    def training_step(self, rows, index):
        self.log("mean", rows.double().mean(), sync_dist=True, on_step=False, on_epoch=True)
        self.log("most", rows.double().max(), sync_dist=True, on_step=False, on_epoch=True, reduce_fx="max")
        loss = self.loss_of(rows)
        return None if index == 3 and rank() == 3 else loss

    def predict_step(self, rows, index):
        return self.body(DATA[rows])


def fit_and_predict(rows, few):
    """Up to `few` ranks count as few."""
    model, loader = Pairs(), torch.utils.data.DataLoader(range(rows), batch_size=2)
    runner = trainer({"backend": "gloo", "timeout": 120}, max_epochs=1)
    with (
        mock.patch.object(links, "DIRECT_RANKS", few),
        mock.patch.object(logs, "INLINE_RANKS", few),
        mock.patch.object(pairs, "_GATHERING_RANKS", few),
    ):
        runner.fit(model, loader)
        logged = {name: value.item() for name, value in runner.callback_metrics.items()}
        return model.state_dict(), logged, predict_in_order(runner, model, loader)


@pytest.mark.parametrize(("size", "few"), [(5, 2), pytest.param(32, links.DIRECT_RANKS, marks=pytest.mark.full)])
def test_many_ranks_train_log_and_predict_as_one_process(float64, size, few):
    model, rows = Pairs(seed=0), 11 * size + 2  # the last step is uneven
    weights = train_alone(model, in_batches(range(rows), 2 * size), lambda _, __, step: model.loss_of(step[0]), 1)
    want = weights, {"mean": (rows - 1) / 2, "most": rows - 1.0}, model.body(DATA[:rows]).detach()
    many = Ranks(size)  # of their own, since they must connect afresh
    try:
        assert_same(many.run(fit_and_predict, rows, few), [want] * size)
    finally:
        many.stop()


def wait_for_rank_zero():
    team, store = connect(), store_of(dist.group.WORLD)
    time.sleep(0.5)  # for each rank's thread to have read the board once
    team.exchange(WAIT)
    before = store.num_keys()
    team.exchange(WAIT)
    with (
        mock.patch.multiple(monitor, CHECK_SECONDS=0.5, REPORT_SECONDS=1.5, ANSWER_SECONDS=0.75),
        mock.patch.object(board, "_KEPT_SECONDS", 0.75),
        mock.patch.object(monitor.log, "warning") as warning,
        mock.patch.object(team.monitor._board, "post", wraps=team.monitor._board.post) as post,
    ):
        time.sleep(2.5 * (rank() == 0))
        team.exchange(WAIT)
        deadline = time.monotonic() + 10
        while store.num_keys() > before and time.monotonic() < deadline:
            time.sleep(0.1)
    return post.called, [call.args[0] for call in warning.call_args_list], store.num_keys() - before


def test_in_a_long_wait_one_rank_asks_and_no_key_is_left(ranks):
    asked, reports, keys = zip(*ranks(4).run(wait_for_rank_zero), strict=True)
    ((report,),) = filter(None, reports)
    assert sum(asked) == 1 and "It waits for rank 0." in report
    assert max(keys) <= 0
