import copy
import gc
import itertools
import threading
import weakref
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils.data import DataLoader, DistributedSampler, SubsetRandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from lightning_ddpx import ClipLoss, all_gather_with_grad, all_reduce_with_grad
from lightning_ddpx.comm.groups import world_team
from tests import oracles, package
from tests.fabric.loops import Network, launched, padded, said, set_up, strided, train
from tests.oracles import assert_same
from tests.ranks import rank
from tests.trainer.jobs import deal, in_batches, own, steps_of, train_alone


def fit(count, size, loss=None, norm=False, loader=None, **options):
    with launched(**options) as fabric:
        loader = fabric.setup_dataloaders(DataLoader(range(count), batch_size=size, **loader or {}))
        losses = {} if loss is None else {"loss": partial(loss, fabric)}
        weights = train(fabric, *set_up(fabric, Network(norm=norm)), loader, **losses)
        return {name: one.cpu() for name, one in weights.items()}, len(loader), said(fabric)


@pytest.mark.rotate
@pytest.mark.parametrize("grad_sync", ["synchronous", "overlapped"])
@pytest.mark.parametrize(("size", "count"), [(2, 12), (2, 13), (2, 15), (3, 19), (3, 23), (3, 2)])
def test_an_unchanged_loop_trains_on_each_sample_once(ranks, backend, grad_sync, size, count):
    steps = strided(range(count), size, 3)
    for weights, length, warned in ranks(size).run(fit, count, 3, backend=backend, grad_sync=grad_sync):
        assert_same(weights, train_alone(Network(0), steps))
        assert length == len(steps) and not warned


def test_drop_last_drops_the_last_global_batch(ranks):
    for weights, length, _ in ranks(2).run(fit, 17, 3, loader={"drop_last": True}):
        assert_same(weights, train_alone(Network(0), strided(range(12), 2, 3)))
        assert length == 2


def mean_of_all_rows(fabric, model, rows):
    return all_reduce_with_grad(model(rows).sum()) / all_reduce_with_grad(torch.tensor(len(rows)))


def gathered_mean(fabric, model, rows):
    return all_gather_with_grad(model(rows)).mean()


def contrasted(fabric, model, rows):
    model.mark_forward_method("features")
    return ClipLoss(0.5, learn_temperature=False)(*model.features(rows).chunk(2, 1))


@pytest.mark.parametrize("count", [19, 23])
@pytest.mark.parametrize("loss", [mean_of_all_rows, gathered_mean, contrasted])
def test_our_collectives_and_losses_give_one_processs_gradient(ranks, loss, count):
    def alone(model, _, batches):
        if loss is contrasted:
            return oracles.clip(*model.features(batches[0]).chunk(2, 1), torch.tensor(2.0).log())
        return model(batches[0]).mean()

    for weights, _, warned in ranks(3).run(fit, count, 3, loss):
        assert_same(weights, train_alone(Network(0), in_batches(range(count), 9), alone), 1e-8)
        assert not warned


def with_a_look_in_eval_mode(fabric, model, rows):
    loss = mean_of_all_rows(fabric, model, rows)
    model.eval()(rows)
    model.train()
    return loss


def test_a_filler_stays_one_between_its_loss_and_its_backward(ranks):
    for weights, _, _ in ranks(2).run(fit, 13, 3, with_a_look_in_eval_mode):
        assert_same(weights, train_alone(Network(0), in_batches(range(13), 6)))


def with_torchs_gather(fabric, model, rows):
    dist.all_gather([torch.empty_like(rows) for _ in range(fabric.world_size)], rows)
    return model(rows).mean()


def with_fabrics_gather(fabric, model, rows):
    return fabric.all_gather(model(rows), sync_grads=True).view(fabric.world_size * len(rows)).mean()


@pytest.mark.parametrize("count", [13, 15])
@pytest.mark.parametrize(
    ("loss", "uneven", "warning"),
    [(with_torchs_gather, "auto", "torch.distributed"), (with_fabrics_gather, "auto", "all_gather"), (None, "pad", "")],
)
def test_code_that_counts_on_even_ranks_is_padded_as_under_ddp(ranks, count, loss, uneven, warning):
    results = ranks(2).run(fit, count, 3, loss, uneven=uneven)
    assert_same([weights for weights, _, _ in results], [train_alone(Network(0), padded(count, 2, 3))] * 2)
    assert warning in results[0][2] and bool(warning) == bool(results[0][2])


