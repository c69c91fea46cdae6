"""Sorts a rank's ids by owner, each distinct one once. No communication happens here."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from lightning_ddpx.sharding.host import moved
from lightning_ddpx.sharding.partition import Partition, constant


class Route:
    """On a GPU the host waits once, for all the numbers that it needs.

    Attributes:
        positions: Of the distinct ids, in ascending order. See `Partition.positions_of`.
        inverse: For each id, its place in `positions`.
        counts: How many of the distinct ids go to each rank.
    """

    def __init__(self, partition: Partition, ids: Tensor, padding_idx: int | None = None) -> None:
        starts, rows = partition.starts, partition.starts[-1]
        padding = rows if padding_idx is None else partition.position_of(padding_idx)
        positions, self.inverse = _distinct(partition.positions_of(ids), filling=rows)

        places = torch.searchsorted(positions, constant((*starts, padding, min(padding + 1, rows)), ids.device))
        extremes = [extreme[None] for extreme in ids.aminmax()] if ids.numel() else []
        numbers = torch.cat([places, *extremes]).tolist()
        *self._bounds, self._padding, after_padding = numbers[: len(places)]
        for extreme in numbers[len(places) :]:
            if not 0 <= extreme < rows:
                raise IndexError(f"id {extreme} is out of range for a table of {rows} rows.")

        self._has_padding = after_padding > self._padding
        self.counts = [stop - start for start, stop in pairwise(self._bounds)]
        self.positions = positions[: self._bounds[-1]]
        first_rows = constant(starts, ids.device)
        self.owners = torch.searchsorted(first_rows[1:], self.positions, right=True)
        self.local = self.positions - first_rows[self.owners]

    def counts_without_padding(self) -> list[int]:
        holds_padding = [self._has_padding and start <= self._padding < stop for start, stop in pairwise(self._bounds)]
        return [count - holds for count, holds in zip(self.counts, holds_padding, strict=True)]

    def without_padding(self, rows: Tensor) -> Tensor:
        """Of a row for each distinct id."""
        return torch.cat([rows[: self._padding], rows[self._padding + 1 :]]) if self._has_padding else rows

    def last_places(self) -> Tensor:
        """For each distinct id, where it last occurs in the flattened ids."""
        inverse = self.inverse.flatten()
        places = torch.arange(len(inverse), device=inverse.device)
        return torch.zeros_like(self.positions).scatter_reduce_(0, inverse, places, "amax")


def as_ids(ids: Any, device: torch.device) -> Tensor:
    if isinstance(ids, slice | tuple):
        raise TypeError(f"ids must be integers, in a tensor or a list, not a {type(ids).__name__}.")
    tensor = torch.as_tensor(ids)
    if tensor.numel() and (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool):
        raise TypeError(f"ids must be integers, not {tensor.dtype}.")
    return moved(tensor, device).long()


def _distinct(values: Tensor, filling: int) -> tuple[Tensor, Tensor]:
    """As `unique` with its inverse, but filled up to the size of `values`, so that the host need not know how many."""
    ascending, order = values.flatten().sort()
    places = (ascending.diff(prepend=ascending[:1]) != 0).cumsum(0)
    distinct = torch.full_like(ascending, filling).scatter_(0, places, ascending)
    return distinct, torch.empty_like(places).scatter_(0, order, places).view(values.shape)
