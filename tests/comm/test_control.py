import time

import pytest
import torch

from lightning_ddpx import DistEmbedding, all_reduce_with_grad
from lightning_ddpx.comm.calls import Call, Filler, Idle
from lightning_ddpx.comm.groups import connect
from tests.oracles import assert_same, randn
from tests.ranks import rank

VOTE = Call("a test's vote", filler=Filler.COUNTS, idle=Idle.MUST_CALL)


def defer_and_go_on(backend, folder):
    control, heard = connect(backend=backend).control, []
    while rank() == 1 and not (folder / "started").exists():  # so rank 0's start cannot have waited for this one
        time.sleep(0.01)
    control.defer(VOTE, rank(), heard.append)
    (folder / "started").touch()
    control.defer(VOTE, "long" * 9999 * rank(), heard.append)
    total = all_reduce_with_grad(torch.tensor(rank() + 1)).item()
    return [answers.values() for answers in heard], total


def test_a_deferred_round_does_not_wait_and_is_settled_by_the_next_call(ranks, backend, tmp_path):
    assert ranks(2).run(defer_and_go_on, backend, tmp_path) == [([[0, 1], ["", "long" * 9999]], 3)] * 2


def look_up_during_a_vote(backend):
    control, table, heard = connect(backend=backend).control, DistEmbedding(randn(4, 2)), []
    rows = table([0, 3]).detach() if rank() else None
    control.defer(VOTE, rank(), heard.append)
    control.settle()
    return heard[0].values(), rows


def test_a_deferred_round_serves_requests_when_it_is_settled(ranks, backend):
    assert_same(ranks(2).run(look_up_during_a_vote, backend), [([0, 1], None), ([0, 1], randn(4, 2)[[0, 3]])])


def ride(settles_first):
    control, riders = connect().control, []
    before = control.rounds
    control.defer(VOTE, None, lambda _: None, is_carrier=True)
    if rank() in settles_first:
        control.settle()
    has_ridden = control.ride(f"rider {rank()}", lambda answers: riders.extend(answers.riders))
    control.settle()
    return has_ridden, riders, control.rounds - before


@pytest.mark.parametrize(
    ("settles_first", "has_ridden", "riders"),
    [((), True, ["rider 0", "rider 1"]), ((0,), True, [None, "rider 1"]), ((0, 1), False, [])],
)
def test_all_ranks_agree_on_whether_a_call_has_ridden(ranks, settles_first, has_ridden, riders):
    assert ranks(2).run(ride, settles_first) == [(has_ridden, riders, 1)] * 2


def choose_differently():
    connect(backend="gloo" if rank() == 1 else "auto")


def test_ranks_that_ask_for_different_backends_are_named(ranks):
    assert all("but rank 1 for 'gloo'" in message for message in ranks(3).errors(choose_differently))
