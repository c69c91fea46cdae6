"""Finds the torchmetrics metrics that a module and its callbacks hold."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import nn
from torchmetrics import Metric

from lightning_ddpx._torch import own_children

_CONTAINERS = (dict, list, tuple)
_HOLDERS = (nn.Module, *_CONTAINERS)
_DEPTH = 3  # of containers within containers, an object's attributes being the first
_LONGEST_SEARCHED = 1000  # longer lists and dicts hold outputs, and not metrics


class MetricSearch:
    """It searches again only if a module or container has come or gone where it looked last time."""

    def __init__(self, owners: Callable[[], Sequence[object]]) -> None:
        self._owners = owners
        self._found: dict[str, Metric] = {}
        self._seen: set[int] = set()
        self._places: list[Any] = []
        self._holders: list[Any] = []  # kept alive, or a new one could get an old one's id

    def find(self) -> dict[str, Metric]:
        """By a path that is the same on every rank."""
        owners = self._owners()
        if list(map(id, self._list_holders(owners))) != list(map(id, self._holders)):
            self._search(owners)
            self._holders = self._list_holders(owners)
        return self._found

    def forget(self) -> None:
        """Let go of the places, which may hold an epoch's outputs."""
        self._places, self._holders = [], []

    def _list_holders(self, owners: Sequence[object]) -> list[Any]:
        items = (item for place in self._places if place for item in _items_of(place))
        return [*owners, *(item for item in items if isinstance(item, _HOLDERS))]

    def _search(self, owners: Sequence[object]) -> None:
        self._found, self._seen, self._places = {}, set(), []
        twins: Counter[str] = Counter()
        for owner in owners:
            kind = type(owner).__name__
            path = f"{kind}[{twins[kind]}]"
            twins[kind] += 1
            self._visit(owner, path, depth=0)
            self._visit(vars(owner), path, _DEPTH)

    def _visit(self, value: Any, path: str, depth: int) -> None:
        if id(value) in self._seen:
            return
        if isinstance(value, nn.Module):
            self._seen.add(id(value))
            if isinstance(value, Metric):
                self._found[path] = value
            self._look_into(own_children(value), path, depth=0)
        elif depth and isinstance(value, _CONTAINERS) and len(value) <= _LONGEST_SEARCHED:
            self._look_into(value, path, depth - 1)

    def _look_into(self, place: Any, path: str, depth: int) -> None:
        self._seen.add(id(place))
        self._places.append(place)
        for key, item in enumerate(place) if isinstance(place, list | tuple) else place.items():
            self._visit(item, f"{path}.{key}", depth)


def _items_of(place: Any) -> Iterable[Any]:
    return place[:_LONGEST_SEARCHED] if isinstance(place, list | tuple) else place.values()
