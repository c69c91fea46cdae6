"""The data plane over NCCL, and what it has in common with the one over gloo."""

import abc
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.distributed_c10d import AllgatherOptions

from lightning_ddpx._torch import ALL_GATHER_FLAT, REDUCE_SCATTER_FLAT, cuda_backend_of
from lightning_ddpx.comm.transports.base import (
    FlatBuffer,
    Op,
    Wait,
    as_bytes,
    as_real,
    bytes_in_row,
    wait_for_each,
)
from lightning_ddpx.comm.transports.owners import OwnerMeans, Transfer, has_only_owners


class TorchTransport(abc.ABC):
    """Collectives on a process group, or on a bare backend, which has the same methods."""

    name: str
    shares_memory = shares_queue = False

    def __init__(self, group: Any) -> None:
        self.rank, self.size = group.rank(), group.size()
        self._group = group
        self._owner_means = OwnerMeans(self)

    def gather(self, rows: Tensor, counts: Sequence[int]) -> Tensor:
        result = rows.new_empty((sum(counts), *rows.shape[1:]))
        mine = as_bytes(rows)
        if min(counts) == max(counts):
            self._all_gather(as_bytes(result), mine)
            return result
        row_bytes = bytes_in_row(rows)
        sizes = [count * row_bytes for count in counts]
        # Padded, since neither backend has an all-gather for uneven shares that takes a single pass.
        padded = mine.new_empty(self.size, max(sizes))
        self._all_gather(padded.view(-1), torch.cat([mine, mine.new_zeros(max(sizes) - len(mine))]))
        torch.cat([part[:size] for part, size in zip(padded, sizes, strict=True)], out=as_bytes(result))
        return result

    def reduce(self, tensor: Tensor, op: Op) -> None:
        wide = tensor.int() if tensor.dtype == torch.int16 else tensor  # neither backend reduces int16
        wait = self._start_all_reduce(wide, getattr(dist.ReduceOp, op.upper()))
        wait()
        if wide is not tensor:
            tensor.copy_(wide)

    def reduce_scatter(self, rows: Tensor, counts: Sequence[int]) -> Tensor:
        # An all-to-all takes uneven shares on both backends, and gloo's reduce-scatter costs a whole all-reduce.
        parts = self.all_to_all(rows, [counts] * self.size)
        return parts.view(self.size, counts[self.rank], *rows.shape[1:]).sum(0, dtype=rows.dtype)

    def all_to_all(self, rows: Tensor, counts: Sequence[Sequence[int]]) -> Tensor:
        result, wait = self.start_all_to_all(rows, counts)
        wait()
        return result

    def start_all_to_all(self, rows: Tensor, counts: Sequence[Sequence[int]]) -> tuple[Tensor, Wait]:
        result = rows.new_empty((sum(theirs[self.rank] for theirs in counts), *rows.shape[1:]))
        row_bytes = bytes_in_row(rows)
        sent = [count * row_bytes for count in counts[self.rank]]
        received = [theirs[self.rank] * row_bytes for theirs in counts]
        return result, self._start_exchange(as_bytes(result), as_bytes(rows), received, sent)

    def broadcast(self, tensor: Tensor, source: int) -> None:
        wait = self._start_broadcast(tensor, source)
        wait()

    def start_gather(self, parts: Sequence[Tensor]) -> Wait:
        if self.size != 2:  # an all-to-all would need a copy for each rank, and an all-gather equal parts
            return wait_for_each([self._start_broadcast(part, rank) for rank, part in enumerate(parts) if len(part)])
        return self._start_swap(parts[1 - self.rank], parts[self.rank]).wait

    def start_trade(self, inbox: Tensor, outbox: Tensor, received: list[int], sent: list[int]) -> Transfer:
        """An all-to-all of flat tensors, with counts of elements, in which a rank sends nothing to itself."""
        if self.size == 2:
            return self._start_swap(inbox, outbox)
        received, sent = ([count * inbox.element_size() for count in counts] for counts in (received, sent))
        return self._transfer_of([self._launch_exchange(as_bytes(inbox), as_bytes(outbox), received, sent)])

    def barrier(self) -> None:
        raise TypeError(f"{self.name} shares no memory between ranks.")

    def share_memory(self, nbytes: int) -> list[Tensor]:
        raise TypeError(f"{self.name} shares no memory between ranks.")

    def buffer(self, numel: int, dtype: torch.dtype, device: torch.device) -> FlatBuffer:
        return FlatBuffer(numel, dtype, device)

    def start_average(self, buffers: Sequence[FlatBuffer], background: bool) -> Wait:
        waits = [self.start_mean(buffer.tensor) for buffer in buffers if not has_only_owners(buffer)]
        if len(waits) < len(buffers):
            waits.append(self._owner_means.start(list(filter(has_only_owners, buffers)), are_last=not background))
        return wait_for_each(waits)

    @abc.abstractmethod
    def start_mean(self, tensor: Tensor) -> Wait: ...

    def close(self) -> None:
        self._group = None

    def _all_gather(self, whole: Tensor, mine: Tensor) -> None:
        wait = self._wait_for(getattr(self._group, ALL_GATHER_FLAT)(whole, mine, self._options(AllgatherOptions)))
        wait()

    def _start_exchange(self, inbox: Tensor, outbox: Tensor, received: list[int], sent: list[int]) -> Wait:
        return self._wait_for(self._launch_exchange(inbox, outbox, received, sent))

    def _launch_exchange(self, inbox: Tensor, outbox: Tensor, received: list[int], sent: list[int]) -> Any:
        return self._group.alltoall_base(inbox, outbox, received, sent, self._options(dist.AllToAllOptions))

    def _start_swap(self, inbox: Tensor, outbox: Tensor) -> Transfer:
        """Between two ranks."""
        works, count = [], self._count_pieces(max(inbox.nbytes, outbox.nbytes))
        for theirs, mine in zip(as_bytes(inbox).tensor_split(count), as_bytes(outbox).tensor_split(count), strict=True):
            received, sent = [len(theirs)] * 2, [len(mine)] * 2
            received[self.rank] = sent[self.rank] = 0
            works.append(self._launch_exchange(theirs, mine, received, sent))
        return self._transfer_of(works)

    def _count_pieces(self, nbytes: int) -> int:
        return 1

    def _transfer_of(self, works: list[Any]) -> Transfer:
        wait = wait_for_each(list(map(self._wait_for, works)))
        return Transfer(wait, lambda: all(work.is_completed() for work in works))

    def _start_broadcast(self, tensor: Tensor, source: int) -> Wait:
        options = self._options(dist.BroadcastOptions)
        options.rootRank = source
        return self._wait_for(self._group.broadcast([as_bytes(tensor)], options))

    def _start_all_reduce(self, tensor: Tensor, op: Any) -> Wait:
        options = self._options(dist.AllreduceOptions)
        options.reduceOp = op
        return self._wait_for(self._group.allreduce([as_real(tensor)], options))

    def _options(self, kind: Any) -> Any:
        return kind()

    @abc.abstractmethod
    def _wait_for(self, work: Any) -> Wait: ...


