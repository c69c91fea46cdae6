"""Indices in any of their usual containers, as a few long rows of bytes that `weights_only=True` loads quickly."""

import copy
import json
from itertools import accumulate, chain, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

Packed = list[Any]  # the kind of container, and then its content
_TORCH_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def pack_integers(value: Any) -> Packed | None:
    """None unless it is an array, tensor or list of integers, or a list or dict of those."""
    if type(value) is Tensor and value.is_cpu and value.dtype in _TORCH_INTEGERS and value.layout == torch.strided:
        return ["tensor", pack_integers(value.numpy())]
    if type(value) is np.ndarray and value.dtype.kind in "iu":
        return ["array", value.dtype.str, list(value.shape), value.tobytes() or None]  # b"" would not load
    if isinstance(value, dict):
        rows = pack_integers(list(value.values()))
        return rows and ["dict", json.dumps(list(map(str, value))), rows]
    return _pack_list(value) if type(value) is list else None


def unpack_integers(packed: Packed, now: Any = None) -> Any:
    """A dict takes its keys from `now`, and is None if they are others."""
    match packed:
        case ["array", dtype, shape, content]:
            return np.frombuffer(content or b"", dtype).reshape(shape).copy()
        case ["tensor", array]:
            return torch.from_numpy(unpack_integers(array))
        case ["integers", array]:
            return unpack_integers(array).tolist()
        case ["rows", ends, joined]:
            whole = unpack_integers(joined)
            return [whole[start:end] for start, end in pairwise([0, *unpack_integers(ends)])]
        case ["list", parts]:
            nows = now if isinstance(now, list) and len(now) == len(parts) else [None] * len(parts)
            values = list(map(unpack_integers, parts, nows))
            return None if any(value is None for value in values) else values
        case _:
            return _unpack_dict(json.loads(packed[1]), packed[2], now)


def _pack_list(value: list[Any]) -> Packed | None:
    if value and not is_integer(type(value[0])) and pack_integers(value[0]) is None:  # spares reading all of it
        return None
    kinds = set(map(type, value))
    if all(map(is_integer, kinds)):
        try:
            return ["integers", pack_integers(np.array(value, np.int64))]
        except OverflowError:
            return None
    joined = None
    if kinds == {list}:
        joined = pack_integers(list(chain.from_iterable(value)))
    elif kinds == {np.ndarray} and {(row.dtype, row.ndim) for row in value} == {(value[0].dtype, 1)}:
        joined = pack_integers(np.concatenate(value))
    if joined is not None and joined[0] != "list":
        return ["rows", pack_integers(list(accumulate(map(len, value)))), joined]
    parts = list(map(pack_integers, value))
    return None if None in parts else ["list", parts]


def _unpack_dict(names: list[str], rows: Packed, now: Any) -> Any:
    """By name, since the order of keys that came from a set changes with each start of Python."""
    keys = {str(key): key for key in now} if isinstance(now, dict) else {}
    if not isinstance(now, dict) or len(keys) != len(names) or set(keys) != set(names):
        return None
    if (values := unpack_integers(rows, [now[keys[name]] for name in names])) is None:
        return None
    restored = copy.copy(now)
    restored.clear()
    for name, value in zip(names, values, strict=True):
        restored[keys[name]] = value
    return restored


def is_integer(kind: type) -> bool:
    return kind is int or issubclass(kind, np.integer)
