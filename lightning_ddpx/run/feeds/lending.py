"""Gives a rank that has no batch a copy of another's."""

import pickle
from typing import Any

from lightning_ddpx._torch import tree_leaves
from lightning_ddpx.comm.calls import Call, Filler, Idle
from lightning_ddpx.comm.objects import broadcast_bytes, dumps
from lightning_ddpx.comm.reports import RankError
from lightning_ddpx.comm.team import Team

_LENDING: Call[Any] = Call("lending a batch", filler=Filler.COUNTS, idle=Idle.MUST_CALL)
_AS_BEFORE, _UNPICKLABLE = b".", b""  # no pickle is this short


class Lending:
    """For one pass."""

    def __init__(self, team: Team) -> None:
        self.last_batch: Any = None  # this rank's own
        self._team = team
        self._borrowed = _UNPICKLABLE
        self._lent_shapes: list[Any] | None = None

    def lend(self, batch: Any, lender: int) -> None:
        """All ranks call it together. The lender's batch is sent again only when its shapes change."""
        shapes, data = None, _AS_BEFORE
        if self._team.rank == lender:
            shapes = [_shape(leaf) for leaf in tree_leaves(batch)]
            if shapes != self._lent_shapes:
                data = _pickled(batch)
        self._lent_shapes = shapes
        data = broadcast_bytes(self._team, _LENDING, data, lender)
        if data != _AS_BEFORE:
            self._borrowed = data

    def borrow(self) -> Any:
        if self._borrowed != _UNPICKLABLE:
            return pickle.loads(self._borrowed)  # a fresh copy each time, since a step may change its batch
        if self.last_batch is None:
            raise RankError(f"Rank {self._team.rank} has no batch, and cannot borrow one that does not pickle.")
        return self.last_batch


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
