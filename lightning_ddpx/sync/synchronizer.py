"""Averages gradients over the ranks, in flat buckets."""

import enum
from collections.abc import Iterable

import torch.distributed as dist
from torch import Tensor

from lightning_ddpx.comm.groups import find_team
from lightning_ddpx.sync.comparing import check_same_settings, check_same_tensors
from lightning_ddpx.sync.plan import bucket_bytes
from lightning_ddpx.sync.reducer import Reducer


class GradSyncStrategy(str, enum.Enum):
    SYNCHRONOUS = "synchronous"  # all buckets leave in `sync_all`
    OVERLAPPED = "overlapped"  # a bucket leaves as soon as it, and those before it, are full
    NO_SYNC = "no_sync"  # gradients stay local


class GradientSynchronizer:
    """Replaces each gradient by its mean over the ranks. A rank that has none counts as zero.

    A parameter that has no gradient on any rank keeps `grad=None`.

        synchronizer.prepare(model.parameters())
        loss.backward()                           # optionally: add_gradient(p) from a hook, as each one arrives
        synchronizer.sync_all()

    In the overlapped mode `grad` is None while its bucket is in flight. Buckets can leave early once the process group
    is known, which by hand is from the first `sync_all` on.
    """

    _reducer: Reducer | None = None  # until the first sync

    def __init__(self, strategy: GradSyncStrategy | str = GradSyncStrategy.SYNCHRONOUS, bucket_size_mb: float = 25):
        self.strategy = GradSyncStrategy(strategy)
        self.bucket_size_mb = bucket_size_mb
        self._capacity = bucket_bytes(bucket_size_mb)
        self._parameters: list[Tensor] | None = None
        self._positions: dict[int, int] = {}

    def prepare(self, parameters: Iterable[Tensor]) -> None:
        """Name the parameters, in the same order on every rank. Frozen ones may be unfrozen later."""
        self._disconnect()
        self._parameters = list({id(parameter): parameter for parameter in parameters}.values())
        self._positions = {id(parameter): index for index, parameter in enumerate(self._parameters)}

    def add_gradient(self, parameter: Tensor) -> None:
        """Say that this parameter's gradient has arrived. Should it grow after all, nothing is lost."""
        if (index := self._positions.get(id(parameter))) is None:
            raise ValueError(f"This parameter of shape {tuple(parameter.shape)} was not passed to prepare().")
        if self._reducer is not None:
            self._reducer.arrive(index)

    def sync_all(self, process_group: dist.ProcessGroup | None = None) -> None:
        """Finish averaging every gradient, whether or not it was added. Every rank must call it."""
        if self._parameters is None:
            raise RuntimeError("Call prepare(parameters) before sync_all().")
        if self.strategy is GradSyncStrategy.NO_SYNC:
            return
        team = find_team(process_group)
        if self._reducer is None or self._reducer.team is not team:
            self._disconnect()
            if team.size == 1:
                return
            settings = {"strategy": self.strategy.value, "bucket_size_mb": float(self.bucket_size_mb)}
            check_same_settings(team, settings, "synchronizers")
            named = {f"parameter {index}": parameter for index, parameter in enumerate(self._parameters)}
            check_same_tensors(team, named, "parameters", with_layout=True)
            overlapped = self.strategy is GradSyncStrategy.OVERLAPPED
            self._reducer = Reducer(team, self._parameters, self._capacity, overlapped, team.backend)
        self._reducer.finish()

    def clear(self) -> None:
        """Forget which gradients were added. Each keeps its value, or its mean if its bucket had already left."""
        if self._reducer is not None:
            self._reducer.abandon()

    def _disconnect(self) -> None:
        if self._reducer is not None:
            self._reducer.close()
        self._reducer = None