@pytest.mark.parametrize(
    ("loss", "count"), [(with_torchs_gather, 3), (with_fabrics_gather, 3), (with_fabrics_gather, 1)]
)
def test_a_gather_in_a_loop_of_one_uneven_step_names_the_setting(ranks, loss, count):
    assert all('uneven="pad"' in error for error in ranks(2).errors(fit, count, 3, loss))


def test_batch_norm_is_not_left_with_one_row(ranks):
    (_, _, warned), _ = ranks(2).run(fit, 15, 3, norm=True)
    assert "batch norm" in warned


def fit_own_data(hands, sized, norm=False, **options):
    with launched(**options) as fabric:
        loader = fabric.setup_dataloaders(own(hands, sized), use_distributed_sampler=False)
        model, optimizer = set_up(fabric, Network(norm=norm))
        train(fabric, model, optimizer, loader)
        model.eval()(torch.arange(2))
        return model.state_dict(), len(loader) if sized else None


@pytest.mark.parametrize("sized", [False, True])
@pytest.mark.parametrize("counts", [(4, 2, 3), (0, 2, 3), (2, 2, 2)])
def test_ranks_may_have_any_number_of_batches(ranks, counts, sized):
    hands = deal(counts)
    for weights, length in ranks(3).run(fit_own_data, hands, sized):
        assert_same(weights, train_alone(Network(0), steps_of(hands)))
        assert length == (max(counts) if sized else None)


def test_all_ranks_evaluate_with_statistics_of_real_batches(ranks):
    first, second = ranks(2).run(fit_own_data, deal((1, 3), size=4), False, norm=True)
    assert_same(first, second, 0)
    assert first[0]["body.1.num_batches_tracked"] == 6


def accumulate(count):
    with launched() as fabric:
        model, optimizer = set_up(fabric, Network())
        loader, rounds = fabric.setup_dataloaders(DataLoader(range(count), batch_size=2)), []
        for index, rows in enumerate(loader):
            is_accumulating, before = index % 2 == 0 and index + 1 < len(loader), world_team().control.rounds
            with fabric.no_backward_sync(model, enabled=is_accumulating):
                (model(rows).mean() / 2).backward()
            rounds.append(world_team().control.rounds - before)
            if not is_accumulating:
                fabric.clip_gradients(model, optimizer, max_norm=0.3)
                optimizer.step()
                optimizer.zero_grad()
        return model.state_dict(), rounds


def test_accumulation_and_clipping(ranks):
    want = train_alone(Network(0), strided(range(13), 2, 2), epochs=1, accumulate=2, clip=0.3)
    assert_same(ranks(2).run(accumulate, 13), [(want, [0, 1, 0, 1])] * 2)


def count_rounds(shuffle=False):
    with launched() as fabric:
        model, optimizer = set_up(fabric, Network())
        loader, control = fabric.setup_dataloaders(DataLoader(range(40), 2, shuffle)), world_team().control
        if rank() == 0:
            next(iter(loader))
        before = control.rounds
        train(fabric, model, optimizer, loader, epochs=1)
        return control.rounds - before


def test_a_regular_step_has_one_round_and_one_rank_may_peek(ranks):
    assert ranks(2).run(count_rounds) == [10, 10]


def test_a_peek_that_makes_the_shuffles_differ_is_an_error(ranks):
    assert all("the epoch is 1 on rank 0 but 0 on rank 1" in error for error in ranks(2).errors(count_rounds, True))


def train_joined(hands):
    with launched() as fabric:
        model, optimizer = set_up(fabric, Network())
        with model._forward_module.join():
            weights = train(fabric, model, optimizer, fabric.setup_dataloaders(own(hands)))
        return weights, said(fabric)


def test_join_is_needless_and_changes_nothing(ranks):
    for weights, warned in ranks(2).run(train_joined, hands := deal((2, 4))):
        assert_same(weights, train_alone(Network(0), steps_of(hands)))
        assert not warned


def one_ahead(loader):
    batches = iter(loader)
    current = next(batches)
    for following in batches:
        yield current
        current = following
    yield current


def in_a_thread(loader):
    batches = []
    thread = threading.Thread(target=lambda: batches.extend(loader))
    thread.start()
    thread.join()
    return batches


