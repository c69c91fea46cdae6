"""Memory that the ranks of one host share, and the in-place average over it."""

import os
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_ddpx.comm.mesh import Mesh
from lightning_ddpx.comm.transport import FlatBuffer, as_bytes

# One piece from each of two ranks fits a core's L2 cache, so only the first pass over it reads main memory.
PIECE_BYTES = 128 * 1024

_Piece = tuple[Any, Sequence[Any], Sequence[Any]]  # this rank's, the others', and those of them that get the mean


class SharedBuffer(FlatBuffer):
    """A flat tensor in an anonymous file: outside /dev/shm, and gone with the last process that maps it."""

    def __init__(self, numel: int, dtype: torch.dtype) -> None:
        self.peers: dict[int, Tensor] = {}
        super().__init__(numel, dtype, torch.device("cpu"))

    def renew(self) -> None:
        file = self._file = os.memfd_create("lightning_ddpx")
        self._close_file = weakref.finalize(self, os.close, file)
        os.ftruncate(file, self._nbytes)
        self._mapping = self._map(file)
        # A storage of its own on the same memory, so that its users can be counted without the pieces below.
        with torch.inference_mode(False):
            self.tensor = torch.from_numpy(as_bytes(self._mapping).numpy()).view(self.dtype)[: self.numel]
        self._pieces: dict[Any, list[_Piece]] = {}  # for each value of `owners`

    @property
    def is_new(self) -> bool:
        """Whether the other ranks have yet to map this memory."""
        return self._close_file.alive

    def offer(self, mesh: Mesh) -> None:
        mesh.send(files=[self._file] if self.is_new else [])
        self._close_file()

    def accept(self, mesh: Mesh) -> None:
        for rank, file in mesh.receive_files().items():
            try:
                self.peers[rank] = self._map(file)
            finally:
                os.close(file)
        self.peers[mesh.rank] = self._mapping
        self._pieces = {}

    def average_share(self, rank: int) -> None:
        """Average this rank's share and write it to every rank, which keeps replicas identical bit for bit."""
        if self.owners not in self._pieces:
            self._pieces[self.owners] = list(self._cut(rank))
        pieces, scale = self._pieces[self.owners], 1 / len(self.peers)
        if self.dtype.itemsize < 4:  # a sum in half precision would round at each term, and could overflow
            for mine, others, receivers in pieces:
                mine.copy_(torch.stack([mine, *others]).sum(0, dtype=torch.float32).mul_(scale))
                for receiver in receivers:
                    receiver.copy_(mine)
            return
        with np.errstate(all="ignore"):
            for mine, others, receivers in pieces:
                for other in others:
                    np.add(mine, other, mine)
                np.multiply(mine, scale, mine)
                for receiver in receivers:
                    receiver[:] = mine

    def _cut(self, rank: int) -> Iterator[_Piece]:
        size, line = len(self.peers), 64 // self.dtype.itemsize
        for start, stop, owner in self.owners or [(0, self.numel, None)]:
            if owner is None:
                share = -(-(stop - start) // (size * line)) * line  # whole cache lines, so no two ranks write to one
                start, stop = min(start + rank * share, stop), min(start + (rank + 1) * share, stop)
            elif owner != rank:
                continue
            shares = [self.peers[(rank + step) % size][start:stop] for step in range(size)]
            for parts in zip(*(part.split(PIECE_BYTES // self.dtype.itemsize) for part in shares), strict=True):
                # NumPy's calls cost less than torch's, which counts on pieces this small. It has no bfloat16.
                mine, *others = [part.numpy() for part in parts] if self.dtype.itemsize >= 4 else parts
                yield mine, others, others if owner is None else ()

    @property
    def _nbytes(self) -> int:
        return max(self.numel, 1) * self.dtype.itemsize

    def _map(self, file: int) -> Tensor:
        # Unlike `mmap.mmap`, this keeps no descriptor open per mapping.
        with torch.inference_mode(False):
            storage = torch.UntypedStorage.from_file(f"/proc/self/fd/{file}", shared=True, nbytes=self._nbytes)
            return torch.empty(0, dtype=self.dtype, device="cpu").set_(storage)  # type: ignore[arg-type]


def average(mesh: Mesh, buffers: Sequence[SharedBuffer]) -> None:
    """Replace each buffer by its mean over the ranks."""
    news = mesh.share(bytes(buffer.is_new for buffer in buffers))
    for buffer, *is_new in zip(buffers, *news, strict=True):
        if any(is_new):
            buffer.offer(mesh)
            buffer.accept(mesh)
    for buffer in buffers:
        buffer.average_share(mesh.rank)
    mesh.share()
