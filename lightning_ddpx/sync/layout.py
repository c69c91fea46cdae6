"""A reducer's buckets, and how they follow what the syncs show of the gradients."""

from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import chain

import torch
from torch import Tensor

from lightning_ddpx.comm.transports.base import Transport
from lightning_ddpx.sync.bucket import Bucket, LoneBucket, travels_alone
from lightning_ddpx.sync.plan import fit_graphs, fit_to_link, plan_buckets
from lightning_ddpx.sync.report import Verdict

# Smaller gradients are copied into their bucket together, in one call.
_ADOPT_NUMEL = 1 << 15
Fitted = tuple[list[int], list[list[int]]]  # the order of the gradients, and those of each bucket


class Layout:
    """It changes only by what all ranks know, so it is the same on all. Parameters go by their indices.

    Args:
        order: Of the gradients that are expected, as they are likely to arrive.
        capacity: The most bytes of a bucket.
        latency: In bytes, if buckets are to be fitted to the link.
        tables: Those that travel by rows, and so get no bucket until `take_in`.
    """

    def __init__(
        self,
        parameters: list[Tensor],
        transport: Callable[[torch.device], Transport],
        order: Iterable[int],
        capacity: int,
        latency: int | None,
        tables: Collection[int],
    ) -> None:
        self.buckets: list[Bucket] = []
        self.homes: dict[int, int] = {}  # the position of each one's bucket
        self.large: dict[int, tuple[int, int]] = {}  # the position and slot of those that are moved in as they arrive
        self.is_fitted = False
        self.fitted: Fitted | None = None
        self.is_cut_for_link = False  # into more buckets than the capacity asks for
        self.graph_bytes = capacity  # for each graph that the compiler cuts a model into
        self._parameters, self._transport = parameters, transport
        self._capacity, self._latency = capacity, latency
        self._tables, self._left_out = set(tables), set(tables)
        self._is_aligned = True
        self._arrange(order)

    def suit_comm_hook(self) -> None:
        """A hook sees every gradient, in buckets of the size that was asked for and without gaps, as torch's are."""
        for bucket in self.buckets:
            bucket.release()
        self.buckets, self._is_aligned, self._latency = [], False, None
        self._tables, self._left_out = set(), set()
        self._arrange(self._order)

    def take_in(self, tables: Collection[int]) -> None:
        self._left_out.difference_update(tables)
        self._arrange(chain(self._order, tables))

    def release(self) -> None:
        for bucket in self.buckets:
            bucket.release()
        self.buckets = []

    def has_news(self, verdict: Verdict) -> bool:
        return len(verdict.stale) < len(self.homes)

    def refit(self, verdict: Verdict) -> None:
        """After the first sync, drop what went unused and follow the order of arrival. Later, only add."""
        newcomers = [index for index, dims in verdict.leftovers.items() if index not in self._order and not dims]
        if not self.is_fitted and (self.has_news(verdict) or not self._left_out.isdisjoint(verdict.leftovers)):
            self.is_fitted = True
            used = (self._order.keys() - verdict.absent) | set(newcomers)
            self._arrange(index for index in chain(verdict.order, self._order, newcomers) if index in used)
        elif newcomers:
            self._arrange(chain(self._order, reversed(newcomers)))

    def go_back_to(self, fitted: Fitted) -> None:
        self.release()
        self.is_fitted = True
        self._arrange(*fitted)

    def _arrange(self, order: Iterable[int], earlier: Sequence[list[int]] = ()) -> None:
        self._order = dict.fromkeys(order)
        as_before = {frozenset(indices): indices for indices in earlier}
        members = [as_before.get(frozenset(indices), indices) for indices in self._group()]
        old = {frozenset(bucket.indices): bucket for bucket in self.buckets}
        kept = [old.get(frozenset(indices)) for indices in members]
        self.buckets, old = [], {}  # old memory goes as the gradients move out of it
        for indices, bucket in zip(members, kept, strict=True):
            self.buckets.append(bucket or self._new_bucket(indices))

        if self.is_fitted:
            self.fitted = list(self._order), [bucket.indices for bucket in self.buckets]
        self.homes = {index: position for position, bucket in enumerate(self.buckets) for index in bucket.indices}
        self.large = {
            index: (position, slot)
            for position, bucket in enumerate(self.buckets)
            for slot, index in enumerate(bucket.indices)
            if self._parameters[index].numel() >= _ADOPT_NUMEL and type(bucket) is Bucket
        }

    def _group(self) -> list[list[int]]:
        """Tables have no say in it, so that the other gradients are summed alike whichever way those travel."""
        others = [index for index in self._order if index not in self._tables]
        tensors = [self._parameters[index] for index in others]
        sizes = [tensor.nbytes for tensor in tensors]
        kinds = [id(tensor) if travels_alone(tensor) else (tensor.dtype, tensor.device) for tensor in tensors]
        total = sum(sizes)
        target = self._capacity if self._latency is None else fit_to_link(total, self._latency, self._capacity)
        self.is_cut_for_link = target < min(total, self._capacity)
        self.graph_bytes = fit_graphs(total, target, self._capacity)

        groups = [[others[position] for position in one] for one in plan_buckets(sizes, kinds, self._capacity, target)]
        groups += [[index] for index in self._tables - self._left_out if index in self._order]
        turns = {index: turn for turn, index in enumerate(self._order)}
        return sorted(groups, key=lambda group: turns[group[-1]])

    def _new_bucket(self, indices: list[int]) -> Bucket:
        parameters = [self._parameters[index] for index in indices]
        transport = self._transport(parameters[0].device)
        if travels_alone(parameters[0]) or indices[0] in self._tables:
            return LoneBucket(indices, parameters, transport)
        bucket = Bucket(indices, parameters, transport, self._is_aligned)
        if self.is_fitted:
            bucket.pack()
        return bucket
