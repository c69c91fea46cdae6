"""A table's parameter while it is not yet known which rows this process will hold."""

from typing import Any

import torch
from torch import Tensor, nn

from lightning_ddpx._torch import as_subclass, tree_leaves, without_subclass_overrides
from lightning_ddpx.sharding.partition import Partition
from lightning_ddpx.sharding.sources import Source

_HARMLESS = {"requires_grad", "requires_grad_", "is_leaf", "grad_fn", "retains_grad", "grad", "dtype", "__hash__"}
_HARMLESS |= {"is_floating_point", "is_complex", "is_meta", "is_sparse", "layout", "element_size"}


class PendingRows(nn.Parameter):
    """Holds nothing until `fill` says which rows. Code that uses the values before that gets the whole table.

    Either way this very object turns into a plain parameter, so an optimizer may already hold it.
    """

    source: Source
    target: torch.device

    @classmethod
    def of(cls, source: Source, dtype: torch.dtype, target: torch.device, requires_grad: bool) -> "PendingRows":
        with torch.inference_mode(False):
            rows = as_subclass(cls, torch.empty(0, dtype=dtype, device="cpu"), requires_grad)
        rows.source, rows.target = source, target
        return rows

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        name = getattr(function.__self__ if function.__name__.endswith("et__") else function, "__name__", "")
        if name in ("shape", "numel", "dim", "ndim", "device"):
            shape = torch.Size(args[0].source.shape)
            return {"shape": shape, "numel": shape.numel(), "device": args[0].target}.get(name, len(shape))
        if name not in _HARMLESS:
            for value in tree_leaves((args, kwargs)):
                if isinstance(value, cls):
                    value.fill_whole()
        with without_subclass_overrides():
            return function(*args, **kwargs or {})

    def fill(self, rows: Tensor) -> None:
        del self.source, self.target
        self.__class__ = nn.Parameter  # type: ignore[assignment]
        self.data = rows

    def fill_whole(self) -> None:
        with torch.inference_mode(False):
            self.fill(self.source.read(Partition.of(self.shape[0], 1), 0, self.dtype, self.target))

    def convert(self, dtype: torch.dtype) -> None:
        with without_subclass_overrides():
            self.data = self.data.to(dtype)

    def __reduce_ex__(self, _: Any) -> tuple:
        return self.of, (self.source, self.dtype, self.target, self.requires_grad)

    def __deepcopy__(self, memo: dict) -> "PendingRows":
        return memo.setdefault(id(self), self.of(self.source, self.dtype, self.target, self.requires_grad))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Parameter of shape {self.source.shape}, not yet read"
