"""Counts where a rank's time and bytes go, and marks its communication in torch.profiler traces."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_ddpx import _torch
from lightning_ddpx.comm.transports.base import FlatBuffer, Op, Transport, Wait, bytes_in_row


class Meter:
    """Running totals. Bytes are the payload that the operation needs at the least, whatever the backend makes of it."""

    def __init__(self) -> None:
        self.sent_bytes = 0
        self.gathers_and_reductions = 0
        self.syncing_seconds = 0.0  # moving and averaging tensors
        self.waiting_seconds = 0.0  # for the other ranks to reach the same call
        self._settle: Callable[[], None] | None = None

    def add_wait(self, seconds: float) -> None:
        self.waiting_seconds += seconds

    @contextlib.contextmanager
    def settling(self, settle: Callable[[], None]) -> Iterator[None]:
        """In here, `settle` waits for a GPU around each transfer, without which the host's clock says nothing."""
        before, self._settle = self._settle, settle
        try:
            yield
        finally:
            self._settle = before

    def syncing(self, label: str, sent_bytes: float = 0, blocks: bool = True) -> "_Syncing":
        self.sent_bytes += round(sent_bytes)
        return _Syncing(self, label, self._settle if blocks else None)


class _Syncing:
    """A class, since each step enters several, and a `contextmanager` costs more."""

    def __init__(self, meter: Meter, label: str, settle: Callable[[], None] | None) -> None:
        self._meter, self._settle = meter, settle
        self._mark = torch.profiler.record_function(f"ddpx: {label}") if _torch.is_profiling() else None

    def __enter__(self) -> None:
        if self._settle is not None:
            self._settle()
        self._start = time.perf_counter()
        if self._mark is not None:
            self._mark.__enter__()

    def __exit__(self, *error: Any) -> None:
        if self._mark is not None:
            self._mark.__exit__(*error)
        if self._settle is not None:
            self._settle()
        self._meter.syncing_seconds += time.perf_counter() - self._start


class MeteredTransport:
    def __init__(self, inner: Transport, meter: Meter, rank: int, size: int) -> None:
        self.name, self.shares_memory, self.shares_queue = inner.name, inner.shares_memory, inner.shares_queue
        self._inner, self._syncing, self._rank, self._size = inner, meter.syncing, rank, size
        self._meter, self._add_wait = meter, meter.add_wait
        self._foreign = (size - 1) / size

    def gather(self, rows: Tensor, counts: Sequence[int]) -> Tensor:
        self._meter.gathers_and_reductions += 1
        with self._syncing("gather", rows.nbytes * (self._size - 1)):
            return self._inner.gather(rows, counts)

    def reduce(self, tensor: Tensor, op: Op) -> None:
        self._meter.gathers_and_reductions += 1
        with self._syncing("reduce", 2 * self._foreign * tensor.nbytes):
            self._inner.reduce(tensor, op)

    def reduce_scatter(self, rows: Tensor, counts: Sequence[int]) -> Tensor:
        with self._syncing("reduce-scatter", self._bytes_for_others(rows, counts)):
            return self._inner.reduce_scatter(rows, counts)

    def all_to_all(self, rows: Tensor, counts: Sequence[Sequence[int]]) -> Tensor:
        with self._syncing("all-to-all", self._bytes_for_others(rows, counts[self._rank])):
            return self._inner.all_to_all(rows, counts)

    def broadcast(self, tensor: Tensor, source: int) -> None:
        with self._syncing("broadcast", tensor.nbytes * (self._size - 1) * (source == self._rank)):
            self._inner.broadcast(tensor, source)

    def start_gather(self, parts: Sequence[Tensor]) -> Wait:
        with self._syncing("gather weights", parts[self._rank].nbytes * (self._size - 1), blocks=False):
            started = self._inner.start_gather(parts)
        return partial(self._wait, "wait for weights", started)

    def barrier(self) -> None:
        start = time.perf_counter()
        self._inner.barrier()
        self._add_wait(time.perf_counter() - start)

    def share_memory(self, nbytes: int) -> list[Tensor]:
        return self._inner.share_memory(nbytes)

    def buffer(self, numel: int, dtype: torch.dtype, device: torch.device) -> FlatBuffer:
        return self._inner.buffer(numel, dtype, device)

    def start_average(self, buffers: Sequence[FlatBuffer], background: bool) -> Wait:
        sent = self._foreign * sum(buffer.tensor.nbytes * (1 if buffer.owners else 2) for buffer in buffers)
        with self._syncing("average buckets", sent, blocks=not background):
            started = self._inner.start_average(buffers, background)
        return partial(self._wait, "wait for buckets", started)

    def _wait(self, label: str, started: Wait) -> None:
        with self._syncing(label):
            started()

    def _bytes_for_others(self, rows: Tensor, counts: Sequence[int]) -> int:
        return (len(rows) - counts[self._rank]) * bytes_in_row(rows)
