"""Draws from a user's sampler so that every rank gets the same order, however the ranks are seeded."""

import contextlib
import copy
import pickle
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from numbers import Integral
from typing import Any

import torch
from torch.utils.data import RandomSampler, SequentialSampler

from lightning_ddpx.comm.agree import first_difference
from lightning_ddpx.comm.calls import Call, Filler, Idle
from lightning_ddpx.comm.objects import broadcast_bytes
from lightning_ddpx.comm.team import Team
from lightning_ddpx.data.dealing import as_plain, digest
from lightning_ddpx.data.lengths import length_of
from lightning_ddpx.data.randomness import RandomState

_ORDER: Call[Any] = Call("drawing an order", filler=Filler.COUNTS, idle=Idle.MUST_CALL)
ORDERS_DIFFER = (
    "so sharing them out would lose some. If each rank has data of its own, set "
    "Trainer(use_distributed_sampler=False). If the sampler draws at random, give it one seed on all ranks, or set "
    'DDPXStrategy(uneven="pad") to share it out as ddp does.'
)


class Order:
    """One iteration of `source`, with random generators of its own. It ends at the source's length, as an epoch does.

    Args:
        chunk: How many items to draw at once, since swapping the generators takes longer than drawing one.
    """

    def __init__(self, source: Any, seed: int, chunk: int) -> None:
        self.name = type(source).__name__
        self._is_torchs = type(source) in (SequentialSampler, RandomSampler)  # then the seed settles all but the length
        self._chunk, self._is_agreed = chunk, False
        self._random_state = RandomState.seeded(seed)
        self._generators = [
            (part, torch.Generator().manual_seed(seed % 2**64))
            for part in layers(source)
            if isinstance(getattr(part, "generator", None), torch.Generator) or isinstance(part, RandomSampler)
        ]
        with self._drawing():
            items = iter(source)
            self.head = list(map(_snapshot, islice(items, 1)))  # drawn, and kept
            if self.head and not isinstance(self.head[0], Integral):
                items = map(_snapshot, items)
            self.length = length_of(source)  # only now, since some samplers count as they begin
        self._items: Iterator[Any] | None = items
        self._drawn = len(self.head)
        if self.length is not None:
            del self.head[self.length :]

    def __iter__(self) -> Iterator[Any]:
        position = 0
        while True:
            if not self._is_agreed:  # what is drawn may yet have to be put in rank 0's order
                self.draw_ahead(position + self._chunk)
            items = self.head[position : position + self._chunk] or self._draw(self._chunk)
            if not items:
                return
            position += len(items)
            yield from items

    def draw_ahead(self, count: int | None = None) -> None:
        """Until `head` has this many items, or all."""
        if count is None:
            self.head += self._draw(None)
            self.length = len(self.head)
        elif count > len(self.head):
            self.head += self._draw(count - len(self.head))

    def agree(self, team: Team, compared: int | None) -> bool:
        """Whether this rank had to take rank 0's order, since the sampler's chance cannot be seeded from here.

        Args:
            compared: How many of the first items to compare, or None for all.
        """
        self._is_agreed = True
        mine = self.length, None if self._is_torchs else digest(self.head[:compared])
        answers = team.exchange(_ORDER, mine).facts
        if (difference := first_difference(answers)) is None:
            return False
        if not self._is_torchs and all(length is not None for length, _ in answers.values()):
            self.draw_ahead()
            samples = sorted(Counter(_flatten(self.head)).items(), key=repr)
            if not first_difference(team.exchange(_ORDER, digest(samples)).facts):  # only their order differs
                self.head = pickle.loads(broadcast_bytes(team, _ORDER, pickle.dumps(self.head), 0))
                self.length = len(self.head)
                return team.rank != 0
        counts = f" ({difference.first[0]} and {difference.other[0]} of them)" if self._is_torchs else ""
        raise ValueError(
            f"{self.name} yields different samples on rank 0 and rank {difference.rank}{counts}, {ORDERS_DIFFER}"
        )

    def _draw(self, count: int | None) -> list[Any]:
        if self._items is None:
            return []
        left = None if self.length is None else self.length - self._drawn
        is_last = left is not None and (count is None or count >= left)
        with self._drawing():
            items = list(islice(self._items, max(left or 0, 0) if is_last else count))
            if is_last:  # a sampler may have something to do at its end, such as counting epochs
                next(self._items, None)
                self._items = None
        self._drawn += len(items)
        return items

    @contextlib.contextmanager
    def _drawing(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            undo.callback(RandomState.current().restore)
            for part, generator in self._generators:
                undo.callback(setattr, part, "generator", part.generator)
                part.generator = generator
            self._random_state.restore()
            yield
            self._random_state = RandomState.current()


def layers(sampler: Any) -> list[Any]:
    """It, and those that it draws from."""
    inner = getattr(sampler, "sampler", None)
    return [] if sampler is None else [sampler, *layers(None if inner is sampler else inner)]


def _snapshot(item: Any) -> Any:
    """A batch sampler may fill one list again and again."""
    return item.clone() if isinstance(item, torch.Tensor) else copy.copy(item)


def _flatten(order: list[Any]) -> Iterator[Any]:
    for item in map(as_plain, order):
        yield from item if isinstance(item, tuple) else [item]
