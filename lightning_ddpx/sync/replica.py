"""One rank's copy of a module, kept the same as the other ranks'."""

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lightning_ddpx._torch import call_with_split_graphs, in_backward, steps_in_backward, tree_leaves
from lightning_ddpx.comm.collectives import copy_from
from lightning_ddpx.comm.team import Team
from lightning_ddpx.sync import notices
from lightning_ddpx.sync.buffers import SharedBuffers
from lightning_ddpx.sync.comm_hook import CommHook
from lightning_ddpx.sync.comparing import check_same_settings, check_same_tensors, checksums_of, warn_unless_identical
from lightning_ddpx.sync.inventory import Inventory, shard_tables, tables_in
from lightning_ddpx.sync.plan import bucket_bytes
from lightning_ddpx.sync.reducer import Reducer
from lightning_ddpx.sync.rows import find_tables
from lightning_ddpx.sync.synchronizer import GradSyncStrategy

_SYNCS_BEFORE_NAMING_UNUSED = 100
_NOT_COPIED = "With init_sync=False they stay so, and the ranks train different models."
_OPEN: "weakref.WeakSet[Replica]" = weakref.WeakSet()
_KEPT: list["Replica"] = []  # those of the open runs, innermost last


class Replica:
    """All ranks build it together, on a team that has `backend` ready. Without other ranks it does nothing."""

    def __init__(
        self,
        module: nn.Module,
        team: Team,
        *,
        broadcast_buffers: bool = True,
        bucket_size_mb: float = 25,
        grad_sync: GradSyncStrategy | str = "auto",
        backend: str = "auto",
        init_sync: bool = True,
        init_sync_buffers: bool = True,
    ) -> None:
        self.module, self.team = module, team
        self.broadcast_buffers, self.bucket_size_mb = broadcast_buffers, bucket_size_mb
        self._capacity = bucket_bytes(bucket_size_mb)
        self._backend = team.backend if backend == "auto" else backend
        self._is_paused = False
        self._keeper = self._find_keeper()
        self._inventory = self._take_inventory()
        transport = team.transport(Inventory(module).device, self._backend)
        self.backend, self.shares_memory = transport.name, transport.shares_memory
        if grad_sync == "auto":  # where the ranks' own cores do the averaging, overlap hides nothing
            grad_sync = "synchronous" if transport.shares_memory else "overlapped"
        self.grad_sync = GradSyncStrategy(grad_sync)

        self.has_peers = team.size > 1
        self.is_syncing = True  # not so under `no_sync`
        self.reducer: Reducer | None = None
        self._comm_hook: CommHook | None = None
        self._leaf_hooks = contextlib.ExitStack()
        self._shared_buffers: SharedBuffers | None = None
        self.on_backward: Callable[[], None] = lambda: None
        self._syncs = 0
        self._scale = 1.0
        self._has_named_unused = False
        if self.has_peers:
            self._join_peers(init_sync, init_sync and init_sync_buffers)

    # Setting up

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        """For a run's replica. No newer one takes its parameters over, and it is closed at the end."""
        _KEPT.append(self)
        try:
            yield
        finally:
            _KEPT.remove(self)
            self.close()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For the length of a nested run, whose backward passes are not this one's. Involves no other rank."""
        before = self._is_paused
        self._pause(True)
        try:
            with self.syncing(False):
                yield
        finally:
            self._pause(before)

    def use_comm_hook(self, hook: CommHook) -> None:
        if self.grad_sync is GradSyncStrategy.NO_SYNC:
            raise ValueError("A communication hook would never run with grad_sync='no_sync'.")
        self._comm_hook = hook
        if self.reducer is not None:
            self.reducer.use_comm_hook(hook)

    def row_tables(self) -> Collection[int]:
        """The ids of the tables whose gradients may travel by rows, and then reach every rank. The same on all."""
        return () if self.reducer is None else self.reducer.row_tables

    def refuse_steps_in_backward(self) -> None:
        names = [name for name, parameter in self._inventory.parameters.items() if steps_in_backward(parameter)]
        if names and self.has_peers and self.grad_sync is not GradSyncStrategy.NO_SYNC:
            raise ValueError(
                f"_apply_optimizer_in_backward would step {names[0]} before its gradient is averaged, so the replicas "
                "would drift apart. Use an ordinary optimizer. To save memory, set shard_optimizer=True."
            )

    def describe(self) -> str:
        buckets = [] if self.reducer is None else self.reducer.buckets
        size_mb = sum(bucket.buffer.numel * bucket.buffer.dtype.itemsize for bucket in buckets) / 2**20
        text = (
            f"ranks={self.team.size if self.has_peers else 1}, backend={self.backend}, "
            f"grad_sync={self.grad_sync.value}, buckets={len(buckets)} "
            f"({size_mb:.3g} MiB in all, bucket_size_mb={self.bucket_size_mb:g})"
        )
        if self.backend != self._backend and self.backend == "gloo" and self.team.why_no_shm:
            text += f"; no shared memory, since {self.team.why_no_shm}"
        return text

    def close(self) -> None:
        """Leaves a plain module. Involves no other rank."""
        self.name_unused()
        self._detach()
        self.has_peers, self._shared_buffers = False, None
        _OPEN.discard(self)

    # A step

    def claim_overlap(self) -> None:
        """All ranks call it together. A newer reducer on the team, such as a nested run's, may have taken its place."""
        if self.reducer is not None:
            self.team.let_overlap(self.reducer)

    @torch.compiler.disable
    def before_forward(self, is_training: bool) -> None:
        if in_backward():  # recomputed by activation checkpointing
            return
        if self.reducer is not None:
            self.reducer.expect_backward()
        self._follow_changes()
        if self.is_syncing and is_training and self._buffers is not None:
            self._buffers.share_before_forward()

    def forward(self, args: Any, kwargs: Any) -> Any:
        if self.grad_sync is GradSyncStrategy.OVERLAPPED:  # one compiled graph would give all its gradients at its end
            graph_bytes = self._capacity if self.reducer is None else self.reducer.layout.graph_bytes
            return call_with_split_graphs(self.module, graph_bytes, args, kwargs)
        return self.module(*args, **kwargs)

    @torch.compiler.disable
    def after_forward(self, output: Any) -> Any:
        if self.is_syncing and self.reducer is not None:
            tensors = _tensors_in(output)
            if self not in _KEPT:  # a run names the loss itself
                self.reducer.note_forward(tensors)
            for tensor in tensors if self.module.training else ():
                self._sync_in_backward_of(tensor)
        return output

    def before_backward(self, loss: Tensor) -> None:
        if self.is_syncing and self.reducer is not None:
            self.reducer.note_forward([loss])
        self._sync_in_backward_of(loss)

    def _sync_in_backward_of(self, tensor: Tensor) -> None:
        """A backward that reaches no parameter on this rank must still take part in the sync."""
        if self.reducer is not None and tensor.requires_grad:
            handle = tensor.register_hook(self._join_backward)
            if tensor.is_leaf:  # it outlives this step, and its hook should not
                self._leaf_hooks.callback(handle.remove)

    @contextlib.contextmanager
    def syncing(self, is_syncing: bool) -> Iterator[None]:
        before, self.is_syncing = self.is_syncing, is_syncing
        try:
            yield
        finally:
            self.is_syncing = before

    def address_gradients_to(self, owners: Mapping[int, int] | None) -> None:
        if self.reducer is not None:
            self.reducer.address_to(owners)

    def scale_means(self, scale: float) -> None:
        self._scale = scale

    def take_buffers_from(self, rank: int) -> None:
        """At the next `share_buffers`."""
        if self._buffers is not None:
            self._buffers.source = rank

    @property
    def buffers_source(self) -> int | None:
        """The rank whose buffers all will get. None if each keeps its own."""
        return None if self._buffers is None else self._buffers.source

    def share_buffers(self) -> None:
        if self._buffers is not None:
            self._buffers.share()

    def name_unused(self) -> None:
        """Once, on rank 0."""
        if self.reducer is None or self.team.rank != 0 or self._has_named_unused or not self._syncs:
            return
        self._has_named_unused = True
        notices.name_unused(self._inventory.parameters, self.reducer.never_used, self._syncs)

    @property
    def _buffers(self) -> SharedBuffers | None:
        return self._shared_buffers if self.broadcast_buffers else None

    def _join_backward(self, _: Tensor) -> None:
        if self.reducer is not None:
            self.reducer.join_backward()

    def _backward_started(self) -> None:
        self.on_backward()
        if self.is_syncing and self.reducer is not None:
            self.reducer.start_backward()

    def _gradient_arrived(self, index: int) -> None:
        assert self.reducer is not None
        if self.is_syncing:
            self.reducer.arrive(index)
        else:
            self.reducer.accumulate(index)

    def _backward_ended(self) -> None:
        if not self.is_syncing or self.reducer is None:
            return
        self._leaf_hooks.close()
        self.reducer.finish()
        if self._follow_changes():  # a parameter that this very forward made
            self.reducer.finish()
        if self._scale != 1:
            for parameter in self._inventory.parameters.values():
                if parameter.grad is not None:
                    parameter.grad.detach().mul_(self._scale)
        self._syncs += 1
        if self._syncs == _SYNCS_BEFORE_NAMING_UNUSED:
            self.name_unused()

    def _pause(self, is_paused: bool) -> None:
        self._is_paused = is_paused
        if self.reducer is not None:
            self.reducer.pause(is_paused)

    # Following the module's parameters

    def _find_keeper(self) -> "Replica | None":
        """The replica of the fit that is running, which goes on syncing any parameters that this one shares."""
        keeper = _KEPT[-1] if _KEPT else None
        if keeper is None or keeper is self or keeper._is_paused or keeper.team is not self.team:
            return None
        return keeper if keeper.reducer is not None else None

    def _take_inventory(self) -> Inventory:
        return Inventory(self.module, without=() if self._keeper is None else set(self._keeper._inventory.ids))

    def _join_peers(self, copies_parameters: bool, copies_buffers: bool) -> None:
        if self.team.size != self.team.world.size and tables_in(self.module):
            raise ValueError("A DistEmbedding is split between all ranks, so process_group must hold them all.")
        settings = {
            "bucket_size_mb": float(self.bucket_size_mb),
            "broadcast_buffers": bool(self.broadcast_buffers),
            "grad_sync": self.grad_sync.value,
            "init_sync": copies_parameters,
            "copying buffers at the start": copies_buffers,
        }
        check_same_settings(self.team, settings, "wrappers")
        self.team.control.forget_routine()
        self.refuse_steps_in_backward()
        shard_tables(self.module)
        self._close_older_replicas()
        parameters = self._inventory.parameters
        self._attach(new=list(parameters.values()) if copies_parameters else [])
        if not copies_parameters:
            warn_unless_identical(self.team, checksums_of(parameters), _NOT_COPIED)
        self._shared_buffers = SharedBuffers(self.team, lambda: self._inventory.buffers())
        if copies_buffers:
            self._shared_buffers.share(even_if_none=True)

    def _close_older_replicas(self) -> None:
        """One that was dropped but not closed would go on syncing until each rank happened to collect it."""
        mine = set(self._inventory.ids)
        for other in list(_OPEN):
            theirs = set(other._inventory.ids)
            if other not in _KEPT and other.team is self.team and theirs and theirs <= mine:
                other.close()
        _OPEN.add(self)

    def _attach(self, new: list[Tensor]) -> None:
        parameters = self._inventory.parameters
        check_same_tensors(self.team, parameters, "parameters", with_layout=True)
        copy_from(self.team, 0, new)
        if self.grad_sync is GradSyncStrategy.NO_SYNC:
            return
        tables = [part for part in self.module.modules() if isinstance(part, nn.Embedding | nn.EmbeddingBag)]
        sparse = {id(table.weight) for table in tables if table.sparse}
        overlapped = self.grad_sync is GradSyncStrategy.OVERLAPPED
        self.reducer = Reducer(
            self.team,
            list(parameters.values()),
            self._capacity,
            overlapped,
            self._backend,
            sparse,
            find_tables(self.module),
        )
        if self._comm_hook is not None:
            self.reducer.use_comm_hook(self._comm_hook)
        on_gradient = self._gradient_arrived if overlapped else self.reducer.accumulate  # a call less for each
        self.reducer.hook_into_backward(self._backward_started, on_gradient, self._backward_ended)

    def _detach(self) -> None:
        self._leaf_hooks.close()
        if self.reducer is not None:
            self.reducer.close()
        self.reducer = None

    def _follow_changes(self) -> bool:
        """Whether the reducer had to be made anew."""
        keeper = self._find_keeper()
        if keeper is self._keeper and not self._inventory.is_outdated():
            return False
        old, self._keeper = self._inventory, keeper
        self._inventory = self._take_inventory()
        if (old.ids, old.layouts) == (self._inventory.ids, self._inventory.layouts):
            return False  # only a module without parameters came or went, which one rank may do alone
        known = set(old.ids)
        self._detach()
        self._attach(new=[one for one in self._inventory.parameters.values() if id(one) not in known])
        return True


def _tensors_in(output: Any) -> list[Tensor]:
    if isinstance(output, Tensor):
        return [output]
    tensors = []
    for leaf in tree_leaves(output):
        if isinstance(leaf, Tensor):
            tensors.append(leaf)
        elif dataclasses.is_dataclass(leaf):
            tensors += _tensors_in([getattr(leaf, field.name, None) for field in dataclasses.fields(leaf)])
    return tensors
