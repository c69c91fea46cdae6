"""Gives each rank its share of a loader: in the order of the user's sampler, with nothing added or left out."""

import copy
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, Sampler, TensorDataset

from lightning_ddpx._torch import forget_workers
from lightning_ddpx.comm.agree import first_difference
from lightning_ddpx.comm.calls import Call, Filler, Idle
from lightning_ddpx.comm.groups import find_team
from lightning_ddpx.data.lengths import length_of
from lightning_ddpx.data.orders import layers
from lightning_ddpx.data.samplers import ShardSampler, UnpaddedSampler

# Calls a loader's constructor again, with another source, which yields batches if the flag is set.
Rebuild = Callable[[DataLoader, Any, bool], DataLoader]

_OWN_SAMPLER: Call[Any] = Call("comparing distributed samplers", filler=Filler.COUNTS, idle=Idle.MUST_CALL)
_SEED: Call[int | None] = Call("sharing a sampler's seed", filler=Filler.COUNTS, idle=Idle.MUST_CALL)


def shard_loader(loader: DataLoader, seed: int | None, epoch: int, is_training: bool, rebuild: Rebuild) -> DataLoader:
    """A copy of `loader` that yields this rank's share, unless it is a stream or has been shared out already."""
    if isinstance(loader.dataset, IterableDataset) or distributed_sampler(loader):
        return loader
    batches: Any = loader.batch_sampler
    is_given = batches is not None and loader.batch_size is None
    is_custom = is_given and type(batches).__iter__ is not BatchSampler.__iter__
    source = batches if is_custom else batches.sampler if is_given else loader.sampler
    sampler = ShardSampler(source, loader.dataset, seed, epoch, yields_batches=is_custom, is_training=is_training)
    if batches is not None and not is_custom:  # already now, since a constructor may start to iterate
        sampler.batcher = (
            batches if is_given else SimpleNamespace(batch_size=loader.batch_size, drop_last=loader.drop_last)
        )
    shared = with_source(loader, sampler, is_custom, rebuild)
    if isinstance(shared.batch_sampler, BatchSampler):  # a callback may change its batch size
        sampler.batcher = shared.batch_sampler
    rule, rows = sampler.rule, length_of(source) or 0
    if rule.drop_last and rule.items_per_step - rule.ranks < rows < rule.items_per_step:
        raise ValueError(
            f"drop_last=True leaves no step: {rows} samples do not fill {rule.ranks} batches of {rule.batch_size}. "
            'DDPXStrategy(uneven="pad") repeats samples until they do, as ddp does.'
        )
    return shared


def unpad_loader(loader: DataLoader, rebuild: Rebuild, like_torchs: Sequence[Any] = ()) -> DataLoader:
    """`like_torchs` are subclasses that iterate in a way of their own, but pad as `DistributedSampler` does."""
    batches = loader.batch_sampler
    sampler = getattr(batches, "sampler", loader.sampler)
    if not isinstance(sampler, DistributedSampler) or isinstance(sampler, ShardSampler | UnpaddedSampler):
        return loader
    if any(type(sampler).__iter__ is kind.__iter__ for kind in (DistributedSampler, *like_torchs)):
        unpadded = UnpaddedSampler(sampler)
        if batches is None:
            unpadded.batch_size = 1
        elif isinstance(batches, BatchSampler) and loader.batch_size is not None and not batches.drop_last:
            unpadded.batch_size = batches.batch_size
        return with_source(loader, unpadded, False, rebuild)
    total, size = getattr(sampler, "total_size", 0), len(getattr(sampler, "dataset", ()))
    if 0 < size < total == len(sampler) * sampler.num_replicas:
        warnings.warn(
            f"{type(sampler).__name__} seems to pad {size} samples to {total}, in a way of its own, so some count "
            "twice. Without a sampler, each counts once.",
            stacklevel=2,
        )
    return loader


def check_own_sampler(loader: object) -> None:
    """The shares of a user's `DistributedSampler` overlap unless all ranks shuffle alike. All call it together."""
    team, mine = find_team(), None
    sampler: Any = distributed_sampler(loader)
    if type(sampler) is DistributedSampler and sampler.num_replicas == team.size:
        mine = f"shuffles with seed={sampler.seed}" if sampler.shuffle else "does not shuffle"
    orders = {rank: order for rank, order in team.exchange(_OWN_SAMPLER, mine).facts.items() if order is not None}
    if difference := first_difference(orders):
        raise ValueError(
            f"The DistributedSampler of rank {difference.first_rank} {difference.first} but that of rank "
            f"{difference.rank} {difference.other}, so their shares would overlap. Give it one seed= on all ranks."
        )


