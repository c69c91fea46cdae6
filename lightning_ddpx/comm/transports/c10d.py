"""The data planes over torch.distributed: gloo and NCCL."""

import abc
import contextlib
import ctypes
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.distributed_c10d import AllgatherOptions

from lightning_ddpx._torch import ALL_GATHER_FLAT, REDUCE_SCATTER_FLAT, cuda_backend_of, gloo_at
from lightning_ddpx.comm.transports.base import (
    POLL_SECONDS,
    FlatBuffer,
    Op,
    Wait,
    Watcher,
    as_bytes,
    as_real,
    bytes_in_row,
    combine_into,
    from_bytes,
    has_cores_for,
    wait_for_each,
)
from lightning_ddpx.comm.transports.owners import OwnerMeans, Transfer, has_only_owners

_POLL = timedelta(seconds=POLL_SECONDS)
# A rank that sleeps while gloo's threads fight for its core loses a whole scheduler tick, of up to 4 ms.
_SPIN_SECONDS = 4e-3
# gloo's all-reduce and all-gather go round a ring. Up to these sizes, each rank sends its tensor straight to all.
ONE_HOP_RANKS = 8
ONE_HOP_BYTES = 128 * 1024  # that one rank sends
# gloo's all-to-all says that it is ready to receive only behind the data that it sends, so the two directions would
# take turns. Of several pieces, two are under way at a time, and fill each other's gaps.
PIECE_BYTES = 512 * 1024


class _TorchTransport(abc.ABC):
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


class NcclTransport(_TorchTransport):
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


class GlooTransport(_TorchTransport):
    """On a group that no user code can reach. Unlike `new_group`, making it involves no rank outside it."""

    name = "gloo"

    def __init__(
        self, store: dist.Store, rank: int, size: int, timeout: float, watcher: Watcher, address: str | None
    ) -> None:
        """Without an `address` to bind to, torch chooses one."""
        make = dist.ProcessGroupGloo if address is None else partial(gloo_at, address)
        with _starting_patient_threads():
            super().__init__(make(store, rank, size, timedelta(seconds=timeout)))
        self._watcher = watcher
        self._unfinished = 0
        self._may_spin = has_cores_for(size)
        self._bucket_lane: GlooTransport | None = None
        self._weight_lane: GlooTransport | None = None
        self._lane_settings = dist.PrefixStore("weights", store), rank, size, timeout, watcher, address

    def send_buckets_over(self, lane: "GlooTransport") -> None:
        """On a group of their own, buckets need not keep one order with the other collectives."""
        self._bucket_lane = lane

    def start_sharing(
        self, data: bytes, sizes: Sequence[int] = (), then: Callable[[bytes], None] | None = None
    ) -> Callable[[], bytes]:
        """All ranks' bytes, joined. As an all-to-all, which takes one hop where gloo's all-gather goes round a ring.

        Args:
            sizes: Of each rank's, if they differ.
            then: Gets the result as soon as it is there, in a thread of gloo's. It has run when the wait returns.
        """
        outbox = from_bytes(data * self.size)
        inbox = outbox.new_zeros(sum(sizes) if sizes else len(outbox))  # `then` also runs after a failure
        sent = [len(data)] * len(sizes)
        work = self._group.alltoall_base(inbox, outbox, list(sizes), sent, self._options(dist.AllToAllOptions))
        if then is not None:
            work.get_future().add_done_callback(lambda _: then(inbox.numpy().tobytes()))
        wait = self._wait_for(work)

        def receive() -> bytes:
            wait()
            return inbox.numpy().tobytes()

        return receive

    def gather(self, rows: Tensor, counts: Sequence[int]) -> Tensor:
        row_bytes = bytes_in_row(rows)
        if not self._takes_one_hop(rows, max(counts) * row_bytes):
            return super().gather(rows, counts)
        result = rows.new_empty((sum(counts), *rows.shape[1:]))
        self._start_sending_to_all(result, rows, [count * row_bytes for count in counts])()
        return result

    def reduce(self, tensor: Tensor, op: Op) -> None:
        if self._takes_one_hop(tensor, tensor.nbytes):
            self._start_combining(tensor, op)()
        else:
            super().reduce(tensor, op)

    def start_average(self, buffers: Sequence[FlatBuffer], background: bool) -> Wait:
        if self._bucket_lane is None:
            return super().start_average(buffers, background)
        return self._bucket_lane.start_average(buffers, background)

    def start_gather(self, parts: Sequence[Tensor]) -> Wait:
        """On a group of its own, so that no other call queues behind it. Few jobs need that, so it is made late."""
        if self._weight_lane is None:
            self._weight_lane = GlooTransport(*self._lane_settings)
        return _TorchTransport.start_gather(self._weight_lane, parts)

    def close(self) -> None:
        for lane in filter(None, (self._bucket_lane, self._weight_lane)):
            lane.close()
        vars(self).pop("_lane_settings", None)  # its store must not outlive the group
        if self._unfinished and self._group is not None:
            # gloo's destructor waits for its operations, and these may never end.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._group))
        super().close()

    def _options(self, kind: Any) -> Any:
        options = kind()
        options.timeout = timedelta(days=20)  # the watcher ends a long wait, with a message that names the late rank
        return options

    def start_mean(self, tensor: Tensor) -> Wait:
        if self._takes_one_hop(tensor, tensor.nbytes):
            return self._start_combining(tensor, "sum", divisor=self.size)
        # Dividing first keeps half precision from overflowing.
        return self._start_all_reduce(tensor.div_(self.size), dist.ReduceOp.SUM)

    def _count_pieces(self, nbytes: int) -> int:
        return max(nbytes // PIECE_BYTES, 1)

    def _takes_one_hop(self, tensor: Tensor, nbytes: int) -> bool:
        return tensor.is_cpu and self.size <= ONE_HOP_RANKS and nbytes * (self.size - 1) <= ONE_HOP_BYTES

    def _start_sending_to_all(self, whole: Tensor, mine: Tensor, sizes: list[int]) -> Wait:
        copies = torch.cat([as_bytes(mine)] * self.size)
        return self._start_exchange(as_bytes(whole), copies, sizes, [sizes[self.rank]] * self.size)

    def _start_combining(self, tensor: Tensor, op: Op, divisor: int = 1) -> Wait:
        terms = tensor.new_empty((self.size, *tensor.shape))
        arrive = self._start_sending_to_all(terms, tensor, [tensor.nbytes] * self.size)

        def wait() -> None:
            arrive()
            combine_into(tensor, terms.unbind(), op, divisor)

        return wait

    def _wait_for(self, work: Any) -> Wait:
        self._unfinished += 1
        return partial(self._poll, work)

    def _poll(self, work: Any) -> None:
        """Wait in short turns, so that signals are handled and the watcher gets its say."""
        start = time.perf_counter()
        while self._may_spin and not work.is_completed() and time.perf_counter() - start < _SPIN_SECONDS:
            os.sched_yield()
        while True:
            has_ended = work.is_completed()
            try:
                work.wait(_POLL)
                break
            except RuntimeError:
                if has_ended:
                    self._watcher.lost(None)
            self._watcher.waited(time.perf_counter() - start)
        self._unfinished -= 1


@contextlib.contextmanager
def _starting_patient_threads() -> Iterator[None]:
    """A thread that starts in here does not take a core from another when it wakes.

    gloo's thread for sockets spins on a lock of its workers. If it has taken their core, it does so for milliseconds.
    """
    with contextlib.ExitStack() as undo:
        if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
            with contextlib.suppress(OSError):  # a sandbox may refuse
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                undo.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield
