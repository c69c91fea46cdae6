"""Cuts one order of samples into steps, and each step into a batch for every rank. No communication happens here."""

import threading
import zlib
from collections.abc import Iterator, Sequence, Sized
from dataclasses import dataclass
from itertools import cycle, islice, pairwise
from typing import Any, NamedTuple

# A loader fetches ahead of its training, but never this far. Older steps go, so that an endless pass has a fixed size.
KEPT_STEPS = 4096


@dataclass(frozen=True)
class Rule:
    """How an order is cut.

    Args:
        batch_size: None if the order holds whole batches.
        is_strided: Whether rank r gets rows r, r + W, ... of a step. Otherwise its rows are neighbours.
        drop_last: Whether a last step that is not full is dropped.
    """

    rank: int
    ranks: int
    batch_size: int | None
    is_strided: bool = False
    drop_last: bool = False

    @property
    def items_per_step(self) -> int:
        return self.ranks * (self.batch_size or 1)

    def cut(self, items: list[Any]) -> list[Any]:
        """Each rank's batch of one step, or None."""
        if self.batch_size is None:
            return items + [None] * (self.ranks - len(items))
        if self.is_strided:
            return [items[rank :: self.ranks] or None for rank in range(self.ranks)]
        starts = range(0, self.items_per_step, self.batch_size)
        return [items[start : start + self.batch_size] or None for start in starts]

    def count_steps(self, items: int) -> int:
        full, rest = divmod(items, self.items_per_step)
        return full + (rest > 0 and not self.drop_last)

    def count_own(self, items: int) -> int:
        """The rows, or whole batches, that this rank gets."""
        full, rest = divmod(items, self.items_per_step)
        last = None if self.drop_last else self.cut(list(range(rest)))[self.rank]
        if self.batch_size is None:
            return full + (last is not None)
        return full * self.batch_size + len(last or ())


class Hand(NamedTuple):
    """What one rank gets in one step."""

    batch: Any  # indices, or None
    sizes: tuple[int, ...] | None = None  # of all ranks' batches, if they differ
    padded: Any = None  # its batch in a padded step, if that changes any rank's. The same object if not this one's
    pads_to_one_size: bool = True
    digest: int = 0  # of the order so far


class Piece(NamedTuple):
    """Rows of a padded batch that all count, or are all padding, on each rank."""

    rows: slice
    padding_on: tuple[int, ...]


class Deal:
    """One pass over an order, which is drawn only as far as it is needed. A loader's thread may read it too."""

    def __init__(
        self,
        order: Iterator[Any],
        rule: Rule,
        length: int | None = None,
        *,
        is_checked: bool = False,
        keeps_all: bool = True,
    ) -> None:
        self.rule, self._is_one_step = rule, length is not None and rule.count_steps(length) == 1
        self._order, self._is_checked, self._keeps_all = order, is_checked, keeps_all
        self._hands: dict[int, Hand] = {}
        self._steps = self._digest = 0
        self._first_step: list[Any] = []
        self._fixed_size: int | None = None  # of whole batches, while they seem to have one
        self._lock = threading.Lock()

    def __iter__(self) -> Iterator[Any]:
        """This rank's batches."""
        step = 0
        while (hand := self.hand(step)) is not None:
            if hand.batch is not None:
                yield hand.batch
            step += 1

    @property
    def has_forgotten(self) -> bool:
        return len(self._hands) < self._steps

    def hand(self, step: int) -> Hand | None:
        """None after the end."""
        with self._lock:
            while self._steps <= step and self._deal_step():
                pass
            return self._hands.get(step)

    def _deal_step(self) -> bool:
        items = list(islice(self._order, self.rule.items_per_step))
        if not self.rule.count_steps(len(items)):
            return False
        self._first_step = self._first_step or items
        if self._is_checked:
            self._digest = digest(items, self._digest)
        self._hands[self._steps] = self._hand_of(self.rule.cut(items))
        self._steps += 1
        if not self._keeps_all:
            self._hands.pop(self._steps - KEPT_STEPS - 1, None)
        return True

    def _hand_of(self, batches: list[Any]) -> Hand:
        sizes, mine = tuple(map(_size, batches)), batches[self.rule.rank]
        if not self._steps and (len(set(sizes)) == 1 or self._is_one_step):
            self._fixed_size = max(sizes)
        elif max(sizes) > (self._fixed_size or 0):
            self._fixed_size = None
        if len(set(sizes)) == 1:
            return Hand(mine, digest=self._digest)
        if self.rule.batch_size is None:
            return Hand(mine, sizes, self._padded_whole(mine, sizes), bool(self._fixed_size), self._digest)
        return Hand(mine, sizes, pad(batches, self._first_step)[self.rule.rank], digest=self._digest)

    def _padded_whole(self, mine: Any, sizes: tuple[int, ...]) -> Any:
        """A batch sampler decides which rows fit together, and if its sizes vary, how many."""
        if not self._fixed_size and 0 not in sizes:
            return None
        if not sizes[self.rule.rank]:
            mine = self._first_step[sizes[: self.rule.rank].count(0) % len(self._first_step)]
        return list(islice(cycle(mine), max(sizes))) if self._fixed_size and _size(mine) != max(sizes) else mine


