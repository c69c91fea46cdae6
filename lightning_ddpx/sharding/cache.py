"""A bounded cache of other ranks' rows.

Nothing announces a write through `.data`, as weight averaging makes, so a cached row is not trusted by its age. Its
fingerprint goes to the owner with its id, and the owner sends the row only if its own differs.
"""

import functools
import math

import torch
from torch import Tensor

_WORDS = {1: torch.int8, 2: torch.int16}


class RowCache:
    """The least recently used rows leave first, and a lookup never evicts a row that it has itself used."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.hits = self.requests = 0
        self._clock = 0
        self._rows = torch.empty(0, device="cpu")

    def find(self, ids: Tensor, like: Tensor) -> tuple[Tensor, Tensor]:
        """Each id's slot, or -1, and the fingerprint of the row there."""
        if len(self._rows) == 0 or (self._rows.dtype, self._rows.device) != (like.dtype, like.device):
            with torch.inference_mode(False):
                self._rows = like.new_zeros((self.capacity, *like.shape[1:]))
                self._ids, self._used = (ids.new_full((self.capacity,), -1) for _ in range(2))
                self._prints = ids.new_zeros((self.capacity, 2))
        held, order = self._ids.sort()
        slots = order[torch.searchsorted(held, ids).clamp(max=self.capacity - 1)]
        return torch.where(self._ids[slots] == ids, slots, -1), self._prints[slots]

    def complete(self, ids: Tensor, slots: Tensor, was_sent: Tensor, sent: Tensor, remote: Tensor) -> Tensor:
        """The rows of all `ids`, from those that were sent and the cache, which then takes in the new remote ones."""
        rows = sent.new_empty((len(ids), *sent.shape[1:]))
        rows[was_sent], rows[~was_sent] = sent, self._rows[slots[~was_sent]]
        self.hits += len(ids) - len(sent)
        self.requests += int(remote.sum())

        self._clock += 1
        self._used[slots[slots >= 0]] = self._clock
        free = self._used.argsort()[: int((self._used < self._clock).sum())]
        new = (remote & (slots < 0)).nonzero()[: len(free), 0]
        slots = slots.index_put((new,), free[: len(new)])
        stored = was_sent & (slots >= 0)
        slots = slots[stored]
        self._ids[slots], self._rows[slots], self._used[slots] = ids[stored], rows[stored], self._clock
        self._prints[slots] = fingerprints(rows[stored])
        return rows


def fingerprints(rows: Tensor) -> Tensor:
    """Two random linear hashes of each row's bits. Two different rows share both with a chance below 2^-64."""
    flat = rows.reshape(len(rows), math.prod(rows.shape[1:]))
    words = flat.view(_WORDS.get(rows.element_size(), torch.int32)).long()
    return torch.stack([(words * factors).sum(1) for factors in _factors(words.shape[1], rows.device)], 1)


@functools.cache
def _factors(width: int, device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(-(2**63), 2**63 - 1, (2, width), generator=generator, device="cpu").to(device)
