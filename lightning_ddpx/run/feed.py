"""Before each batch the ranks vote on what comes next, so that all take the same number of steps."""

import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

from lightning_ddpx._torch import tree_leaves
from lightning_ddpx.comm.calls import Call, Filler, Idle
from lightning_ddpx.comm.objects import broadcast_bytes, dumps
from lightning_ddpx.comm.reports import RankError
from lightning_ddpx.comm.team import Team
from lightning_ddpx.run.signals import Sigterm

Item = tuple[Any, int, int]  # a batch, its index, and its loader's index
Fetch = Callable[[], tuple[Item | None, bool]]  # this rank's next item or None, and whether that was its last
NO_BATCH = object()  # the batch of a rank that is idle in an evaluation step


class Turn(NamedTuple):
    """The outcome of a vote."""

    item: Item
    without_batch: tuple[int, ...]  # the ranks that have none of their own
    is_last: bool  # on every rank


class _TrainingVote(NamedTuple):
    has_sigterm: bool
    has_item: bool
    has_batch: bool  # a loader may yield None
    is_last: bool


class _EvaluationVote(NamedTuple):
    has_sigterm: bool
    position: tuple[int, int] | None  # of the rank's next batch: its loader's index, and its own
    is_last: bool


_TRAINING = Call("fetching a training batch", filler=Filler.COUNTS, idle=Idle.MUST_CALL, facts=_TrainingVote)
_EVALUATION = Call("fetching an evaluation batch", filler=Filler.COUNTS, idle=Idle.MUST_CALL, facts=_EvaluationVote)
_LENDING: Call[Any] = Call("lending a batch", filler=Filler.COUNTS, idle=Idle.MUST_CALL)
_AS_BEFORE, _UNPICKLABLE = b".", b""  # no pickle is this short


class TrainingFeed:
    """For one epoch. A rank without a batch borrows one, so that its hooks, optimizers and counters keep pace."""

    def __init__(self, team: Team, sigterm: Sigterm, fetch: Fetch) -> None:
        self._team, self._sigterm, self._fetch = team, sigterm, fetch
        self._borrowed = _UNPICKLABLE
        self._lent_shapes: list[Any] | None = None
        self._last_batch: Any = None

    def __next__(self) -> Turn:
        item, is_last = self._fetch()
        batch = None if item is None else item[0]
        mine = _TrainingVote(self._sigterm.is_pending, item is not None, batch is not None, is_last or item is None)
        votes = self._team.exchange(_TRAINING, mine).values()
        if any(vote.has_sigterm for vote in votes):
            raise self._sigterm.stop()
        if not any(vote.has_item for vote in votes):
            raise StopIteration

        if batch is not None:
            self._last_batch = batch
        have_batch = [vote.has_batch for vote in votes]
        without_batch = tuple(rank for rank, has_one in enumerate(have_batch) if not has_one)
        if without_batch and any(have_batch):
            self._lend(batch, lender=have_batch.index(True))
            if batch is None:
                batch = self._filler_batch()
        return Turn((batch, 0, 0), without_batch, all(vote.is_last for vote in votes))

    def _lend(self, batch: Any, lender: int) -> None:
        """A filler's batch has the shapes of the lender's, which is sent again only when they change."""
        shapes, data = None, _AS_BEFORE
        if self._team.rank == lender:
            shapes = [_shape(leaf) for leaf in tree_leaves(batch)]
            if shapes != self._lent_shapes:
                data = _pickled(batch)
        self._lent_shapes = shapes
        data = broadcast_bytes(self._team, _LENDING, data, lender)
        if data != _AS_BEFORE:
            self._borrowed = data

    def _filler_batch(self) -> Any:
        if self._borrowed != _UNPICKLABLE:
            return pickle.loads(self._borrowed)  # a fresh copy each time, since a step may change its batch
        if self._last_batch is None:
            raise RankError(f"Rank {self._team.rank} has no batch, and cannot borrow one that does not pickle.")
        return self._last_batch


class EvaluationFeed:
    """For one pass. A rank without a batch gets `NO_BATCH`, and runs no user code, so nothing counts twice."""

    def __init__(self, team: Team, sigterm: Sigterm, fetch: Fetch) -> None:
        self._team, self._sigterm, self._fetch = team, sigterm, fetch
        self._held: tuple[Item | None, bool] | None = None  # fetched, while other ranks finish an earlier loader

    def __next__(self) -> Turn:
        if self._held is None:
            self._held = self._fetch()
        item, is_last = self._held
        position = None if item is None else (item[2], item[1])
        votes = self._team.exchange(_EVALUATION, _EvaluationVote(self._sigterm.is_pending, position, is_last)).facts
        if any(vote.has_sigterm for vote in votes.values()):
            raise self._sigterm.stop()
        waiting = [vote for vote in votes.values() if vote.position is not None]
        if not waiting:
            raise StopIteration

        first = min(vote.position for vote in waiting if vote.position is not None)
        if item is not None and position == first:
            self._held = None
        else:
            item = NO_BATCH, first[1], first[0]
        without_batch = tuple(rank for rank, vote in votes.items() if vote.position != first)
        return Turn(item, without_batch, all(vote.position == first and vote.is_last for vote in waiting))


def _pickled(batch: Any) -> bytes:
    try:
        return dumps(batch)
    except Exception:  # pickle refuses in many ways, and then each filler repeats a batch of its own
        return _UNPICKLABLE


def _shape(leaf: Any) -> Any:
    """For an object that cannot be looked into, something that equals nothing else."""
    if leaf is None or isinstance(leaf, str | bytes | int | float):
        return None
    return getattr(leaf, "shape", object())
