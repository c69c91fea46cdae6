"""Gives each rank its share of a loader: in the order of the user's sampler, with nothing added or left out."""

import contextlib
import copy
import hashlib
import pickle
import random
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence, Sized
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)

from lightning_ddpx._torch import forget_workers
from lightning_ddpx.comm.agree import first_difference
from lightning_ddpx.comm.calls import Call, Filler, Idle
from lightning_ddpx.comm.groups import find_team
from lightning_ddpx.comm.objects import broadcast_bytes

_SEED: Call[int] = Call("sharing out a loader", filler=Filler.COUNTS, idle=Idle.MUST_CALL)
_ORDER: Call[Any] = Call("drawing an order", filler=Filler.COUNTS, idle=Idle.MUST_CALL)


class ShardSampler(DistributedSampler):
    """Rank r of W gets items r, r + W, ... of what `source` yields, so a step's batches make up one process's batch.

    The order depends on the seed and the epoch alone: not on the number of ranks, nor on how each is seeded.
    All ranks build it, and call `set_epoch`, together.
    """

    def __init__(self, source: Any, seed: int | None, epoch: int, whole_batches_of: int | None = None) -> None:
        if not isinstance(source, Sized):
            raise TypeError(
                f"{type(source).__name__} has no __len__, so it cannot be shared out between ranks. Add one, or share "
                "the data out yourself and set Trainer(use_distributed_sampler=False)."
            )
        team = find_team()
        self.rank, self.num_replicas = team.rank, team.size
        self.source: Any = source
        self._multiple_of = whole_batches_of * self.num_replicas if whole_batches_of else 1
        if seed is None:  # as under ddp: a plain shuffle has a fixed seed, and other samplers follow torch's
            seed = 0 if type(source) is RandomSampler else torch.initial_seed()
        generators = [getattr(part, "generator", None) for part in _layers(source)]
        seed = next((one.initial_seed() for one in generators if isinstance(one, torch.Generator)), seed)
        self.seed = team.exchange(_SEED, seed).first
        self.epoch = -1
        self.set_epoch(epoch)

    def set_epoch(self, epoch: int) -> None:
        if epoch == self.epoch:
            return
        self.epoch = epoch
        for part in _layers(self.source):
            if callable(set_epoch := getattr(part, "set_epoch", None)):
                set_epoch(epoch)
        with _seeded(self.source, self.seed + epoch):
            order = list(self.source)
        order = self._agree(order)
        self.total_size = len(order) - len(order) % self._multiple_of
        self._mine = order[self.rank : self.total_size : self.num_replicas]
        self.num_samples = len(self._mine)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._mine)

    def _agree(self, order: list[Any]) -> list[Any]:
        """A sampler may have a source of chance that cannot be seeded from here."""
        team = find_team()
        if team.size == 1:
            return order
        is_torchs = type(self.source) in (SequentialSampler, RandomSampler)  # then the seed settles all but the length
        difference = first_difference(team.exchange(_ORDER, len(order) if is_torchs else _digest(order)).facts)
        if difference is None:
            return order
        if not is_torchs:
            samples = sorted(Counter(map(_plain, _flatten(order))).items(), key=repr)
            if not first_difference(team.exchange(_ORDER, _digest(samples)).facts):  # only their order differs
                return pickle.loads(broadcast_bytes(team, _ORDER, pickle.dumps(order), 0))
        raise ValueError(
            f"{type(self.source).__name__} yields different samples on rank 0 and rank {difference.rank}"
            + (f" ({difference.first} and {difference.other} of them)" if is_torchs else "")
            + ", so sharing them out would lose some. If each rank has data of its own, set "
            "Trainer(use_distributed_sampler=False). If the sampler draws at random, give it one seed on all ranks."
        )


class _Unpadded(DistributedSampler):
    """A `DistributedSampler` without the samples that it repeats to even out the ranks."""

    def __init__(self, padded: DistributedSampler) -> None:
        vars(self).update(vars(padded))
        self._padded, self._size = padded, len(self.dataset)  # type: ignore[arg-type]

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch
        self._padded.set_epoch(epoch)

    def __len__(self) -> int:
        return min(self.num_samples, len(range(self.rank, self._size, self.num_replicas)))

    def __iter__(self) -> Iterator[Any]:
        return iter(list(self._padded)[: len(self)])


