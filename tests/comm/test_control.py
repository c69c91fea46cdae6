import time

import torch

from lightning_ddpx import DistEmbedding, all_reduce_with_grad
from lightning_ddpx.comm.calls import Call, Filler, Idle
from lightning_ddpx.comm.groups import connect
from tests.oracles import assert_same, randn
from tests.ranks import rank

VOTE = Call("a test's vote", filler=Filler.COUNTS, idle=Idle.MUST_CALL)


def start_and_finish_apart(backend, folder):
    control = connect(backend=backend).control
    while rank() == 1 and not (folder / "started").exists():  # so rank 0's start cannot have waited for this one
        time.sleep(0.01)
    first = control.start(VOTE, rank())
    (folder / "started").touch()
    second = control.start(VOTE, "long" * 9999 * rank())
    total = all_reduce_with_grad(torch.tensor(rank() + 1)).item()
    return control.finish(second).values(), control.finish(first).values(), total


def test_a_round_may_start_early_and_finish_after_later_calls(ranks, backend, tmp_path):
    assert ranks(2).run(start_and_finish_apart, backend, tmp_path) == [(["", "long" * 9999], [0, 1], 3)] * 2


def look_up_during_a_vote(backend):
    control, table = connect(backend=backend).control, DistEmbedding(randn(4, 2))
    rows = table([0, 3]).detach() if rank() else None
    return control.finish(control.start(VOTE, rank())).values(), rows


def test_a_started_round_serves_requests_when_it_finishes(ranks, backend):
    assert_same(ranks(2).run(look_up_during_a_vote, backend), [([0, 1], None), ([0, 1], randn(4, 2)[[0, 3]])])


def choose_differently():
    connect(backend="gloo" if rank() == 1 else "auto")


def test_ranks_that_ask_for_different_backends_are_named(ranks):
    assert all("but rank 1 for 'gloo'" in message for message in ranks(3).errors(choose_differently))
