"""What `setup_dataloaders` returns. Fabric has already put in a sampler that pads, which is taken out again."""

import threading
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, SequentialSampler

from lightning_ddpx.comm.calls import Call, Filler, Idle
from lightning_ddpx.data.lengths import length_of
from lightning_ddpx.data.samplers import ShardSampler
from lightning_ddpx.data.sharding import (
    Rebuild,
    distributed_sampler,
    load_batch,
    shard_loader,
    with_source,
)
from lightning_ddpx.fabric.decisions import Habit
from lightning_ddpx.fabric.feed import Feed, History, Plan
from lightning_ddpx.fabric.private.loaders import sampler_inside
from lightning_ddpx.fabric.run import Run
from lightning_ddpx.fabric.steps import ALL_ROWS
from lightning_ddpx.sync.comparing import check_same_settings

_SEED: Call[int | None] = Call("setting up a loader", filler=Filler.COUNTS, idle=Idle.MUST_CALL)
_LENGTH: Call[int | None] = Call("comparing Fabric's loaders", filler=Filler.COUNTS, idle=Idle.MUST_CALL)
_IN_A_THREAD = "A loader is read in another thread, so it is padded with repeated samples, as under ddp."
_WITH_A_STATE = "A loader that has a state_dict is padded with repeated samples, as under ddp, and those count twice."
_IS_OVER = "This loader's Fabric has failed, or another has been launched since. Set the loader up with that one."
_OWN_DATA = "If each rank has data of its own, pass use_distributed_sampler=False to setup_dataloaders."


class Loader:
    """Has the attributes of the loader that it reads, which Fabric copies, and one length on all ranks.

    All ranks make it together.
    """

    def __init__(self, run: Run, padded: DataLoader, rebuild: Rebuild) -> None:
        loader = _share_out(run, padded, rebuild)
        vars(self).update(vars(loader))
        for name in ("state_dict", "load_state_dict"):  # protocol checks do not look through __getattr__
            if hasattr(loader, name):
                setattr(self, name, getattr(loader, name))
        self.ddpx_reader = _Reader(run, loader, padded, rebuild)

    def __getattr__(self, name: str) -> Any:
        if name == "ddpx_reader":  # while being copied
            raise AttributeError(name)
        return getattr(self.ddpx_reader.loader, name)

    def __len__(self) -> int:
        return self.ddpx_reader.count_steps()

    def __iter__(self) -> Iterator[Any]:
        return self.ddpx_reader.read()


