"""From a checkpoint of any hook, the same ranks end with the bits of the unbroken run."""

import contextlib
import random
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    DistributedSampler,
    Sampler,
    Subset,
    WeightedRandomSampler,
)

from lightning_ddpx import DistEmbedding
from lightning_ddpx.sync.rows import PATIENCE
from tests.package import CombinedLoader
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


class ShufflesInPlace(Sampler):
    def __init__(self):
        labels = random.sample(range(3), 3)  # in another order at each start, like the keys of a set
        self.by_label = {np.int64(label): np.arange(7 * label, 14, dtype=np.int32)[:7] for label in labels}
        self.turns = list(np.arange(14, dtype=np.uint8))

    def __len__(self):
        return 14

    def __iter__(self):
        random.shuffle(self.turns)
        for rows in self.by_label.values():
            np.random.shuffle(rows)
        return iter([int(self.by_label[turn % 2][turn // 2]) for turn in self.turns])


class Reordered(Rows):
    def __init__(self):
        super().__init__(13)
        self.order = [0, 0, *range(11)]

    def __getitem__(self, row):
        return super().__getitem__(self.order[row])


def nested():
    return Subset(ConcatDataset([Rows(2, 30), Reordered()]), list(range(1, 15)))


class KeepsItsState(Counting):
    """As a Hugging Face stream does, it begins every pass at the state that it was given."""

    def __init__(self):
        super().__init__((8, 8, 8))
        self.start = None

    def __iter__(self):
        for row in range(self.start["at"] if self.start else 0, 8):
            self.at = row + 1
            yield self.rows[row]

    def load_state_dict(self, state):
        self.start = state


def kept_in_workers():
    stream = KeepsItsState()
    stream.rows = torch.arange(8.0) + 20 * rank()  # without noise, which a stream's workers would not repeat
    return stateful(stream, 2, **PERSISTENT | {"num_workers": 1})


class UsesItsStateOnce(KeepsItsState):
    def __iter__(self):
        start, self.start = self.start or {"at": self.at}, None
        for row in range(start["at"], start["at"] + 8):
            self.at = row + 1
            yield self.rows[row]


class CountingInNumpy(Counting):
    def state_dict(self):
        return {"at": np.int64(self.at), "epoch": np.array([self.epoch])}

    def load_state_dict(self, state):
        self.at, self.epoch = state["at"].item(), state["epoch"].item()


class Scale:
    factor = 100

    def __call__(self, samples):
        return torch.stack(samples) * self.factor


class LooksInside(DataLoader):
    def __iter__(self):
        assert isinstance(self.collate_fn, Scale) and isinstance(self.batch_sampler, BatchSampler)
        self.collate_fn.factor = 1
        return super().__iter__()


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
        for row in range(start, len(self)):
            self.at = row + 1
            yield self.rows[row]

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.start = state["at"]


class Bulky(Resumable):
    def state_dict(self):
        return super().state_dict() | {"buffer": torch.zeros(2**18)}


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


class LogsItsStart(Job):
    def on_train_epoch_start(self):
        self.log("epochs", 1.0, reduce_fx="sum")


class Reshuffles(Job):
    def on_train_epoch_end(self):
        random.shuffle(self.trainer.train_dataloader.dataset.order)


class ReshufflesInside(Job):
    def on_train_epoch_end(self):
        subset = self.trainer.train_dataloader.dataset
        random.shuffle(subset.indices)
        random.shuffle(subset.dataset.datasets[1].order)


class Anneals(Job):
    """It keeps a draw from its start, and saves a value that it changes in each epoch."""

    def __init__(self):
        super().__init__()
        self.temperature, self.offset = 1.0, 0
        self.register_buffer("epochs", torch.zeros(()))

    def on_train_start(self):
        self.offset = torch.rand(())

    def on_train_epoch_start(self):
        self.temperature *= 0.5
        self.epochs += 1

    def loss(self, batch):
        loss, rows = super().loss(batch)
        return loss * (self.temperature + self.offset + self.epochs), rows

    def on_save_checkpoint(self, checkpoint):
        checkpoint["temperature"] = self.temperature

    def on_load_checkpoint(self, checkpoint):
        self.temperature = checkpoint["temperature"]


class Thaws(Job):
    def __init__(self):
        super().__init__()
        self.net.requires_grad_(False)

    def on_before_zero_grad(self, _):
        if self.global_step == 1:
            self.net.requires_grad_(True)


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


class StepsFirst(Manual):
    def training_step(self, batch, index):
        if index % 2:
            self.optimizers().step()
            self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch)[0])

    def on_validation_model_zero_grad(self):
        pass


class TwoRates(Manual):
    """The second optimizer steps after every third batch, whatever the epoch, and its backward may not be synced."""

    def __init__(self, syncs=True):
        super().__init__()
        self.syncs = syncs

    def training_step(self, batch, index):
        first, second = self.optimizers(use_pl_optimizer=self.syncs)
        is_due = (self.trainer.fit_loop.total_batch_idx + 1) % (3 if self.syncs else 2) == 0
        with contextlib.nullcontext() if self.syncs or is_due else self.trainer.strategy.block_backward_sync():
            self.manual_backward(self.loss(batch)[0])
        for optimizer in [first, second] if is_due else [first] if self.syncs else []:
            optimizer.step()
            optimizer.zero_grad()

    def on_validation_model_zero_grad(self):
        pass

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters(), 0.05) for part in (self.net, self.head)]


