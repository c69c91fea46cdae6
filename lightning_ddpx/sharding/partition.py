"""Which rank holds which rows of a table. No communication happens here."""

import functools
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

    @property
    def starts(self) -> tuple[int, ...]:
        """The position of each rank's first row, and last the number of rows."""
        return tuple(accumulate(self.counts, initial=0))

    def positions_of(self, ids: Tensor) -> Tensor:
        """Where each row would lie if the ranks' rows were joined in rank order."""
        if not self.block:
            return ids
        blocks, size = ids // self.block, len(self.counts)
        return constant(self.starts, ids.device)[blocks % size] + blocks // size * self.block + ids % self.block

    def position_of(self, row: int) -> int:
        return int(self.positions_of(torch.tensor([row], device="cpu"))) if self.block else row


@functools.lru_cache(maxsize=256)
def constant(numbers: tuple[int, ...], device: torch.device) -> Tensor:
    """Kept, since the host would wait for each copy to a GPU."""
    return torch.tensor(numbers, device=device)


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