class _Reader:
    def __init__(self, run: Run, loader: DataLoader, padded: DataLoader, rebuild: Rebuild) -> None:
        self.loader = loader
        self._run, self._padded, self._rebuild = run, padded, rebuild
        sampler = distributed_sampler(loader)
        self._dealer = sampler if isinstance(sampler, ShardSampler) else None
        self._is_plain = _batches_plainly(loader)
        self._lengths = run.team.exchange(_LENGTH, length_of(loader)).values()
        self._history = History(f"loader {run.team.control.position}")

    def count_steps(self) -> int:
        if self._dealer is not None and self._is_plain:
            return self._dealer.count_steps()
        # A loop that needs no other rank ends with this one's data.
        may_train = torch.is_grad_enabled() and self._history.habit != Habit.QUIET
        return max(filter(None, self._lengths), default=0) if may_train and self._has_first_length else len(self.loader)

    def read(self) -> Iterator[Any]:
        if not self._run.is_open:
            raise RuntimeError(_IS_OVER)
        if threading.current_thread() is not self._run.thread:  # which step is running is not known there
            return self._read_as_ddp()
        if self._dealer is not None and not self._is_torchs:
            with self._run.steps.own_calls():
                self._dealer.start_pass(keeps_draw=False)
        load = partial(load_batch, self.loader, rebuild=self._rebuild)
        return Feed(self._run, self._history, self._plan, load).batches(iter(self.loader))

    def _read_as_ddp(self) -> Iterator[Any]:
        ours, fabrics = distributed_sampler(self.loader), distributed_sampler(self._padded)
        if ours is not None and fabrics is not None and ours is not fabrics:
            self._run.evenness.say_once(_IN_A_THREAD)
            fabrics.set_epoch(ours.epoch)
        return iter(self._padded)

    def _plan(self) -> Plan:
        if self._dealer is not None and self._is_plain:
            epoch = self._dealer.epoch if self._is_torchs and self._dealer.shuffle else None
            return Plan(self._dealer.hands_of_pass(), self._dealer.rule.is_strided, epoch)
        is_even = self._is_plain and self._has_first_length and len(set(self._lengths)) == 1
        sampler: Any = self.loader.sampler
        is_padded = self._is_plain and isinstance(sampler, DistributedSampler) and _order_of(sampler) is not None
        if not is_padded or hasattr(self.loader, "state_dict"):  # that one may have begun in the middle
            return Plan(is_even=is_even)
        return Plan(is_even=is_even, own_rows=partial(_rows_before_padding, sampler, self.loader.batch_size or 1))

    @property
    def _has_first_length(self) -> bool:
        return None not in self._lengths and length_of(self.loader) == self._lengths[self._run.team.rank]

    @property
    def _is_torchs(self) -> bool:
        """Then the seed settles the order, so the ranks need not compare it, and one may read the loader alone."""
        return self._dealer is not None and type(self._dealer.source) in (RandomSampler, SequentialSampler)


def _share_out(run: Run, loader: DataLoader, rebuild: Rebuild) -> DataLoader:
    team, sampler = run.team, distributed_sampler(loader)
    source = None
    if sampler is not None and (sampler.rank, sampler.num_replicas) == (team.rank, team.size):
        source = _order_of(sampler)
    # Fabric takes the seed from `seed_everything`, to which many scripts add the rank. The shares would then overlap.
    seed = team.exchange(_SEED, None if sampler is None or source is None else sampler.seed).first
    size = None if source is None or run.evenness.mode == "pad" else len(source)
    check_same_settings(team, {"the number of samples to share out": size}, "loaders", _OWN_DATA)
    if sampler is None or source is None or seed is None:
        return loader
    sampler.seed = seed
    if run.evenness.mode == "pad":
        return loader
    if hasattr(loader, "state_dict"):  # all ranks will load rank 0's, so they must have equally many rows
        if len(source) % team.size:
            run.evenness.say_once(_WITH_A_STATE)
        return loader
    if _batches_plainly(loader):
        return shard_loader(with_source(loader, source, False, rebuild), seed, 0, True, rebuild)
    rows = ShardSampler(source, loader.dataset, seed, 0, yields_batches=False, is_training=False)
    return with_source(loader, rows, False, rebuild)


def _order_of(sampler: DistributedSampler) -> Any:
    """What one process would draw from. None for a sampler that shares out in a way of its own."""
    if sampler.drop_last:
        return None
    if type(sampler) is DistributedSampler:
        return (RandomSampler if sampler.shuffle else SequentialSampler)(sampler.dataset)  # type: ignore[arg-type]
    inner = sampler_inside(sampler)
    return None if sampler.shuffle and not isinstance(inner, RandomSampler) else inner


def _rows_before_padding(sampler: Any, batch_size: int, step: int) -> slice:
    """Fabric's sampler repeats at most one sample on a rank, as its last."""
    rows = len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))
    return slice(0, rows - step * batch_size) if rows < min(len(sampler), (step + 1) * batch_size) else ALL_ROWS


def _batches_plainly(loader: DataLoader) -> bool:
    """Whether its steps follow from its sampler."""
    batches = loader.batch_sampler
    is_torchs = batches is None or type(batches).__iter__ is BatchSampler.__iter__
    return is_torchs and type(loader).__len__ is DataLoader.__len__ and length_of(loader.sampler) is not None
