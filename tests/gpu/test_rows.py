"""On a GPU the host must know how many rows of a table's gradient to send, without reading it."""

import pytest
import torch
from torch.autograd.graph import get_gradient_edge

from lightning_ddpx.comm.groups import find_team
from tests.gpu.devices import gpu, on_cpu
from tests.oracles import assert_same
from tests.ranks import rank
from tests.sync import test_rows as on_host
from tests.sync.test_rows import ROWS, TABLE_BYTES, Plain, any_table_pays, draw_ids
from tests.sync.test_wrapper import wrapped


@pytest.mark.parametrize("case", [case for case in on_host.CASES if case is not on_host.SparseOnOneRank])
def test_the_gradient_is_exact_and_the_host_never_waits(gpus, case):
    on_host.assert_exact(gpus(3).run(on_host.sync_case, case, "overlapped", on_gpu=True), case, "cuda")


def test_rows_also_travel_in_the_synchronous_mode(gpus):
    on_host.assert_exact(gpus(2).run(on_host.sync_case, Plain, "synchronous", on_gpu=True), Plain, "cuda")


@pytest.mark.parametrize("shards", [False, True])
def test_a_trainer_with_fillers_and_idle_ranks(gpus, shards):
    job = {"shard_optimizer": shards}, 1, {"accelerator": "cuda"}
    for weights, sent_in_a_regular_step, _ in gpus(2).run(on_host.fit_tokens, *job):
        assert_same(on_cpu(weights), on_host.train_tokens_alone(1))
        assert shards or sent_in_a_regular_step < TABLE_BYTES / 4


def overflow_on_one_rank():
    model, scaler, meter = Plain().float().to(gpu()), torch.amp.GradScaler(init_scale=4.0), find_team().meter
    model.head.requires_grad_(False)  # so only the table's rows can tell the other rank
    optimizer, scales = torch.optim.SGD(model.table.parameters(), lr=0.1), []
    with any_table_pays(), wrapped(model) as wrapper:
        before = meter.sent_bytes
        for step in range(2):
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.float16):
                loss = wrapper(draw_ids(rank(), step, gpu()), rank())
            scaler.scale(loss * (1e6 if step and rank() else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
    return scales, meter.sent_bytes - before < TABLE_BYTES / 4


def test_an_overflow_in_one_ranks_rows_reaches_every_scaler(gpus):
    assert gpus(2).run(overflow_on_one_rank) == [([4, 2], True)] * 2


def write_unseen():
    with any_table_pays(), wrapped(model := Plain().to(gpu())) as wrapper:
        table = model.table.weight
        get_gradient_edge(table).node.register_hook(lambda *_: (table.grad.data[: ROWS // 2].add_(1), None)[1])
        wrapper(draw_ids(rank(), 0, gpu()), rank()).backward()


def test_a_write_that_nothing_shows_the_host_is_caught_on_the_device(simulated_gpus):
    assert all("was changed during backward" in message for message in simulated_gpus(2).errors(write_unseen))