class NcclTransport(TorchTransport):
    """On the backend of the user's own group, where our calls are not taken for the user's."""

    name = "nccl"
    shares_queue = True

    def __init__(self, group: dist.ProcessGroup) -> None:
        super().__init__(cuda_backend_of(group))
        # A group that is written in Python has only the collectives that it defines.
        is_native = not isinstance(self._group, dist.ProcessGroup)
        self._has_flat_forms = is_native or {ALL_GATHER_FLAT, REDUCE_SCATTER_FLAT} <= vars(type(group)).keys()

    def reduce_scatter(self, rows: Tensor, counts: Sequence[int]) -> Tensor:
        if min(counts) != max(counts) or not self._has_flat_forms:
            return super().reduce_scatter(rows, counts)
        result = rows.new_empty((counts[self.rank], *rows.shape[1:]))
        getattr(self._group, REDUCE_SCATTER_FLAT)(as_real(result), as_real(rows), dist.ReduceScatterOptions()).wait()
        return result

    def _all_gather(self, whole: Tensor, mine: Tensor) -> None:
        """The form that takes a list gathers into a buffer of its own, and copies each part out."""
        if self._has_flat_forms:
            super()._all_gather(whole, mine)
        else:
            self._group.allgather([list(whole.view(self.size, len(mine)))], [mine], AllgatherOptions()).wait()

    def start_mean(self, tensor: Tensor) -> Wait:
        return self._start_all_reduce(tensor, dist.ReduceOp.AVG)

    def _wait_for(self, work: Any) -> Wait:
        return work.wait  # orders the streams; the host goes on
