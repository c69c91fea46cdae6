"""What a user's sampler carries from one epoch to the next: its generators, and the counters and indices it changes.

A data set's own list of indices counts too, since hooks shuffle that.
"""

import copy
import random
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from lightning_ddpx.data.lengths import length_of
from lightning_ddpx.data.orders import layers
from lightning_ddpx.data.randomness import GENERATORS, pack, set_state, state_of, unpack
from lightning_ddpx.data.samplers import ShardSampler
from lightning_ddpx.data.sharding import index_sampler

Key = tuple[str, str]  # an owner and its attribute
_DATASET = "the data set"


class SamplerState:
    """Made before the sampler is first read."""

    def __init__(self, loader: Any) -> None:
        is_map = isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)
        parts = layers(index_sampler(loader)) if is_map else []
        if parts and isinstance(parts[-1], ShardSampler):
            parts = layers(parts[-1].source)
        self._owners = {type(part).__qualname__: getattr(part, "__dict__", {}) for part in parts}
        self._torchs = {type(part).__qualname__ for part in parts if type(part).__module__.startswith("torch.")}
        self._dataset = loader.dataset if is_map else None
        self._owners[_DATASET] = getattr(self._dataset, "__dict__", {})
        self._first = {key: _digest(value) for key, value in self._integers().items()}
        self._first_objects = {(owner, name): self._owners[owner][name] for owner, name in self._first}
        self._changed: set[Key] = set()

    def get(self) -> dict[Key, Any]:
        state = {key: pack(state_of(generator)) for key, generator in self._generators().items()}
        for key, packed in self._integers().items():
            if key not in self._changed and _digest(packed) == self._first.get(key):
                continue
            if key[0] == _DATASET and not _are_distinct(packed):  # counts or labels, and no order
                continue
            self._changed.add(key)
            is_in_place = self._owners[key[0]][key[1]] is self._first_objects.get(key)
            state[key] = packed if type(packed) is int else [packed, is_in_place]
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

    def _generators(self) -> dict[Key, Any]:
        return {
            (owner, name): value
            for owner, attributes in self._owners.items()
            for name, value in attributes.items()
            if owner != _DATASET and isinstance(value, GENERATORS) and not isinstance(value, random.SystemRandom)
        }

    def _integers(self) -> dict[Key, Any]:
        found: dict[Key, Any] = {}
        for owner, attributes in self._owners.items():
            for name, value in attributes.items():
                if owner == _DATASET:
                    found[owner, name] = _pack_indices(value) if self._has_one_for_each_sample(value) else None
                elif type(value) is int:
                    found[owner, name] = value
                elif owner not in self._torchs and value is not self._dataset:
                    found[owner, name] = _pack_indices(value)
        return {key: value for key, value in found.items() if value is not None}

    def _has_one_for_each_sample(self, value: Any) -> bool:
        is_flat = type(value) is list and bool(value) and type(value[0]) is int
        return (is_flat or (type(value) in (np.ndarray, Tensor) and value.ndim == 1)) and len(value) == length_of(
            self._dataset
        )


def _restore_indices(attributes: dict[str, Any], name: str, packed: list[Any], is_in_place: bool) -> None:
    """In the way that they were changed, since something else may hold the same object."""
    now: Any = attributes.get(name)
    if (value := _unpack_indices(packed, now)) is None:
        return
    if is_in_place and isinstance(now, dict):
        now.update(value)
    elif is_in_place and type(now) is type(value) and len(now) == len(value):
        now[:] = value
    else:
        attributes[name] = value


def _are_distinct(packed: list[Any]) -> bool:
    integers = np.frombuffer(packed[1], np.int64)
    return len(np.unique(integers)) == len(integers)


def _pack_indices(value: Any) -> list[Any] | None:
    """Its kind and content, if it is a row of integers, or a list or dict of such rows."""
    kind = type(value)
    if kind is Tensor and value.is_cpu and value.dtype == torch.int64 and value.ndim == 1 and len(value):
        return ["tensor", value.numpy().tobytes()]
    if kind is np.ndarray and value.dtype == np.int64 and value.ndim == 1 and len(value):
        return ["array", value.tobytes()]
    if not isinstance(value, list | dict) or not value:
        return None
    if kind is list and all(type(one) in (int, np.int64) and abs(one) < 2**63 for one in value):
        return ["integers", np.array(value, np.int64).tobytes()]
    rows = []
    for row in value.values() if isinstance(value, dict) else value:
        if (packed := _pack_indices(row)) is None:
            return None
        rows.append(packed)
    return ["dict" if isinstance(value, dict) else "list", rows]


def _unpack_indices(packed: list[Any], now: Any) -> Any:
    """None if the sampler has been given other data since: a dict takes its keys from `now`."""
    kind, content = packed
    if kind in ("tensor", "array", "integers"):
        array = np.frombuffer(content, np.int64).copy()
        if now is not None and length_of(now) not in (None, 0, len(array)):
            return None
        return array if kind == "array" else torch.from_numpy(array) if kind == "tensor" else array.tolist()
    rows = [_unpack_indices(row, None) for row in content]
    if any(row is None for row in rows):
        return None
    if kind == "list":
        return rows
    if not isinstance(now, dict) or len(now) != len(rows):
        return None
    changed = copy.copy(now)
    changed.update(zip(now, rows, strict=True))
    return changed


def _digest(value: Any) -> int:
    if isinstance(value, list):
        return zlib.crc32(repr(list(map(_digest, value))).encode())
    return zlib.crc32(value if isinstance(value, bytes) else str(value).encode())