def pad(batches: Sequence[Any], spare: Sequence[Any]) -> list[list[Any]]:
    """Fill each batch up to the largest, from the start of `spare` on, as `DistributedSampler` does."""
    size, supply = max(map(_size, batches)), cycle(spare)
    return [one if _size(one) == size else [*(one or ()), *islice(supply, size - _size(one))] for one in batches]


def deal_cycle(order: list[Any], rule: Rule, turn: int, may_shrink: bool) -> list[Hand]:
    """For a loader that starts again before its epoch ends, in which every rank needs a batch in every step.

    If `may_shrink`, a rank without one takes a row from the step before. Otherwise rows repeat, others in each turn.
    """
    starts = range(0, rule.count_steps(len(order)) * rule.items_per_step, rule.items_per_step)
    steps = [rule.cut(order[start : start + rule.items_per_step]) for start in starts]
    without = [rank for rank, batch in enumerate(steps[-1]) if batch is None] if steps else []
    for number, rank in enumerate(without):
        spare = turn * len(without) + number
        if may_shrink and rule.is_strided and len(steps) > 1 and len(steps[-2][rank]) > 1:
            steps[-1][rank] = [steps[-2][rank].pop()]
        elif rule.batch_size is None:
            steps[-1][rank] = order[spare % len(order)]
        else:
            size = _size(steps[-1][0])
            steps[-1][rank] = [order[(spare * size + row) % len(order)] for row in range(size)]

    hands = []
    for batches in steps:
        sizes, mine = tuple(map(_size, batches)), batches[rule.rank]
        if len(set(sizes)) == 1:
            hands.append(Hand(mine))
        else:
            hands.append(Hand(mine, sizes, None if rule.batch_size is None else pad(batches, order)[rule.rank]))
    return hands


def split_evenly(sizes: Sequence[int]) -> list[Piece]:
    """The fewest pieces of a step in which all ranks have equally many rows, and none mixes real ones with padding."""
    return [
        Piece(slice(start, stop), tuple(rank for rank, size in enumerate(sizes) if size < stop))
        for start, stop in pairwise(sorted({0, *sizes}))
    ]


def whole_in_turn(sizes: Sequence[int]) -> list[Piece]:
    """Pieces in which each rank's batch counts once, whole, and beside nearly all rows of the other ranks."""
    return [
        Piece(slice(own), tuple(rank for rank, size in enumerate(sizes) if size != own))
        for own in sorted(set(sizes) - {0}, reverse=True)
    ]


def digest(items: list[Any], earlier: int = 0) -> int:
    plain = items if items and type(items[0]) is int else list(map(as_plain, items))
    return zlib.crc32(repr(plain).encode(), earlier)


def as_plain(item: Any) -> Any:
    item = item.tolist() if hasattr(item, "tolist") else item
    return tuple(map(as_plain, item)) if isinstance(item, list | tuple) else item


def _size(batch: Any) -> int:
    return 0 if batch is None else len(batch) if isinstance(batch, Sized) else 1
