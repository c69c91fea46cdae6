"""Copies a module's buffers from one rank to all. Before a forward that is routine, and takes no round."""

import weakref
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_ddpx.comm.calls import Answers, Call, Filler, Request, Turn
from lightning_ddpx.comm.collectives import copy_from
from lightning_ddpx.comm.reports import RankError, name_ranks
from lightning_ddpx.comm.team import Team
from lightning_ddpx.sync.comparing import check_same_tensors

_WHAT = "buffers, before their broadcast"
_SHARED: "weakref.WeakValueDictionary[tuple[str, int], SharedBuffers]" = weakref.WeakValueDictionary()


class _Layout(NamedTuple):
    owner: int
    source: int
    tensors: tuple[tuple[str, tuple[int, ...], str, str], ...]  # each one's name, shape, dtype and device


class SharedBuffers:
    """All ranks make it together.

    Args:
        current: Returns the buffers, by name.
    """

    def __init__(self, team: Team, current: Callable[[], Mapping[str, Tensor]]) -> None:
        self.source = 0
        self.current = current
        self._team, self._number = team, team.control.position
        _SHARED[team.name, self._number] = self

    def share(self, even_if_none: bool = False) -> None:
        buffers = self.current()
        if buffers or even_if_none:
            check_same_tensors(self._team, buffers, _WHAT)
            copy_from(self._team, self.source, list(buffers.values()))

    def share_before_forward(self) -> None:
        if buffers := self.current():
            layouts = self._team.exchange(_BROADCAST, _Layout(self._number, self.source, _describe(buffers)))
            _check(self._team, layouts)
            copy_from(self._team, self.source, list(buffers.values()))


def _describe(buffers: Mapping[str, Tensor]) -> tuple:
    return tuple((name, tuple(one.shape), str(one.dtype), one.device.type) for name, one in buffers.items())


def _buffers_of(team: Team, layout: _Layout) -> Mapping[str, Tensor]:
    owner = _SHARED.get((team.name, layout.owner))
    return {} if owner is None else owner.current()


def _check(team: Team, layouts: Answers[_Layout]) -> None:
    if len(layouts.facts) == team.size and all(layout == layouts.first for layout in layouts.distinct.values()):
        return
    check_same_tensors(team, _buffers_of(team, layouts.first), _WHAT)
    others = [rank for rank in range(team.size) if layouts.facts.get(rank) != layouts.first]
    raise RankError(
        f"Rank {min(layouts.facts)} broadcasts its model's buffers before a forward, but not {name_ranks(others)}. All "
        "ranks must run the same forwards in training mode, unless broadcast_buffers is False."
    )


def _stand_in(team: Team, layouts: Answers[_Layout]) -> None:
    """This rank's buffers stay as they are. If it is the source, the others may be counting on them."""
    _check(team, layouts)
    layout = layouts.first
    mine = _buffers_of(team, layout) if team.rank == layout.source else {}
    fitting, tensors = set(_describe(mine)), []
    for described in layout.tensors:
        name, shape, dtype, device = described
        if described in fitting:
            tensors.append(mine[name])
        else:
            tensors.append(torch.zeros(shape, dtype=getattr(torch, dtype.removeprefix("torch.")), device=device))
    copy_from(team, layout.source, tensors)


# A request, so that a rank whose buffers have changed can fetch the others to compare them.
_BROADCAST = Call(
    "the broadcast of buffers", filler=Filler.COUNTS, idle=Request(_stand_in, Turn.NEWS), facts=_Layout, repeats=True
)
