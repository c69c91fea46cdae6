"""Averages gradients for their owners alone, in half the bytes of an all-reduce."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from lightning_ddpx.comm.transports.base import FlatBuffer, Wait, combine_into, wait_for_each

HELD_BYTES = 16 * 2**20  # for each rank: the most that waits for a better balance
BALANCED = 1.5  # the largest share over the mean one. An all-to-all takes as long as its largest share


class Transfer(NamedTuple):
    wait: Wait
    has_ended: Callable[[], bool]


class Wire(Protocol):
    rank: int
    size: int
    shares_queue: bool

    def start_mean(self, tensor: Tensor) -> Wait: ...

    def start_trade(self, inbox: Tensor, outbox: Tensor, received: list[int], sent: list[int]) -> Transfer: ...


def has_only_owners(buffer: FlatBuffer) -> bool:
    return buffer.owners is not None and all(owner is not None for _, _, owner in buffer.owners)


class _Batch:
    """Buffers of one dtype and device that travel together."""

    def __init__(self, size: int, like: Tensor) -> None:
        self.empty = like.new_empty(0)
        self.tensors: list[Tensor] = []
        self.spans: list[list[Tensor]] = [[] for _ in range(size)]  # by owner
        self.shares = [0] * size  # in elements
        self._longest = 0

    def add(self, buffer: FlatBuffer) -> None:
        self.tensors.append(buffer.tensor)
        for start, stop, owner in buffer.owners or ():
            assert owner is not None
            self._add_span(owner, buffer.tensor[start:stop])

    def cut_excess(self) -> "_Batch":
        """Of two ranks' shares. What the larger has beyond the smaller moves to the result."""
        excess, owner = _Batch(2, self.empty), self.shares.index(max(self.shares))
        while surplus := self.shares[owner] - self.shares[1 - owner]:
            span = self.spans[owner].pop()
            if len(span) > surplus:
                self.spans[owner].append(span[:-surplus])
            excess._add_span(owner, span[-surplus:])
            self.shares[owner] -= min(len(span), surplus)
        return excess

    @property
    def imbalance(self) -> float:
        return max(self.shares) * len(self.shares) / (sum(self.shares) or 1)

    @property
    def is_full(self) -> bool:
        """With room for two of the longest spans for each rank, more would hardly balance it."""
        most = min(2 * self._longest, HELD_BYTES // self.empty.element_size())
        return sum(self.shares) >= len(self.shares) * most

    def _add_span(self, owner: int, span: Tensor) -> None:
        self.spans[owner].append(span)
        self.shares[owner] += len(span)
        self._longest = max(self._longest, len(span))


class OwnerMeans:
    """Parameters are owned whole, so one bucket often has a single owner, and would keep only that rank's link busy.

    So buckets are held until their owners' shares are balanced. That follows from sizes alone, and all ranks agree.
    """

    def __init__(self, wire: Wire) -> None:
        self._wire = wire
        self._held: dict[tuple[torch.dtype, torch.device], _Batch] = {}
        self._in_flight: deque[Transfer] = deque()

    def start(self, buffers: Sequence[FlatBuffer], are_last: bool) -> Wait:
        """The result waits for all that have been started."""
        self._finish_early()
        for buffer in buffers:
            kind = buffer.dtype, buffer.device
            batch = self._held.pop(kind, None) or _Batch(self._wire.size, buffer.tensor)
            batch.add(buffer)
            if batch.imbalance <= BALANCED:
                if self._wire.size == 2 and not are_last:
                    self._held[kind] = batch.cut_excess()
                self._launch(batch)
            elif batch.is_full:
                self._launch(batch)
            else:
                self._held[kind] = batch
        if are_last:
            self._launch_held()
        return self._finish_all

    def _finish_early(self) -> None:
        """It frees the copies. A wait for NCCL only orders streams, but one for gloo could hold up a round."""
        flying = self._in_flight
        while len(flying) > 2 if self._wire.shares_queue else flying and flying[0].has_ended():
            flying.popleft().wait()

    def _finish_all(self) -> None:
        self._launch_held()
        while self._in_flight:
            self._in_flight.popleft().wait()

    def _launch_held(self) -> None:
        for kind in list(self._held):
            self._launch(self._held.pop(kind))

    def _launch(self, batch: _Batch) -> None:
        if batch.imbalance > 2:  # an all-reduce is then over sooner. It takes more than two ranks
            self._in_flight.append(self._start_to_all(batch))
        elif any(batch.shares):
            self._in_flight.append(self._start_to_owners(batch))

    def _start_to_all(self, batch: _Batch) -> Transfer:
        return Transfer(wait_for_each([self._wire.start_mean(tensor) for tensor in batch.tensors]), lambda: False)

    def _start_to_owners(self, batch: _Batch) -> Transfer:
        rank, size = self._wire.rank, self._wire.size
        mine, share = batch.spans[rank], batch.shares[rank]
        foreign = [span for owner, spans in enumerate(batch.spans) if owner != rank for span in spans]
        inbox = batch.empty.new_empty(size - 1, share)
        received = [0 if other == rank else share for other in range(size)]
        sent = [0 if other == rank else theirs for other, theirs in enumerate(batch.shares)]
        trade = self._wire.start_trade(inbox.view(-1), torch.cat([batch.empty, *foreign]), received, sent)

        def wait() -> None:
            trade.wait()
            for span, theirs in zip(mine, inbox.split_with_sizes(list(map(len, mine)), 1), strict=True):
                terms = list(theirs.unbind())
                terms.insert(0 if rank == 1 else rank, span)  # the first two commute, which saves rank 1 a copy
                combine_into(span, terms, "sum", size)

        return Transfer(wait, trade.has_ended)
