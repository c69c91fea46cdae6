"""Brings each owner's updated weights to the other ranks."""

import abc
from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from lightning_ddpx._torch import copy_each
from lightning_ddpx.comm.team import Team
from lightning_ddpx.comm.transports.owners import is_balanced
from lightning_ddpx.sharding.arrivals import Arrivals, Delivery

Owned = Sequence[Sequence[Tensor]]  # each rank's parameters

# A smaller chunk is not worth a collective of its own, and forward would wait too long for a larger one.
LEAST_CHUNK_BYTES, MOST_CHUNK_BYTES = 2**20, 32 * 2**20
_ALIGNMENT = 64
_CPU = torch.device("cpu")


class Weights(abc.ABC):
    """Parameters that are updated together. All ranks build it together."""

    def __init__(self, team: Team, owned: Owned) -> None:
        self.parameters = [one for parameters in owned for one in parameters]
        self._team = team
        self._transport = partial(team.transport, backend=team.backend)  # a nested run may have another backend

    @abc.abstractmethod
    def share(self) -> None:
        """The ranks have agreed on the call, after their steps."""

    @abc.abstractmethod
    def stand_in(self) -> None:
        """Take part in the transfers of `share`, and change no weight on this rank."""

    @abc.abstractmethod
    def close(self) -> None:
        """Involves no other rank."""


class SentWeights(Weights):
    """They travel in chunks, in the order of forward, which need wait only for the chunk that it has come to."""

    def __init__(self, team: Team, owned: Owned, arrivals: Arrivals) -> None:
        super().__init__(team, owned)
        self._owners = {id(one): rank for rank, parameters in enumerate(owned) for one in parameters}
        self._arrivals = arrivals
        self._chunks: list[Owned] = []
        self._kinds: list[tuple[torch.dtype, torch.device]] = []

    def share(self) -> None:
        for chunk in self._cut():
            self._arrivals.expect(self._send(chunk))

    def stand_in(self) -> None:
        for delivery in [self._send(chunk) for chunk in self._cut()]:
            delivery.wait()

    def close(self) -> None:
        self._chunks = []

    @torch.no_grad()
    def _send(self, chunk: Owned) -> Delivery:
        """Copies travel, so no transfer reads or writes a weight behind the back of the code that runs meanwhile."""
        rank, like = self._team.rank, next(one for theirs in chunk for one in theirs)
        parts = [like.new_empty(sum(one.numel() for one in theirs)) for theirs in chunk]
        if chunk[rank]:
            copy_each(_shaped_like(chunk[rank], parts[rank]), list(chunk[rank]))
        wait = self._transport(like.device).start_gather(parts)
        others = [other for other in range(len(chunk)) if other != rank]
        values = [value for other in others for value in _shaped_like(chunk[other], parts[other])]
        return Delivery(wait, [one for other in others for one in chunk[other]], values)

    def _cut(self) -> list[Owned]:
        if self._kinds != (kinds := [(one.dtype, one.device) for one in self.parameters]):
            ordered = self._arrivals.in_order_of_use(self.parameters)
            self._kinds, self._chunks = kinds, cut_chunks(ordered, self._owners, self._team.size)
        return self._chunks


def cut_chunks(parameters: Sequence[Tensor], owners: Mapping[int, int], size: int) -> list[Owned]:
    """Each of one dtype and device. Two ranks swap their shares, so those should be about equal."""
    chunks: list[Owned] = []
    filling: dict[tuple[torch.dtype, torch.device], tuple[list[list[Tensor]], list[int]]] = {}
    for parameter in parameters:
        kind, owner = (parameter.dtype, parameter.device), owners[id(parameter)]
        if kind not in filling:
            filling[kind] = [[] for _ in range(size)], [0] * size
            chunks.append(filling[kind][0])
        chunk, shares = filling[kind]
        chunk[owner].append(parameter)
        shares[owner] += parameter.nbytes
        total = sum(shares)
        if total >= MOST_CHUNK_BYTES or (total >= LEAST_CHUNK_BYTES and (size > 2 or is_balanced(shares))):
            del filling[kind]
    return chunks


class MappedWeights(Weights):
    """An owner's weights live in shared memory, from which the others copy them in one pass.

    Each rank keeps a replica all the same: were they to use one copy, code that changes a weight in place on every
    rank, such as weight averaging, would change it several times.
    """

    def __init__(self, team: Team, owned: Owned) -> None:
        super().__init__(team, owned)
        nbytes = max(sum(map(_room, parameters)) for parameters in owned)
        windows = self._transport(_CPU).share_memory(nbytes)
        views = [_views(window, parameters) for window, parameters in zip(windows, owned, strict=True)]
        self._mine = list(zip(owned[team.rank], views[team.rank], strict=True))
        self._replicas = [one for rank, theirs in enumerate(owned) if rank != team.rank for one in theirs]
        self._originals = [one for rank, theirs in enumerate(views) if rank != team.rank for one in theirs]
        self._sent_bytes = sum(view.nbytes for _, view in self._mine) * (team.size - 1)
        for parameter, view in self._mine:
            parameter.data = view.copy_(parameter.detach())

    @torch.no_grad()
    def share(self) -> None:
        for parameter, view in self._mine:
            if parameter.data_ptr() != view.data_ptr():  # someone has assigned to `.data`
                view.copy_(parameter.detach())
        transport = self._transport(_CPU)
        transport.barrier()
        with self._team.meter.syncing("copy updated weights", self._sent_bytes):
            if self._replicas:
                copy_each(self._replicas, self._originals)
        transport.barrier()  # an owner must not change its weights while others read

    def stand_in(self) -> None:
        transport = self._transport(_CPU)
        transport.barrier()
        transport.barrier()

    def close(self) -> None:
        for parameter, view in self._mine:
            if parameter.data_ptr() == view.data_ptr():
                parameter.data = view.clone()
        self._mine, self._replicas, self._originals = [], [], []


def weights_of(team: Team, owned: Owned, arrivals: Arrivals) -> Weights:
    devices = {one.device for parameters in owned for one in parameters}
    if all(team.transport(device).shares_memory for device in devices):
        return MappedWeights(team, owned)
    return SentWeights(team, owned, arrivals)


def _shaped_like(parameters: Sequence[Tensor], flat: Tensor) -> list[Tensor]:
    pieces = flat.split_with_sizes([one.numel() for one in parameters])
    return [piece.view(one.shape) for piece, one in zip(pieces, parameters, strict=True)]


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
