"""What a user's sampler carries from one epoch to the next: its own generators, and the integers that it changes."""

import random
from collections.abc import Mapping
from typing import Any

from torch.utils.data import DataLoader

from lightning_ddpx.data.orders import layers
from lightning_ddpx.data.randomness import GENERATORS, pack, set_state, state_of, unpack
from lightning_ddpx.data.samplers import ShardSampler
from lightning_ddpx.data.sharding import index_sampler


class SamplerState:
    """Made before the sampler is first read."""

    def __init__(self, loader: Any) -> None:
        parts = layers(index_sampler(loader)) if isinstance(loader, DataLoader) else []
        if parts and isinstance(parts[-1], ShardSampler):
            parts = layers(parts[-1].source)
        self._owners = {type(part).__qualname__: vars(part) for part in parts if hasattr(part, "__dict__")}
        self._first = {key: value for key, value in self._attributes().items() if type(value) is int}
        self._counters: set[tuple[str, str]] = set()

    def get(self) -> dict[tuple[str, str], Any]:
        state = {}
        for key, value in self._attributes().items():
            if type(value) is int and (key in self._counters or value != self._first.get(key)):
                self._counters.add(key)
                state[key] = value
            elif isinstance(value, GENERATORS) and not isinstance(value, random.SystemRandom):
                state[key] = pack(state_of(value))
        return state

    def set(self, state: Mapping[tuple[str, str], Any]) -> None:
        attributes = self._attributes()
        for (owner, name), value in state.items():
            if type(value) is int and owner in self._owners:
                self._counters.add((owner, name))
                self._owners[owner][name] = value
            elif isinstance(generator := attributes.get((owner, name)), GENERATORS):
                set_state(generator, unpack(value))

    def _attributes(self) -> dict[tuple[str, str], Any]:
        return {(owner, name): value for owner, own in self._owners.items() for name, value in own.items()}
