"""Which of a module's tensors are replicated on every rank, and which are split between them."""

from collections.abc import Container
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from lightning_ddpx import _torch


class Inventory:
    """A module's replicated parameters and buffers, with a test for change that is quick enough for every step."""

    def __init__(self, module: nn.Module, without: Container[int] = ()) -> None:
        """`without` holds the ids of parameters that someone else looks after."""
        self._ignored = {*getattr(module, _torch.IGNORED_BY_DDP, ()), *sharded_names(module)}
        named = module.named_parameters()
        self.parameters = {name: one for name, one in named if name not in self._ignored and id(one) not in without}
        if lazy := [name for name, value in self.parameters.items() if nn.parameter.is_lazy(value)]:
            raise RuntimeError(f"{lazy[0]} is not initialised yet. Run one batch through the model before training.")
        self.ids = list(map(id, self.parameters.values()))
        self.layouts = self._list_layouts()
        self._addresses = self._list_addresses()

        self._parts = dict(module.named_modules())  # kept alive, or a new module could get an old one's id
        self._buffer_tables: list[tuple[str, Any]] = []
        self._member_tables: list[Any] = []
        for name, part in self._parts.items():
            self._buffer_tables.append((f"{name}." if name else "", _torch.own_buffers(part)))
            tables = _torch.own_parameters(part), _torch.own_children(part)
            self._member_tables += [table for table in tables if isinstance(table, dict)]  # not TorchScript's
        self._members = self._list_members()

    @property
    def device(self) -> torch.device:
        """If only some parameters are on an accelerator, that one."""
        return next((one.device for one in self.parameters.values() if one.device.type != "cpu"), torch.device("cpu"))

    def buffers(self) -> dict[str, Tensor]:
        return {
            prefix + name: buffer
            for prefix, table in self._buffer_tables
            if table
            for name, buffer in table.items()
            if buffer is not None and prefix + name not in self._ignored
        }

    def is_outdated(self) -> bool:
        """Whether a parameter was added or replaced, or changed its dtype, device or layout."""
        if self._list_members() != self._members:
            return True
        if (addresses := self._list_addresses()) == self._addresses:
            return False
        self._addresses = addresses
        return self._list_layouts() != self.layouts

    def _list_members(self) -> list[int]:
        return list(map(id, chain.from_iterable(map(dict.values, filter(None, self._member_tables)))))

    def _list_addresses(self) -> list[int]:
        with _torch.without_subclass_overrides():  # or it would wait for weights that are in flight
            return list(map(Tensor.data_ptr, self.parameters.values()))

    def _list_layouts(self) -> list[tuple]:
        return [(value.dtype, value.device, value.shape, value.stride()) for value in self.parameters.values()]


def tables_in(module: nn.Module) -> dict[str, Any]:
    """The parts, such as `DistEmbedding`, whose state is split between the ranks and which sync it themselves."""
    return {
        name: part for name, part in module.named_modules(remove_duplicate=False) if hasattr(type(part), "shard_rows")
    }


def sharded_names(module: nn.Module) -> list[str]:
    tables = tables_in(module).items()
    return [
        name
        for prefix, table in tables
        for name, _ in chain(table.named_parameters(prefix), table.named_buffers(prefix))
    ]


def shard_tables(module: nn.Module) -> None:
    tables = tables_in(module)
    owners = {id(weight): name for name, table in tables.items() for weight in table.parameters()}
    sharded = set(sharded_names(module))
    for name, parameter in module.named_parameters(remove_duplicate=False) if owners else ():
        if id(parameter) in owners and name not in sharded:
            raise ValueError(
                f"{name} is tied to {owners[id(parameter)]}, but a rank holds only some of that table's rows."
            )
    for table in tables.values():
        table.shard_rows()
