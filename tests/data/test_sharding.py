import random

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, Sampler, WeightedRandomSampler

from lightning_ddpx.data.sharding import shard_loader, unpad_loader
from tests.ranks import rank

ROWS = range(17)


class Drawn(Sampler):
    def __init__(self, draw):
        self.draw = draw

    def __len__(self):
        return len(ROWS)

    def __iter__(self):
        return iter(self.draw())


class Buckets:
    def __len__(self):
        return 3

    def __iter__(self):
        return iter([[4, 3, 2], [1], [0, 5]])


LOADERS = {
    "plain": lambda: DataLoader(ROWS, 2),
    "shuffled": lambda: DataLoader(ROWS, 2, shuffle=True),
    "weighted": lambda: DataLoader(ROWS, 2, sampler=WeightedRandomSampler(list(ROWS), 30)),
    "generator": lambda: DataLoader(ROWS, 2, shuffle=True, generator=torch.Generator().manual_seed(5 + rank())),
    "python": lambda: DataLoader(ROWS, 2, sampler=Drawn(lambda: random.choices(ROWS, k=17))),
    "private": lambda: DataLoader(ROWS, 2, sampler=Drawn(lambda: np.random.default_rng(rank()).permutation(17))),
    "batch sampler": lambda: DataLoader(ROWS, batch_sampler=BatchSampler(ROWS[::-1], 2, drop_last=False)),
    "drop_last": lambda: DataLoader(ROWS, 2, drop_last=True),
    "buckets": lambda: DataLoader(ROWS, batch_sampler=Buckets()),
    "by rank": lambda: DataLoader(ROWS, 2, sampler=ROWS[rank() :: 3]),
    "other length": lambda: DataLoader(range(17 + rank()), 2),
}


def epochs_of(name):
    torch.manual_seed(rank())
    loader, epochs = shard_loader(LOADERS[name](), rank(), 0, is_training=False, rebuild=None), []
    for epoch in range(2):
        loader.sampler.set_epoch(epoch)
        loader.sampler.start_pass(keeps_draw=False)
        epochs.append([batch.tolist() for batch in loader])
        assert len(loader) == len(epochs[-1])
    return epochs


def joined(results, epoch):
    hands = [[row for batch in epochs[epoch] for row in batch] for epochs in results]
    return [hands[position % len(hands)][position // len(hands)] for position in range(sum(map(len, hands)))]


@pytest.mark.parametrize("name", list(LOADERS)[:7])
def test_three_ranks_share_out_the_order_of_one(ranks, name):
    alone, shared = [epochs_of(name)], ranks(3).run(epochs_of, name)
    assert [joined(shared, epoch) for epoch in range(2)] == [joined(alone, epoch) for epoch in range(2)]
    if name in ("plain", "batch sampler", "private"):
        assert joined(shared, 0) == [row for batch in LOADERS[name]() for row in batch.tolist()]
    else:
        assert joined(shared, 0) != joined(shared, 1)


def test_a_shuffled_loader_has_the_order_that_ddp_gives_it(ranks):
    sampler = DistributedSampler(ROWS, 1, 0)
    sampler.set_epoch(1)
    assert joined(ranks(2).run(epochs_of, "shuffled"), 1) == list(sampler)


def test_drop_last_drops_the_last_global_batch_and_custom_batches_stay_whole(ranks):
    assert joined(ranks(3).run(epochs_of, "drop_last"), 0) == list(range(12))
    assert [epochs[0] for epochs in ranks(2).run(epochs_of, "buckets")] == [[[4, 3, 2], [0, 5]], [[1]]]


@pytest.mark.parametrize("name", ["by rank", "other length"])
def test_data_that_is_already_shared_out_is_not_cut_again(ranks, name):
    assert all("use_distributed_sampler=False" in message for message in ranks(3).errors(epochs_of, name))


@pytest.mark.parametrize("count", range(1, 9))
def test_unpadding_leaves_each_sample_once(count):
    loaders = [DataLoader(range(count), 2, sampler=DistributedSampler(range(count), 4, number)) for number in range(4)]
    assert sorted(row for loader in loaders for batch in unpad_loader(loader, None) for row in batch.tolist()) == list(
        range(count)
    )


def test_without_a_seed_a_weighted_sampler_follows_torchs():
    def drawn(seed):
        torch.manual_seed(seed)
        sampler = torch.utils.data.WeightedRandomSampler([1.0] * 50, 20)
        return [row.item() for row in shard_loader(DataLoader(range(50), sampler=sampler), None, 0, True, None)]

    assert drawn(1) == drawn(1) != drawn(2)
