"""Cuts batches by rows: tensors, arrays and lists of strings or numbers, in tuples, lists, dicts and dataclasses.

Scalars go whole to every part.
"""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

_NESTED = (Mapping, list, tuple)


def count_rows(batch: Any, advice: str) -> int:
    lengths: dict[str, int] = {}

    def measure(rows: Any, path: str) -> Any:
        lengths[path] = len(rows)
        return rows

    try:
        _map_rows(batch, measure, "batch")
    except TypeError as error:
        raise TypeError(f"{error} {advice}") from None
    if len(set(lengths.values())) != 1:
        found = ", ".join(f"{path} has {length}" for path, length in lengths.items()) or "it holds no tensor"
        raise ValueError(f"A batch that is to be split needs one number of rows throughout, but {found}. {advice}")
    return max(lengths.values())


def leading_size(batch: Any) -> int:
    """A quick guess at the number of rows in any batch: the length of the first thing in it that has one."""
    if hasattr(batch, "ndim") and hasattr(batch, "shape"):
        return batch.shape[0] if batch.ndim else 0
    if isinstance(batch, list) and batch and not hasattr(batch[0], "shape") and not isinstance(batch[0], _NESTED):
        return len(batch)
    if isinstance(batch, _NESTED):
        parts = batch.values() if isinstance(batch, Mapping) else batch
    else:
        parts = [part for part in getattr(batch, "__dict__", {}).values() if hasattr(part, "shape")]
    return next(filter(None, map(leading_size, parts)), 0)


def slice_rows(batch: Any, part: slice) -> Any:
    return _map_rows(batch, lambda rows, _: rows[part], "batch")


def _map_rows(data: Any, function: Callable[[Any, str], Any], path: str) -> Any:
    if data is None or isinstance(data, str | bytes | int | float):
        return data
    if hasattr(data, "ndim") and hasattr(data, "shape"):  # a tensor or an array
        return function(data, path) if data.ndim else data
    if isinstance(data, list | tuple):
        if not hasattr(data, "_fields") and all(isinstance(item, str | bytes | int | float) for item in data):
            return function(data, path)  # one for each row, as the default collate function leaves strings
        items = [_map_rows(item, function, f"{path}[{index}]") for index, item in enumerate(data)]
        return type(data)(*items) if hasattr(data, "_fields") else type(data)(items)
    if isinstance(data, Mapping):
        result: Any = copy.copy(data) if hasattr(data, "update") else {}
        result.update({key: _map_rows(value, function, f"{path}[{key!r}]") for key, value in data.items()})
        return result
    if dataclasses.is_dataclass(data):
        result = copy.copy(data)
        for field in dataclasses.fields(data):
            object.__setattr__(
                result, field.name, _map_rows(getattr(data, field.name), function, f"{path}.{field.name}")
            )
        return result
    raise TypeError(f"{path} is a {type(data).__name__}, which cannot be split by rows.")
