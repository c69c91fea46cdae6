"""The data plane and the control link over torch.distributed: gloo and NCCL."""

import ctypes
import math
import os
import time
from collections.abc import Sequence
from datetime import timedelta
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.distributed_c10d import AllgatherOptions

from lightning_ddpx.comm.mesh import POLL_SECONDS, Watcher, has_cores_for
from lightning_ddpx.comm.transport import FlatBuffer, Op, Wait, as_bytes, as_real

_POLL = timedelta(seconds=POLL_SECONDS)
# A rank that sleeps while gloo's threads fight for its core loses a whole scheduler tick, of up to 4 ms.
_SPIN_SECONDS = 4e-3


class TorchTransport:
    """Collectives on a process group, or on a bare gloo backend, which has the same methods."""

    def __init__(self, name: str, group: Any, watcher: Watcher) -> None:
        self.name = name
        self.rank, self.size = group.rank(), group.size()
        self._group = group
        self._watcher = watcher
        self._unfinished = 0
        self._may_spin = has_cores_for(self.size)

    @classmethod
    def private_gloo(
        cls, store: dist.Store, rank: int, size: int, timeout: float, watcher: Watcher
    ) -> "TorchTransport":
        """A gloo group that no user code can reach. Unlike `new_group`, this involves no rank outside it."""
        return cls("gloo", dist.ProcessGroupGloo(store, rank, size, timedelta(seconds=timeout)), watcher)

    def gather(self, rows: Tensor, counts: Sequence[int]) -> Tensor:
        result = rows.new_empty((sum(counts), *rows.shape[1:]))
        row_bytes = math.prod(rows.shape[1:]) * rows.element_size()
        sizes, mine = [count * row_bytes for count in counts], as_bytes(rows)
        if min(sizes) == max(sizes):
            self._run(self._all_gather(as_bytes(result).split(sizes), mine))
            return result
        # Padded, since gloo has no uneven all-gather.
        padded = mine.new_empty(self.size, max(sizes))
        mine = torch.cat([mine, mine.new_zeros(max(sizes) - len(mine))])
        self._run(self._all_gather(padded.unbind(), mine))
        torch.cat([part[:size] for part, size in zip(padded, sizes, strict=True)], out=as_bytes(result))
        return result

    def reduce(self, tensor: Tensor, op: Op) -> None:
        wide = tensor.int() if tensor.dtype == torch.int16 else tensor  # neither backend reduces int16
        self._run(self._all_reduce(wide, getattr(dist.ReduceOp, op.upper())))
        if wide is not tensor:
            tensor.copy_(wide)

    def reduce_scatter(self, rows: Tensor, counts: Sequence[int]) -> Tensor:
        # An all-to-all takes uneven shares on both backends, and gloo's reduce-scatter costs a whole all-reduce.
        parts = self.all_to_all(rows, [counts] * self.size)
        return parts.view(self.size, counts[self.rank], *rows.shape[1:]).sum(0, dtype=rows.dtype)

    def all_to_all(self, rows: Tensor, counts: Sequence[Sequence[int]]) -> Tensor:
        result = rows.new_empty((sum(theirs[self.rank] for theirs in counts), *rows.shape[1:]))
        row_bytes = math.prod(rows.shape[1:]) * rows.element_size()
        sent = [count * row_bytes for count in counts[self.rank]]
        received = [theirs[self.rank] * row_bytes for theirs in counts]
        options = self._options(dist.AllToAllOptions)
        self._run(self._group.alltoall_base(as_bytes(result), as_bytes(rows), received, sent, options))
        return result

    def broadcast(self, tensor: Tensor, source: int) -> None:
        options = self._options(dist.BroadcastOptions)
        options.rootRank = source
        self._run(self._group.broadcast([as_bytes(tensor)], options))

    def buffer(self, numel: int, dtype: torch.dtype, device: torch.device) -> FlatBuffer:
        return FlatBuffer(numel, dtype, device)

    def start_average(self, buffers: Sequence[FlatBuffer], background: bool) -> Wait:
        if self.name == "nccl":
            works = [self._all_reduce(buffer.tensor, dist.ReduceOp.AVG) for buffer in buffers]
        else:  # dividing first keeps half precision from overflowing
            works = [self._all_reduce(buffer.tensor.div_(self.size), dist.ReduceOp.SUM) for buffer in buffers]
        self._unfinished += len(works)

        def wait() -> None:
            for work in works:
                self._wait(work)

        return wait

    def close(self) -> None:
        if self._unfinished and self._group is not None:
            # gloo's destructor waits for its operations, and these may never end.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._group))
        self._group = None

    def _options(self, kind: Any) -> Any:
        options = kind()
        if self.name == "gloo":  # the watcher ends a long wait, with a message that names the late rank
            options.timeout = timedelta(days=20)
        return options

    def _all_gather(self, parts: Sequence[Tensor], mine: Tensor) -> Any:
        return self._group.allgather([list(parts)], [mine], self._options(AllgatherOptions))

    def _all_reduce(self, tensor: Tensor, op: Any) -> Any:
        options = self._options(dist.AllreduceOptions)
        options.reduceOp = op
        return self._group.allreduce([as_real(tensor)], options)

    def _run(self, work: Any) -> None:
        self._unfinished += 1
        self._wait(work)

    def _wait(self, work: Any) -> None:
        if self.name == "nccl":
            work.wait()  # orders the streams; the host goes on
        else:
            self._poll(work)
        self._unfinished -= 1

    def _poll(self, work: Any) -> None:
        """Wait in short turns, so that signals are handled and the watcher gets its say."""
        start = time.perf_counter()
        while self._may_spin and not work.is_completed() and time.perf_counter() - start < _SPIN_SECONDS:
            os.sched_yield()
        while True:
            ended = work.is_completed()
            try:
                work.wait(_POLL)
                return
            except RuntimeError:
                if ended:
                    self._watcher.lost(None)
            self._watcher.waited(time.perf_counter() - start)


class GlooLink:
    """Shares messages of any length. The usual short ones take a single round."""

    _SLOT = 256

    def __init__(self, transport: TorchTransport) -> None:
        self._transport = transport

    def share(self, message: bytes) -> list[bytes]:
        room = self._SLOT - 8
        head = len(message).to_bytes(8, "little") + message[:room].ljust(room)
        heads = self._gather(head, [self._SLOT] * self._transport.size)
        lengths = [int.from_bytes(head[:8], "little") for head in heads]
        messages = [head[8 : 8 + length] for head, length in zip(heads, lengths, strict=True)]
        if max(lengths) <= room:
            return messages
        tails = self._gather(message[room:], [max(length - room, 0) for length in lengths])
        return [start + tail for start, tail in zip(messages, tails, strict=True)]

    def _gather(self, data: bytes, sizes: list[int]) -> list[bytes]:
        """As an all-to-all, which takes one hop where gloo's all-gather goes round a ring."""
        copies = torch.frombuffer(bytearray(data * len(sizes) + b"."), dtype=torch.uint8)[:-1]  # refuses empty input
        everyones = self._transport.all_to_all(copies, [[size] * len(sizes) for size in sizes]).numpy().tobytes()
        return [everyones[start:stop] for start, stop in pairwise([0, *accumulate(sizes)])]
