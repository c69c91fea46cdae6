"""The data plane for CPU ranks of one host."""

import contextlib
import math
import pickle
import queue
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from functools import partial
from itertools import accumulate
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor

from lightning_ddpx.comm.agree import Problem, fail_together
from lightning_ddpx.comm.transports.base import (
    COMBINE,
    POLL_SECONDS,
    FlatBuffer,
    Link,
    Op,
    Wait,
    Watcher,
    as_bytes,
    bytes_in_row,
)
from lightning_ddpx.comm.transports.memory import SharedBuffer, average, share_memory
from lightning_ddpx.comm.transports.mesh import Door, Mesh, knock
from lightning_ddpx.comm.transports.relay import Relay

T = TypeVar("T")

STAGE_BYTES = 2 * 1024 * 1024
_BUCKETS_PER_ROUND = 4096
_LANES = range(2)  # buckets have sockets of their own


class SharedMemoryError(RuntimeError):
    """Raised on every rank, if any cannot set up shared memory."""


class ShmTransport:
    """Ordinary tensors pass through a small staging area. Buckets live in shared memory and are averaged in place."""

    name = "shm"
    shares_memory = True
    shares_queue = False

    def __init__(self, mesh: Mesh, bucket_mesh: Mesh, stage: SharedBuffer) -> None:
        self.mesh = mesh
        self.rank, self.size = mesh.rank, mesh.size
        # Rounds alternate between two halves, so one barrier a round is enough: nobody is two rounds behind.
        self._halves = [[stage.peers[rank].chunk(2)[half] for rank in range(self.size)] for half in range(2)]
        self._lane = _BucketLane(bucket_mesh)

    @classmethod
    def attach(cls, rank: int, size: int, link: Link, watcher: Watcher) -> "ShmTransport":
        """Connect all ranks, which agree over `link` after each step on whether it worked everywhere."""
        undo = contextlib.ExitStack()
        sockets: dict[tuple[int, int], socket.socket] = {}  # by rank and lane

        def share(value: Any) -> list[Any]:
            receive = link.start(pickle.dumps(value))
            return [pickle.loads(message) for message in receive()]

        def together(what: str, step: Callable[[], T]) -> T:
            def explain(error: Exception) -> Problem:  # platforms and sandboxes refuse in many ways
                return Problem(SharedMemoryError, f"rank {rank} could not {what} ({type(error).__name__}: {error})")

            return fail_together(share, step, explain)

        def open_door() -> Door:
            return undo.enter_context(contextlib.closing(Door(len(_LANES) * size)))

        def reach_lower_ranks() -> None:
            for peer, (address, secret) in enumerate(doors[:rank]):
                for lane in _LANES:
                    sockets[peer, lane] = undo.enter_context(knock(address, secret, rank, lane))

        def admit_higher_ranks() -> list[Mesh]:
            for key, admitted in door.admit().items():
                sockets[key] = undo.enter_context(admitted)
            peers = [peer for peer in range(size) if peer != rank]
            return [Mesh(rank, {peer: sockets[peer, lane] for peer in peers}, watcher) for lane in _LANES]

        with undo:
            stage = together("create shared memory", partial(SharedBuffer, 2 * STAGE_BYTES, torch.uint8))
            door = together("open a socket", open_door)
            doors = share((door.address, door.secret))
            together("reach the other ranks on its host", reach_lower_ranks)
            mesh, bucket_mesh = together("admit the other ranks", admit_higher_ranks)
            together("map the other ranks' memory", partial(stage.trade, mesh))
            undo.pop_all()
        return cls(mesh, bucket_mesh, stage)

    def gather(self, rows: Tensor, counts: Sequence[int]) -> Tensor:
        result = rows.new_empty((sum(counts), *rows.shape[1:]))
        row_bytes = bytes_in_row(rows)
        parts = as_bytes(result).split([count * row_bytes for count in counts])
        for start, stages in self._rounds(as_bytes(rows), max(counts) * row_bytes):
            for part, stage in zip(parts, stages, strict=True):
                piece = part[start : start + len(stage)]
                piece.copy_(stage[: len(piece)])
        return result

    def reduce(self, tensor: Tensor, op: Op) -> None:
        flat = tensor.view(-1)
        self._combine(flat, flat, 0, op)

    def reduce_scatter(self, rows: Tensor, counts: Sequence[int]) -> Tensor:
        result = rows.new_empty((counts[self.rank], *rows.shape[1:]))
        offset = [0, *accumulate(counts)][self.rank] * math.prod(rows.shape[1:])
        self._combine(rows.view(-1), result.view(-1), offset, "sum")
        return result

    def all_to_all(self, rows: Tensor, counts: Sequence[Sequence[int]]) -> Tensor:
        result = rows.new_empty((sum(theirs[self.rank] for theirs in counts), *rows.shape[1:]))
        row_bytes = bytes_in_row(rows)
        parts = as_bytes(result).split([theirs[self.rank] * row_bytes for theirs in counts])
        offsets = [sum(theirs[: self.rank]) * row_bytes for theirs in counts]
        for start, stages in self._rounds(as_bytes(rows), max(map(sum, counts)) * row_bytes):
            for part, offset, stage in zip(parts, offsets, stages, strict=True):
                low, high = max(start, offset), min(start + len(stage), offset + len(part))
                if low < high:
                    part[low - offset : high - offset].copy_(stage[low - start : high - start])
        return result

    def start_gather(self, parts: Sequence[Tensor]) -> Wait:
        for source, part in enumerate(parts):
            self.broadcast(part, source)
        return lambda: None

    def barrier(self) -> None:
        self.mesh.share()

    def share_memory(self, nbytes: int) -> list[Tensor]:
        return share_memory(self.mesh, nbytes)

    def broadcast(self, tensor: Tensor, source: int) -> None:
        data = as_bytes(tensor)
        for start, stages in self._rounds(data if self.rank == source else data[:0], len(data)):
            if self.rank != source:
                piece = data[start : start + STAGE_BYTES]
                piece.copy_(stages[source][: len(piece)])

    def buffer(self, numel: int, dtype: torch.dtype, device: torch.device) -> FlatBuffer:
        return SharedBuffer(numel, dtype)

    def start_average(self, buffers: Sequence[FlatBuffer], background: bool) -> Wait:
        return self._lane.start(buffers, background)

    def close(self) -> None:
        self.mesh.close()
        self._lane.close()

    def _rounds(self, mine: Tensor, longest: int) -> Iterator[tuple[int, list[Tensor]]]:
        """Stage `mine` piece by piece, and yield each piece's offset with what every rank staged."""
        step = STAGE_BYTES // mine.element_size()
        for start in range(0, longest, step):
            self._halves.reverse()
            stages = [stage.view(mine.dtype) for stage in self._halves[0]]
            piece = mine[start : start + step]
            stages[self.rank][: len(piece)].copy_(piece)
            self.mesh.share()
            yield start, stages

    def _combine(self, mine: Tensor, result: Tensor, offset: int, op: Op) -> None:
        """Fill `result` with all ranks' elements from `offset` on, combined in rank order."""
        combine = COMBINE[op]
        for start, stages in self._rounds(mine, len(mine)):
            low, high = max(start, offset), min(start + len(stages[0]), offset + len(result))
            if low < high:
                first, second, *rest = (stage[low - start : high - start] for stage in stages)
                total = combine(first, second, out=result[low - offset : high - offset])
                for term in rest:
                    combine(total, term, out=total)


