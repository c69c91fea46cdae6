"""What `encode` may return: a tensor, or tuples, lists and dicts of them, in which None stands for an absent one."""

import copy
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_ddpx.data.rows import leading_size


def tensors_in(views: Any) -> list[Tensor]:
    if isinstance(views, Mapping):
        views = list(views.values())
    if isinstance(views, list | tuple):
        return [tensor for view in views for tensor in tensors_in(view)]
    return [views] if isinstance(views, Tensor) else []


def in_order(views: Any) -> list[Any]:
    """Those at the top level. A dict's negatives come last, wherever they stand."""
    if isinstance(views, Mapping):
        return [views[key] for key in sorted(views, key=is_for_negatives)]
    return list(views) if isinstance(views, list | tuple) else [views]


def is_for_negatives(key: Any) -> bool:
    return "negative" in str(key).lower()


def rows_of(views: Any, batch: Any) -> int:
    """Those of the first view, by which a step's loss is weighed in its epoch."""
    return next((len(view) for view in tensors_in(in_order(views)) if view.dim()), leading_size(batch))


def join(parts: Sequence[Any], real: int, path: str = "what encode returns") -> Any:
    """The chunks' views as the whole batch's. Chunks after the first `real` only add themselves to the graph."""
    present = [part for part in parts if part is not None]
    if not present:
        return None
    first = present[0]
    if all(isinstance(part, Tensor) for part in present):
        _check_rows(present, path)
        return torch.cat([part if n < real else part[:0] for n, part in enumerate(parts) if part is not None])
    if all(isinstance(part, Mapping) for part in present):
        joined = copy.copy(first) if isinstance(first, MutableMapping) else {}
        for key in dict.fromkeys(key for part in present for key in part):
            joined[key] = join([part.get(key) if part else None for part in parts], real, f"{path}[{key!r}]")
        return joined
    if all(isinstance(part, list | tuple) and len(part) == len(first) for part in present):
        items = [join([part[n] if part else None for part in parts], real, f"{path}[{n}]") for n in range(len(first))]
        return type(first)(*items) if hasattr(first, "_fields") else type(first)(items)
    kinds = sorted({type(one).__name__ + (f" of {len(one)}" if type(one) in (list, tuple) else "") for one in present})
    raise TypeError(
        f"With micro_batch_size, {path} must be a tensor, or a tuple, list or dict of them, alike for every chunk. It "
        f"is a {' and a '.join(kinds)}."
    )


def refuse_repeated(first: Any, second: Any, rows: int) -> None:
    """For the views of two chunks, of which the first has `rows`. It makes a GPU's host wait."""
    for one, other in zip(tensors_in(first), tensors_in(second), strict=False):
        could_be_queue = one.dim() > 1 and one.is_floating_point() and len(one) not in (0, rows)
        if could_be_queue and torch.equal(one, other) and (one != one[0]).any():
            raise _not_made_of_rows(f"encode returns the same {tuple(one.shape)} tensor for every chunk")


def _not_made_of_rows(what: str) -> ValueError:
    return ValueError(
        f"With micro_batch_size, the chunks' rows are joined, but {what}. Whatever is not made of the batch's rows, "
        "such as a temperature or a queue, belongs in compute_loss."
    )


def _check_rows(parts: Sequence[Tensor], path: str) -> None:
    first = parts[0]
    if first.dim() == 0:
        raise _not_made_of_rows(f"{path} is a scalar")
    for part in parts:
        if part.shape[1:] != first.shape[1:] or part.dim() == 0:
            raise ValueError(
                f"With micro_batch_size, the chunks' rows are joined, but {path} has shape {tuple(first.shape)} for "
                f"one chunk and {tuple(part.shape)} for another. Only the first dimension may differ."
            )
