"""Brings each owner's updated weights to the other ranks."""

import abc
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from lightning_ddpx._torch import copy_each
from lightning_ddpx.comm.team import Team
from lightning_ddpx.sharding.arrivals import Arrivals, Delivery

Owned = Sequence[Sequence[Tensor]]  # each rank's parameters

CHUNK_BYTES = 64 * 2**20  # a chunk's copy is freed once all of it has arrived
PIECE_BYTES = 2**20  # of one owner. A smaller piece is not worth a collective of its own
MOST_PIECES = 32  # in all, unless there are more chunks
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
    """They travel in pieces, in the order of forward, which need wait only for the piece that it has come to."""

    def __init__(self, team: Team, owned: Owned, arrivals: Arrivals) -> None:
        super().__init__(team, owned)
        self._owners = {id(one): rank for rank, parameters in enumerate(owned) for one in parameters}
        self._arrivals = arrivals
        self._chunks: list[Owned] = []
        self._kinds: list[tuple[torch.dtype, torch.device]] = []

    def share(self) -> None:
        for delivery in self._send():
            self._arrivals.expect(delivery)

    def stand_in(self) -> None:
        for delivery in list(self._send()):
            delivery.wait()

    def close(self) -> None:
        self._chunks = []

    def _send(self) -> Iterator[Delivery]:
        if self._kinds != (kinds := [(one.dtype, one.device) for one in self.parameters]):
            ordered = self._arrivals.in_order_of_use(self.parameters)
            self._kinds, self._chunks = kinds, _cut_chunks(ordered, self._owners, self._team.size)
        for chunk in self._chunks:
            largest = max(sum(one.nbytes for one in theirs) for theirs in chunk)
            yield from self._send_chunk(chunk, max(min(largest // PIECE_BYTES, MOST_PIECES // len(self._chunks)), 1))

    def _send_chunk(self, chunk: Owned, count: int) -> Iterator[Delivery]:
        """Copies travel, so no transfer reads or writes a weight behind the back of the code that runs meanwhile.

        Each of the `count` pieces has the same fraction of every owner's share, which keeps all links busy.
        """
        like = next(one for theirs in chunk for one in theirs)
        shares = [_Share(theirs, like, count) for theirs in chunk]
        mine, transport = shares[self._team.rank], self._transport(like.device)
        for piece in range(count):
            if places := mine.starting_in[piece]:
                copy_each([place for _, place in places], [one.detach() for one, _ in places])
            wait = transport.start_gather([share.pieces[piece] for share in shares])
            complete = [pair for share in shares if share is not mine for pair in share.ending_in[piece]]
            yield Delivery(wait, [one for one, _ in complete], [place for _, place in complete])


class _Share:
    """Room for one owner's parameters, cut into equal pieces. Each parameter is listed with its place in it."""

    def __init__(self, parameters: Sequence[Tensor], like: Tensor, count: int) -> None:
        sizes = [one.numel() for one in parameters]
        flat, step = like.new_empty(sum(sizes)), max(-(-sum(sizes) // count), 1)
        self.pieces = [flat[piece * step : (piece + 1) * step] for piece in range(count)]
        self.starting_in: list[list[tuple[Tensor, Tensor]]] = [[] for _ in range(count)]
        self.ending_in: list[list[tuple[Tensor, Tensor]]] = [[] for _ in range(count)]
        for parameter, start, size in zip(parameters, accumulate(sizes, initial=0), sizes, strict=False):
            if size:
                pair = parameter, flat[start : start + size].view(parameter.shape)
                self.starting_in[start // step].append(pair)
                self.ending_in[(start + size - 1) // step].append(pair)


def _cut_chunks(parameters: Sequence[Tensor], owners: Mapping[int, int], size: int) -> list[Owned]:
    """Each of one dtype and device."""
    chunks: list[Owned] = []
    filling: dict[tuple[torch.dtype, torch.device], tuple[list[list[Tensor]], int]] = {}
    for parameter in parameters:
        kind = parameter.dtype, parameter.device
        chunk, used = filling.get(kind, ([], CHUNK_BYTES))
        if used >= CHUNK_BYTES:
            chunk, used = [[] for _ in range(size)], 0
            chunks.append(chunk)
        chunk[owners[id(parameter)]].append(parameter)
        filling[kind] = chunk, used + parameter.nbytes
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
