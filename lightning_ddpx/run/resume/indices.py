"""Stands between a loader and its sampler, where batches can be skipped without being loaded."""

import copy
from collections import deque
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any

from lightning_ddpx.data.dealing import digest
from lightning_ddpx.run.patches import Double

Digests = tuple[int, int]  # of a pass's first batch, and of all so far


class Indices(Double):
    """Takes the place of the sampler that a loader's iterator reads. Its helper begins a pass over that sampler."""

    def __iter__(self) -> Iterator[Any]:
        return self.ddpx_helper(self.ddpx_original)

    def __len__(self) -> int:
        return len(self.ddpx_original)


class Draw:
    """One pass over a sampler. It skips when it is first read, as that is when a lazy sampler draws.

    Args:
        expected: What the skipped batches were. If the first is another, none is skipped: the sampler may resume by
            itself, and otherwise no place in its order is better than the start.
        is_checked: Whether to keep `digests`.
        after_skip: Is told whether the skipped batches were the expected ones.
    """

    def __init__(
        self,
        batches: Iterator[Any],
        is_checked: bool,
        skip: int = 0,
        expected: Digests | None = None,
        after_skip: Callable[[bool], None] = lambda _: None,
    ) -> None:
        self.is_held = False  # then it seems to be empty
        self.has_begun = False
        self.skipped = self.drawn = 0
        self.digests: deque[Digests] = deque()  # one for each batch that was drawn, and not yet taken
        self._batches, self._is_checked, self._after_skip = batches, is_checked, after_skip
        self._skip, self._expected = skip, expected
        self._last: Digests | None = None

    def __iter__(self) -> "Draw":
        return self

    def __next__(self) -> Any:
        if self.is_held:
            raise StopIteration
        if not self.has_begun:
            self.has_begun = True
            self._after_skip(self._skip_batches())
        batch = next(self._batches)
        self._count(batch)
        if self._last is not None:
            self.digests.append(self._last)
        return batch

    def _skip_batches(self) -> bool:
        if self._skip and self._expected is not None:
            first = [copy.copy(batch) for batch in islice(self._batches, 1)]
            self._batches = chain(first, self._batches)
            if not first or _digest_of(first[0], 0) != self._expected[0]:
                return False
        for batch in islice(self._batches, self._skip):
            self._count(batch)
        self.skipped = self.drawn
        return self._expected in (None, self._last)

    def _count(self, batch: Any) -> None:
        self.drawn += 1
        if self._is_checked:
            running = _digest_of(batch, 0 if self._last is None else self._last[1])
            self._last = running if self._last is None else self._last[0], running


def _digest_of(batch: Any, earlier: int) -> int:
    return digest(batch if type(batch) is list else [batch], earlier)