class _BucketLane:
    """Averages buckets in order, on sockets of its own: in a thread while backward runs, otherwise in place."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._watcher, self._may_spin = mesh.watcher, mesh.may_spin
        self._jobs: queue.SimpleQueue[tuple[Sequence[FlatBuffer], Future] | None] = queue.SimpleQueue()
        self._relay: Relay | None = None
        self._last: Future | None = None

    def start(self, buffers: Sequence[FlatBuffer], background: bool) -> Wait:
        if not background:
            if self._last is not None:
                self._wait(self._last)
            self._average(buffers, self._watcher, self._may_spin)
            return lambda: None
        if self._last is None:
            threading.Thread(target=self._work, name="ddpx-buckets", daemon=True).start()
        self._last = Future()
        self._jobs.put((buffers, self._last))
        return partial(self._wait, self._last)

    def close(self) -> None:
        self._jobs.put(None)
        self._mesh.close()

    def waited(self, seconds: float) -> None:
        """The thread waits patiently: the rank's own wait for it is the one that is watched."""

    def lost(self, rank: int | None) -> NoReturn:
        raise _PeerLost(rank)

    def _average(self, buffers: Sequence[FlatBuffer], watcher: Watcher, may_spin: bool) -> None:
        self._mesh.watcher, self._mesh.may_spin = watcher, may_spin
        shared = [buffer for buffer in buffers if isinstance(buffer, SharedBuffer)]
        for start in range(0, len(shared), _BUCKETS_PER_ROUND):
            average(self._mesh, shared[start : start + _BUCKETS_PER_ROUND])
        if private := [buffer for buffer in buffers if not isinstance(buffer, SharedBuffer)]:
            self._relay = self._relay or Relay(self._mesh)
            self._relay.average(private)

    def _work(self) -> None:
        while (job := self._jobs.get()) is not None:
            buffers, future = job
            try:
                self._average(buffers, self, may_spin=False)
                future.set_result(None)
            except Exception as error:
                future.set_exception(error)
            del job, buffers  # or the last bucket would stay mapped

    def _wait(self, future: Future) -> None:
        start = time.perf_counter()
        while wait([future], POLL_SECONDS).not_done:
            self._watcher.waited(time.perf_counter() - start)
        if isinstance(error := future.exception(), _PeerLost):
            self._watcher.lost(error.args[0])
        future.result()


class _PeerLost(Exception):
    pass
