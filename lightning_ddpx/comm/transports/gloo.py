"""The data plane over gloo, which also carries the control plane between hosts."""

import contextlib
import ctypes
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_ddpx._torch import new_gloo
from lightning_ddpx.comm.transports.base import (
    POLL_SECONDS,
    FlatBuffer,
    Op,
    Wait,
    Watcher,
    as_bytes,
    bytes_in_row,
    combine_into,
    from_bytes,
)
from lightning_ddpx.comm.transports.c10d import TorchTransport

_POLL = timedelta(seconds=POLL_SECONDS)
# A rank that sleeps while gloo's threads fight for its core loses a whole scheduler tick, of up to 4 ms.
_SPIN_SECONDS = 4e-3
# gloo's all-reduce and all-gather go round a ring. Up to these sizes, each rank sends its tensor straight to all.
ONE_HOP_RANKS = 8
ONE_HOP_BYTES = 128 * 1024  # that one rank sends
# gloo's all-to-all says that it is ready to receive only behind the data that it sends, so the two directions would
# take turns. Several pieces are under way at a time, and fill each other's gaps.
PIECE_BYTES = 512 * 1024
# For buckets and weights. With this many operations under way, the link stays busy while the threads wait for a core.
BULK_THREADS = 16


class Settings(NamedTuple):
    """What all of a rank's groups have in common."""

    timeout: float
    watcher: Watcher
    address: str | None  # to bind to. Without one, torch's rules hold
    has_core: bool  # to itself. Only then may a wait begin by spinning


class GlooTransport(TorchTransport):
    """On a group that no user code can reach. Unlike `new_group`, making it involves no rank outside it."""

    name = "gloo"

    def __init__(self, store: dist.Store, rank: int, size: int, settings: Settings, threads: int = 2) -> None:
        timeout = timedelta(seconds=settings.timeout)
        with _starting_patient_threads():
            super().__init__(new_gloo(store, rank, size, timeout, settings.address, threads))
        self._watcher = settings.watcher
        self._unfinished = 0
        self._may_spin = settings.has_core
        self._bucket_lane: GlooTransport | None = None
        self._weight_lane: GlooTransport | None = None
        self._lane_settings = dist.PrefixStore("weights", store), rank, size, settings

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
            self._weight_lane = GlooTransport(*self._lane_settings, BULK_THREADS)
        return TorchTransport.start_gather(self._weight_lane, parts)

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
