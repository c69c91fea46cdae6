"""Code that takes one rank's rows for the whole table."""

import contextlib
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn

from lightning_ddpx import DistEmbedding
from lightning_ddpx.functional import load_optimiser_state, optimiser_state
from tests.oracles import assert_same, randn
from tests.ranks import rank

pytestmark = pytest.mark.usefixtures("float64")


def initialise(how):
    torch.manual_seed(0)
    table = DistEmbedding(shape=(40, 8), name="codes")
    if how == "drawn":
        nn.init.normal_(table.weight, std=0.02)
    elif how == "constant":
        table.weight.data[:] = torch.arange(8)
    else:
        table.weight.data.mul_(0.02)
    if rank() == 0:
        table([1])
    return len(table.state_dict()["weight"].unique(dim=0))


def test_the_same_random_rows_on_every_rank_are_refused(ranks):
    assert [ranks(2).run(initialise, how) for how in ("scaled", "constant")] == [[40, 40], [1, 1]]
    assert all("'codes" in one and "nn.init draws only" in one for one in ranks(2).errors(initialise, "drawn"))


def write_to_the_state(load):
    table = DistEmbedding(randn(6, 2))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        (state := table.state_dict())["weight"].mul_(2)
        if load:
            table.load_state_dict(state)
        table.state_dict()
    return sum("That is a copy" in str(one.message) for one in caught)


def test_a_write_to_the_state_dict_that_is_lost_is_warned_of(ranks):
    assert [ranks(2).run(write_to_the_state, load) for load in (False, True)] == [[1, 1], [0, 0]]


def train(table, optimizer):
    for step in range(3):
        optimizer.zero_grad()
        table(torch.arange(step, 8)).sin().sum().backward()
        optimizer.step()
    return table.state_dict()["weight"]


def resume_by_hand(path, whole):
    table = DistEmbedding(randn(8, 3), round_robin_size=2)
    train(table, optimizer := torch.optim.Adam(table.parameters(), 0.1))
    state = optimiser_state(optimizer) if whole else optimizer.state_dict()
    if rank() == 0:
        torch.save(state, path)
    dist.barrier()
    optimizer = torch.optim.Adam(table.parameters(), 0.1)
    if whole:
        load_optimiser_state(optimizer, torch.load(path))
        return train(table, optimizer)
    optimizer.load_state_dict(torch.load(path))
    with pytest.raises(RuntimeError, match="state for rank 0's rows") if rank() else contextlib.nullcontext():
        return optimizer.step()


def test_a_hand_written_loop_resumes_exactly_or_not_at_all(ranks, tmp_path):
    plain = nn.Embedding.from_pretrained(randn(8, 3), freeze=False)
    train(plain, optimizer := torch.optim.Adam(plain.parameters(), 0.1))
    assert_same(ranks(2).run(resume_by_hand, tmp_path / "state", True), [train(plain, optimizer)] * 2)
    ranks(2).run(resume_by_hand, tmp_path / "state", False)


def step_with_adafactor():
    table, other = DistEmbedding(randn(8, 3)), nn.Linear(2, 2)
    train(table, optimizer := torch.optim.Adafactor(other.parameters()))
    optimizer.add_param_group({"params": table.parameters()})
    train(table, optimizer)


def test_an_optimizer_that_mixes_rows_is_refused_whenever_it_gets_a_table(ranks):
    assert all("Adafactor mixes" in message for message in ranks(2).errors(step_with_adafactor))
