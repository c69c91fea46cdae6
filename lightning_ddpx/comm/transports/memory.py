"""Memory that the ranks of one host share, and the in-place average over it."""

import os
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_ddpx.comm.transports.base import FlatBuffer, as_bytes
from lightning_ddpx.comm.transports.mesh import Mesh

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

    def trade(self, mesh: Mesh) -> None:
        """All ranks call it together. Each maps what is new of the others' memory."""

        def map_peer(rank: int, file: int) -> None:
            self.peers[rank] = self._map(file)

        mesh.trade_files(self._file if self.is_new else None, map_peer)
        self._close_file()
        self.peers[mesh.rank] = self._mapping
        self._pieces = {}

    def average_share(self, rank: int) -> None:
        """Average this rank's share and write it to every rank, which keeps replicas identical bit for bit."""
        if self.owners not in self._pieces:
            self._pieces[self.owners] = list(self._cut(rank))
        with np.errstate(all="ignore"):
            for piece in self._pieces[self.owners]:
                average_into(*piece)

    def _cut(self, rank: int) -> Iterator[_Piece]:
        size = len(self.peers)
        for start, stop, for_all in shares_of(self, rank, size):
            shares = [self.peers[(rank + step) % size][start:stop] for step in range(size)]
            for mine, *others in zip(*(pieces_of(share, PIECE_BYTES) for share in shares), strict=True):
                yield mine, others, others if for_all else ()

    @property
    def _nbytes(self) -> int:
        return max(self.numel, 1) * self.dtype.itemsize

    def _map(self, file: int) -> Tensor:
        # Unlike `mmap.mmap`, this keeps no descriptor open per mapping.
        with torch.inference_mode(False):
            storage = torch.UntypedStorage.from_file(f"/proc/self/fd/{file}", shared=True, nbytes=self._nbytes)
            return torch.empty(0, dtype=self.dtype, device="cpu").set_(storage)  # type: ignore[arg-type]


def share_memory(mesh: Mesh, nbytes: int) -> list[Tensor]:
    """For each rank, new bytes that all ranks see."""
    buffer = SharedBuffer(nbytes, torch.uint8)
    buffer.trade(mesh)
    return [buffer.peers[rank] for rank in range(mesh.size)]


def average(mesh: Mesh, buffers: Sequence[SharedBuffer]) -> None:
    """Replace each buffer by its mean over the ranks."""
    news = mesh.share(bytes(buffer.is_new for buffer in buffers))
    for buffer, *is_new in zip(buffers, *news, strict=True):
        if any(is_new):
            buffer.trade(mesh)
    for buffer in buffers:
        buffer.average_share(mesh.rank)
    mesh.share()


def shares_of(buffer: FlatBuffer, rank: int, size: int) -> Iterator[tuple[int, int, bool]]:
    """The spans that `rank` averages, and whether the other ranks get their means."""
    line = 64 // buffer.dtype.itemsize
    for start, stop, owner in buffer.owners or [(0, buffer.numel, None)]:
        if owner is None:
            share = -(-(stop - start) // (size * line)) * line  # whole cache lines, so no two ranks write to one
            yield min(start + rank * share, stop), min(start + (rank + 1) * share, stop), True
        elif owner == rank:
            yield start, stop, False


def pieces_of(flat: Tensor, nbytes: int) -> list[Any]:
    """NumPy's calls cost less than torch's, which counts on pieces this small. But it has no bfloat16."""
    whole, step = flat.numpy() if flat.dtype.itemsize >= 4 else flat, nbytes // flat.dtype.itemsize
    return [whole[start : start + step] for start in range(0, len(flat), step)]


def average_into(mine: Any, others: Sequence[Any], receivers: Sequence[Any]) -> None:
    scale = 1 / (1 + len(others))
    if isinstance(mine, Tensor):  # a sum in half precision would round at each term, and could overflow
        mine.copy_(torch.stack([mine, *others]).sum(0, dtype=torch.float32).mul_(scale))
    else:
        for other in others:
            np.add(mine, other, mine)
        np.multiply(mine, scale, mine)
    for receiver in receivers:
        receiver[:] = mine