def share_seed(prepared: object, given: object) -> None:
    """Have a sampler that Lightning has put in shuffle as rank 0's does. All ranks call it together."""
    sampler = None if distributed_sampler(given) else distributed_sampler(prepared)
    seed = find_team().exchange(_SEED, None if sampler is None else sampler.seed).first
    if sampler is not None and seed is not None:
        sampler.seed = seed


def keep_last_batch(loader: DataLoader) -> DataLoader:
    if not getattr(loader.batch_sampler, "drop_last", False):
        return loader
    return replace(loader, drop_last=False, batch_sampler=replace(loader.batch_sampler, drop_last=False))


def load_batch(loader: DataLoader, indices: Any, rebuild: Rebuild) -> Any:
    """The batch that `loader` would make of these indices."""
    sampler = distributed_sampler(loader)
    is_whole = isinstance(sampler, ShardSampler) and sampler.yields_batches
    single = with_source(loader, [indices] if is_whole else indices, is_whole, rebuild)
    vars(single).update(num_workers=min(loader.num_workers, 1), persistent_workers=False, generator=None)
    with torch.random.fork_rng(devices=[]):  # an iterator draws a seed, and only some ranks come here
        return next(iter(single))


def allow_smaller_batches(loader: DataLoader, sampler: ShardSampler) -> bool:
    """Have `loader` take its batches as `sampler` deals them, if that can be done."""
    batches = loader.batch_sampler
    if type(batches) is BatchSampler and type(loader).__iter__ is DataLoader.__iter__:
        vars(loader)["batch_sampler"] = sampler.batcher = _AsDealt(sampler, batches.batch_size, batches.drop_last)
        forget_workers(loader)
    return isinstance(loader.batch_sampler, _AsDealt)


def with_source(loader: DataLoader, source: Any, yields_batches: bool, rebuild: Rebuild) -> DataLoader:
    if _is_bound_to_its_sampler(loader):
        return rebuild(loader, source, yields_batches)
    batches = loader.batch_sampler
    if yields_batches or batches is None:
        return replace(loader, sampler=source, batch_sampler=source if yields_batches else None)
    if isinstance(batches, _AsDealt):
        batches = BatchSampler(source, batches.batch_size, batches.drop_last)
    return replace(loader, sampler=source, batch_sampler=replace(batches, sampler=source))


def replace(original: Any, **changes: Any) -> Any:
    """A changed copy. A subclass's constructor need not be understood, since it is not called."""
    changed = copy.copy(original)
    vars(changed).update(changes)
    if isinstance(changed, DataLoader):
        forget_workers(changed)  # persistent workers belong to the original
    return changed


def index_sampler(loader: DataLoader) -> Any:
    """The one that yields an item for each batch."""
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def distributed_sampler(loader: object) -> DistributedSampler | None:
    if not isinstance(loader, DataLoader):
        return None
    parts = layers(loader.sampler) + layers(loader.batch_sampler)
    return next((part for part in parts if isinstance(part, DistributedSampler)), None)


class _AsDealt(BatchSampler):
    sampler: Any

    def __iter__(self) -> Iterator[list[int]]:
        return self.sampler.batches()


def _is_bound_to_its_sampler(loader: DataLoader) -> bool:
    """Whether a copy would go on reading from the original, through something that a subclass has made of it."""
    if type(loader).__iter__ is DataLoader.__iter__:
        return False
    plain, targets = vars(DataLoader(TensorDataset())), (loader, loader.sampler, loader.batch_sampler)

    def leads_back(value: Any) -> bool:
        if isinstance(value, Iterator | DataLoader | Sampler | threading.Thread):
            return True
        cells = [cell.cell_contents for cell in getattr(value, "__closure__", None) or ()]
        held = [value, getattr(value, "__self__", None), *cells, *getattr(value, "__dict__", {}).values()]
        return any(one is target for one in held for target in targets if target is not None)

    return any(
        leads_back(value) for name, value in vars(loader).items() if name not in plain and not name.startswith("__")
    )
