"""Sorts a rank's ids by owner, each distinct one once. No communication happens here."""

from typing import Any

import torch
from torch import Tensor

from lightning_ddpx.sharding.partition import Partition


class Route:
    def __init__(self, partition: Partition, ids: Tensor) -> None:
        self.ids, self.inverse = ids.unique(return_inverse=True)  # self.ids[self.inverse] is `ids`
        rows = sum(partition.counts)
        for extreme in self.ids[[0, -1]].tolist() if len(self.ids) else ():
            if not 0 <= extreme < rows:
                raise IndexError(f"id {extreme} is out of range for a table of {rows} rows.")
        self.owners, self.local = partition.locate(self.ids)
        if partition.block:
            self.owners, order = self.owners.sort(stable=True)
            self.ids, self.local, self.inverse = self.ids[order], self.local[order], order.argsort()[self.inverse]
        self._size = len(partition.counts)

    def counts(self, kept: Tensor | slice = slice(None)) -> list[int]:
        """How many ids go to each rank."""
        return self.owners[kept].bincount(minlength=self._size).tolist()

    def last_places(self) -> Tensor:
        """For each distinct id, where it last occurs in the flattened ids."""
        inverse = self.inverse.flatten()
        places = torch.arange(len(inverse), device=inverse.device)
        return torch.zeros_like(self.ids).scatter_reduce_(0, inverse, places, "amax")


def as_ids(ids: Any, device: torch.device) -> Tensor:
    if isinstance(ids, slice | tuple):
        raise TypeError(f"ids must be integers, in a tensor or a list, not a {type(ids).__name__}.")
    tensor = torch.as_tensor(ids)
    if tensor.numel() and (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool):
        raise TypeError(f"ids must be integers, not {tensor.dtype}.")
    return tensor.to(device, torch.long)