def shard_loader(loader: DataLoader, seed: int | None, epoch: int) -> DataLoader:
    """A copy of `loader` that yields this rank's share, unless it is a stream or has been shared out already."""
    if isinstance(loader.dataset, IterableDataset) or _distributed_sampler(loader):
        return loader
    batches: Any = loader.batch_sampler
    if batches is None:
        return _with_sampler(loader, ShardSampler(loader.sampler, seed, epoch))
    if loader.batch_size is None and type(batches).__iter__ is not BatchSampler.__iter__:
        whole_batches = ShardSampler(batches, seed, epoch)
        return replace(loader, sampler=whole_batches, batch_sampler=whole_batches)
    # drop_last drops the last incomplete global batch, as one process would.
    size = batches.batch_size if batches.drop_last else None
    return _with_sampler(loader, ShardSampler(batches.sampler, seed, epoch, size))


def unpad_loader(loader: DataLoader, like_torchs: Sequence[Any] = ()) -> DataLoader:
    """`like_torchs` are subclasses that iterate in a way of their own, but pad as `DistributedSampler` does."""
    sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
    if not isinstance(sampler, DistributedSampler) or isinstance(sampler, ShardSampler | _Unpadded):
        return loader
    if any(type(sampler).__iter__ is kind.__iter__ for kind in (DistributedSampler, *like_torchs)):
        return _with_sampler(loader, _Unpadded(sampler))
    total, size = getattr(sampler, "total_size", 0), len(getattr(sampler, "dataset", ()))
    if 0 < size < total == len(sampler) * sampler.num_replicas:
        warnings.warn(
            f"{type(sampler).__name__} seems to pad {size} samples to {total}, in a way of its own, so some count "
            "twice. Without a sampler, each counts once.",
            stacklevel=2,
        )
    return loader


def without_padding(sampler: DistributedSampler) -> DistributedSampler:
    return _Unpadded(sampler)


def keep_last_batch(loader: DataLoader) -> DataLoader:
    if not getattr(loader.batch_sampler, "drop_last", False):
        return loader
    return replace(loader, drop_last=False, batch_sampler=replace(loader.batch_sampler, drop_last=False))


def replace(original: Any, **changes: Any) -> Any:
    """A changed copy. A subclass's constructor need not be understood, since it is not called."""
    changed = copy.copy(original)
    vars(changed).update(changes)
    if isinstance(changed, DataLoader):
        forget_workers(changed)  # persistent workers belong to the original
    return changed


def _with_sampler(loader: DataLoader, sampler: DistributedSampler) -> DataLoader:
    batches = loader.batch_sampler
    return replace(
        loader, sampler=sampler, batch_sampler=None if batches is None else replace(batches, sampler=sampler)
    )


def _distributed_sampler(loader: DataLoader) -> DistributedSampler | None:
    parts = _layers(loader.sampler) + _layers(loader.batch_sampler)
    return next((part for part in parts if isinstance(part, DistributedSampler)), None)


def _layers(sampler: Any) -> list[Any]:
    return [] if sampler is None else [sampler, *_layers(getattr(sampler, "sampler", None))]


@contextlib.contextmanager
def _seeded(source: Any, seed: int) -> Iterator[None]:
    """Seed whatever a sampler is likely to draw from, and put it back afterwards."""
    with contextlib.ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed % 2**64)
        for part in _layers(source):
            generator = getattr(part, "generator", None)
            if isinstance(generator, torch.Generator) or isinstance(part, RandomSampler):
                undo.callback(setattr, part, "generator", generator)
                part.generator = torch.Generator().manual_seed(seed % 2**64)
        yield


def _flatten(order: list[Any]) -> Iterator[Any]:
    for item in map(_plain, order):
        yield from item if isinstance(item, tuple) else [item]


def _plain(item: Any) -> Any:
    item = item.tolist() if hasattr(item, "tolist") else item
    return tuple(map(_plain, item)) if isinstance(item, list | tuple) else item


def _digest(order: list[Any]) -> bytes:
    plain = order if order and type(order[0]) is int else list(map(_plain, order))
    return hashlib.blake2b(repr(plain).encode(), digest_size=16).digest()
