"""On a GPU the host must know how many rows of a table's gradient to send, without reading it."""

import pytest
from torch.autograd.graph import get_gradient_edge

from lightning_ddpx.sync.rows import PATIENCE
from tests.gpu.devices import gpu, on_cpu
from tests.oracles import assert_same, gradients
from tests.ranks import rank
from tests.sync import test_rows as on_host
from tests.sync.test_rows import ROWS, TABLE_BYTES, OneRankSkips, Plain, any_table_pays, draw_ids
from tests.sync.test_wrapper import wrapped


@pytest.mark.parametrize("case", [case for case in on_host.CASES if case is not on_host.SparseOnOneRank])
def test_the_gradient_is_exact_and_the_host_never_waits(gpus, case):
    on_host.assert_exact(gpus(3).run(on_host.sync_case, case, "overlapped", on_gpu=True), case, "cuda")


def test_rows_also_travel_in_the_synchronous_mode(gpus):
    on_host.assert_exact(gpus(2).run(on_host.sync_case, Plain, "synchronous", on_gpu=True), Plain, "cuda")


@pytest.mark.parametrize("shards", [False, True])
def test_a_trainer_with_fillers_and_idle_ranks(gpus, shards):
    job = {"shard_optimizer": shards}, 1, {"accelerator": "cuda"}
    for weights, sent_in_a_regular_step, sent_in_all in gpus(2).run(on_host.fit_tokens, *job):
        assert_same(on_cpu(weights), on_host.train_tokens_alone(1))
        assert sent_in_a_regular_step < TABLE_BYTES / 4 < TABLE_BYTES < sent_in_all


def test_an_overflow_in_one_ranks_rows_reaches_every_scaler(gpus):
    assert gpus(2).run(on_host.overflow_on_one_rank, on_gpu=True) == [([4, 2], True)] * 2


def share_a_table():
    """The older wrapper has given up on rows, and averages the table in place before the newer one's turn."""
    older, newer, ids = OneRankSkips().to(gpu()), Plain().to(gpu()), draw_ids(rank(), 0, gpu())
    newer.table = older.table
    with any_table_pays(), wrapped(older) as first:
        for _ in range(PATIENCE):
            (first(ids, 1) + older.table.weight.sum()).backward()
        older.zero_grad()
        with wrapped(newer) as second:
            (second(ids, rank()) + first(ids, 0)).backward()
    return gradients(newer)


def test_another_wrappers_average_counts_as_a_write(gpus):
    model = Plain()
    (sum(model(draw_ids(number, 0), number) for number in range(2)) / 2).backward()
    assert_same(gpus(2).run(share_a_table), [gradients(model)] * 2)


def write_unseen():
    with any_table_pays(), wrapped(model := Plain().to(gpu())) as wrapper:
        table = model.table.weight
        get_gradient_edge(table).node.register_hook(lambda *_: (table.grad.data[: ROWS // 2].add_(1), None)[1])
        wrapper(draw_ids(rank(), 0, gpu()), rank()).backward()


def test_a_write_that_nothing_shows_the_host_is_caught_on_the_device(simulated_gpus):
    assert all("was changed during backward" in message for message in simulated_gpus(2).errors(write_unseen))
