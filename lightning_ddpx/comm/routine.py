"""Lets calls that repeat in every step, as batch norm's do, go without a round. No communication happens here.

A *stretch* is the repeating calls between two rounds of other calls. All ranks see the same rounds, so they all learn
the same stretches, and expect the same one next. Each then joins every transfer of that stretch: with its own tensors
for as long as it makes those very calls, and as a stand-in for the rest. So the data plane cannot fall out of step,
and the next round shows whether every rank made the same calls.
"""

import zlib
from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from lightning_ddpx.comm.calls import Message

Key = tuple[str, str]  # the names of the last two rounds of other calls


class Entry(NamedTuple):
    name: str
    facts: Any  # the same on every rank


@dataclass
class _Memory:
    """What has followed one key. Under accumulation that is a stretch a few times, and then nothing."""

    stretch: list[Entry]
    is_steady: bool = True  # it has never changed, or has come twice since
    streak: int = 0  # how often it has come since nothing did
    last_streak: int | None = None

    @property
    def expected(self) -> list[Entry]:
        return self.stretch if self.is_steady and self.streak != self.last_streak else []

    def record(self, stretch: list[Entry]) -> None:
        if stretch:
            self.is_steady, self.stretch = stretch == self.stretch, stretch
            self.streak += 1
        else:
            self.last_streak, self.streak = self.streak, 0


class Routine:
    def __init__(self) -> None:
        self.taken = (0, 0)  # since the last round: how many calls this rank made without one, and a checksum of them
        self._ahead: deque[Entry] = deque()
        self._key: Key = ("", "")
        self._stretch: list[Entry] | None = None  # so far, or None if the ranks have not all made the same calls
        self._memories: dict[Key, _Memory] = {}

    @property
    def next_entry(self) -> Entry | None:
        return self._ahead[0] if self._ahead else None

    def take(self, entry: Entry, detail: Hashable) -> bool:
        """Whether this is the call that all ranks expect next, which then needs no round."""
        if self.next_entry != entry:
            return False
        assert self._stretch is not None
        self._stretch.append(self._ahead.popleft())
        count, checksum = self.taken
        self.taken = count + 1, zlib.crc32(str(detail).encode(), checksum)
        return True

    def forget(self) -> None:
        self._memories.clear()

    def leave(self) -> list[Entry]:
        """Before a round: the expected calls that this rank has not made, and must stand in for."""
        rest = list(self._ahead)
        self._ahead.clear()
        return rest

    def follow(self, chosen: Message, messages: Sequence[Message], repeats: bool) -> None:
        """After a round, with the distinct messages of all ranks. `repeats` says so of the call that went ahead."""
        self.taken = (0, 0)
        if any(message.taken != chosen.taken for message in messages):
            self._stretch = None
        is_plain = all(message.is_same_call(chosen) and message.keeps_routine for message in messages)
        if not repeats:
            self._remember_stretch()
            self._key = self._key[1], chosen.name
            self._stretch = [] if is_plain else None
            if is_plain and self._key in self._memories:
                self._ahead.extend(self._memories[self._key].expected)
        elif self._stretch is not None and is_plain and all(message.facts == chosen.facts for message in messages):
            self._stretch.append(Entry(chosen.name, chosen.facts))
        else:
            self._stretch = None

    def _remember_stretch(self) -> None:
        if self._stretch is not None and (self._stretch or self._key in self._memories):
            self._memories.setdefault(self._key, _Memory(self._stretch)).record(self._stretch)
