"""The optimizers that Fabric has set up: their shares, their whole state, and what split tables need of a step."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_ddpx._torch import UNSCALE_METHOD, tree_map_only
from lightning_ddpx.comm.team import Team
from lightning_ddpx.run import collectives
from lightning_ddpx.run.patches import assigned, wrapped
from lightning_ddpx.run.shards import check_same_gradients, share_overflow
from lightning_ddpx.sharding.arrivals import Arrivals
from lightning_ddpx.sharding.embedding import shards_in
from lightning_ddpx.sharding.optimizer import ShardedOptimizers, rejoin
from lightning_ddpx.sharding.shard import split_tables
from lightning_ddpx.sharding.state import State, check_state_can_be_joined, holds_any, own_state, whole_state


class Optimizers(contextlib.ExitStack):
    """The user's loop may read any gradient or weight at any time. So all ranks get all, and wait for them at once."""

    def __init__(self, team: Team, device: torch.device, shard_optimizer: bool) -> None:
        super().__init__()
        self._team, self._device = team, device
        self._has_tables = self._is_joining = False
        self._sharded: ShardedOptimizers | None = None
        if shard_optimizer and team.size > 1:
            sharded = ShardedOptimizers(team, split_tables, Arrivals(team, nn.Module(), list, list))
            self._sharded = self.enter_context(contextlib.closing(sharded))

    def add_module(self, module: nn.Module) -> None:
        tables = shards_in(module)
        self._has_tables |= bool(tables)
        if self._sharded is not None and not tables.keys().isdisjoint(self._sharded.owners):
            raise ValueError("With shard_optimizer=True, set up a DistEmbedding's module before its optimizer.")

    def add(self, optimizer: Optimizer) -> None:
        if self._team.size == 1:
            return
        rejoin(self._team, optimizer, split_tables())
        if holds_any(optimizer, split_tables()):
            check_state_can_be_joined(optimizer)
        if self._sharded is not None:
            self._sharded.adopt(optimizer)
            self.callback(optimizer.register_state_dict_pre_hook(self._refuse_a_share).remove)
        optimizer.register_load_state_dict_pre_hook(self._own_part)

    def watch_scaler(self, scaler: Any) -> None:
        self.enter_context(wrapped(scaler, UNSCALE_METHOD, self._unscale))

    def check_gradients(self, parameters: Iterable[Tensor]) -> None:
        if self._has_tables:
            tables = split_tables()
            check_same_gradients(
                self._team, (one for one in parameters if id(one) not in tables), "fabric.clip_gradients"
            )

    def is_split(self, optimizer: Optimizer) -> bool:
        return self._sharded is not None or holds_any(optimizer, split_tables())

    def whole_state(self, optimizer: Optimizer, for_all: bool) -> State:
        """All ranks call it together. Without `for_all`, only rank 0's is complete."""
        with assigned(self, "_is_joining", True):
            state = whole_state(self._team, optimizer, split_tables(), is_sharded=self._sharded is not None)
        if not for_all:
            return state
        on_host = tree_map_only(Tensor, Tensor.cpu, state) if self._team.rank == 0 else None
        return collectives.broadcast(self._team, on_host, 0)

    def _refuse_a_share(self, _: Optimizer) -> None:
        if not self._is_joining:
            raise RuntimeError(
                "With shard_optimizer=True, this optimizer holds only one rank's share of its state. Pass it to "
                "fabric.save, or call state_dict on all ranks, on the optimizer that fabric.setup has returned."
            )

    def _own_part(self, optimizer: Optimizer, state: State) -> State | None:
        if not self.is_split(optimizer):
            return None
        foreign = [] if self._sharded is None else self._sharded.foreign(optimizer)
        return own_state(state, optimizer, split_tables(), set(map(id, foreign)))

    def _unscale(self, original: Callable, *args: Any) -> Any:
        flags = original(*args)
        if self._has_tables:
            share_overflow(self._team, self._device, flags)
        return flags
