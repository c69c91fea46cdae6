"""Which rank holds which rows of a table. No communication happens here."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor


@dataclass(frozen=True)
class Partition:
    counts: tuple[int, ...]  # the rows of each rank
    block: int = 0  # if not 0, blocks of this many rows are dealt out in turn; otherwise a rank holds one range

    @classmethod
    def of(cls, rows: int, size: int, book: Sequence[int] | None = None, block: int = 0) -> "Partition":
        if book is not None:
            if len(book) != size:
                raise ValueError(f"partition_book has {len(book)} entries, but there are {size} ranks.")
            return cls(tuple(book))
        turn = block or 1
        rounds, rest = divmod(rows, turn * size)
        return cls(tuple(rounds * turn + min(max(rest - rank * turn, 0), turn) for rank in range(size)), block)

    def offset(self, rank: int) -> int:
        """The rank's first row."""
        return min(rank * self.block, sum(self.counts)) if self.block else sum(self.counts[:rank])

    def rows_of(self, rank: int, start: int = 0, stop: int | None = None) -> Tensor:
        """The ids of the rank's rows `start` to `stop`, which ascend."""
        count = self.counts[rank]
        local = torch.arange(min(start, count), count if stop is None else min(stop, count), device="cpu")
        return self.ids_of(rank, local)

    def ids_of(self, rank: int, local: Tensor) -> Tensor:
        if not self.block:
            return local + self.offset(rank)
        return (local // self.block * len(self.counts) + rank) * self.block + local % self.block

    def locate(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Each id's owner, and its place among that owner's rows."""
        if self.block:
            blocks, size = ids // self.block, len(self.counts)
            return blocks % size, blocks // size * self.block + ids % self.block
        bounds = torch.tensor([0, *accumulate(self.counts)], device=ids.device)
        owners = torch.searchsorted(bounds[1:], ids, right=True)
        return owners, ids - bounds[owners]


def check_layout(rows: int, book: Sequence[int] | None, block: int) -> None:
    """All that can be checked before the number of ranks is known."""
    if type(block) is not int or block < 0:
        raise ValueError(f"round_robin_size must be a number of rows, or 0 for none, not {block!r}.")
    if book is None:
        return
    if block:
        raise ValueError("partition_book and round_robin_size are two different layouts. Give one.")
    if any(count < 0 for count in book):
        raise ValueError(f"partition_book must hold each rank's number of rows, not {list(book)}.")
    if sum(book) != rows:
        raise ValueError(f"partition_book {list(book)} adds up to {sum(book)} rows, but the table has {rows}.")
