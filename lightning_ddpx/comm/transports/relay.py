"""Averages tensors where they lie, by passing cache-sized pieces through a little shared memory."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import numpy as np
import torch

from lightning_ddpx.comm.transports.base import FlatBuffer
from lightning_ddpx.comm.transports.memory import average_into, pieces_of, share_memory, shares_of
from lightning_ddpx.comm.transports.mesh import Mesh

SLOT_BYTES = 256 * 1024


class Relay:
    """Each rank has a slot for every rank: for its terms of another's piece, and for the mean of its own.

    Rounds alternate between two sets of slots, and a round's means are collected in the next: one barrier a round.
    """

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._memory = share_memory(mesh, 2 * mesh.size * SLOT_BYTES)
        self._slots: dict[torch.dtype, list[list[Any]]] = {}

    def average(self, buffers: Sequence[FlatBuffer]) -> None:
        for dtype in dict.fromkeys(buffer.dtype for buffer in buffers):
            work: list[list[tuple[Any, bool]]] = [[] for _ in range(self._mesh.size)]
            for buffer in (one for one in buffers if one.dtype == dtype):
                for rank, pieces in enumerate(work):
                    for start, stop, for_all in shares_of(buffer, rank, len(work)):
                        pieces += [(piece, for_all) for piece in pieces_of(buffer.tensor[start:stop], SLOT_BYTES)]
            with np.errstate(all="ignore"):
                self._run(work, self._slots_of(dtype))

    def _run(self, work: list[list[tuple[Any, bool]]], slots: list[list[Any]]) -> None:
        """`work` holds for each rank the pieces that it averages, and whether all ranks get their means."""
        me, size = self._mesh.rank, self._mesh.size
        others = [(me + step) % size for step in range(1, size)]
        idle: tuple[tuple[Any, bool], ...] = ((None, False),) * size
        before = idle
        for turn, jobs in enumerate([*zip_longest(*work, fillvalue=idle[0]), idle]):
            now, later = turn % 2 * size, (turn + 1) % 2 * size
            for rank in others:
                if (piece := jobs[rank][0]) is not None:
                    slots[me][now + rank][: len(piece)] = piece
            self._mesh.share()
            for rank in others:
                piece, for_all = before[rank]
                if for_all:
                    piece[:] = slots[rank][now + rank][: len(piece)]
            piece, for_all = jobs[me]
            if piece is not None:
                terms = [slots[rank][now + me][: len(piece)] for rank in others]
                average_into(piece, terms, [slots[me][later + me][: len(piece)]] if for_all else ())
            before = jobs

    def _slots_of(self, dtype: torch.dtype) -> list[list[Any]]:
        if dtype not in self._slots:
            self._slots[dtype] = [pieces_of(theirs.view(dtype), SLOT_BYTES) for theirs in self._memory]
        return self._slots[dtype]