class WrittenForDdp(Job):
    def training_step(self, batch, index):
        parts = [torch.empty_like(batch) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, batch)
        return super().training_step(batch, index) * torch.cat(parts).mean()


class WithTable(Job):
    def __init__(self):
        super().__init__()
        self.table = DistEmbedding(shape=(64, 1))

    def loss(self, batch):
        loss, rows = super().loss(batch)
        return loss * self.table(rows).exp().mean(), rows


class LooksUpFewerRows(Job):
    """Its table goes whole until it is left to the buckets. After that, it could have gone by rows."""

    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(2048, 256)

    def loss(self, batch):
        loss, rows = super().loss(batch)
        looked_up = self.table(torch.arange(2048 if self.global_step < PATIENCE else 8))
        return loss * (looked_up * torch.rand_like(looked_up)).square().mean(), rows


def built(kind, dataset=None, **makers):
    return kind(Rows(14) if dataset is None else dataset(), 2, **{name: make() for name, make in makers.items()})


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
    "a total that the epoch's start logs": (shuffled, {"module": partial(LogsItsStart, plateau="epochs")}),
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
    "a table": (shuffled, {"module": WithTable}),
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
    "two optimizers at two rates": (partial(shuffled, 24, 3), {"module": TwoRates}),
    "gradients that are not synced yet": (partial(shuffled, 24, 3), {"module": partial(TwoRates, syncs=False)}),
    "a sampler that shuffles in place": (partial(built, DataLoader, sampler=ShufflesInPlace), {}),
    "a data set that is shuffled": (partial(built, DataLoader, Reordered), {"module": Reshuffles}),
    "data sets within data sets": (partial(built, DataLoader, nested), {"module": ReshufflesInside}),
    "a backward after the step": (partial(shuffled, 24, 3), {"module": StepsFirst}),
    "a stream that keeps its state": (partial(built, DataLoader, KeepsItsState), {"max_epochs": 3}),
    "a kept state in persistent workers": (kept_in_workers, {"max_epochs": 3}),
    "a kept state and a limit": (partial(built, DataLoader, KeepsItsState), {"limit_train_batches": 3}),
    "a state that waits and a limit": (partial(built, DataLoader, UsesItsStateOnce), {"limit_train_batches": 3}),
    "a state in NumPy": (partial(built, DataLoader, partial(CountingInNumpy, (8, 8, 8))), {}),
    "a subclass that looks inside": (partial(LooksInside, torch.arange(14.0), 2, collate_fn=Scale(), **WORKERS), {}),
    "state of the module's own": (shuffled, {"module": Anneals}),
    "thawing": (shuffled, {"module": Thaws}),
    "thawing in one bucket of gloo's": (
        shuffled,
        {"module": Thaws, "strategy": {"backend": "gloo", "bucket_size_mb": 1}},
    ),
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


@pytest.mark.parametrize(
    ("size", "case"),
    [
        (1, "cycled loaders"),
        (2, "a schedule that follows training"),
        (3, "sharded"),
        (3, "thawing in one bucket of gloo's"),
    ],
)
def test_every_hook_of_a_few_cases(ranks, tmp_path, size, case):
    loader, options = CASES[case]
    for tried, faults in ranks(size).run(inexact_resumes, tmp_path, loader, slice(16), **options):
        assert tried == 16 and not faults


@pytest.mark.parametrize("step", [PATIENCE - 2, PATIENCE + 1])
def test_a_table_travels_as_in_the_unbroken_run(ranks, tmp_path, step):
    options = {"module": LooksUpFewerRows, "strategy": {"backend": "gloo"}, "max_epochs": 1}
    loader, some = partial(shuffled, 3 * (PATIENCE + 4), 1), slice(step, step + 1)
    for tried, faults in ranks(3).run(inexact_resumes, tmp_path, loader, some, ["on_train_batch_start"], **options):
        assert tried == 1 and not faults


def test_a_large_state_is_taken_only_for_checkpoints_and_says_if_it_has_moved_on(ranks, tmp_path):
    (tried, faults), _ = ranks(2).run(inexact_resumes, tmp_path, partial(Bulky, (4, 4)), slice(5, 15))
    assert tried == 10 and [name for name, *_ in faults] == ["8 on_train_batch_start 2", "10 on_train_batch_start 3"]
    assert all("too large to keep" in said[0] for *_, said in faults)
