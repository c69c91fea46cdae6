"""Tells whether a step has changed its batch in place."""

import zlib
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np
from torch import Tensor

from lightning_ddpx._torch import count_writes

_DEPTH, _WIDTH = 4, 64  # a batch may refer to its whole data set
_COMPARED_ELEMENTS = 4096


class Snapshot:
    def __init__(self, batch: Any) -> None:
        self._batch = batch
        self._parts = list(parts_of(batch, _DEPTH))  # held, so that no other object gets their ids
        self._marks = list(map(_mark, self._parts))

    def has_changed(self) -> bool:
        return list(map(_mark, parts_of(self._batch, _DEPTH))) != self._marks


def parts_of(value: Any, depth: int) -> Iterator[Any]:
    yield value
    if depth == 0 or isinstance(value, Tensor | type):
        return
    inner = value if isinstance(value, list | tuple | dict) else getattr(value, "__dict__", ())
    for part in islice(inner.values() if isinstance(inner, Mapping) else inner, _WIDTH):
        yield from parts_of(part, depth - 1)


def _mark(value: Any) -> tuple[int, Any]:
    if isinstance(value, Tensor):
        return id(value), None if value.is_inference() else count_writes(value)
    if isinstance(value, np.ndarray):
        return id(value), zlib.crc32(value.flat[:_COMPARED_ELEMENTS].tobytes())
    return id(value), len(value) if isinstance(value, list | dict) else None