def prefetch(fetcher, **options):
    with launched(**options) as fabric:
        model, optimizer = set_up(fabric, Network())
        loader = fabric.setup_dataloaders(DataLoader(range(19), batch_size=3))
        weights = train(fabric, model, optimizer, fetcher(loader), epochs=1)
        return weights, said(fabric)


@pytest.mark.parametrize("fetcher", [one_ahead, in_a_thread, list])
def test_a_loop_that_fetches_ahead_is_padded(ranks, fetcher):
    (weights, warned), (others, _) = ranks(2).run(prefetch, fetcher)
    assert_same([weights, others], [train_alone(Network(0), padded(19, 2, 3), epochs=1)] * 2)
    assert "padded" in warned


def test_fetching_ahead_without_padding_names_the_setting(ranks):
    assert all('uneven="pad"' in error for error in ranks(2).errors(prefetch, one_ahead, uneven="exact"))


def pair_loaders(counts):
    with launched() as fabric:
        loaders = fabric.setup_dataloaders(*(DataLoader(range(count), batch_size=3) for count in counts))
        pairs = map(torch.cat, zip(*loaders, strict=False))
        return train(fabric, *set_up(fabric, Network()), pairs, epochs=1)


@pytest.mark.parametrize("counts", [(13, 13), (18, 13), (13, 18)])
def test_a_rank_is_left_out_only_if_none_of_its_loaders_has_a_batch(ranks, counts):
    one, other = (strided(range(count), 2, 3) for count in counts)
    steps = [
        {r: torch.cat([a.get(r, torch.tensor([0])), b.get(r, torch.tensor([0]))]) for r in a.keys() | b.keys()}
        for a, b in zip(one, other, strict=True)
    ]
    assert_same(ranks(2).run(pair_loaders, counts), [train_alone(Network(0), steps, epochs=1)] * 2)


def leave_an_iterator_open(steps):
    with launched() as fabric:
        model, optimizer = set_up(fabric, Network())
        batches = iter(fabric.setup_dataloaders(DataLoader(range(13), batch_size=3)))
        train(fabric, model, optimizer, itertools.islice(batches, steps), epochs=1)
        if steps == 2:  # as a loop does that fetches, and then sees that it has reached its last step
            next(batches)
            model.eval()(torch.arange(2))
        return all_gather_with_grad(torch.tensor([rank()])).tolist()


@pytest.mark.parametrize("steps", [2, 3])
def test_a_filler_counts_again_once_its_step_is_over(ranks, steps):
    assert ranks(2).run(leave_an_iterator_open, steps) == [[0, 1]] * 2


class Pairs:
    def __init__(self, sampler, batch_size=2, drop_last=False):
        self.sampler, self.batch_size, self.drop_last = sampler, batch_size, drop_last

    def __iter__(self):
        rows = list(self.sampler)
        return (rows[start : start + 2] for start in range(0, len(rows), 2))


def see_rows(kind):
    package.seed_everything(5 + rank(), verbose=False)
    loaders = {
        "shuffle": lambda: DataLoader(range(13), batch_size=3, shuffle=True),
        "workers": lambda: DataLoader(range(13), 3, shuffle=True, num_workers=1, multiprocessing_context="fork"),
        "sampler": lambda: DataLoader(range(20), batch_size=3, sampler=SubsetRandomSampler(range(13))),
        "distributed": lambda: DataLoader(range(13), batch_size=3, sampler=DistributedSampler(range(13), seed=5)),
        "batches": lambda: DataLoader(range(13), batch_sampler=Pairs(range(13))),
    }
    with launched() as fabric, torch.no_grad():
        loader = fabric.setup_dataloaders(loaders[kind]())
        assert len(loader.dataset) >= 13
        return [torch.cat([rows[fabric.strategy.own_rows] for rows in loader]).tolist() for _ in range(2)]


@pytest.mark.parametrize("kind", ["shuffle", "workers", "sampler", "distributed", "batches"])
def test_the_shares_never_overlap_though_each_rank_has_a_seed_of_its_own(ranks, kind):
    mine, theirs = ranks(2).run(see_rows, kind)
    assert all(sorted(one + other) == list(range(13)) for one, other in zip(mine, theirs, strict=True))
    assert (mine[0] == mine[1]) == (kind == "batches")
    if kind == "shuffle":  # the order of ddp
        assert mine[0] == list(DistributedSampler(range(13), 2, 0, seed=5))


