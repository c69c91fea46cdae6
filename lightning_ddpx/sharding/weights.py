"""Brings each owner's updated weights to the other ranks."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_ddpx._torch import copy_each
from lightning_ddpx.comm.calls import Call, Filler, Idle
from lightning_ddpx.comm.collectives import copy_from
from lightning_ddpx.comm.team import Team

_COPIED: Call[None] = Call("sharing updated weights", filler=Filler.COUNTS, idle=Idle.MUST_CALL)
_ALIGNMENT = 64


class Weights:
    """Parameters that are updated together, listed by owner. All ranks build it together."""

    def __init__(self, team: Team, owned: Sequence[Sequence[Tensor]]) -> None:
        self._team, self._owned = team, owned

    def share(self) -> None:
        """The ranks have agreed on the call, after their steps."""
        for owner, parameters in enumerate(self._owned):
            copy_from(self._team, owner, parameters)

    def prepare(self) -> None:
        """After this rank's step, before it tells the others."""

    def close(self) -> None:
        """Involves no other rank."""


class MappedWeights(Weights):
    """An owner's weights live in shared memory, from which the others copy them in one pass.

    Each rank keeps a replica all the same: were they to use one copy, code that changes a weight in place on every
    rank, such as weight averaging, would change it several times.
    """

    def __init__(self, team: Team, owned: Sequence[Sequence[Tensor]]) -> None:
        super().__init__(team, owned)
        nbytes = max(sum(map(_room, parameters)) for parameters in owned)
        windows = team.transport(torch.device("cpu")).share_memory(nbytes)
        views = [_views(window, parameters) for window, parameters in zip(windows, owned, strict=True)]
        self._mine = list(zip(owned[team.rank], views[team.rank], strict=True))
        self._replicas = [one for rank, theirs in enumerate(owned) if rank != team.rank for one in theirs]
        self._originals = [one for rank, theirs in enumerate(views) if rank != team.rank for one in theirs]
        self._sent_bytes = sum(view.nbytes for _, view in self._mine) * (team.size - 1)
        for parameter, view in self._mine:
            parameter.data = view.copy_(parameter.detach())

    def prepare(self) -> None:
        for parameter, view in self._mine:
            if parameter.data_ptr() != view.data_ptr():  # someone has assigned to `.data`
                view.copy_(parameter.detach())

    @torch.no_grad()
    def share(self) -> None:
        with self._team.meter.syncing("copy updated weights", self._sent_bytes):
            if self._replicas:
                copy_each(self._replicas, self._originals)
        self._team.exchange(_COPIED)  # an owner must not change its weights while others read

    def close(self) -> None:
        for parameter, view in self._mine:
            if parameter.data_ptr() == view.data_ptr():
                parameter.data = view.clone()
        self._mine, self._replicas, self._originals = [], [], []


def weights_of(team: Team, owned: Sequence[Sequence[Tensor]]) -> Weights:
    devices = {one.device for parameters in owned for one in parameters}
    if all(team.transport(device).shares_memory for device in devices):
        return MappedWeights(team, owned)
    return Weights(team, owned)


def _room(parameter: Tensor) -> int:
    return max(-(-parameter.nbytes // _ALIGNMENT), 1) * _ALIGNMENT


def _views(window: Tensor, parameters: Sequence[Tensor]) -> list[Tensor]:
    """Each on a storage of its own, so that saving one parameter does not save them all."""
    views, start, memory = [], 0, window.numpy()
    for parameter in parameters:
        flat = torch.from_numpy(memory[start : start + _room(parameter)]).view(parameter.dtype)
        views.append(flat.as_strided(parameter.shape, torch.empty_like(parameter, device="meta").stride()))
        start += _room(parameter)
    return views
