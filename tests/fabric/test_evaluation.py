import itertools

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric

from lightning_ddpx import all_gather_with_grad
from tests.fabric.loops import Network, launched, padded, said, set_up, strided, train
from tests.oracles import assert_same
from tests.ranks import rank
from tests.trainer.jobs import deal, own, train_alone


def own_losses(fabric, model, rows):
    return model(rows)[fabric.strategy.own_rows]


def add_up(fabric, model, loader, each_step=lambda rows, totals: None):
    totals = torch.zeros(2)
    for rows in loader:
        losses = own_losses(fabric, model, rows)
        totals += torch.stack([losses.sum(), torch.tensor(len(losses))])
        each_step(rows, totals.clone())
    total, count = fabric.all_reduce(totals, reduce_op="sum")
    return total / count


def with_a_metric(fabric, model, loader):
    metric = MeanMetric().set_dtype(torch.float64)
    for rows in loader:
        metric.update(own_losses(fabric, model, rows))
    return metric.compute()


def gather_afterwards(fabric, model, loader):
    return fabric.all_gather(torch.cat([own_losses(fabric, model, rows) for rows in loader])).mean()


def gather_each_step(fabric, model, loader):
    return torch.cat([fabric.all_gather(own_losses(fabric, model, rows)).flatten() for rows in loader]).mean()


def our_gather_each_step(fabric, model, loader):
    return torch.cat([all_gather_with_grad(own_losses(fabric, model, rows)) for rows in loader]).mean()


def running_total(fabric, model, loader):
    seen = []
    add_up(fabric, model, loader, lambda _, totals: seen.append(fabric.all_reduce(totals, reduce_op="sum")))
    return seen[-1][0] / seen[-1][1]


def held_iterator(fabric, model, loader):
    batches = iter(loader)
    return add_up(fabric, model, itertools.islice(batches, len(loader)), lambda *_: fabric.barrier())


def beside_torchs_gather(fabric, model, loader):
    def gather(rows, _):
        dist.all_gather([torch.empty_like(rows) for _ in range(fabric.world_size)], rows)

    return add_up(fabric, model, loader, gather)


def mean_over_len(fabric, model, loader):
    return fabric.all_reduce(sum(model(rows).mean() for rows in loader) / len(loader))


def evaluate(loop, count, **options):
    with launched(**options) as fabric, torch.no_grad():
        loader = fabric.setup_dataloaders(DataLoader(range(count), batch_size=3))
        return loop(fabric, fabric.setup(Network()).eval(), loader), said(fabric)


@pytest.mark.parametrize("uneven", ["auto", "pad"])
@pytest.mark.parametrize("count", [2, 19, 23])
@pytest.mark.parametrize(
    "loop",
    [
        add_up,
        with_a_metric,
        gather_afterwards,
        gather_each_step,
        our_gather_each_step,
        running_total,
        held_iterator,
        beside_torchs_gather,
    ],
)
def test_with_own_rows_each_sample_counts_once(ranks, loop, count, uneven):
    for score, warned in ranks(3).run(evaluate, loop, count, uneven=uneven):
        assert_same(score, Network(0)(torch.arange(count)).mean().detach())
        assert count == 2 or not warned


def test_without_own_rows_a_loop_scores_what_ddp_would_and_is_warned(ranks):
    (score, warned), _ = ranks(2).run(evaluate, mean_over_len, 13)
    means = [Network(0)(rows).mean() for step in padded(13, 2, 3) for rows in step.values()]
    assert_same(score, torch.stack(means).mean().detach())
    assert "own_rows" in warned


def evaluate_own_data(hands, sized, with_collective):
    with launched() as fabric, torch.no_grad():
        model, loader = (
            fabric.setup(Network()),
            fabric.setup_dataloaders(own(hands, sized), use_distributed_sampler=False),
        )
        if with_collective:
            return add_up(fabric, model, loader, lambda *_: fabric.barrier())
        if rank() == 0:
            assert len(list(loader)) == len(hands[0])
        assert not sized or len(loader) == len(hands[rank()])
        return fabric.all_gather(torch.cat([model(rows) for rows in loader])).mean()


@pytest.mark.parametrize("with_collective", [False, True])
@pytest.mark.parametrize("sized", [False, True])
def test_ranks_may_evaluate_any_number_of_batches_of_their_own(ranks, sized, with_collective):
    hands = deal((1, 4))
    want = Network(0)(torch.cat(hands[0] + hands[1])).mean().detach()
    assert_same(ranks(2).run(evaluate_own_data, hands, sized, with_collective), [want] * 2)


def validate_in_training(when, norm=False):
    with launched() as fabric:
        model, optimizer = set_up(fabric, Network(norm=norm))
        counts = (16 if norm else 13), 7
        training, validation = fabric.setup_dataloaders(*(DataLoader(range(count), batch_size=3) for count in counts))
        calls = itertools.count()

        @torch.no_grad()
        def validate():
            score = add_up(fabric, model.eval(), validation)
            model.train()
            return score

        def loss(model, rows):
            if when == "before" and next(calls) == 2:  # in the step that has a filler
                validate()
            return model(rows).mean()

        train(fabric, model, optimizer, training, loss, epochs=1, after=validate if when == "after" else None)
        return validate(), model.state_dict()


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_validation_inside_a_step_changes_neither(ranks, when):
    want = train_alone(alone := Network(0), strided(range(13), 2, 3), epochs=1)
    assert_same(ranks(2).run(validate_in_training, when), [(alone(torch.arange(7)).mean().detach(), want)] * 2)


def test_all_ranks_score_rank_zeros_model(ranks):
    (score, weights), (other_score, _) = ranks(2).run(validate_in_training, "after", norm=True)
    alone = Network(norm=True).eval()
    alone.load_state_dict(weights)
    assert_same([score, other_score], [alone(torch.arange(7)).mean().detach()] * 2)


def use_collectives():
    with launched() as fabric:
        add_up(fabric, Network(), fabric.setup_dataloaders(DataLoader(range(9), batch_size=3)))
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
