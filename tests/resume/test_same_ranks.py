"""From a checkpoint of any hook, the same ranks end with the bits of the unbroken run."""

import random
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader, DistributedSampler, Sampler, WeightedRandomSampler

from tests.ranks import rank
from tests.resume.jobs import Counting, Job, Rows, inexact_resumes

WORKERS = {"num_workers": 2, "multiprocessing_context": "fork"}
PERSISTENT = WORKERS | {"persistent_workers": True}


class CountsEpochs(Sampler):
    def __init__(self, size):
        self.size, self.epoch, self.rng = size, 0, random.Random(3)

    def __len__(self):
        return self.size

    def __iter__(self):
        self.epoch += 1
        order = np.random.default_rng(self.epoch).permutation(self.size).tolist()
        self.rng.shuffle(order)
        return iter(order)


class Ragged(Sampler):
    """Batches of two or three rows, and no length."""

    def __iter__(self):
        order = torch.randperm(19).tolist()
        while order:
            yield [order.pop() for _ in range(min(random.choice([2, 3]), len(order)))]


class Prefetching(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


class Resumable:
    """A loader with a length that begins where its loaded state says, once."""

    def __init__(self, sizes):
        self.rows, self.at, self.start = Rows(sizes[rank()], 20 * rank()), 0, 0

    def __len__(self):
        return len(self.rows)

    def __iter__(self):
        start, self.start = self.start, 0
        for self.at in range(start + 1, len(self) + 1):
            yield self.rows[self.at - 1]

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.start = state["at"]


def stateful(*args, **options):
    return pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader(*args, **options)


def shuffled(size=13, batch_size=2, first=0, **options):
    return DataLoader(Rows(size, first), batch_size, shuffle=True, **options)


def with_generator():
    return shuffled(generator=torch.Generator().manual_seed(5))


def weighted():
    return DataLoader(Rows(20), 2, sampler=WeightedRandomSampler(range(1, 21), 14))


def counts_epochs():
    return DataLoader(Rows(13), 2, sampler=CountsEpochs(13))


def ragged():
    return DataLoader(Rows(19), batch_sampler=Ragged())


def distributed():
    rows = Rows(13)
    return DataLoader(rows, 2, sampler=DistributedSampler(rows, dist.get_world_size(), rank()))


def subclass():
    return Prefetching(Rows(13), 2, shuffle=True)


def listed():
    return list((torch.arange(8.0) + 20 * rank()).view(4, 2))


def stream(sizes=(8, 5, 2)):
    return DataLoader(Counting(sizes), 2)


def stateful_stream():
    return stateful(Counting((5, 8, 2)), 2)


def stateful_map(**options):
    return stateful(Rows(13), 2, shuffle=True, **options)


def several(mode):
    return CombinedLoader({"long": shuffled(19), "short": shuffled(7, first=30)}, mode)


def streams():
    return [stream((8, 8, 8)), stream((3, 3, 3))]


class Hooked(Job):
    """Its hooks set what no checkpoint holds, and change what one does."""

    def on_train_epoch_start(self):
        self.trainer.train_dataloader.dataset.first = random.randrange(30)
        self.head.weight.data.mul_(0.9)
        self.trainer.optimizers[0].param_groups[0]["lr"] *= 0.8

    def on_train_batch_end(self, *_):
        self.head.bias.data.add_(0.01)


class Reloading(Job):
    def train_dataloader(self):
        return shuffled(9 + 2 * self.current_epoch, first=random.randrange(30))


class Estimating(Job):
    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches > 1
        return super().configure_optimizers()


class Manual(Job):
    def __init__(self):
        super().__init__(norm=True, plateau=None)
        self.automatic_optimization = False

    def training_step(self, batch, index):
        self.manual_backward(self.loss(batch)[0])
        if index % 2:
            self.optimizers().step()
            self.optimizers().zero_grad()


class WrittenForDdp(Job):
    def training_step(self, batch, index):
        parts = [torch.empty_like(batch) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, batch)
        return super().training_step(batch, index) * torch.cat(parts).mean()


def nothing():
    return None


UNSHARED = {"use_distributed_sampler": False}
CASES = {
    "shuffled": (shuffled, {}),
    "a generator": (with_generator, {}),
    "weighted": (weighted, {}),
    "a sampler that counts epochs": (counts_epochs, {}),
    "a batch sampler without a length": (ragged, {}),
    "the user's DistributedSampler": (distributed, {}),
    "padded as under ddp": (shuffled, {"strategy": {"uneven": "pad"}}),
    "not shared out": (shuffled, UNSHARED),
    "not shared out, with a generator": (with_generator, UNSHARED),
    "not shared out, counting epochs": (counts_epochs, UNSHARED),
    "a subclass": (subclass, {}),
    "a list": (listed, {}),
    "accumulation": (partial(shuffled, 36, 3), {"accumulate_grad_batches": 3, "module": partial(Job, norm=True)}),
    "validation within an accumulation": (
        partial(shuffled, 20),
        {"accumulate_grad_batches": 2, "val_check_interval": 3},
    ),
    "validation across epochs": (shuffled, {"val_check_interval": 3, "check_val_every_n_epoch": None}),
    "a schedule that follows training": (shuffled, {"module": partial(Job, plateau="train_loss")}),
    "max_steps": (shuffled, {"max_epochs": -1, "max_steps": 8}),
    "a limit": (partial(shuffled, 30), {"limit_train_batches": 3}),
    "sharded": (shuffled, {"strategy": {"shard_optimizer": True, "backend": "gloo"}}),
    "buffers of each rank's own": (
        partial(shuffled, 24, 3),
        {"strategy": {"broadcast_buffers": False}, "module": partial(Job, norm=True)},
    ),
    "uneven streams": (stream, {}),
    "uneven streams with batch norm": (partial(stream, (4, 8, 6)), {"module": partial(Job, norm=True)}),
    "streams under accumulation": (stream, {"accumulate_grad_batches": 3}),
    "a stream with a limit": (partial(stream, (16, 16, 16)), {"limit_train_batches": 3}),
    "cycled streams": (streams, {}),
    "a loader with a state": (partial(Resumable, (3, 4, 2)), {}),
    "torchdata's stream": (stateful_stream, {}),
    "torchdata's shuffle": (stateful_map, {}),
    "cycled loaders": (partial(several, "max_size_cycle"), {}),
    "the shortest loader": (partial(several, "min_size"), {}),
    "the longest loader": (partial(several, "max_size"), {}),
    "hooks": (shuffled, {"module": Hooked}),
    "reloaded": (nothing, {"module": Reloading, "reload_dataloaders_every_n_epochs": 2, "max_epochs": 4}),
    "loaders asked for early": (partial(shuffled, 24, 3), {"module": Estimating}),
    "manual accumulation": (partial(shuffled, 24, 3), {"module": Manual}),
    "code written for ddp": (partial(shuffled, 15), {"module": WrittenForDdp}),
    "workers": (partial(shuffled, 19, **WORKERS), {}),
    "persistent workers": (
        partial(shuffled, 19, **PERSISTENT),
        {"validation": partial(DataLoader, torch.arange(4.0), 2, **PERSISTENT)},
    ),
    "persistent workers with a limit": (partial(shuffled, 40, **PERSISTENT), {"limit_train_batches": 3}),
    "torchdata's workers": (partial(stateful_map, **WORKERS), {}),
    "torchdata's persistent workers": (partial(stateful_map, **PERSISTENT), {}),
}


@pytest.mark.parametrize("case", CASES)
def test_a_resume_gives_the_unbroken_runs_bits(ranks, tmp_path, case):
    """From every eighth checkpoint, and from other ones in each case."""
    (loader, options), first = CASES[case], 4 + list(CASES).index(case) % 8
    for tried, faults in ranks(2).run(inexact_resumes, tmp_path, loader, slice(first, None, 8), **options):
        assert tried >= 2 and not faults


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize("case", [pytest.param(case, marks=pytest.mark.full) for case in CASES])
def test_a_resume_from_any_hook_gives_the_unbroken_runs_bits(ranks, tmp_path, case, size):
    loader, options = CASES[case]
    for tried, faults in ranks(size).run(inexact_resumes, tmp_path, loader, slice(None), **options):
        assert tried > 10 and not faults


@pytest.mark.parametrize(("size", "case"), [(1, "cycled loaders"), (3, "sharded")])
def test_every_hook_on_other_numbers_of_ranks(ranks, tmp_path, size, case):
    loader, options = CASES[case]
    for tried, faults in ranks(size).run(inexact_resumes, tmp_path, loader, slice(16), **options):
        assert tried == 16 and not faults
