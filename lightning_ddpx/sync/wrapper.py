"""The data-parallel wrapper. It works without Lightning."""

import contextlib
import logging
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from lightning_ddpx.comm.collectives import copy_from
from lightning_ddpx.comm.groups import check_backend, connect, resolve_backend
from lightning_ddpx.sync.comm_hook import CommHook
from lightning_ddpx.sync.engine import Engine
from lightning_ddpx.sync.hooks import BackwardHooks, in_backward
from lightning_ddpx.sync.replicas import Inventory, copy_tensors, shard_tables, tables_in
from lightning_ddpx.sync.synchronizer import GradientSynchronizer, GradSyncStrategy

log = logging.getLogger("lightning_ddpx")

_SYNCS_BEFORE_NAMING_UNUSED = 100
_OPEN: "weakref.WeakSet[DistributedDataParallel]" = weakref.WeakSet()


def check_grad_sync(grad_sync: str) -> None:
    choices = ["auto", *(strategy.value for strategy in GradSyncStrategy)]
    if grad_sync not in choices:
        raise ValueError(f"grad_sync must be one of {', '.join(choices)}, not {grad_sync!r}.")


class DistributedDataParallel(nn.Module):
    """Makes every backward through `module` end with each gradient averaged over the ranks.

    All ranks build it together, and start from rank 0's parameters. Any graph works without a flag, even one that
    differs between ranks or steps. With `broadcast_buffers`, buffers are copied from rank 0 now and before each
    training forward that is not under `no_sync`; without, each rank keeps its own.
    """

    def __init__(
        self,
        module: nn.Module,
        device_ids: Sequence[int | torch.device] | None = None,
        process_group: dist.ProcessGroup | None = None,
        broadcast_buffers: bool = True,
        *,
        bucket_size_mb: float = 25,
        grad_sync: GradSyncStrategy | str = "auto",
        backend: str = "auto",
    ) -> None:
        super().__init__()
        self.module = module
        self.training = module.training
        self.broadcast_buffers = broadcast_buffers
        self._inventory = Inventory(module)
        parameters = self._inventory.parameters.values()
        device = next((one.device for one in parameters if one.device.type != "cpu"), torch.device("cpu"))
        self._input_device = _input_device(device_ids, device)
        check_grad_sync(grad_sync)
        check_backend(backend, device)

        self._team = connect(process_group, backend)
        self.process_group = process_group or (dist.group.WORLD if dist.is_initialized() else None)
        self.backend = resolve_backend(self._team, backend, device)
        if grad_sync == "auto":  # on shared memory the ranks' own cores do the averaging, so overlap hides nothing
            grad_sync = "synchronous" if self.backend == "shm" else "overlapped"
        self._synchronizer = GradientSynchronizer(grad_sync, bucket_size_mb)

        self._engine: Engine | None = None
        self._hooks: BackwardHooks | None = None
        self._comm_hook: CommHook | None = None
        self._leaf_hooks = contextlib.ExitStack()
        self._syncing = True
        self._syncs = 0
        self._weight = 1.0
        self._buffer_source = 0
        self._unused_named = False
        if self._team is not None:
            if self._team.size != dist.get_world_size() and tables_in(module):
                raise ValueError("A DistEmbedding is split between all ranks, so process_group must hold them all.")
            shard_tables(module)
            self._replace_older_wrappers()
            self._attach(new=list(parameters))
            if broadcast_buffers:
                self._sync_buffers(even_if_none=True)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._input_device is not None:
            args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.to(self._input_device), (args, kwargs))
        if self._team is None or not torch.is_grad_enabled():
            return self.module(*args, **kwargs)
        self._before_forward()
        return self._after_forward(self.module(*args, **kwargs))

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes in here accumulate locally. The next one outside averages all that has built up."""
        before, self._syncing = self._syncing, False
        try:
            yield
        finally:
            self._syncing = before

    def register_comm_hook(self, state: Any, hook: Callable[[Any, Any], torch.futures.Future]) -> None:
        """Average buckets with one of torch's DDP communication hooks, over torch.distributed."""
        if self._synchronizer.strategy is GradSyncStrategy.NO_SYNC:
            raise ValueError("A communication hook would never run with grad_sync='no_sync'.")
        self._comm_hook = CommHook(state, hook)
        if self._engine is not None:
            self._engine.comm_hook = self._comm_hook

    def close(self) -> None:
        """Remove the hooks and free the buckets, which leaves a plain module. Involves no other rank."""
        self._name_unused()
        self._detach()
        self._team = None
        _OPEN.discard(self)

    def extra_repr(self) -> str:
        buckets = [] if self._engine is None else self._engine.buckets
        size_mb = sum(bucket.buffer.numel * bucket.buffer.dtype.itemsize for bucket in buckets) / 2**20
        why = self._team and self.backend == "gloo" and self._team.why_no_shm
        return (
            f"ranks={1 if self._team is None else self._team.size}, backend={self.backend}, "
            f"grad_sync={self._synchronizer.strategy.value}, buckets={len(buckets)} "
            f"({size_mb:.3g} MiB in all, bucket_size_mb={self._synchronizer.bucket_size_mb:g})"
        ) + (f"; no shared memory, since {why}" if why else "")

    def __getstate__(self) -> NoReturn:
        raise TypeError("A copy of the wrapper would not synchronise. Copy or save its `.module` instead.")

    @torch.compiler.disable
    def _before_forward(self) -> None:
        if in_backward():  # recomputed by activation checkpointing
            return
        if self._engine is not None and self._hooks is not None:
            if self._engine.launched:
                raise RuntimeError(
                    f"Rank {self._engine.team.rank}: the last backward failed after some gradients had been sent, so "
                    "training cannot go on. grad_sync='synchronous' lets a failed backward be tried again."
                )
            self._hooks.forget_failed_passes()
        self._follow_changes()
        if self.broadcast_buffers and self._syncing and self.module.training:
            self._sync_buffers()

    @torch.compiler.disable
    def _after_forward(self, output: Any) -> Any:
        # A backward that reaches no parameter on this rank must still take part in the sync.
        if self._syncing and self.module.training:
            for tensor in tree_leaves(output):
                if isinstance(tensor, Tensor) and tensor.requires_grad:
                    handle = tensor.register_hook(self._backward_started)
                    if tensor.is_leaf:  # it outlives this step, and its hook should not
                        self._leaf_hooks.callback(handle.remove)
        return output

    def _backward_started(self, *_: Any) -> None:
        if self._hooks is not None:
            self._hooks.started()

    def _gradient_arrived(self, index: int) -> None:
        assert self._engine is not None
        if self._syncing:
            self._engine.arrive(index)
        else:
            self._engine.accumulate(index)

    def _backward_ended(self) -> None:
        if not self._syncing:
            return
        self._leaf_hooks.close()
        self._synchronizer.sync_all(self.process_group)
        if self._follow_changes():  # a parameter that this very forward made
            self._synchronizer.sync_all(self.process_group)
        self._syncs += 1
        if self._syncs == _SYNCS_BEFORE_NAMING_UNUSED:
            self._name_unused()

    def _attach(self, new: list[Tensor]) -> None:
        assert self._team is not None
        named = self._inventory.parameters
        self._synchronizer.prepare(named.values())
        tables = [part for part in self.module.modules() if isinstance(part, nn.Embedding | nn.EmbeddingBag)]
        sparse = [table.weight for table in tables if table.sparse]
        engine = self._synchronizer._connect(self._team, self.process_group, list(named), sparse)
        copy_from(self._team, 0, new)
        if self._synchronizer.strategy is GradSyncStrategy.NO_SYNC:
            self._synchronizer._disconnect()
            return
        engine.sees_all, engine.comm_hook, engine.backward_started = True, self._comm_hook, self._backward_started
        overlapped = self._synchronizer.strategy is GradSyncStrategy.OVERLAPPED
        on_gradient = self._gradient_arrived if overlapped else engine.accumulate  # a call less for each parameter
        self._engine, self._hooks = engine, BackwardHooks(named.values(), on_gradient, self._backward_ended)
        self._hooks.weigh(self._weight)

    def _detach(self) -> None:
        if self._hooks is not None:
            self._hooks.remove()
        self._synchronizer._disconnect()
        self._engine = self._hooks = None

    def _follow_changes(self) -> bool:
        if not self._inventory.is_outdated():
            return False
        old, self._inventory = self._inventory, Inventory(self.module)
        known = set(map(id, old.parameters.values()))
        current = list(self._inventory.parameters.values())
        if list(map(id, current)) == list(map(id, old.parameters.values())) and old.layouts == self._inventory.layouts:
            return False  # only a module without parameters came or went, which one rank may do alone
        self._detach()
        self._attach(new=[parameter for parameter in current if id(parameter) not in known])
        return True

    def _replace_older_wrappers(self) -> None:
        """One that was dropped but not closed would go on syncing until each rank happened to collect it."""
        mine = set(map(id, self._inventory.parameters.values()))
        for other in list(_OPEN):
            theirs = set(map(id, other._inventory.parameters.values()))
            if other.process_group is self.process_group and theirs and theirs <= mine:
                other.close()
        _OPEN.add(self)

    def _sync_buffers(self, even_if_none: bool = False) -> None:
        if self._team is not None and ((buffers := self._inventory.buffers()) or even_if_none):
            copy_tensors(self._team, "the broadcast of buffers", buffers, self._buffer_source)

    def _weigh(self, weight: float) -> None:
        if weight != self._weight:  # setting a module's attribute is slow
            self._weight = weight
            if self._hooks is not None:
                self._hooks.weigh(weight)

    def _name_unused(self) -> None:
        engine = self._engine
        if engine is None or engine.team.rank != 0 or self._unused_named or not self._syncs:
            return
        self._unused_named = True
        named = enumerate(self._inventory.parameters.items())
        if names := [name for index, (name, value) in named if index in engine.never_used and value.requires_grad]:
            listed = ", ".join(names[:20]) + (f" and {len(names) - 20} more" if len(names) > 20 else "")
            log.warning(f"Unused parameters: no rank had a gradient for {listed} in the first {self._syncs} steps.")


def _input_device(device_ids: Sequence[int | torch.device] | None, device: torch.device) -> torch.device | None:
    if not device_ids:
        return None
    (first, *others) = (torch.device(device.type, one) if isinstance(one, int) else one for one in device_ids)
    if others or device.type == "cpu" or torch.device(first) != device:
        raise ValueError(f"device_ids={device_ids} must name the one GPU that holds the module, which is on {device}.")
    return device
