"""What a user's sampler carries from one epoch to the next: its generators, and the counters and indices it changes.

A data set's own list of indices counts too, since hooks shuffle that.
"""

import operator
import random
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from lightning_ddpx.data.lengths import length_of
from lightning_ddpx.data.orders import layers
from lightning_ddpx.data.randomness import GENERATORS, pack, set_state, state_of, unpack
from lightning_ddpx.data.samplers import ShardSampler
from lightning_ddpx.data.sharding import index_sampler
from lightning_ddpx.run.resume.integers import Packed, is_integer, pack_integers, unpack_integers

Key = tuple[str, str]  # an owner and its attribute
_DEPTH = 3  # of data sets within data sets
_WATCHED_ITEMS = 256


class SamplerState:
    """Made before the sampler is first read."""

    def __init__(self, loader: Any) -> None:
        is_map = isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)
        parts = layers(index_sampler(loader)) if is_map else []
        if parts and isinstance(parts[-1], ShardSampler):
            parts = layers(parts[-1].source)
        self._samplers = {type(part).__qualname__: part for part in parts}
        self._datasets = dict(_datasets_in(loader.dataset, "dataset", _DEPTH)) if is_map else {}
        self._owners = {name: getattr(one, "__dict__", {}) for name, one in (self._samplers | self._datasets).items()}
        self._changed: set[Key] = set()
        self._first_objects = dict(self._candidates())
        self._first: dict[Key, int] = {}
        self._other_lists: dict[Key, _Order] = {}
        self._tallies: set[Key] = set()  # what a data set counts for each sample is no order
        for key, value in self._first_objects.items():
            if (packed := self._pack(key, value)) is not None:
                self._first[key] = _digest(packed)
                if key[0] in self._datasets and _is_constant(packed):
                    self._tallies.add(key)
            elif type(value) is list:
                self._other_lists[key] = _Order(value)

    def get(self) -> dict[Key, Any]:
        state = {key: pack(state_of(generator)) for key, generator in self._generators().items()}
        for key, value in self._candidates():
            packed = self._pack(key, value)
            if packed is not None and (key in self._changed or _digest(packed) != self._first.get(key)):
                self._changed.add(key)
                state[key] = packed if type(packed) is int else [packed, value is self._first_objects.get(key)]
        return state

    def set(self, state: Mapping[Key, Any]) -> None:
        generators = self._generators()
        for (owner, name), saved in state.items():
            if (owner, name) in generators:
                set_state(generators[owner, name], unpack(saved))
            elif owner in self._owners and type(saved) is int:
                self._owners[owner][name] = saved
                self._changed.add((owner, name))
            elif owner in self._owners and type(saved) is list:
                _restore_indices(self._owners[owner], name, *saved)
                self._changed.add((owner, name))

    def doubts(self) -> list[str]:
        shuffled = [key for key, order in self._other_lists.items() if order.is_shuffled()]
        return [f"{owner}.{name} was shuffled in place, and holds no indices to save" for owner, name in shuffled]

    def _pack(self, key: Key, value: Any) -> Packed | int | None:
        if type(value) is int:
            return value
        has_samples = key[0] in self._datasets and type(value) is list and not (value and is_integer(type(value[0])))
        return None if has_samples or key in self._tallies else pack_integers(value)

    def _generators(self) -> dict[Key, Any]:
        return {
            (owner, name): value
            for owner in self._samplers
            for name, value in self._owners[owner].items()
            if isinstance(value, GENERATORS) and not isinstance(value, random.SystemRandom)
        }

    def _candidates(self) -> Iterator[tuple[Key, Any]]:
        datasets = set(map(id, self._datasets.values()))
        for owner, sampler in self._samplers.items():
            is_torchs = type(sampler).__module__.startswith("torch.")
            for name, value in list(self._owners[owner].items()):
                is_container = isinstance(value, list | dict | np.ndarray | Tensor)
                if type(value) is int or (is_container and not is_torchs and id(value) not in datasets):
                    yield (owner, name), value
        for owner, dataset in self._datasets.items():
            for name, value in list(self._owners[owner].items()):
                if _is_flat(value) and len(value) == length_of(dataset):
                    yield (owner, name), value


class _Order:
    """Of a list's items, by their identity."""

    def __init__(self, items: list[Any]) -> None:
        self._items, self._stride = items, len(items) // _WATCHED_ITEMS + 1
        self._watched, self._sum = items[:: self._stride], sum(map(id, items))

    def is_shuffled(self) -> bool:
        has_moved = not all(map(operator.is_, self._watched, self._items[:: self._stride]))
        return has_moved and sum(map(id, self._items)) == self._sum


def _datasets_in(dataset: Any, name: str, depth: int) -> Iterator[tuple[str, Any]]:
    """As in a `Subset` or a `ConcatDataset`."""
    yield name, dataset
    for attribute, value in getattr(dataset, "__dict__", {}).items() if depth else ():
        if isinstance(value, Dataset) or attribute == "dataset":
            yield from _datasets_in(value, f"{name}.{attribute}", depth - 1)
        elif type(value) is list and value and (isinstance(value[0], Dataset) or attribute == "datasets"):
            for number, inner in enumerate(value):
                yield from _datasets_in(inner, f"{name}.{attribute}[{number}]", depth - 1)


def _is_flat(value: Any) -> bool:
    return type(value) is list or (type(value) in (np.ndarray, Tensor) and value.ndim == 1)


def _is_constant(packed: Any) -> bool:
    values = unpack_integers(packed if packed[0] == "array" else packed[1])
    return not len(values) or bool((values == values[0]).all())


def _restore_indices(attributes: dict[str, Any], name: str, packed: Packed, is_in_place: bool) -> None:
    """In the way that they were changed, since something else may hold the same object."""
    now: Any = attributes.get(name)
    value = unpack_integers(packed, now)
    if value is None or length_of(now) not in (None, 0, length_of(value)):  # it has been given other data since
        return
    if is_in_place and isinstance(now, dict):
        now.clear()
        now.update(value)
    elif is_in_place and type(now) is type(value) and getattr(now, "shape", None) == getattr(value, "shape", None):
        now[... if hasattr(now, "shape") else slice(None)] = value
    else:
        attributes[name] = value


def _digest(value: Any) -> int:
    if isinstance(value, list):
        return zlib.crc32(repr(list(map(_digest, value))).encode())
    return zlib.crc32(value if isinstance(value, bytes) else str(value).encode())
