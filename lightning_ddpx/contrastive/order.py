"""Finds out whether the ranks are in the same one of several losses or metrics. No communication happens here.

A run knows those of its module by their paths. Others of one class look alike, and a rank may make more of them than
another does. But ranks make those that they share in one order, so each says how this one's age compares with that of
the last few that it has called.
"""

import itertools
import math
import weakref
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

from lightning_ddpx.comm.agree import first_apart, first_difference
from lightning_ddpx.comm.control import Control
from lightning_ddpx.comm.reports import RankError
from lightning_ddpx.comm.team import Team

_REMEMBERED_CALLS = 16
_SERIALS = itertools.count()


class Place(NamedTuple):
    ages: tuple[int, ...] = ()  # for each of the last calls: 1 if that loss is older than this one, -1 if newer, or 0
    is_new: bool = False  # made since the last call
    path: str | None = None  # in the module, where a run has found it
    logit_scale: float | None = None  # of a loss, if the host has it


class Order:
    """The last calls of losses that all ranks of a team have made."""

    def __init__(self) -> None:
        self._serials: deque[int] = deque(maxlen=_REMEMBERED_CALLS)
        self._last_call = -1

    def place_of(self, serial: int) -> Place:
        ages = tuple((serial > other) - (serial < other) for other in self._serials)
        return Place(ages, is_new=serial > self._last_call)

    def add(self, serial: int) -> None:
        self._serials.append(serial)
        self._last_call = new_serial()

    def check(self, name: str, places: Mapping[int, Place]) -> None:
        """On every rank, also one that only stands in."""
        if difference := first_difference(places, key=lambda place: place.ages):
            self._serials.clear()
        check_paths(places)
        _check_temperatures(name, places)
        are_named = all(place.path for place in places.values())
        is_replaced = any(place.is_new for place in places.values())  # as a rank may do of its own accord
        if difference and not (are_named or is_replaced):
            raise RankError(
                f"Rank {difference.first_rank} and rank {difference.rank} are not calling the same {name}, in this "
                "call or the one before, so rows of different losses would be mixed. Every rank must make its losses "
                "in one order, and call them in one order."
            )


_ORDERS: "weakref.WeakKeyDictionary[Control, Order]" = weakref.WeakKeyDictionary()  # a fault ends a team's control


def order_of(team: Team) -> Order:
    return _ORDERS.setdefault(team.control, Order())


def check_paths(places: Mapping[int, Place]) -> None:
    if difference := first_difference({rank: place.path for rank, place in places.items() if place.path}):
        raise RankError(
            f"Rank {difference.first_rank} is computing {difference.first} but rank {difference.rank} is computing "
            f"{difference.other}. Every rank must compute its losses and metrics in one order."
        )


def _check_temperatures(name: str, places: Mapping[int, Place]) -> None:
    logit_scales = {rank: place.logit_scale for rank, place in places.items()}
    if apart := first_apart(logit_scales, lambda first, other: abs(first - other) > 1e-4):
        raise RankError(
            f"Rank {apart.first_rank} is calling {name} at a temperature of {math.exp(-apart.first):.4g} but rank "
            f"{apart.rank} at {math.exp(-apart.other):.4g}. Every rank must call the same losses, in one order."
        )


def new_serial() -> int:
    return next(_SERIALS)