def resume_a_loader(path):
    with launched() as fabric:
        first, second = (fabric.setup_dataloaders(StatefulDataLoader(range(13), batch_size=3)) for _ in range(2))
        next(batches := iter(first))
        fabric.save(path, {"loader": first})
        fabric.load(path, {"loader": second})
        return torch.cat(list(second)).tolist(), torch.cat(list(batches)).tolist(), said(fabric)


def test_a_loader_with_a_state_is_padded_and_resumes(ranks, tmp_path):
    (*mine, warned), (*theirs, _) = ranks(2).run(resume_a_loader, tmp_path / "saved")
    assert mine == [[6, 8, 10, 12]] * 2 and theirs == [[7, 9, 11, 0]] * 2 and "count twice" in warned


def differ_in_size():
    with launched() as fabric:
        fabric.setup_dataloaders(DataLoader(range(8 + rank())))


def test_data_of_different_sizes_is_not_shared_out(ranks):
    assert all(
        "8 on rank 0 but 9" in one and "use_distributed_sampler" in one for one in ranks(2).errors(differ_in_size)
    )


def use_an_earlier_fabrics_loader():
    with launched() as first:
        loader = first.setup_dataloaders(DataLoader(range(3)))
        with launched():
            list(loader)


def test_a_loader_does_not_outlive_its_fabric(ranks):
    assert all("another has been launched" in error for error in ranks(2).errors(use_an_earlier_fabrics_loader))


def train_a_gan(fabric, steps):
    critic, maker = Network(0), Network(1)
    pairs = [(one, torch.optim.SGD(one.parameters(), 0.1)) for one in (critic, maker)]
    if fabric is not None:
        pairs = [fabric.setup(*pair) for pair in pairs]
        steps = ({0: rows} for rows in fabric.setup_dataloaders(DataLoader(range(13), batch_size=3)))
    (critic, _), (maker, _) = pairs
    for batches in steps:
        for sign, (_, optimizer) in zip((1, -1), pairs, strict=True):
            optimizer.zero_grad()
            losses = [F.softplus(sign * (critic(rows) - maker(rows))).mean() for rows in batches.values()]
            torch.stack(losses).mean().backward()
            optimizer.step()
    return critic.state_dict(), maker.state_dict()


def gan_on_ranks():
    with launched() as fabric:
        return train_a_gan(fabric, None)


def test_two_models_with_an_optimizer_each(ranks):
    assert_same(ranks(2).run(gan_on_ranks), [train_a_gan(None, strided(range(13), 2, 3))] * 2)


def compile_first():
    with launched() as fabric:
        model, optimizer = set_up(fabric, torch.compile(Network(), backend="eager"))
        return train(fabric, model, optimizer, fabric.setup_dataloaders(DataLoader(range(13), batch_size=3)))


@pytest.mark.full
def test_a_compiled_model(ranks):
    assert_same(ranks(2).run(compile_first), [train_alone(Network(0), strided(range(13), 2, 3))] * 2)


def average_weights(trains_the_copy):
    with launched() as fabric:
        model, optimizer = set_up(fabric, Network())
        average = copy.deepcopy(model)
        train(fabric, model, optimizer, [torch.arange(2)])
        losses = average(torch.arange(2))
        if trains_the_copy:
            losses.sum().backward()
        return losses.detach()


def test_a_copy_of_the_model_can_be_used_but_not_trained(ranks):
    assert_same(ranks(2).run(average_weights, False), [Network(0)(torch.arange(2)).detach()] * 2)
    assert all("does not synchronise" in error for error in ranks(2).errors(average_weights, True))


def set_up_and_drop():
    with launched() as fabric:
        model, optimizer = set_up(fabric, Network())
        train(fabric, model, optimizer, [torch.arange(2)])
        weight = weakref.ref(model.head.weight)
        model, optimizer = set_up(fabric, Network())
        gc.collect()
        return weight() is None


def test_a_model_that_the_script_has_dropped_is_freed(ranks):
    assert ranks(2).run(set_up_and_drop) == [True, True]


@pytest.mark.parametrize("count", [13, 15])
def test_on_gpus(gpus, count):
    for weights, _, _ in gpus(2).run(fit, count, 3, accelerator="cuda"):
        assert_same(weights, train_alone(Network(0), strided(range(count), 2, 3)))
