"""What a fit needs when tables, or the optimizers' state, are split between the ranks."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_ddpx.comm.agree import first_difference
from lightning_ddpx.comm.calls import Call, Filler, Idle
from lightning_ddpx.comm.collectives import TensorCall, all_reduce, combine
from lightning_ddpx.comm.reports import RankError
from lightning_ddpx.comm.team import Team
from lightning_ddpx.sharding.arrivals import Arrivals
from lightning_ddpx.sharding.clipping import clip_by_norm
from lightning_ddpx.sharding.embedding import check_only_looked_up, shards_in
from lightning_ddpx.sharding.gradients import spread_gradients
from lightning_ddpx.sharding.optimizer import ShardedOptimizers, rejoin
from lightning_ddpx.sharding.separable import is_torchs
from lightning_ddpx.sharding.state import check_state_can_be_joined, holds_any
from lightning_ddpx.sync.comparing import check_identical, checksums, checksums_of
from lightning_ddpx.sync.inventory import Inventory
from lightning_ddpx.sync.replica import Replica

_SETUP: Call[bool] = Call("setting up sharding", filler=Filler.COUNTS, idle=Idle.MUST_CALL)
_GRADIENTS: Call[list[int]] = Call("the check of gradients", filler=Filler.COUNTS, idle=Idle.MUST_CALL)
# A filler's rows of a table have gradients like any rank's.
_OVERFLOW = TensorCall("the check for an overflow", filler=Filler.COUNTS, idle=combine)
_SUSPECT = "The optimizer may need every parameter or every row, so try without shard_optimizer or DistEmbedding."
_CHECKED_GRADIENTS = 8


class Shards:
    """Made once the optimizers exist. Callbacks may replace those, so they are asked for each time."""

    def __init__(self, replica: Replica, device: torch.device, optimizers: Callable[[], Sequence[Optimizer]]) -> None:
        self.tables = shards_in(replica.module)
        self._team, self._replica, self._device, self._optimizers = replica.team, replica, device, optimizers
        self._sharded: ShardedOptimizers | None = None
        self._arrivals = Arrivals(self._team, replica.module, self._order_of_use, optimizers)
        self._is_observed = False
        self._to_owners_only = False
        self._are_with_owners = False  # the gradients of the last sync, if they have not been cleared since
        self._has_checked_graph = False

    @contextlib.contextmanager
    def splitting(
        self, shard_optimizer: bool, is_observed: bool, has_scaler: bool, hook_owners: Sequence[object] = ()
    ) -> Iterator[None]:
        """All ranks enter it together. `is_observed` says whether user code runs around the optimizer's step."""
        with contextlib.ExitStack() as undo:
            if self._team.size > 1:
                for optimizer in self._optimizers():
                    if holds_any(optimizer, self.tables):
                        check_state_can_be_joined(optimizer)
                    rejoin(self._team, optimizer, self.tables)
                if shard_optimizer or self.tables:
                    self._is_observed = any(self._team.exchange(_SETUP, is_observed).values())
                if shard_optimizer:
                    sharded = ShardedOptimizers(self._team, self._unowned, self._arrivals)
                    self._sharded = undo.enter_context(contextlib.closing(sharded))
                    self._to_owners_only = not (self._is_observed or has_scaler)
                    undo.callback(self._arrivals.close)
                    if not self._is_observed:
                        self._arrivals.allow_delay(hook_owners)
                for optimizer in self._optimizers():
                    self.adopt(optimizer)
            yield

    @property
    def shards_optimizers(self) -> bool:
        return self._sharded is not None

    def adopt(self, optimizer: Optimizer) -> None:
        if self._sharded is not None:
            self._sharded.adopt(optimizer)

    def foreign(self, optimizer: Optimizer) -> list[Tensor]:
        """The parameters that other ranks step."""
        return [] if self._sharded is None else self._sharded.foreign(optimizer)

    def settle(self) -> None:
        """Wait for any weights that are still in flight."""
        self._arrivals.settle()

    def begin_batch(self, clears_gradients: bool) -> None:
        """Lightning does not clear them if the first batch of an accumulation is None, and they are then added to."""
        if not clears_gradients:
            self._spread_gradients()
        self._are_with_owners = False

    def end_epoch(self) -> None:
        """Its last hooks may look at weights and gradients. On shared memory, the latter stay with their owners."""
        self.settle()
        if not self._replica.shares_memory:
            self._spread_gradients()

    def end_forward(self) -> None:
        self._arrivals.end_forward()

    def before_backward(self, loss: Tensor) -> None:
        """If no user code can look at the gradients, each is averaged for its owner alone."""
        self.end_forward()
        if self.tables and not self._has_checked_graph:
            self._has_checked_graph = True
            check_only_looked_up(loss, self.tables)
        if self._to_owners_only:
            self._replica.address_gradients_to(self._owners())

    def after_backward(self) -> None:
        self._arrivals.after_backward()
        if self._sharded is None or not self._to_owners_only:
            return
        self._replica.address_gradients_to(None)
        if self._replica.is_syncing:
            self._sharded.drop_foreign_gradients(self._optimizers()[0])
            self._are_with_owners = True

    def clip_by_norm(self, parameters: Sequence[Tensor], max_norm: float) -> bool:
        """False if it has done nothing, because torch's own clipping is right."""
        split = {*self.tables, *(self._owners() if self._to_owners_only else ())}
        if not split and not any(one.grad is not None and one.grad.is_sparse for one in parameters):
            return False
        clip_by_norm(self._team, parameters, split, max_norm)
        return True

    def check_gradients(self, parameters: Iterable[Tensor]) -> None:
        if self._is_observed and self._replica.reducer is not None:
            replicated = (one for one in parameters if id(one) not in self.tables)
            check_same_gradients(self._team, replicated, "self.clip_gradients")

    def check_replicas(self) -> None:
        """A trial cannot prove that an optimizer from outside torch can be split. Replicas that differ disprove it."""
        is_split = self._replica.reducer is not None and (self.tables or self.shards_optimizers)
        if is_split and not all(map(is_torchs, self._optimizers())):
            check_identical(self._team, checksums_of(Inventory(self._replica.module).parameters), _SUSPECT)

    def _spread_gradients(self) -> None:
        if self._are_with_owners:
            self._are_with_owners = False
            parameters = [one for group in self._optimizers()[0].param_groups for one in group["params"]]
            spread_gradients(self._team, parameters, self._owners())

    def _unowned(self) -> list[int]:
        """Every rank gets the rows of such a table's gradient, which are far fewer bytes than its weights.

        Not so with `max_norm`: each rank's forward changes other rows, and only an owner's copy makes them alike again.
        """
        parts = () if self._replica.shares_memory else self._replica.module.modules()
        tables = [part for part in parts if isinstance(part, nn.Embedding | nn.EmbeddingBag)]
        by_rows = {*self._replica.row_tables(), *(id(table.weight) for table in tables if table.sparse)}
        return [*self.tables, *by_rows - {id(table.weight) for table in tables if table.max_norm is not None}]

    def _order_of_use(self) -> list[Tensor]:
        """The reverse of the order in which gradients arrive, on which the ranks have agreed."""
        buckets = [] if self._replica.reducer is None else self._replica.reducer.buckets
        return [one for bucket in buckets for one in bucket.parameters][::-1]

    def _owners(self) -> Mapping[int, int]:
        assert self._sharded is not None
        self._sharded.foreign(self._optimizers()[0])  # deals out parameters that have been added
        return self._sharded.owners


def share_overflow(team: Team, device: torch.device, flags: Mapping[torch.device, Tensor]) -> None:
    """A `GradScaler`'s flags, by which it skips a step. An overflow in one rank's rows must stop all."""
    if flags:
        mine = torch.stack([flag.to(device) for flag in flags.values()]).sum(0)
        anyones = all_reduce(team, _OVERFLOW, mine, "max")
        for flag in flags.values():
            flag.copy_(anyones)


def check_same_gradients(team: Team, parameters: Iterable[Tensor], clip_with: str) -> None:
    """A norm over one rank's rows scales every gradient differently on each rank, so a few of them show it."""
    gradients = [one.grad for one in parameters if one.grad is not None]
    smallest = sorted((one for one in gradients if not one.is_sparse), key=Tensor.numel)[:_CHECKED_GRADIENTS]
    if difference := first_difference(team.exchange(_GRADIENTS, checksums(smallest)).facts):
        raise RankError(
            f"Before the step, the gradients on rank {difference.rank} differ from rank 0's. A rank holds only some "
            f"rows of a DistEmbedding, so clip with {clip_with} or lightning_ddpx.functional.clip_grad_norm."
        )
