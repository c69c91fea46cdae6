"""Catches code that takes one rank's rows for the whole table, and would otherwise be wrong in silence."""

import functools
import warnings
import weakref
from collections.abc import Container
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lightning_ddpx._torch import count_writes
from lightning_ddpx.comm.graph import walk_back
from lightning_ddpx.sharding.separable import check_rows_are_separable
from lightning_ddpx.sharding.shard import split_tables
from lightning_ddpx.sharding.state import RANK_KEY

_CHECKED: "weakref.WeakKeyDictionary[Optimizer, list[tuple]]" = weakref.WeakKeyDictionary()


@functools.cache
def watch_optimizers() -> None:
    """Called when a table is split, so that a process without one has no such hook."""
    register_optimizer_step_pre_hook(torch.compiler.disable(_before_step))


def _before_step(optimizer: Optimizer, *_: Any) -> None:
    if _CHECKED.get(optimizer) == _layout(optimizer):
        return
    tables, groups = split_tables(), []
    for group in optimizer.param_groups:
        if shard := next((tables[id(one)] for one in group["params"] if id(one) in tables), None):
            groups.append(group)
            if (saved_by := group.setdefault(RANK_KEY, shard.rank)) != shard.rank:
                raise RuntimeError(
                    f"Rank {shard.rank} has loaded the optimizer's state for rank {saved_by}'s rows of a table. Save "
                    "and load it with optimiser_state and load_optimiser_state from lightning_ddpx.functional."
                )
    if groups:
        check_rows_are_separable(optimizer, groups)
    _CHECKED[optimizer] = _layout(optimizer)


def _layout(optimizer: Optimizer) -> list[tuple]:
    return [(group.get(RANK_KEY), len(group["params"])) for group in optimizer.param_groups]


def warn_if_used_directly(loss: Tensor, weights: Container[int], lookup: type) -> None:
    """Looks for a path from `loss` to one of the parameters with these ids that is not a `lookup` node."""
    inputs = (earlier for node, edges in walk_back([loss]) if not isinstance(node, lookup) for earlier, _ in edges)
    if any(id(getattr(node, "variable", None)) in weights for node in inputs):
        warnings.warn(
            "The loss uses a DistEmbedding's weight, which holds only this rank's rows. A penalty that sums over "
            "them is right, but a mean or a softmax is not. Look up all ids for those.",
            stacklevel=2,
        )


class CopyWatch:
    """Notices writes to the whole table that `state_dict` returned, by which some code averages weights."""

    def __init__(self) -> None:
        self._counter: Tensor | None = None
        self._version = 0

    def watch(self, whole: Tensor) -> Tensor:
        counter, self._counter = self._counter, None
        if counter is not None and count_writes(counter) != self._version:
            warnings.warn(
                "A DistEmbedding's entry in a state_dict was changed in place. That is a copy, so the table is as "
                "before. Pass it to load_state_dict, or change the module's parameters().",
                stacklevel=2,
            )
        if whole.is_cpu and not whole.is_inference():
            self._counter, self._version = whole.detach(), count_writes(whole)
            self._counter.data = whole.new_empty(0)  # it shares the count of writes, and keeps no memory alive
        return whole

    def forget(self) -> None:
        self._counter = None

    def __reduce__(self) -> tuple:
        return CopyWatch, ()
