"""Before each batch the ranks vote on what comes next, so that all take the same number of steps."""

import pickle
from collections.abc import Callable
from typing import Any

from torch.utils._pytree import tree_leaves

from lightning_ddpx.comm.objects import broadcast_bytes, dumps
from lightning_ddpx.comm.reports import RankError
from lightning_ddpx.comm.team import Team

Item = tuple[Any, int, int]  # a batch, its index, and its loader's index
_AS_BEFORE = b"."  # no pickle is this short
IDLE = object()  # the batch of a rank that sits an evaluation step out


class Terminated(Exception):
    """Raised on every rank at the same batch, once any has received SIGTERM."""


class Feed:
    """Draws from `fetch`, which returns this rank's next item or None, and whether that was its last."""

    def __init__(self, team: Team, fetch: Callable[[], tuple[Item | None, bool]]) -> None:
        self.done = False  # whether the current step is the last on every rank
        self.active: list[int] = []  # the ranks that have a batch in it
        self._team, self._fetch = team, fetch
        self._held: tuple[Item | None, bool] | None = None
        self._idle = False
        self._fillers: bytes | None = None
        self._lent_shapes: list[Any] | None = None
        self._last_batch: Any = None

    def next_to_train(self) -> Item:
        """A rank without a batch gets a filler, so that its hooks, optimizers and counters keep pace."""
        item, is_last = self._fetch()
        has_batch = item is not None and item[0] is not None
        votes = self._vote("fetching a training batch", (item is not None, has_batch, is_last or item is None))
        self.active = [rank for rank, (_, has_batch, _) in enumerate(votes) if has_batch]
        self.done = all(is_last for _, _, is_last in votes)
        if not any(has_item for has_item, _, _ in votes):
            raise StopIteration
        batch = item[0] if item is not None else None
        if has_batch:
            self._last_batch = batch
        if 0 < len(self.active) < self._team.size:
            self._borrow(batch)
            if not has_batch:  # a fresh copy each time, since a step may change its batch
                batch = self._last_batch if self._fillers is None else pickle.loads(self._fillers)
                if batch is None:
                    raise RankError(f"Rank {self._team.rank} has no batch, and cannot borrow one that does not pickle.")
        return batch, 0, 0

    def next_to_evaluate(self) -> Item:
        """A rank without a batch gets `IDLE`. It runs none of the user's code, so nothing can be counted twice."""
        item, is_last = self._held = self._held or self._fetch()
        position = None if item is None else (item[2], item[1])
        with self._team.stand_by(self._idle):
            votes = self._vote("fetching an evaluation batch", (position, is_last))
        if (first := min((theirs for theirs, _ in votes if theirs is not None), default=None)) is None:
            raise StopIteration
        self.active = [rank for rank, (theirs, _) in enumerate(votes) if theirs == first]
        self.done = all(theirs is None or (theirs == first and is_last) for theirs, is_last in votes)
        self._idle = position != first
        if item is None or self._idle:
            return IDLE, first[1], first[0]
        self._held = None
        return item

    def _vote(self, call: str, facts: tuple) -> list[tuple]:
        votes = self._team.exchange(call, (self._team.monitor.terminated_at is not None, *facts))
        if any(vote[0] for vote in votes):
            raise Terminated
        return [vote[1:] for vote in votes]

    def _borrow(self, batch: Any) -> None:
        """A filler has the shapes of the first active rank's batch, which is sent again only when they change."""
        shapes, data = None, _AS_BEFORE
        if self._team.rank == self.active[0] and (shapes := list(map(_shape, tree_leaves(batch)))) != self._lent_shapes:
            try:
                data = dumps(batch)
            except (pickle.PicklingError, TypeError, AttributeError):
                data = b""  # then each rank repeats a batch of its own
        self._lent_shapes = shapes
        if (data := broadcast_bytes(self._team, "lending a batch", data, self.active[0])) != _AS_BEFORE:
            self._fillers = data or None


def _shape(leaf: Any) -> Any:
    """For an object that cannot be looked into, something that equals nothing else."""
    return None if leaf is None or isinstance(leaf, str | bytes | int | float) else getattr(leaf, "shape", object())
