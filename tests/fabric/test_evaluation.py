import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric

from tests.fabric.loops import Network, launched, set_up, strided, train
from tests.oracles import assert_same
from tests.ranks import rank
from tests.trainer.jobs import train_alone


def add_up_afterwards(fabric, model, loader):
    total = torch.zeros(2)
    for rows in loader:
        total += torch.stack([model(rows).sum(), torch.tensor(len(rows))])
    total = fabric.all_reduce(total, reduce_op="sum")
    return total[0] / total[1]


def with_a_metric(fabric, model, loader):
    metric = MeanMetric().set_dtype(torch.float64)
    for rows in loader:
        metric.update(model(rows))
    return metric.compute()


def gather_afterwards(fabric, model, loader):
    return fabric.all_gather(torch.cat([torch.zeros(0), *map(model, loader)])).mean()


def gather_each_step(fabric, model, loader):
    return torch.cat([fabric.all_gather(model(rows)).flatten() for rows in loader]).mean()


def keep_own_rows(fabric, model, loader, collective):
    total = torch.zeros(2)
    for rows in loader:
        collective(rows)
        losses = model(rows)[fabric.strategy.own_rows]
        total += torch.stack([losses.sum(), torch.tensor(len(losses))])
    total = fabric.all_reduce(total, reduce_op="sum")
    return total[0] / total[1]


def beside_a_barrier(fabric, model, loader):
    return keep_own_rows(fabric, model, loader, lambda _: fabric.barrier())


def beside_torchs_gather(fabric, model, loader):
    def gather(rows):
        dist.all_gather([torch.empty_like(rows) for _ in range(fabric.world_size)], rows)

    return keep_own_rows(fabric, model, loader, gather)


LOOPS = [add_up_afterwards, with_a_metric, gather_afterwards, gather_each_step, beside_a_barrier, beside_torchs_gather]


def evaluate(loop, count):
    with launched() as fabric, torch.no_grad():
        loader = fabric.setup_dataloaders(DataLoader(range(count), batch_size=3))
        return loop(fabric, fabric.setup(Network()).eval(), loader)


@pytest.mark.parametrize("count", [18, 19, 23])
@pytest.mark.parametrize("loop", LOOPS)
def test_each_sample_counts_once(ranks, loop, count):
    assert_same(ranks(3).run(evaluate, loop, count), [Network(0)(torch.arange(count)).mean().detach()] * 3)


@pytest.mark.parametrize("loop", [add_up_afterwards, gather_afterwards])
def test_a_rank_may_have_no_sample_at_all(ranks, loop):
    assert_same(ranks(3).run(evaluate, loop, 2), [Network(0)(torch.arange(2)).mean().detach()] * 3)


def validate_in_each_step(norm):
    with launched() as fabric:
        model, optimizer = set_up(fabric, Network(norm=norm))
        counts = (16 if norm else 13), 7
        training, validation = fabric.setup_dataloaders(*(DataLoader(range(count), batch_size=3) for count in counts))
        scores = []

        @torch.no_grad()
        def validate():
            scores.append(add_up_afterwards(fabric, model.eval(), validation))
            model.train()

        return train(fabric, model, optimizer, training, after=validate), scores[-1]


@pytest.mark.parametrize("norm", [False, True])
def test_a_validation_inside_the_training_loop_scores_rank_zeros_model(ranks, norm):
    (weights, score), (_, other_score) = ranks(2).run(validate_in_each_step, norm)
    alone = Network(norm=norm).eval()
    alone.load_state_dict(weights)
    assert_same([score, other_score], [alone(torch.arange(7)).mean().detach()] * 2)
    if not norm:
        assert_same(weights, train_alone(Network(0), strided(range(13), 2, 3)))


def reduce_only_in_the_last_step(fabric, model, loader):
    for index, rows in enumerate(loader):
        if index == len(loader) - 1:
            fabric.all_reduce(model(rows).sum())
    fabric.all_reduce(torch.zeros(()))
    fabric.barrier()


@pytest.mark.parametrize("count", [1, 13])
def test_a_collective_that_no_earlier_step_made_is_an_error_that_names_the_setting(ranks, count):
    assert all('uneven="pad"' in error for error in ranks(2).errors(evaluate, reduce_only_in_the_last_step, count))


def use_collectives():
    with launched() as fabric:
        add_up_afterwards(fabric, Network(), fabric.setup_dataloaders(DataLoader(range(7), batch_size=3)))
        with fabric.rank_zero_first():
            pass
        return [
            fabric.all_reduce({"a": torch.tensor(rank() + 1.0)}),
            fabric.all_reduce(torch.tensor(rank()), reduce_op="max"),
            fabric.all_gather([torch.tensor([rank(), 5])]),
            fabric.broadcast(rank() + 7, src=1),
        ]


def test_the_collectives(ranks):
    want = [{"a": torch.tensor(1.5)}, torch.tensor(1), [torch.tensor([[0, 5], [1, 5]])], 8]
    assert_same(ranks(2).run(use_collectives), [want] * 2)
