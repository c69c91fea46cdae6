"""What `self.all_gather` returns where ddp would have padded the ranks' rows to one number, and stacked them."""

from typing import Any

import torch
from torch import Tensor

from lightning_ddpx._torch import tree_map_only, without_subclass_overrides

_INTERLEAVING = {"transpose", "permute", "swapaxes", "swapdims", "movedim", "moveaxis", "t"}
_CONVERTING = {"to", "cpu", "cuda", "detach", "clone", "contiguous", "float", "double", "half", "long", "type_as"}


class RaggedStack(Tensor):
    """All rows as a single entry, of shape (1, rows, ...), with nothing repeated.

    No one order of the rows suits all that is done with a stack, so this tensor knows whose they are. `[rank]` gives
    that rank's, and swapping its axes gives them in the order in which they were dealt. Results are plain tensors.
    """

    places: list[Tensor]  # of each rank's rows
    as_dealt: Tensor

    @classmethod
    def of(cls, rows: Tensor, counts: list[int], is_strided: bool, labelled_on: int | None) -> Tensor:
        """From the rows of all ranks, in rank order.

        Args:
            labelled_on: A rank whose n rows must start at `rank * n`, where its labels look for them.
        """
        parts = torch.arange(len(rows), device="cpu").split(counts)
        as_dealt = torch.cat(parts)
        if is_strided and counts == [len(range(rank, len(rows), len(counts))) for rank in range(len(counts))]:
            as_dealt = torch.cat(
                [torch.arange(len(part), device="cpu") * len(counts) + rank for rank, part in enumerate(parts)]
            ).argsort()
        order = as_dealt
        if labelled_on is not None:  # earlier ranks have at least as many rows
            own = counts[labelled_on]
            order = torch.cat([part[:own] for part in parts] + [part[own:] for part in parts])
        place_of = order.argsort()
        return cls._marked(rows[order][None], [place_of[part] for part in parts], place_of[as_dealt])

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        name, stack = getattr(function, "__name__", ""), args[0] if args and isinstance(args[0], cls) else None
        with without_subclass_overrides():
            args, kwargs = tree_map_only(cls, lambda one: one.as_subclass(Tensor), (args, kwargs or {}))
            if stack is not None and name in ("__getitem__", "__setitem__") and type(args[1]) is int:
                return function(args[0], (0, stack.places[args[1]]), *args[2:])
            if stack is not None and name in _INTERLEAVING:
                return function(args[0][:, stack.as_dealt], *args[1:], **kwargs)
            result = function(*args, **kwargs)
            if stack is not None and name in _CONVERTING:
                return cls._marked(result, stack.places, stack.as_dealt)
            return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)

    @classmethod
    def _marked(cls, stack: Tensor, places: list[Tensor], as_dealt: Tensor) -> Tensor:
        marked = stack.as_subclass(cls)
        marked.places, marked.as_dealt = places, as_dealt
        return marked
