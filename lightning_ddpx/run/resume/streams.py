"""Two habits of streams that their state, or their lack of one, does not show."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from lightning_ddpx.comm.objects import dumps
from lightning_ddpx.data.snapshots import parts_of

_DEPTH, _PARTS = 4, 10_000


class LoadedState:
    """Hugging Face's streams keep a loaded state, and would begin every later epoch there. Made before the loading."""

    def __init__(self, stream: Any, state: Any) -> None:
        self._empty = [(own, name) for own in _attributes(stream) for name, value in own.items() if value is None]
        self._parts = {id(part): (part, dumps(part)) for part in _parts(state) if type(part) is dict and part}

    def is_kept(self) -> bool:
        return any(self._holds(own.get(name)) for own, name in self._empty)

    def forget(self) -> None:
        for own, name in self._empty:
            if self._holds(own.get(name)):
                own[name] = None

    def _holds(self, value: Any) -> bool:
        """A stream that has changed it works with it."""
        return id(value) in self._parts and dumps(value) == self._parts[id(value)][1]


def forget_after_one_pass(stream: Any) -> None:
    """In a persistent worker, whose copy of the stream is about to be given its state, and then makes many passes."""
    plain = type(stream)
    new: list[LoadedState] = []
    used: list[LoadedState] = []

    def load_state_dict(self: Any, state: Any) -> Any:
        new.append(LoadedState(self, state))
        return plain.load_state_dict(self, state)

    def begin_pass(self: Any) -> Any:
        while used:
            used.pop().forget()
        while new:
            used.append(new.pop())
        return plain.__iter__(self)

    methods = {"__slots__": (), "__iter__": begin_pass, "load_state_dict": load_state_dict}
    stream.__class__ = type(plain.__name__, (plain,), methods)


def counters_in(stream: Any) -> list[int]:
    """Such as the epoch by which webdataset shuffles."""
    return [value for own in _attributes(stream) for value in own.values() if type(value) is int]


def _attributes(stream: Any) -> Iterator[dict[str, Any]]:
    return (own for part in _parts(stream) if type(own := getattr(part, "__dict__", None)) is dict)


def _parts(value: Any) -> Iterator[Any]:
    return islice(parts_of(value, _DEPTH), _PARTS)
