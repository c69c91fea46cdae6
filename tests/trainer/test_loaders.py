"""Any sampler and any loader."""

from collections import Counter
from itertools import count

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, WeightedRandomSampler

from tests.oracles import assert_same
from tests.package import CombinedLoader, LambdaCallback
from tests.ranks import rank
from tests.trainer.jobs import Regression, X, override, train_alone, trainer
from tests.trainer.written_for_ddp import KeepsItsIterator, Neighbours, Recorded


def rows_by_epoch(results):
    """Without a filler's copies."""
    epochs = zip(*results, strict=True)
    steps = [[set(map(tuple, step)) for step in zip(*hands, strict=True)] for hands in epochs]
    return [sorted(row for step in epoch for batch in step for row in batch) for epoch in steps]


def seen_with(loader, idiom="plain", **options):
    trainer(limit_val_batches=0, **options).fit(model := Recorded(idiom), loader)
    return model.seen


def reweigh(workers):
    sampler = WeightedRandomSampler([1] * 5 + [0] * 10, 5, replacement=False)

    def change(job, _):
        sampler.weights = (torch.arange(15) // 5 == job.current_epoch + (not workers)).double()

    loader = DataLoader(range(15), 2, sampler=sampler, num_workers=workers)
    return seen_with(loader, callbacks=LambdaCallback(on_train_epoch_start=change))


@pytest.mark.parametrize(("size", "workers"), [(1, 0), (2, 0), (2, 1)])
def test_weights_that_are_set_as_an_epoch_starts_apply_in_it(ranks, size, workers):
    first = 0 if workers else 5
    assert rows_by_epoch(ranks(size).run(reweigh, workers)) == torch.arange(first, first + 10).view(2, 5).tolist()


class Packed:
    size, drawn = 4, 0

    def __iter__(self):
        for batch in torch.arange(13).split(self.size):
            self.drawn += 1
            yield batch.tolist()


class Sized(Packed):
    size = 2

    def __len__(self):
        return -(-13 // self.size)


class Endless(Packed):
    def __iter__(self):
        for _ in count():
            yield from super().__iter__()


def repack(kind, size, **options):
    def change(job, _):
        job.train_dataloader.batch_sampler.size = size

    loader = DataLoader(range(13), batch_sampler=(sampler := kind()))
    return seen_with(loader, callbacks=LambdaCallback(on_train_epoch_end=change), **options), sampler.drawn


@pytest.mark.parametrize(("kind", "size"), [(Packed, 2), (Sized, 5)])
def test_a_batch_sampler_may_have_no_length_or_change_it(ranks, kind, size):
    assert rows_by_epoch([seen for seen, _ in ranks(2).run(repack, kind, size)]) == [list(range(13))] * 2


def test_an_endless_batch_sampler_is_drawn_lazily(ranks):
    results = ranks(2).run(repack, Endless, 4, max_steps=2)
    assert rows_by_epoch([seen for seen, _ in results]) == [list(range(13))]
    assert all(drawn <= 6 for _, drawn in results)


def shrink(first, then):
    rows = list(range(first))
    cut = LambdaCallback(on_train_epoch_end=lambda *_: rows.__delitem__(slice(then, None)))
    return seen_with(DataLoader(rows, 2, shuffle=True), callbacks=cut)


@pytest.mark.parametrize("sizes", [(12, 5), (13, 8), (9, 1)])
def test_a_data_set_may_shrink(ranks, sizes):
    assert rows_by_epoch(ranks(2).run(shrink, *sizes)) == [list(range(size)) for size in sizes]


class Refilled:
    def __iter__(self):
        batch = []
        for rows in torch.arange(9).split(2):
            batch[:] = rows.tolist()
            yield batch


class Echoes(DataLoader):
    def __len__(self):
        return 2 * super().__len__()

    def __iter__(self):
        return (batch for batch in super().__iter__() for _ in range(2))


def fit_echoes(idiom):
    return seen_with(Echoes(range(7), 2), idiom, max_epochs=1)


def test_a_loader_that_makes_other_batches_than_its_sampler_is_never_padded_with_wrong_ones(ranks):
    assert ranks(2).run(fit_echoes, "world_size")[1] == [[[1, 3], [1, 3], [5], [5]]]
    assert all('uneven="pad"' in error for error in ranks(2).errors(fit_echoes, "raw"))


def fit_on(name):
    loaders = {
        "keeps": lambda: KeepsItsIterator(range(9), 2, shuffle=True),
        "pairs": lambda: DataLoader(range(14), 4, sampler=Neighbours(14)),
        "private": lambda: DataLoader(range(9), 2, sampler=np.random.default_rng(rank()).permutation(9), num_workers=1),
        "seeds": lambda: DataLoader(range(9), 2, sampler=DistributedSampler(range(9), seed=rank())),
        "reused": lambda: DataLoader(range(9), batch_sampler=Refilled()),
        "dropped": lambda: DataLoader(range(7), 4, drop_last=True),
        "late": lambda: DataLoader(range(9), batch_sampler=[[0], [1], [2], [3], [4 + rank()], [6]]),
    }
    return seen_with(loaders[name]())


@pytest.mark.parametrize("name", ["keeps", "private", "reused"])
def test_each_row_comes_once(ranks, name):
    assert rows_by_epoch(ranks(2).run(fit_on, name)) == [list(range(9))] * 2


def test_a_samplers_neighbours_stay_in_one_batch(ranks):
    batches = [batch for seen in ranks(3).run(fit_on, "pairs") for epoch in seen for batch in epoch]
    assert len(batches) == 12 and all(row ^ 1 in batch for batch in batches for row in batch)


@pytest.mark.parametrize(
    ("name", "message"), [("seeds", "seed=1"), ("late", "use_distributed_sampler=False"), ("dropped", 'uneven="pad"')]
)
def test_what_cannot_be_shared_out_is_refused(ranks, name, message):
    assert all(message in error for error in ranks(2).errors(fit_on, name))


def sampler_attributes():
    (job := trainer(max_epochs=1)).fit(Regression(), DataLoader(range(8), 2, shuffle=True))
    stock = DistributedSampler(range(8))
    return [{name: getattr(one, name) for name in vars(stock)} for one in (job.train_dataloader.sampler, stock)]


def test_the_sampler_has_the_attributes_of_torchs(ranks):
    assert all(ours == stock for ours, stock in ranks(2).run(sampler_attributes))


def cycle(short, idiom, mode="max_size_cycle", counted="short"):
    model, uses = Recorded(idiom), Counter()

    def step(batch, index):
        uses.update(batch[counted].tolist())
        return getattr(model, idiom)(batch["short"])

    override(model, training_step=step)
    loaders = {"short": DataLoader(range(short), 2), "long": DataLoader(range(72), 2)}
    trainer(max_epochs=1, limit_val_batches=0).fit(model, CombinedLoader(loaders, mode))
    return uses


@pytest.mark.parametrize(("size", "short"), [(2, 5), (2, 1), (3, 2), (3, 7)])
def test_a_cycled_loader_uses_its_rows_equally_often(ranks, size, short):
    uses = sum(ranks(size).run(cycle, short, "plain"), Counter())
    assert len(uses) == short and len(set(uses.values())) == 1


def test_the_shortest_loader_costs_no_rank_the_others_last_batch(ranks):
    assert sum(ranks(2).run(cycle, 5, "plain", "min_size", "long"), Counter()) == Counter(range(8))


def test_a_cycled_loader_is_padded_for_a_gather(ranks):
    assert sorted(sum(ranks(2).run(cycle, 9, "raw"), Counter())) == list(range(9))


class Fetches(Regression):
    takes = 1

    def training_step(self, dataloader_iter):
        return sum(self.losses(next(dataloader_iter)[0]).mean() for _ in range(self.takes))

    def validation_step(self, dataloader_iter):
        rows = next(dataloader_iter)[0]
        self.log("mean", X[rows, 0].mean(), sync_dist=True, batch_size=len(rows))


def fit_fetching(rows, takes):
    model, job = Fetches(), trainer()
    model.takes = takes
    job.fit(model, DataLoader(range(rows), 2), DataLoader(range(5), 2))
    return model.state_dict(), job.callback_metrics["mean"]


@pytest.mark.parametrize(
    ("rows", "takes", "steps"),
    [(5, 1, [[[0, 2], [1, 3]], [[4]]]), (5, 2, [[[0, 2], [1, 3], [4], [0]]])],
)
def test_a_step_may_fetch_for_itself(ranks, rows, takes, steps):
    def loss(model, index, batches):
        return takes * torch.stack([model.losses(batch).mean() for batch in batches]).mean()

    want = train_alone(Regression(0), steps, loss), X[:5, 0].mean()
    assert_same(ranks(2).run(fit_fetching, rows, takes), [want] * 2)
